"""Reads a value as a model writes it, and writes it out as strict JSON while it arrives.

One reader takes JSON, Python's literals and Gemma 4's notation, as models mix them: any of their quotes, keys
without quotes, line breaks within strings, and a comma after the last item.
"""

import codecs
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from kvactors._base.validation import MAX_DEPTH
from kvactors.parsers.cursor import FLAGS, Cursor, Malformed, Parsing

Write = Callable[[str], object]
GEMMA_QUOTE = '<|"|>'
"""Gemma 4's quotation mark. A string between two of them has no escapes."""
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_BARE_KEY = re.compile(rf"""[^:=,{{}}\[\]()<"'\n{FLAGS}]{{1,256}}""")
_SCALAR = re.compile(r"[\w.+-]{1,400}")
_JSON_ESCAPE = re.compile(r"""["'\\/bfnrt]|u[0-9a-fA-F]{4}""")
# Python also has \a, \v and \1 to \7, but a model that writes those means a path or a back-reference.
_PYTHON_ESCAPE = re.compile(r"x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|0[0-7]{0,2}")
_ESCAPE_LENGTHS = {"u": 5, "x": 3, "U": 9, "0": 3}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_value(text: str) -> Any:
    """Returns the one value that a complete `text` holds. Raises Malformed."""
    cursor = Cursor(text, final=True)
    try:
        next(read_value(cursor))
    except StopIteration as done:
        if not text[cursor.at :].strip():
            return done.value
    raise Malformed


def read_value(cursor: Cursor) -> Parsing[Any]:
    pieces: list[str] = []
    yield from copy_value(cursor, pieces.append)
    return json.loads("".join(pieces))


def read_key(cursor: Cursor, separator: str = ":") -> Parsing[str]:
    """Returns a member's key, and moves past the `separator` after it."""
    quoted = yield from cursor.sees(*_QUOTES)
    key: str = yield from read_value(cursor) if quoted else cursor.word(_BARE_KEY)
    yield from cursor.expect(separator)
    return key


def copy_members(
    cursor: Cursor, write: Write, closer: str = "}", separator: str | None = ":", depth: int = 1
) -> Parsing[None]:
    """Writes the members of an object whose opening bracket has been read, and moves past its `closer`.

    Without a `separator` they are the items of an array. It writes neither bracket.
    """
    comma = ""
    while not (yield from cursor.take(closer)):
        write(comma if separator is None else f"{comma}{as_json((yield from read_key(cursor, separator)))}: ")
        yield from copy_value(cursor, write, depth + 1)
        if not (yield from cursor.take(",")):
            return (yield from cursor.expect(closer))
        comma = ", "
    return None


def copy_value(cursor: Cursor, write: Write, depth: int = 1) -> Parsing[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    opener = yield from cursor.take("{", "[", *_QUOTES)
    if opener in ("{", "["):
        closer, separator = ("}", ":") if opener == "{" else ("]", None)
        write(opener)
        yield from copy_members(cursor, write, closer, separator, depth)
        write(closer)
    elif opener:
        write('"')
        yield from _copy_string(cursor, write, opener)
        write('"')
    else:
        write(_scalar((yield from cursor.word(_SCALAR))))


def _copy_string(cursor: Cursor, write: Write, quote: str) -> Parsing[None]:
    def copy(end: int) -> None:
        write(as_json(cursor.plain(cursor.at, end))[1:-1])
        cursor.at = end

    has_stray_backslash = has_control_escape = False
    while True:
        end, found = yield from cursor.find(cursor.at, [quote, "\\" * (quote != GEMMA_QUOTE)], copy)
        copy(end)
        cursor.at += len(found)
        # In "C:\new\dir", no rule tells which backslashes the model meant as escapes.
        if not found or (has_stray_backslash and has_control_escape):
            raise Malformed
        if found == quote:
            return
        following = yield from cursor.characters(_ESCAPE_LENGTHS.get((yield from cursor.characters(1)), 1))
        if escape := _JSON_ESCAPE.match(following):
            has_control_escape |= escape[0] in "bfnrt"
            write("'" if escape[0] == "'" else "\\" + escape[0])
            cursor.at += escape.end()
        elif (cursor.python or quote != '"') and (escape := _PYTHON_ESCAPE.match(following)):
            has_control_escape = True
            write(json.dumps(codecs.decode("\\" + escape[0], "unicode_escape"))[1:-1])
            cursor.at += escape.end()
        else:
            has_stray_backslash = True
            write("\\\\")


def _scalar(word: str) -> str:
    """Returns a constant or a number as JSON. A snapshot holds only integers of 64 bits and finite floats."""
    if (constant := _CONSTANTS.get(word, word)) in _CONSTANTS.values():
        return constant
    if not _NUMBER.fullmatch(word):
        raise Malformed
    if word.lstrip("-").isdigit() and -(2**63) <= int(word) < 2**64:
        return word
    return repr(max(-sys.float_info.max, min(float(word), sys.float_info.max)))
