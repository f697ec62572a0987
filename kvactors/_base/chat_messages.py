"""The one reader of chat messages: from the shapes that clients and data sets use to the templates' shape."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import date, time
from enum import Enum
from itertools import islice
from numbers import Number
from types import SimpleNamespace
from typing import Any

from kvactors._base.notices import log_once
from kvactors._base.validation import MAX_VALUES, checked
from kvactors.errors import InvalidRequest

Fields = dict[str, Any]

RAW = "raw"
"""The role of ids that stand outside any message."""
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool", "human": "user", "ai": "assistant"}
_RECORDED_ROLES = (
    _ROLES
    | {"prompter": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant")
    | dict.fromkeys(("observation", "function_response", "ipython"), "tool")
)
"""The roles of data sets. In any other message, "bard" may well be a character."""
_MEDIA = ("image", "audio", "video", "file", "document")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_BOOKKEEPING = {
    *("id", "type", "status", "phase", "annotations", "citations", "parsed", "cache_control"),
    *("provider_specific_fields", "additional_kwargs", "response_metadata", "usage_metadata"),
}
"""What APIs note beside a message. None of it is meant for a model."""
_CALL_ITEMS = ("function_call", "custom_tool_call")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")


def clean_messages(messages: Any, *, recorded: bool = False) -> list[Fields]:
    """Returns a private copy, in which content is one string and a call's arguments are a dict.

    Takes Chat Completions messages, Responses items, Anthropic's blocks and `Reply` objects. With
    `recorded`, it also takes the spellings of data sets, and leaves out their images and unknown keys.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidRequest(
            f"Invalid messages: expected a list such as [{{'role': 'user', 'content': 'Hi'}}], "
            f"not a {type(messages).__name__}."
        )
    cleaned: list[Fields] = []
    after_reasoning = False
    for index, given in enumerate(checked(map(_from_reply, messages), list[Any], "messages", _as_data)):
        try:
            read = [_message(each) for each in _unpacked(_from_record(given) if recorded else given)]
        except InvalidRequest as error:
            raise InvalidRequest(f"Message {index} {error}") from None
        for message in read:
            # The Responses API has one item for a reply's reasoning, one for its text and one for each call.
            joins = after_reasoning or _kind(given) in _CALL_ITEMS
            if joins and cleaned and cleaned[-1]["role"] == message["role"] == "assistant":
                _join(cleaned[-1], message)
            else:
                cleaned.append(message)
            after_reasoning = _kind(given) == "reasoning"
    return cleaned


def clean_prompt(prompt: Any) -> list[Fields]:
    """Returns the messages that a one-off reply answers. Text alone is a user's message."""
    if not (messages := clean_messages([("user", prompt)] if isinstance(prompt, str) else prompt)):
        raise InvalidRequest("There are no messages to answer.")
    return messages


def calls_of(message: Mapping[str, Any] | None) -> list[Fields]:
    """Returns the tool calls of a clean message, or of an entry's fields."""
    return (message.get("tool_calls") if message else None) or []


def _from_reply(given: Any) -> Any:
    """A `Reply` is the message that it wrote. Its timings and counts must never reach a prompt."""
    return given.to_message() if hasattr(given, "to_message") else given


def _as_data(value: Any) -> Any:
    """Takes one step towards plain data, from an SDK's object or from whatever a tool returns."""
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
        return sorted(value, key=repr)  # A set's own order differs from run to run.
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


