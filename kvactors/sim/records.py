"""The records of a JSON or JSON Lines file, each with the line that it starts on."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvactors.errors import InvalidRequest

MAX_FILE_BYTES = 2**30
# Joined files have byte order marks inside, and some Windows tools end a file with Ctrl-Z.
_GAP = re.compile(r"[\s\ufeff\x1a,]*")
_decoder = json.JSONDecoder()


class Record(NamedTuple):
    line: int
    value: Any
    problem: str | None = None
    """Why the line is not JSON."""


def read_records(path: Path, is_record: Callable[[Any], bool]) -> Iterator[Record]:
    """A list of records is opened, also where it is the only one in an object."""
    text, line, counted = _read_text(path), 1, 0
    try:
        for at, value, problem in _values(text, is_record):
            line, counted = line + text.count("\n", counted, at), at
            yield Record(line, value, problem)
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{path}, line {error.lineno}: {_problem(error)}.") from None


def _values(text: str, is_record: Callable[[Any], bool]) -> Iterator[tuple[int, Any, str | None]]:
    """Raises for a fault in a value that spans lines, as nothing after that can be trusted."""
    at = _skip(text, 0)
    while at < len(text):
        try:
            value, end = _decode(text, at)
        except json.JSONDecodeError as error:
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


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is bounded too.
            data = b"" if (large := path.stat().st_size > MAX_FILE_BYTES) else file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if large or len(data) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes. Use a part of it.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidRequest(
            f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8, and unpack it if it is compressed."
        ) from None
    return text if "\n" in text else text.replace("\r", "\n")
