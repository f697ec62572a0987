"""The ways in which models write tool calls, and how the text after a call's opening marker is read."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import Any, NamedTuple

from kvactors._base.validation import checked
from kvactors.errors import InvalidRequest
from kvactors.schemas.queries import Schema, branches, json_types, resolved, takes_text

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by its name."""

_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s,;]*")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_NAMED = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[CALL_ID\]([^\[]*))?\[ARGS\]\s*")
_FUNCTION, _FUNCTION_END = re.compile(r"\s*<function=([^<>\n]+)>"), re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>(.*?)</parameter>", re.DOTALL)
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


class WrittenCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: Any
    """The one that the model wrote, if any."""
    start: int
    end: int


class CallForm(NamedTuple):
    opener: str
    """The marker after which `read` starts."""
    read: Callable[[str, Tools], list[WrittenCall]]
    """The calls at the start of a text. Raises ValueError if there are none."""
    layout: str
    """One call as the template writes it, with $name, $arguments and perhaps $id."""
    closer: str = ""
    separator: str | None = None
    """Between calls. None if the template takes one call for each message."""
    brackets: tuple[str, str] = ("", "")
    """Around all of a message's calls."""
    xml: bool = False
    """Whether each argument is an element, where others have one JSON object."""
    bare: bool = False
    """Whether a reply that starts with a JSON object is a call even without the opener."""
    after_content: str = ""
    """What a call needs before it, once the reply has content."""

    def inside_value(self, text: str) -> bool:
        """Whether `text` ends within an argument, where a marker is only text."""
        if self.xml:
            return text.rfind("<parameter=") > text.rfind("</parameter>")
        return '"' in _STRING.sub("", text)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """The text of a message's `tool_calls`, in a form that has JSON arguments."""
        written = (
            Template(self.layout).substitute(
                id=call.get("id"),
                name=call["function"]["name"],
                arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False),
            )
            for call in calls
        )
        return (self.separator or "").join(written).join(self.brackets)


def _read_objects(text: str, tools: Tools) -> list[WrittenCall]:
    """Objects that each have a name and arguments, in a JSON list or one after another."""
    at = _skip(_SPACE, text, 0)
    listed = text.startswith("[", at)
    at, calls = _skip(_SPACE, text, at + listed), []
    while text.startswith("{", at):
        try:
            call, end = _decoder.raw_decode(text, at)
            if not isinstance(name := call.get("name"), str) or not name:
                raise ValueError("The call has no name.")
            arguments = _arguments(call.get("arguments", call.get("parameters")))
        except ValueError:
            break
        calls.append(WrittenCall(checked(name, str, "name"), arguments, call.get("id"), at, end))
        at = _skip(_SEPARATOR, text, end)
    if not calls or (listed and not text.startswith("]", at)):
        raise ValueError("These are no calls.")
    return [*calls[:-1], calls[-1]._replace(end=at + 1)] if listed else calls


def _read_known_objects(text: str, tools: Tools) -> list[WrittenCall]:
    """With no marker to go by, an answer in JSON differs from a call only in what it names."""
    calls = _read_objects(text, tools)
    if not all(call.name in tools for call in calls) or not re.search('"(parameters|arguments)"', text):
        raise ValueError("It names no tool, or no arguments.")
    return calls


def _read_named(text: str, tools: Tools) -> list[WrittenCall]:
    if (match := _NAMED.match(text)) is None:
        return _read_objects(text, tools)  # Mistral's newer models still write their older form at times.
    arguments, end = _decoder.raw_decode(text, match.end())
    return [WrittenCall(match[1], _arguments(arguments), match[2], 0, end)]


def _read_addressed(text: str, tools: Tools) -> list[WrittenCall]:
    """A header that names a recipient, and then the arguments."""
    header, _, body = text.partition("<|message|>")
    if (name := recipient(header)) is None:
        raise ValueError("The message has no recipient.")
    return [
        WrittenCall(name.removeprefix("functions."), _arguments(_decoder.decode(body)), None, 0, len(text))
    ]


def recipient(header: str) -> str | None:
    """Whom a gpt-oss message is for, unless that is the user."""
    match = re.search(r"\bto=([^\s<]+)", header)
    return match[1] if match else None


def _read_elements(text: str, tools: Tools) -> list[WrittenCall]:
    at, calls = 0, []
    while function := _FUNCTION.match(text, at):
        name, at, arguments = function[1].strip(), function.end(), {}
        schema = tools.get(name, {})
        properties = resolved(schema, schema).get("properties")
        while parameter := _PARAMETER.match(text, at):
            key, value, at = parameter[1], parameter[2].removeprefix("\n").removesuffix("\n"), parameter.end()
            own = properties.get(key, {}) if isinstance(properties, dict) else {}
            arguments[key] = _typed(value, branches(own, schema))
        if (end := _FUNCTION_END.match(text, at)) is None:
            raise ValueError("The function is not closed.")
        calls.append(WrittenCall(name, _arguments(arguments), None, function.start(), at := end.end()))
    if not calls:
        raise ValueError("These are no calls.")
    return calls


def _typed(text: str, schemas: list[Schema]) -> Any:
    """An element's text as the value that its schema asks for. Text that is no such value stays text."""
    if any(text in schema.get("enum", [schema.get("const")]) for schema in schemas):
        return text
    try:
        value = _decoder.decode(_PYTHON_LITERALS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str) and takes_text(schemas):
        return text  # Its quotes are its own.
    return value if any(type(value) in json_types(schema) for schema in schemas) else text


def _arguments(value: Any) -> dict[str, Any]:
    """Checked as a user's would be, since they enter the history. Some models write them as a JSON string."""
    if isinstance(value, str):
        value = _decoder.decode(value or "{}")
    try:
        return checked({} if value is None else value, dict[str, Any], "arguments")
    except InvalidRequest as error:
        raise ValueError(error) from None


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _float(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _int(text: str) -> int | float:
    """A snapshot holds integers of 64 bits at most."""
    return int(text) if len(text) <= 20 and -(2**63) <= int(text) < 2**64 else _float(text)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


# Not strict, as models put real line breaks in strings.
_decoder = json.JSONDecoder(parse_int=_int, parse_float=_float, parse_constant=_refuse, strict=False)
_OBJECT = '{"name": "$name", "arguments": $arguments}'

HERMES = CallForm("<tool_call>", _read_objects, f"<tool_call>\n{_OBJECT}\n</tool_call>", "</tool_call>", "\n")
QWEN_XML = HERMES._replace(
    read=_read_elements, layout="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>", xml=True
)
GRANITE_3 = CallForm(
    "<|tool_call|>", _read_objects, _OBJECT, separator=", ", brackets=("<|tool_call|>[", "]")
)
LLAMA_3 = CallForm(
    "<|python_tag|>",
    _read_known_objects,
    '{"name": "$name", "parameters": $arguments}',
    bare=True,
    after_content="<|python_tag|>",
)
MISTRAL_LIST = CallForm(
    "[TOOL_CALLS]",
    _read_objects,
    '{"name": "$name", "arguments": $arguments, "id": "$id"}',
    separator=", ",
    brackets=("[TOOL_CALLS][", "]"),
)
MISTRAL = CallForm("[TOOL_CALLS]", _read_named, "[TOOL_CALLS]$name[ARGS]$arguments", separator="")
MISTRAL_WITH_IDS = MISTRAL._replace(layout="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments")
HARMONY = CallForm(
    "to=",
    _read_addressed,
    " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    after_content="<|end|><|start|>assistant",
)
