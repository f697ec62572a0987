"""Scripts from ShareGPT, OpenAI-messages and MT-Bench records."""

import contextlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvactors._base.chat_messages import clean_messages
from kvactors._base.records import read_records
from kvactors.errors import InvalidRequest
from kvactors.options import Options
from kvactors.sim.scripts import Said, Script

logger = logging.getLogger("kvactors")
MAX_FILE_BYTES = 2**30
"""The limit on a file, as all of its scripts are held in memory."""
_LISTS = ("messages", "conversations", "conversation", "turns")
_SPEAKERS = ("role", "from", "speaker")


class _BadRecord(Exception):
    pass


def read_scripts(
    path: str | os.PathLike[str], *, on_bad: Callable[[InvalidRequest], object] | None = None
) -> list[Script]:
    """Returns a script for each conversation in the file. A bad record raises, or goes to `on_bad`."""
    path, scripts = Path(path), []
    omitted: list[tuple[int, str]] = []
    for record in read_records(path, _is_record, limit=MAX_FILE_BYTES):
        problems: list[str] = []
        try:
            if record.problem:
                raise _BadRecord(record.problem)
            scripts.append(_script(record.value, problems))
            omitted += ((record.line, problem) for problem in problems)
        except _BadRecord as problem:
            error = InvalidRequest(f"{path}, line {record.line}: {problem}.")
            if on_bad is None:
                raise error from None
            on_bad(error)
    if not scripts:
        raise InvalidRequest(f"{path} holds no conversations.")
    if omitted:
        logger.warning(
            "%s has tools or replies that cannot be read, which are left out (%d in all). Line %d: %.200r",
            path,
            len(omitted),
            *omitted[0],
        )
    return scripts


def _field(record: Any, names: tuple[str, ...]) -> Any:
    """Returns the value of the first of `names` that `record` has, in any case of letters."""
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _listed(record: Any) -> Any:
    if isinstance(record, list):
        return record
    return _field(_field(record, ("body",)) or record, _LISTS)  # A batch file's requests have a body.


def _is_record(value: Any) -> bool:
    """Returns whether `value` is one conversation. A collection of them may go by the same keys."""
    items = _listed(value)
    if not isinstance(items, list) or not items:
        return False
    first = items[0]
    return _field(first, _SPEAKERS) is not None or (isinstance(first, str) and isinstance(value, dict))


def _script(record: Any, problems: list[str]) -> Script:
    """Makes a script of a record. Its replies are dropped, as the model writes its own, but end the turns.

    Calls stay if results follow them. `problems` gets the reason for tools or replies that are left out.
    """
    items = _listed(record)
    if not isinstance(items, list):
        raise _BadRecord(
            'it needs a list under "messages" (OpenAI), "conversations" (ShareGPT) or "turns" (MT-Bench)'
        )
    system = _field(record, ("system", "system_prompt"))
    opening = _messages({"role": "system", "content": system}, 0, problems) if system else []
    turns: list[list[Said]] = []
    waiting: list[Said] = []
    replies: list[Said] = []
    said = [(item, each) for n, item in enumerate(items, 1) for each in _messages(item, n, problems)]
    for item, message in said:
        waiting += _calling(replies) if message["role"] == "tool" else []
        replies = [*replies, message] if message["role"] == "assistant" else []
        if not turns and not waiting and message["role"] in ("system", "assistant"):
            opening.append({"role": message["role"], "content": message["content"]})
        elif message["role"] != "assistant":
            waiting.append(message)
        if (isinstance(item, str) or message["role"] == "assistant") and _asks(waiting):
            turns.append(waiting)
            waiting = []
    if _asks(waiting):
        turns.append(waiting)
    if not turns:
        raise _BadRecord("the conversation has no message from a user")
    return Script(turns, opening, _tools(record, problems))


def _tools(record: Any, problems: list[str]) -> list[dict[str, Any]]:
    given = _field(_field(record, ("body",)) or record, ("tools", "functions"))
    try:
        # Data sets often keep JSON in a string, so that every record has the same columns.
        given = json.loads(given.strip() or "null") if isinstance(given, str) else given
        return Options().merge({"tools": given or None}).tools or []
    except (ValueError, RecursionError) as error:
        problems.append(str(error))
        return []


def _calling(replies: list[Said]) -> list[Said]:
    """Joins the calls of consecutive recorded replies into one message, if they make any."""
    calling = [reply for reply in replies if "tool_calls" in reply]
    calls = [call for reply in calling for call in reply["tool_calls"]]
    text = "".join(reply["content"] for reply in calling)
    return [{"role": "assistant", "content": text, "tool_calls": calls}] if calls else []


def _asks(messages: list[Said]) -> bool:
    return any(message["role"] != "system" for message in messages)


def _messages(item: Any, number: int, problems: list[str]) -> list[Said]:
    """Cleans a recorded message, which may hold several. A reply that cannot be read still ends its turn."""
    try:
        return clean_messages([item], recorded=True)
    except InvalidRequest as error:
        cause = str(error).replace("Message 0", f"message {number}").removesuffix(".")
    with contextlib.suppress(InvalidRequest):
        emptied = clean_messages([{"role": _field(item, _SPEAKERS), "content": ""}], recorded=True)
        if emptied[0]["role"] == "assistant":
            problems.append(cause)
            return emptied
    raise _BadRecord(cause)