def _from_record(given: Any) -> Any:
    """Respells a message of ShareGPT, OASST, MT-Bench and their kin as a chat message."""
    if not isinstance(given, dict):
        return ["user", given] if isinstance(given, str) else given
    fields = {str(key).lower(): value for key, value in given.items() if value is not None}
    speaker = next((fields[key] for key in ("role", "from", "speaker") if key in fields), None)
    content = next((fields[key] for key in ("content", "value", "text") if key in fields), None)
    if speaker is None:
        raise InvalidRequest('needs a "role" or a "from".')
    if (role := _RECORDED_ROLES.get(spelling := str(speaker).strip().lower())) is None:
        raise InvalidRequest(f"has the unknown role {speaker!r:.40}; use user, assistant, system or tool.")
    if isinstance(content, list):
        content = [part for part in content if not _is_media(part)]
    names = {key: fields[key] for key in ("tool_call_id", "name") if isinstance(fields.get(key), str)}
    if role != "assistant":
        return {"role": role, "content": content, **(names if role == "tool" else {})}
    calls = fields.get("tool_calls") or fields.get("function_call")
    if spelling == "function_call":  # ShareGPT's text is the call.
        calls, content = content, None
    calls = _decoded(calls) or []
    calls = calls if isinstance(calls, list) else [calls]
    return {"role": role, "content": content, "tool_calls": calls, "refusal": fields.get("refusal")}


def _unpacked(given: Any) -> list[Any]:
    """Returns the chat messages that a pair, a Responses item or an Anthropic message stands for."""
    kind = _kind(given)
    if isinstance(given, list) and len(given) == 2 and isinstance(given[0], str):
        return [{"role": given[0], "content": given[1]}]
    if kind in _CALL_ITEMS:
        call = {"arguments": {"input": given["input"]}} if "input" in given else {}
        return [{"role": "assistant", "tool_calls": [given | call | {"id": given.get("call_id")}]}]
    if kind in _RESULT_ITEMS:
        return [{"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id")}]
    if kind == "reasoning":
        thought = _text(given.get("content") or given.get("summary") or "")
        return [{"role": "assistant", "reasoning_content": thought}] if thought else []
    if kind.endswith(("_call", "_call_output", "_tools")) and "role" not in given:
        log_once(f"Items of the type {kind!r:.80} are left out, as kvactors has no such tool.")
        return []
    if not isinstance(given, dict) or not isinstance(blocks := given.get("content"), list):
        return [given]
    results, others = _partition(blocks, "tool_result")
    if not results or given.get("role") != "user":
        return [given]
    return [*map(_block_result, results), *([given | {"content": others}] if others else [])]


def _block_result(block: Fields) -> Fields:
    text = ("Error: " if block.get("is_error") else "") + _result_text(block.get("content") or "")
    return {"role": "tool", "content": text, "tool_call_id": block.get("tool_use_id")}


def _message(given: Any) -> Fields:
    """Returns the clean form of one chat message."""
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise InvalidRequest(f"must be a dict with a role and content, not {given!r:.80}.")
    fields = {k: v for k, v in given.items() if v not in (None, [], {}) and k not in _BOOKKEEPING}
    # LangChain's messages have a type in place of a role.
    role, content = fields.pop("role", _ROLES.get(_kind(given))), given.get("content")
    fields.pop("content", None)
    if not isinstance(role, str) or not role.isidentifier() or role == RAW:
        raise InvalidRequest(f"needs a role such as 'user' or 'assistant', not {role!r:.80}.")
    role = _ROLES.get(role.lower(), role)
    for key in ("images", "audio"):
        if key in fields:
            raise _no_media(key)
    for key in ("name", "tool_call_id", "refusal", *_REASONING):
        if not isinstance(fields.get(key, ""), str):
            raise InvalidRequest(f"has a {key} that is not text.")
    if role == "assistant":
        return {"role": role, **_reply(content, fields)}
    if "tool_calls" in fields:
        raise InvalidRequest(f"has tool_calls, so its role must be 'assistant', not {role!r}.")
    text = _result_text(content) if role == "tool" and "content" in given else _text(content)
    return {"role": role, "content": text, **fields}


