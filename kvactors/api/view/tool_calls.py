"""A reply's tool calls as text that a user can read, copy and edit, and the calls that wait for a result."""

import json
import secrets
from typing import Any

from kvactors.errors import InvalidRequest
from kvactors.history.transcript import Entry
from kvactors.history.tree import TreeNode
from kvactors.parsers.reply_reader import tool_calls_of
from kvactors.replies import ToolCall


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def readable(entry: Entry) -> str:
    """Returns a message's content and calls as plain text, without the model's markers or the calls' ids."""
    calls = (f"{call.name}({arguments_text(call)})" for call in tool_calls_of(entry))
    return "\n".join(filter(None, [entry.content, *calls]))


def calls_json(entry: Entry) -> str | None:
    """Returns a message's calls as JSON: an object for one call, and a list for several."""
    lines = [
        json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False)
        for c in tool_calls_of(entry)
    ]
    return "[\n  " + ",\n  ".join(lines) + "\n]" if len(lines) > 1 else next(iter(lines), None)


def read_calls(text: str, replaced: Entry) -> list[dict[str, Any]]:
    """Reads what `calls_json` wrote and a user edited. The calls take the ids of those of `replaced`."""
    try:
        given = json.loads(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The tool calls are not JSON: {error}. The message stays as it was.") from None
    calls = given if isinstance(given, list) else [given]
    if not all(isinstance(call, dict) and call.keys() <= {"name", "arguments"} for call in calls):
        raise InvalidRequest('Write each tool call as {"name": "...", "arguments": {...}}.')
    ids = (call.id for call in tool_calls_of(replaced))
    # Mistral's templates take only ids of nine letters and digits.
    return [{"id": next(ids, None) or secrets.token_hex(5)[:9], **call} for call in calls]


def unanswered(head: TreeNode | None) -> list[tuple[int, ToolCall]]:
    """Returns the calls that have no result in the path that ends in `head`, each with its place."""
    answered = []
    while head is not None and head.entry.role == "tool":
        answered.append((head.entry.fields or {}).get("tool_call_id"))
        head = head.parent
    waiting = [] if head is None else list(enumerate(tool_calls_of(head.entry)))
    for call_id in reversed(answered):
        # A result that names no call answers the first one that waits.
        found = next((at for at, (_, call) in enumerate(waiting) if call.id == call_id), 0)
        del waiting[found : found + 1]
    return waiting
