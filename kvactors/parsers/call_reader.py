"""Reads tool calls in any of the `call_forms`, and writes their arguments out as JSON while they arrive.

A slip is read where it leaves one meaning. Any other raises Malformed, so a call is the one that was meant,
or none.
"""

import contextlib
import json
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvactors._base.validation import checked
from kvactors.errors import InvalidRequest
from kvactors.parsers.call_forms import ARG_TAGS, MISTRAL_LIST, PARAMETERS, CallForm, Elements, Tools
from kvactors.parsers.cursor import FLAGS, Cursor, Malformed, Parsing
from kvactors.parsers.literals import as_json, copy_members, copy_value, parse_value, read_key, read_value
from kvactors.schemas.queries import Schema, branches, json_types, resolved, takes_text
from kvactors.schemas.simplify import simplified

FUNCTION, _FUNCTION_END = "<function=", "</function>"
_NAME = re.compile(rf"""[^\s<>\[\]{{}}(),"'{FLAGS}]{{1,256}}""")
_KEY = re.compile(rf"[^<>\n{FLAGS}]{{1,256}}")
_LINE_BREAK = re.compile("\r?\n")
_QUOTES = "\"'"
_LAST_TAG = re.compile(r"</([\w.-]+)>?\s*\Z")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_WRAPPERS = {"```json": "```", "```": "```", "<tools>": "</tools>", "<function_call>": "</function_call>"}
"""What models put around a call in JSON, besides or instead of their own markers."""


@dataclass
class WrittenCall:
    name: str
    written_id: Any
    start: int
    body: int
    """Where its arguments begin in the text."""
    pieces: list[str] = field(default_factory=lambda: ["{"])
    """Its arguments as JSON text. The last brace comes once the call is known to be whole."""
    arguments: dict[str, Any] | None = None
    """None until the call is known to be whole."""
    end: int = 0
    id: str | None = None
    """The id under which the parser has announced the call."""
    given: int = 0
    """How many of `pieces` the parser has passed on."""