def _reply(content: Any, fields: Fields) -> Fields:
    """Returns an assistant's message, with its reasoning and calls gathered from every API's places."""
    thoughts, calls = [fields.pop(key, "") for key in _REASONING], fields.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise InvalidRequest("has tool_calls that are not a list.")
    if isinstance(content, list):
        thinking, content = _partition(content, "thinking", "redacted_thinking")
        uses, content = _partition(content, "tool_use")
        # The tools that Anthropic ran itself are left out, like OpenAI's built-in ones.
        content = [part for part in content if not _kind(part).endswith(("_tool_use", "_tool_result"))]
        thoughts += [_text(block.get("thinking", "")) for block in thinking]
        calls = calls or uses  # LangChain gives the same calls in both places.
    if "function_call" in fields:
        calls.append(fields.pop("function_call"))
    # Some servers give the same reasoning under two names.
    reasoning = "\n".join(filter(None, dict.fromkeys(thoughts)))
    parts = {"reasoning_content": reasoning, "tool_calls": list(map(_call, calls))}
    refusal = fields.pop("refusal", "")
    text = "" if content is None else _text(content)
    return {"content": text + refusal, **{key: part for key, part in parts.items() if part}, **fields}


def _join(reply: Fields, more: Fields) -> None:
    """Adds the text, reasoning and calls of `more` to `reply`."""
    for key, value in more.items():
        if key == "tool_calls":
            reply.setdefault(key, []).extend(value)
        elif key in ("content", "reasoning_content"):
            reply[key] = "\n".join(filter(None, [reply.get(key), value]))
        else:
            reply[key] = value


def _call(given: Any) -> Fields:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise InvalidRequest(f"has a tool call that names no function: {given!r:.80}.")
    if not isinstance(given.get("id"), str | None):
        raise InvalidRequest(f"calls {name:.80} with an id that is not text.")
    written = next((function[k] for k in ("arguments", "parameters", "args", "input") if k in function), None)
    arguments = _decoded(_decoded(written))  # Some clients encode arguments twice.
    if not isinstance(arguments, dict | None):
        # A client resends a call that was cut off with every later request, so it cannot be refused.
        arguments = {"invalid_json": written if isinstance(written, str) else json.dumps(written)}
    named = {"id": given["id"]} if given.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _decoded(value: Any) -> Any:
    """Returns the data that `value` holds as JSON text, or else `value`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return checked(json.loads(value.strip() or "null", strict=False), object, "JSON", _as_data)
    return value


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"needs content that is text, or a list of text parts, not {content!r:.80}.")
    texts = []
    for part in content:
        if _is_media(part):
            raise _no_media(_kind(part))
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise InvalidRequest(f"has a part of its content that is not text: {part!r:.80}.")
        texts.append(text)
    return "\n".join(filter(None, texts))


def _result_text(result: Any) -> str:
    """A tool's result is text, content in parts, or else data that the model gets as JSON."""

    def is_part(item: Any) -> bool:
        kind = _kind(item)
        if kind in ("text", "input_text", "output_text"):
            return "text" in item and item.keys() <= {"text", "meta", *_BOOKKEEPING}
        return kind in ("image_url", "input_image", "input_audio", "input_file") or (
            kind in _MEDIA and not item.keys().isdisjoint(("data", "source", kind))
        )

    if isinstance(result, str):
        return result
    if isinstance(result, list) and any(map(is_part, result)):
        return _text([part if is_part(part) else json.dumps(part, ensure_ascii=False) for part in result])
    return json.dumps(result, ensure_ascii=False)


def _partition(parts: list[Any], *kinds: str) -> tuple[list[Any], list[Any]]:
    """Returns the parts that have one of those types, and the others."""
    return [p for p in parts if _kind(p) in kinds], [p for p in parts if _kind(p) not in kinds]


def _kind(item: Any) -> str:
    return str(item.get("type") or "") if isinstance(item, dict) else ""


def _is_media(part: Any) -> bool:
    return any(medium in _kind(part) for medium in _MEDIA)


def _no_media(what: str) -> InvalidRequest:
    return InvalidRequest(f"has {what!r:.80} content, and kvactors' models read only text.")
