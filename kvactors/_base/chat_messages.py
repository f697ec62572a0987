"""Chat messages, from the shapes in which clients give them to the one that chat templates take."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import date, time
from enum import Enum
from itertools import islice
from numbers import Number
from types import SimpleNamespace
from typing import Any

from kvactors._base.validation import MAX_VALUES, checked
from kvactors.errors import InvalidRequest

RAW = "raw"
"""The role of ids that stand outside any message."""
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_MEDIA = ("image", "audio", "video", "file", "document")
_BOOKKEEPING = ("id", "type", "status", "annotations", "parsed", "cache_control", "provider_specific_fields")
"""What APIs note beside a message. None of it is meant for a model."""


def clean_messages(messages: Any) -> list[dict[str, Any]]:
    """A private copy, in which content is one string and a call's arguments are a dict."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidRequest(
            f"Invalid messages: expected a list such as [{{'role': 'user', 'content': 'Hi'}}], "
            f"not a {type(messages).__name__}."
        )
    cleaned: list[dict[str, Any]] = []
    for index, given in enumerate(checked(messages, list[Any], "messages", _as_data)):
        try:
            message = _message(given)
        except InvalidRequest as error:
            raise InvalidRequest(f"Message {index} {error}") from None
        # The Responses API has an item for each of a reply's calls.
        if _kind(given) == "function_call" and cleaned and cleaned[-1]["role"] == "assistant":
            cleaned[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            cleaned.append(message)
    return cleaned


def _as_data(value: Any) -> Any:
    """One step towards plain data, from an SDK's object or from whatever a tool returns."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # Their own order differs from run to run.
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        for method in ("model_dump", "to_dict"):
            if hasattr(value, method):
                return getattr(value, method)()
        if isinstance(value, Iterable):
            return list(islice(value, MAX_VALUES + 1))
    if isinstance(value, Number) or any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is neither data nor text")


def _message(given: Any) -> dict[str, Any]:
    if isinstance(given, list) and len(given) == 2 and isinstance(given[0], str):
        given = {"role": given[0], "content": given[1]}
    elif _kind(given) == "function_call":
        given = {"role": "assistant", "tool_calls": [given | {"id": given.get("call_id"), "type": None}]}
    elif _kind(given) == "function_call_output":
        given = {"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id")}
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise InvalidRequest(f"must be a dict with a role and content, not {given!r:.80}.")
    fields = {k: v for k, v in given.items() if v not in (None, [], {}) and k not in _BOOKKEEPING}
    role, content = fields.pop("role", None), given.get("content")
    fields.pop("content", None)
    if not isinstance(role, str) or not role.isidentifier() or role == RAW:
        raise InvalidRequest(f"needs a role such as 'user' or 'assistant', not {role!r:.80}.")
    role = _ROLES.get(role.lower(), role)
    for key in ("images", "audio"):
        if key in fields:
            raise _no_media(key)
    for key in ("name", "tool_call_id", "refusal", "reasoning_content", "reasoning", "thinking"):
        if not isinstance(fields.get(key, ""), str):
            raise InvalidRequest(f"has a {key} that is not text.")
    if role == "assistant":
        return {"role": role, **_reply(content, fields)}
    if "tool_calls" in fields:
        raise InvalidRequest(f"has tool_calls, so its role must be 'assistant', not {role!r}.")
    if role == "tool" and "content" in given and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    return {"role": role, "content": _text(content), **fields}


def _reply(content: Any, fields: dict[str, Any]) -> dict[str, Any]:
    thoughts = [fields.pop(key, "") for key in ("reasoning_content", "reasoning", "thinking")]
    if isinstance(content, list):
        thoughts += [_text(part.get("thinking")) for part in content if _kind(part) == "thinking"]
        content = [part for part in content if _kind(part) != "thinking"]
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise InvalidRequest("has tool_calls that are not a list.")
    if "function_call" in fields:
        calls.append(fields.pop("function_call"))
    # Some servers give the same reasoning under two names.
    parts = {"reasoning_content": "".join(dict.fromkeys(thoughts)), "tool_calls": list(map(_call, calls))}
    parts = {key: part for key, part in parts.items() if part}
    refusal = fields.pop("refusal", "")
    text = "" if content is None and (parts or refusal) else _text(content)
    return {"content": text + refusal, **parts, **fields}


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise InvalidRequest(f"has a tool call that names no function: {given!r:.80}.")
    arguments = next((function[key] for key in ("arguments", "parameters", "args") if key in function), None)
    if isinstance(arguments, str):
        try:
            arguments = checked(json.loads(arguments.strip() or "{}"), object, "arguments", _as_data)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"calls {name:.80} with arguments that are not JSON: {error}") from None
    if not isinstance(arguments, dict | None):
        raise InvalidRequest(f"calls {name:.80} with arguments that are not an object: {arguments!r:.80}.")
    if not isinstance(given.get("id"), str | None):
        raise InvalidRequest(f"calls {name:.80} with an id that is not text.")
    named = {"id": given["id"]} if given.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"needs content that is text, or a list of text parts, not {content!r:.80}.")
    texts = []
    for part in content:
        if any(medium in _kind(part) for medium in _MEDIA):
            raise _no_media(_kind(part))
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InvalidRequest(f"has a part of its content that is not text: {part!r:.80}.")
        texts.append(text)
    return "".join(texts)


def _are_parts(result: Any) -> bool:
    """Whether a tool's result is content in parts, and not a list that the tool returned."""

    def is_part(item: Any) -> bool:
        kind = _kind(item)
        if kind in ("text", "input_text", "output_text"):
            return "text" in item and item.keys() <= {"text", "meta", *_BOOKKEEPING}
        return kind in ("image_url", "input_image", "input_audio", "input_file") or (
            kind in _MEDIA and not item.keys().isdisjoint(("data", "source", kind))
        )

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def _kind(item: Any) -> str:
    return str(item.get("type") or "") if isinstance(item, dict) else ""


def _no_media(what: str) -> InvalidRequest:
    return InvalidRequest(f"has {what!r:.80} content, and kvactors' models read only text.")


def calls_of(message: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Its tool calls. An old snapshot may hold them in any shape, which is then left to the template."""
    calls = message.get("tool_calls") if message else None
    if not isinstance(calls, list):
        return []
    for call in calls:
        match call:
            case {"function": {"name": str(), "arguments": _}}:
                continue
        return []
    return calls
