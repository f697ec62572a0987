"""The records of a JSON or JSON Lines file, each with the line that it starts on."""

import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvactors.errors import InvalidRequest

MAX_VALUE_CHARACTERS = 2**30
_WINDOW = 2**16
# Joined files have byte order marks inside, and some Windows tools end a file with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\x1a,]*")
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_REST = object()
_decoder = json.JSONDecoder()


class Record(NamedTuple):
    line: int
    value: Any
    problem: str | None = None
    """Why the line is not JSON."""


def read_records(
    path: Path, is_record: Callable[[Any], bool], *, name: object = None, limit: float = math.inf
) -> Iterator[Record]:
    """A list of records is opened, also where it is the only one in an object. Errors call the file `name`.

    It holds about one JSON value in memory at a time: for JSON Lines that is a line. `limit` is on the file.
    """
    name, text, line, wanted = name or path, "", 1, 0
    for more in itertools.chain(_windows(path, name, limit), [""]):
        text += more
        if more and len(text) < wanted:
            continue
        counted = 0
        _check(text, name, line)
        try:
            for at, value, problem in _values(text, is_record, last=not more):
                line, counted = line + text.count("\n", counted, at), at
                if value is not _REST:
                    yield Record(line, value, problem)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise InvalidRequest(f"{name}, line {line}: {_problem(error)}.") from None
        text = text[counted:]
        wanted = min(2 * len(text), MAX_VALUE_CHARACTERS)  # Or a long value would be parsed for each window.


def _windows(path: Path, name: object, limit: float) -> Iterator[str]:
    """The text, some whole lines at a time."""
    try:
        with (
            path.open("rb") as data,
            io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), "surrogateescape") as file,
        ):
            size, read = path.stat().st_size, 0  # A pipe has no size.
            while size <= limit and (window := file.read(_WINDOW)):
                yield (window := window + file.readline(MAX_VALUE_CHARACTERS))
                size = max(size, read := read + len(window))
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None
    if size > limit:
        raise InvalidRequest(f"{name} is larger than the limit of {limit} bytes. Use a part of it.")


def _check(text: str, name: object, line: int) -> None:
    if found := _UNDECODED.search(text):
        line += text.count("\n", 0, found.start())
        raise InvalidRequest(
            f"{name}, line {line}: this is not UTF-8 text. "
            "Save the file as UTF-8, and unpack it if it is compressed."
        )
    if len(text) > MAX_VALUE_CHARACTERS:
        raise InvalidRequest(
            f"{name}, line {line}: a JSON value passes the limit of {MAX_VALUE_CHARACTERS:,} characters. "
            "Use JSON Lines, with a record on each line."
        )


def _values(
    text: str, is_record: Callable[[Any], bool], *, last: bool
) -> Iterator[tuple[int, Any, str | None]]:
    """Ends with the position of `_REST`, from which on `text` needs the lines that follow it.

    Raises for a fault in a value that spans lines, as nothing after that can be trusted.
    """
    at = _skip(text, 0)
    while at < len(text):
        try:
            value, end = _decode(text, at)
        except json.JSONDecodeError as error:
            if not last and _skip(text, error.pos) == len(text):
                break
            end = text.find("\n", at) + 1 or len(text)
            line, following = text[at:end].rstrip(), _skip(text, end)
            if error.pos < at + len(line):
                yield at, None, _problem(error)
            elif line.startswith('{"') and (following == len(text) or text.startswith('\n{"', following - 1)):
                # The parser ran on into the next record, which is not to blame.
                yield at, None, "this is not valid JSON (the line is cut short)"
            else:
                raise
        else:
            inside = None if is_record(value) else _list_start(text, at, value, is_record)
            yield from [(at, value, None)] if inside is None else _elements(text, inside)
        at = _skip(text, end)
    yield at, _REST, None


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(text, at)
    except RecursionError:
        raise json.JSONDecodeError("It is nested too deeply", text, at) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise json.JSONDecodeError("A number in it is too long", text, at) from None


def _problem(error: json.JSONDecodeError) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0].rstrip()
    where = f"column {error.colno}: {found!r}" if found else "the end of the line"
    return f"this is not valid JSON ({cause[0].lower()}{cause[1:]} at {where})"


def _list_start(text: str, at: int, value: Any, is_record: Callable[[Any], bool]) -> int | None:
    if isinstance(value, list):
        return at + 1
    items = value.items() if isinstance(value, dict) else ()
    keys = [key for key, item in items if isinstance(item, list) and any(map(is_record, item))]
    opening = re.compile(rf'"{re.escape(keys[0])}"\s*:\s*\[').search(text, at) if len(keys) == 1 else None
    return opening.end() if opening else None


def _elements(text: str, at: int) -> Iterator[tuple[int, Any, None]]:
    """Of a list that is known to be valid."""
    while text[at := _skip(text, at)] != "]":
        value, end = _decode(text, at)
        yield at, value, None
        at = end


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
