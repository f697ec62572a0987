"""Scripts from ShareGPT, OpenAI-messages and MT-Bench records."""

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
"""Every script is held in memory."""
_LISTS = ("messages", "conversations", "conversation", "turns")
_SPEAKERS = ("role", "from", "speaker")
_TEXTS = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALLS = ("tool_calls", "function_call", "refusal")
_SPELLINGS = {
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"),
    "system": ("system", "developer"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


class _BadRecord(Exception):
    pass


def read_scripts(
    path: str | os.PathLike[str], *, on_bad: Callable[[InvalidRequest], object] | None = None
) -> list[Script]:
    """One script for each conversation in the file. A bad record is raised, or else given to `on_bad`."""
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
            "%s has tools or calls that cannot be read, which are left out (%d in all). Line %d: %.200r",
            path,
            len(omitted),
            *omitted[0],
        )
    return scripts


def _field(record: Any, names: tuple[str, ...]) -> Any:
    """The first of `names` that `record` has a value for, in any case of letters."""
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _listed(record: Any) -> Any:
    if isinstance(record, list):
        return record
    return _field(_field(record, ("body",)) or record, _LISTS)  # A batch file's requests have a body.


def _is_record(value: Any) -> bool:
    """As opposed to a collection of records, which may go by the same keys."""
    items = _listed(value)
    if not isinstance(items, list) or not items:
        return False
    first = items[0]
    return _field(first, _SPEAKERS) is not None or (isinstance(first, str) and isinstance(value, dict))


def _script(record: Any, problems: list[str]) -> Script:
    """The recorded replies are dropped, as the model writes its own. They only say where turns end.

    Calls stay if results follow them. `problems` gets the reason for tools or calls that are left out.
    """
    items = _listed(record)
    if not isinstance(items, list):
        raise _BadRecord(
            'it needs a list under "messages" (OpenAI), "conversations" (ShareGPT) or "turns" (MT-Bench)'
        )
    system = _field(record, ("system", "system_prompt"))
    opening = [{"role": "system", "content": _text(system, "the system prompt")}] if system else []
    turns: list[list[Said]] = []
    waiting: list[Said] = []
    calls: list[Any] = []
    for number, item in enumerate(items, 1):
        message = _message(item, f"message {number}")
        if message["role"] == "tool" and (asking := _calling(calls, problems)):
            waiting.append(asking)
        calls = [*calls, item] if message["role"] == "assistant" else []
        if not turns and not waiting and message["role"] in ("system", "assistant"):
            opening.append(message)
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
        return Options().merge({"tools": _parsed(given) or None}).tools or []
    except (ValueError, RecursionError) as error:
        problems.append(str(error))
        return []


def _calling(replies: list[Any], problems: list[str]) -> Said | None:
    """One message with all the calls that consecutive recorded replies make."""
    calls, texts = [], []
    try:
        for reply in replies:
            text = _message(reply, "a reply")["content"]
            if _field(reply, _SPEAKERS).strip().lower() == "function_call":  # ShareGPT's text is the call.
                found, text = _parsed(text), ""
            else:
                found = _parsed(_field(reply, ("tool_calls", "function_call")))
            if found:
                calls += found if isinstance(found, list) else [found]
                texts.append(text)
        said = [{"role": "assistant", "content": "".join(texts), "tool_calls": calls}]
        return clean_messages(said)[0] if calls else None
    except (ValueError, RecursionError) as error:
        problems.append(str(error))
        return None


def _parsed(value: Any) -> Any:
    """Data sets often keep JSON in a string, so that every record has the same columns."""
    return json.loads(value) if isinstance(value, str) and value.strip() else value


def _asks(messages: list[Said]) -> bool:
    return any(message["role"] != "system" for message in messages)


def _message(item: Any, what: str) -> Said:
    if isinstance(item, str):
        return {"role": "user", "content": _text(item, what)}
    speaker = _field(item, _SPEAKERS)
    if speaker is None:
        raise _BadRecord(f'{what} needs a "role" or a "from"')
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise _BadRecord(f"{what} has the unknown role {speaker!r:.40}; use {', '.join(_SPELLINGS)}")
    content = _field(item, _TEXTS)
    if content is None and role == "assistant" and _field(item, _CALLS) is not None:
        content = ""
    if role != "tool":
        return {"role": role, "content": _text(content, what)}
    if isinstance(content, dict | int | float):
        content = json.dumps(content, ensure_ascii=False)
    names = {key: _field(item, (key,)) for key in ("tool_call_id", "name")}
    named = {key: _text(name, what) for key, name in names.items() if name and isinstance(name, str)}
    return {"role": role, "content": _text(content, what), **named}


def _text(content: Any, what: str) -> str:
    """Parts that are not text, such as images, are left out."""
    if isinstance(content, list):
        texts = [part for part in content if _field(part, ("type",)) in (None, *_TEXT_PARTS)]
        parts = [part if isinstance(part, str) else _field(part, _TEXTS) for part in texts]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise _BadRecord(f"{what} needs content that is text, or parts that have text")
    # Scraped chats have emoji that were cut in half, which no tokenizer takes.
    return content.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