class CallReader:
    """Reads the calls that begin at `start`. They gather in `calls`, where the last may be unfinished."""

    def __init__(self, cursor: Cursor, form: CallForm, tools: Tools, start: int) -> None:
        self._cursor, self._form, self._tools, self._start = cursor, form, tools, start
        self.calls: deque[WrittenCall] = deque()
        self._marked = True
        """Whether an opener says that this is a call. If not, it must name a tool and give it arguments."""
        cursor.at, cursor.python = start, form.syntax == "python"

    def read(self) -> Parsing[None]:
        """Reads up to and past the form's closer, which may be missing before the next call or the end."""
        cursor, form = self._cursor, self._form
        self._marked = bool((yield from cursor.take(form.opener))) and not form.bare
        wrapper = yield from cursor.take(*_WRAPPERS)
        first = yield from cursor.sees("{", "[", FUNCTION)
        if first == FUNCTION:
            yield from self._each(self._function, FUNCTION)
        elif first:
            yield from self._each(self._item, "{")
        elif not self._marked:
            raise Malformed
        else:
            yield from self._named()
        if wrapper:
            yield from cursor.take(_WRAPPERS[wrapper])
        closed = not form.closer or (yield from cursor.take(form.closer))
        if self._marked and not closed and not (yield from cursor.comes(form.opener)):
            raise Malformed
        self._confirm()

    def read_addressed(self, name: str, body: int, closer: str) -> Parsing[None]:
        """Reads the arguments at `body` of a gpt-oss message, whose header has named the tool."""
        self._cursor.at = body
        yield from self._arguments(name, None)
        following, found = yield from self._cursor.peek(self._cursor.at, closer)
        if not found and following < len(self._cursor.text):
            raise Malformed
        self._confirm()

    def _each(self, read_one: Callable[[], Parsing[None]], beginning: str) -> Parsing[None]:
        """Reads calls in a list, or one after another. It confirms all but the last."""
        cursor = self._cursor
        listed = yield from cursor.take("[")
        while True:
            yield from read_one()
            end = cursor.at
            comma = yield from cursor.take(",", ";")
            if listed and ((yield from cursor.take("]")) or (yield from cursor.comes(self._form.closer))):
                return
            if listed and not comma:
                raise Malformed
            if not listed and not (yield from cursor.sees(beginning)):
                cursor.at = end
                return
            self._confirm()

    def _item(self) -> Parsing[None]:
        """Reads one call as a JSON object, or as LFM2 writes it: `name(key=value)`."""
        cursor = self._cursor
        if (yield from cursor.take("{")):
            return (yield from self._object())
        if self._form.syntax != "python":
            raise Malformed
        name = yield from cursor.word(_NAME)
        yield from cursor.expect("(")
        return (yield from copy_members(cursor, self._begin(name).append, ")", "="))

    def _object(self) -> Parsing[None]:
        """Reads the members of `{"name": ..., "arguments": ...}`, in any order."""
        cursor, members, streamed = self._cursor, dict[str, Any](), False
        braces = 1 + len((yield from cursor.take("{")))  # Qwen2.5's prompt shows the braces doubled.
        while not (yield from cursor.sees("}")):
            key = yield from read_key(cursor)
            if key == "function" and (yield from cursor.take("{")):  # OpenAI's own nesting
                braces += 1
                continue
            is_arguments = key in _ARGUMENT_KEYS
            is_repeated = key in members or (is_arguments and streamed)
            if is_repeated or not (self._marked or is_arguments or key in ("name", "type", "id")):
                raise Malformed
            # Mistral's list has the id after the arguments, and a call cannot be announced without its id.
            if is_arguments and "name" in members and self._form is not MISTRAL_LIST:
                yield from self._arguments(members["name"], members.get("id"))
                streamed = True
            else:
                members[key] = yield from read_value(cursor)
                if key == "name":
                    self._check_name(members[key])
            if not (yield from cursor.take(",")):
                break
        closed = yield from cursor.take("}")
        if not closed and not (streamed and (yield from cursor.comes(self._form.closer))):
            raise Malformed
        for _ in range(braces):  # One brace too many is a common slip.
            yield from cursor.take("}")
        name = members.pop("name", None)
        # A tool may have an `id` or a `type` of its own, and that must not be taken for the call's.
        properties, written_id = _properties(self._tools.get(name, {})), members.get("id")
        if "id" not in properties or self._form is MISTRAL_LIST or str(written_id).startswith("call_"):
            members.pop("id", None)
        if "type" not in properties or members.get("type") == "function":
            members.pop("type", None)
        if not streamed:
            self._write_whole(self._begin(name, written_id), self._given_arguments(name, members))
        elif not members.keys().isdisjoint(properties):
            raise Malformed  # A brace closed the arguments too early.

    def _given_arguments(self, name: str, members: dict[str, Any]) -> Any:
        """Returns the arguments among a call's other `members`. Some models put them beside the name."""
        keys = [key for key in _ARGUMENT_KEYS if key in members]
        beside = members.keys() & _properties(self._tools.get(name, {})).keys()
        if len(keys) == 1 and beside <= {*keys}:
            return members[keys[0]]
        if not self._marked or beside != members.keys():
            raise Malformed
        return members

    def _named(self) -> Parsing[None]:
        """Reads a call that begins with the tool's name, as Mistral, Gemma 4 and GLM write it."""
        cursor, syntax, written_id = self._cursor, self._form.syntax, None
        if syntax in ("json", "xml", "python"):
            return (yield from self._item())
        if syntax == "gemma":
            yield from cursor.take("call:")
        name = yield from cursor.word(_NAME)
        if syntax == "glm" and not (yield from cursor.sees("{")):
            return (yield from self._elements(name, ARG_TAGS))
        if (yield from cursor.take("[CALL_ID]")):
            written_id = yield from cursor.word(_NAME)
        yield from cursor.take("[ARGS]")
        return (yield from self._arguments(name, written_id))

    def _arguments(self, name: str, written_id: Any) -> Parsing[None]:
        pieces = self._begin(name, written_id)
        if (yield from self._cursor.take("{")):
            yield from copy_members(self._cursor, pieces.append)
        else:
            self._write_whole(pieces, (yield from read_value(self._cursor)))

    def _function(self) -> Parsing[None]:
        """Reads `<function=name>`, its elements, and its closer unless the call's own closer comes first."""
        cursor = self._cursor
        yield from cursor.expect(FUNCTION)
        name = yield from cursor.word(_NAME)
        yield from cursor.expect(">")
        yield from self._elements(name, PARAMETERS)
        if not (yield from cursor.take(_FUNCTION_END)) and not (yield from cursor.sees(self._form.closer)):
            raise Malformed

    def _elements(self, name: str, marks: Elements) -> Parsing[None]:
        """Reads the arguments of a call in which each is an element."""
        cursor, write, seen = self._cursor, self._begin(name).append, set[str]()
        root = simplified(self._tools.get(name, {}), relax=True)  # As the grammar has it
        properties = _properties(root)
        while (yield from cursor.take(marks.key_opener)):
            key = (yield from cursor.word(_KEY)).strip(_QUOTES)
            for marker in filter(None, (marks.key_closer, marks.value_opener)):
                yield from cursor.expect(marker)
            if key in seen:
                raise Malformed
            write(f"{', ' * bool(seen)}{as_json(key)}: ")
            seen.add(key)
            yield from self._element(marks, branches(properties.get(key, {}), root), properties)

    def _element(self, marks: Elements, schemas: list[Schema], properties: Schema) -> Parsing[None]:
        """Writes one element's value: as it arrives if the schema tells its type, else once it is whole."""
        cursor, write, is_text = self._cursor, self._current.pieces.append, takes_text(schemas) is not None
        padding = _LINE_BREAK.match((yield from cursor.characters(2))) if marks.padding else None
        cursor.at += padding.end() if padding else 0
        start = written = cursor.at
        if not is_text and (opener := (yield from cursor.sees("[", "{", '"'))):
            if opener != '"' and not any(str in json_types(schema) for schema in schemas):
                yield from copy_value(cursor, write, 2)
                yield from cursor.take(marks.value_closer)
                return
            with contextlib.suppress(Malformed):  # A marker within a JSON string does not end the value.
                yield from read_value(cursor)
            cursor.at = cursor.at if (yield from cursor.sees(marks.value_closer)) else start

        def write_text(end: int) -> None:
            """Text that is no longer than "null" may yet be that, so it waits."""
            nonlocal written
            end = written + len(cursor.text[written:end].rstrip("\r\n"))  # A line break may be padding.
            if is_text and (written > start or len(cursor.text[start:end].strip()) > len("null")):
                write('"' * (written == start) + as_json(cursor.plain(written, end))[1:-1])
                written = end

        end, closed = yield from self._element_end(marks, properties, write_text)
        last_tag = None if closed else _LAST_TAG.search(cursor.plain(start, end))
        if last_tag and (last_tag[1] in properties or last_tag[1].startswith(("param", "arg_"))):
            raise Malformed  # The closer was misspelt, or taken for a quoted one, and is not the value's.
        cursor.at = end + len(marks.value_closer) * closed
        text = cursor.plain(written, end)
        if padding and padding[0] == "\n":  # The model writes no CRLF, so a last CR is the value's own.
            text = text.removesuffix("\n")
        elif marks.padding or not closed:
            text = re.sub(r"\r?\n\Z", "", text)
        write(as_json(text)[1:] if written > start else as_json(_typed(text, schemas)))

    def _element_end(
        self, marks: Elements, properties: Schema, passed: Callable[[int], None]
    ) -> Parsing[tuple[int, bool]]:
        """Returns where a value ends, and whether its closer stands there. Models drop it at times."""
        cursor, form, nested = self._cursor, self._form, 0
        tag = marks.value_closer[2:-1]
        quoted = (f"<{tag}>", f"<{tag} ")  # An XML file may have elements of the same name.
        markers = [marks.value_closer, marks.key_opener, *quoted, FUNCTION, _FUNCTION_END, form.closer]
        markers += [marks.key_closer] * (marks is ARG_TAGS)
        while True:
            end, found = yield from cursor.find(cursor.at, markers, passed)
            cursor.at, starts_line = end + len(found), cursor.text[end - 1] == "\n"
            if found in ("", marks.key_closer) or (found == FUNCTION and starts_line):
                raise Malformed
            if found == marks.value_closer and not nested:
                return end, True
            nested += (found in quoted) - (found == marks.value_closer)
            if found == marks.key_opener:
                if (yield from cursor.word(_KEY)).strip(_QUOTES) in properties or not properties:
                    return end, False
                if starts_line:
                    raise Malformed
            elif found in (_FUNCTION_END, form.closer):
                closer = form.closer * (found == _FUNCTION_END)
                if (yield from cursor.comes(closer, form.opener, FUNCTION)):
                    return end, False

    def _check_name(self, name: Any) -> None:
        is_name = isinstance(name, str) and name and name.isprintable()
        if not is_name or not (self._marked or name in self._tools):
            raise Malformed

    def _begin(self, name: Any, written_id: Any = None) -> list[str]:
        """Starts a call, and returns the list to which its arguments are written."""
        self._check_name(name)
        self._current = WrittenCall(name, written_id, self._start, self._cursor.at)
        self.calls.append(self._current)
        return self._current.pieces

    def _write_whole(self, pieces: list[str], arguments: Any) -> None:
        """Some models write the arguments as a JSON string, or as null."""
        arguments = parse_value(arguments or "{}") if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict | None):
            raise Malformed
        pieces.append(as_json(_checked(arguments or {}))[1:-1])

    def _confirm(self) -> None:
        """Ends the current call at the cursor."""
        call = self._current
        call.arguments = _checked(json.loads("".join(call.pieces) + "}"))
        call.pieces.append("}")
        call.end = self._start = self._cursor.at


def _checked(arguments: Any) -> dict[str, Any]:
    """Arguments enter the history, so they have the limits of a user's."""
    try:
        return checked(arguments, dict[str, Any], "arguments")
    except InvalidRequest:
        raise Malformed from None


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := resolved(schema, schema).get("properties"), dict) else {}


def _typed(text: str, schemas: list[Schema]) -> Any:
    """Returns an element's text as the value that its schema asks for. Any other text stays text."""
    if any(text in schema.get("enum", [schema.get("const")]) for schema in schemas):
        return text
    try:
        value = parse_value(text)
    except Malformed:
        return text
    if isinstance(value, str) and (takes_text(schemas) or not text.lstrip().startswith('"')):
        return text  # Its quotes are its own.
    return value if any(type(value) in json_types(schema) for schema in schemas) else text
