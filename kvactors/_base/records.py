"""The records of a JSON Lines, JSON or CSV file, each with the line that it starts on."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from kvactors.errors import InvalidRequest

MAX_CHARACTERS = 2**30
"""The limit on a line, and on a file that is read whole."""
_MAX_TITLE_ROWS = 20
# Joined files have byte order marks inside, and some Windows tools end a file with Ctrl-Z.
_GAP = " \t\r\n\xa0\ufeff\x1a,"
_CONTENT = re.compile(f"[^{_GAP}]")
_decoder = json.JSONDecoder()
IsRecord = Callable[[Any], bool]


class Record(NamedTuple):
    line: int
    value: Any
    problem: str | None = None
    """Why the line could not be read."""
    tabular: bool = False
    """Whether `value` is a row of a table, in which every cell is text."""


def read_records(
    path: Path,
    is_record: IsRecord,
    *,
    name: object = None,
    limit: float = math.inf,
    encoding: str | None = None,
) -> Iterator[Record]:
    """Yields the records of a file of at most `limit` bytes, which errors call `name`.

    `is_record` tells a record from a list of them, or an object around one, and a table's header from its
    title. JSON whose values span lines is read whole; any other file a record at a time.
    """
    name = name or path
    try:
        if path.stat().st_size > limit:
            raise InvalidRequest(f"{name} is larger than the limit of {limit} bytes. Use a part of it.")
        with (
            path.open("rb") as data,
            io.TextIOWrapper(data, encoding or json.detect_encoding(data.peek(4))) as file,
        ):
            yield from _records(file, is_record, name)
    except UnicodeError as error:
        raise InvalidRequest(
            f"{name} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, uncompressed."
        ) from None
    except (OSError, LookupError) as error:
        raise InvalidRequest(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _records(file: TextIO, is_record: IsRecord, name: object) -> Iterator[Record]:
    lines = iter(lambda: _bounded(file.readline(MAX_CHARACTERS), name), "")
    start, filled = list[str](), list[str]()
    while len(filled) < (2 if filled and filled[0][0] in "[{" else _MAX_TITLE_ROWS) and (
        line := next(lines, "")
    ):
        start.append(line)
        filled += filter(None, [line.strip(_GAP)])
    if filled and filled[0][0] not in "[{" and (table := _table(start, lines, is_record, name)):
        yield from table
    elif _spans_lines(filled):
        try:
            yield from _values(_bounded("".join(start) + file.read(MAX_CHARACTERS), name), 1, is_record)
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"{name}, line {error.lineno}: {_problem(error)}.") from None
    else:
        for number, line in enumerate(itertools.chain(start, lines), 1):
            try:
                yield from list(_values(line.rstrip("\n"), number, is_record))
            except json.JSONDecodeError as error:
                yield Record(number, None, _problem(error))


def _bounded(text: str, name: object) -> str:
    if len(text) >= MAX_CHARACTERS:
        raise InvalidRequest(f"{name} has a value of over {MAX_CHARACTERS:,} characters. Use JSON Lines.")
    return text


def _spans_lines(start: list[str]) -> bool:
    """Whether the first line opens a value that goes on, and is not just a JSON Lines record cut short."""
    try:
        _decode(start[0] if start else "0", 0)
    except json.JSONDecodeError as error:
        lone_record_follows = start[0].startswith('{"') and re.fullmatch(r'\{".*\}', start[-1])
        return error.pos == len(start[0]) and not (lone_record_follows and not start[0].endswith("["))
    return False


def _values(text: str, line: int, is_record: IsRecord) -> Iterator[Record]:
    """Yields the values that follow one another in `text`, which starts on `line`. Lists are opened."""
    at = counted = 0
    resume = None  # Within a list of records: where the value that holds it ends.
    while content := _CONTENT.search(text, at):
        at = content.start()
        if resume and text[at] == "]":
            at, resume = resume, None
            continue
        value, end = _decode(text, at)
        if not resume and not is_record(value) and (inside := _list_start(text, at, value, is_record)):
            at, resume = inside, end
            continue
        line, counted = line + text.count("\n", counted, at), at
        yield Record(line, value)
        at = end


def _list_start(text: str, at: int, value: Any, is_record: IsRecord) -> int | None:
    """Finds the list of records that the value at `at` is, or has as the only one among its members."""
    if isinstance(value, list):
        return at + 1
    items = value.items() if isinstance(value, dict) else ()
    keys = [key for key, item in items if isinstance(item, list) and any(map(is_record, item))]
    opening = re.compile(rf'"{re.escape(keys[0])}"\s*:\s*\[').search(text, at) if len(keys) == 1 else None
    return opening.end() if opening else None


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(text, at)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise json.JSONDecodeError("It is nested too deeply, or a number is too long", text, at) from None


def _problem(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0].rstrip()
    where = f"column {error.colno}: {found!r}" if found else "the line is cut short"
    return f"this is not valid JSON ({error.msg.removesuffix(' starting at').removesuffix(' at')}; {where})"


def _table(
    start: list[str], rest: Iterator[str], is_record: IsRecord, name: object
) -> Iterator[Record] | None:
    """Returns the rows under the first line of `start` that is a header, whose delimiter is the table's."""
    csv.field_size_limit(MAX_CHARACTERS)
    # A table of one column gets a delimiter that no text has, as its commas may or may not be quoted.
    for (skipped, line), delimiter in itertools.product(enumerate(start), "\x1f\t;,|"):
        padded = f"{delimiter} " in line
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), [])
        if is_record(dict.fromkeys(header)):
            lines = itertools.chain(start[skipped + 1 :], rest)
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
            return _rows(rows, header, skipped + 1, name)
    return None


def _rows(rows: Any, header: list[str], header_line: int, name: object) -> Iterator[Record]:
    columns = [title.strip() or f"column {number}" for number, title in enumerate(header, 1)]
    if len(set(columns)) < len(columns):
        raise InvalidRequest(f"{name}, line {header_line}: two columns have the same name.")
    line = header_line + 1
    try:
        for cells in rows:
            if "".join(cells[len(header) :]).strip():
                yield Record(line, None, "the row has more cells than the header. Put quotes around its text")
            elif "".join(cells).strip(_GAP) and [cells[0].lstrip("\ufeff"), *cells[1:]] != header:
                yield Record(
                    line, {key: cell for key, cell in zip(columns, cells, strict=False) if cell}, None, True
                )
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"{name}, line {line}: a quote is unclosed or out of place ({error}).") from None
