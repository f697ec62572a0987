"""Cells: the rows of the `cells` table, which hold all of a store's text.

A cell is only ever appended or overwritten in place. Deleting or resizing a row makes SQLite move its
neighbours, and that now and then leaves a copy which `secure_delete` never erases. A cell also fits in one
page, and carries its own key and checksum, so `scan` finds it in a file that SQLite can no longer read.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator
from sqlite3 import Connection
from typing import NamedTuple

from kvactors.store.sqlite import Damaged

_MAGIC = b"\xc1KVA\xff2"  # It is not UTF-8, so no message's text can spell a cell.
_MARK = struct.Struct(f"<{len(_MAGIC)}sI")
_HEADER = struct.Struct("<16sIIH")
_LARGEST = 4032
_ROOM = _LARGEST - _MARK.size - _HEADER.size


class Cell(NamedTuple):
    key: bytes
    """The digest of the value that this cell holds a part of."""
    part: int
    following: int
    """The id of the cell with the next part, or 0."""
    data: bytes


def write(db: Connection, key: bytes, value: bytes) -> int:
    """Stores `value` in a chain of cells, and returns the first one's id."""
    cell = 0
    for part in reversed(range(-(-len(value) // _ROOM))):
        data = value[part * _ROOM : (part + 1) * _ROOM]
        checked = _HEADER.pack(key, part, cell, len(data)) + data
        cell = _allocate(db, _MARK.pack(_MAGIC, zlib.crc32(checked)) + checked)
    return cell


def read(db: Connection, key: bytes, first: int) -> bytes:
    return b"".join(cell.data for _, cell in _chain(db, key, first))


def erase(db: Connection, key: bytes, first: int) -> None:
    """Zeroes the chain of cells at `first`, once it has proved to be the value of `key`."""
    for number, _ in list(_chain(db, key, first)):
        with db.blobopen("cells", "data", number) as blob:
            blob.write(bytes(size := len(blob)))
        db.execute("INSERT INTO free_cells VALUES (?, ?)", (size, number))


def parse(data: bytes | mmap.mmap, at: int = 0) -> Cell | None:
    """Returns the cell that starts at byte `at`, or None if there is no sound one."""
    start = at + _MARK.size + _HEADER.size
    if len(data) < start:
        return None
    key, part, following, length = _HEADER.unpack_from(data, at + _MARK.size)
    checked = data[at + _MARK.size : start + length]
    sound = _MARK.unpack_from(data, at) == (_MAGIC, zlib.crc32(checked))
    return Cell(key, part, following, checked[_HEADER.size :]) if sound else None


def scan(file: mmap.mmap) -> Iterator[tuple[int, Cell]]:
    """Yields each sound cell in a database or write-ahead log, with its offset."""
    at = -1
    while (at := file.find(_MAGIC, at + 1)) >= 0:
        if cell := parse(file, at):
            yield at, cell
            at += len(cell.data)


def _chain(db: Connection, key: bytes, number: int) -> Iterator[tuple[int, Cell]]:
    part = 0
    while number or not part:
        cell = parse(content(db, number))
        if cell is None or (cell.key, cell.part) != (key, part):
            raise Damaged("some of its text is missing, or does not match its checksum")
        yield number, cell
        number, part = cell.following, part + 1


def _allocate(db: Connection, data: bytes) -> int:
    step = max(64, 1 << max(0, len(data).bit_length() - 3))  # Few sizes, so that free cells get reused.
    size = min(_LARGEST, len(data) + -len(data) % step)
    data = data.ljust(size, b"\0")
    free = db.execute("SELECT cell FROM free_cells WHERE size = ? LIMIT 1", (size,)).fetchone()
    if free is None:
        number = db.execute("INSERT INTO cells (data) VALUES (?)", (data,)).lastrowid or 0
        if not 0 < number < 2**32:
            raise Damaged("its cells are misnumbered")
        return number
    if content(db, free[0]) != bytes(size):
        raise Damaged("a cell that is listed as free is not")
    db.execute("DELETE FROM free_cells WHERE size = ? AND cell = ?", (size, free[0]))
    with db.blobopen("cells", "data", free[0]) as blob:
        blob.write(data)
    return int(free[0])


def content(db: Connection, number: int) -> bytes:
    """Returns the unchecked bytes of a row, or none if it is missing."""
    row = db.execute("SELECT CAST(data AS BLOB) FROM cells WHERE id = ?", (number,)).fetchone()
    return row[0] if row and row[0] else b""
