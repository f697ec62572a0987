"""Receipts: a second record, outside the database, of which commit last changed each conversation.

SQLite silently goes back to an earlier state when its write-ahead log is damaged or missing. Receipts reveal
that loss. They are written after the commit and not synced, so they may lag the database but never lead it.
"""

import zlib
from pathlib import Path

import msgspec

from kvactors.store.files import sync_file, sync_folder, write_atomically

FILE = "receipts"
DELETED = -1
"""In place of a serial: the conversation is about to be deleted, so its absence is no loss."""
_PER_LINE = 1000


def read(folder: Path) -> dict[str, int] | None:
    """Returns each conversation's serial, oldest conversation first, or None if no line is sound."""
    try:
        lines = (folder / FILE).read_bytes().split(b"\n")
    except FileNotFoundError:
        return None
    sound = [line[8:] for line in lines if line[8:] and line[:8] == _checksum(line[8:])]
    serials: dict[str, int] = {}
    for line in sound:
        for name, serial in msgspec.json.decode(line).items():
            serials[name] = serial
            if serial == DELETED:
                del serials[name]
    return serials if sound else None


def append(folder: Path, serials: dict[str, int], *, sync: bool = False) -> None:
    with (folder / FILE).open("ab") as file:
        file.write(_line(serials))
        if sync:
            file.flush()
            sync_file(file.fileno())


def rewrite(folder: Path, serials: dict[str, int]) -> None:
    items, starts = list(serials.items()), range(0, len(serials) or 1, _PER_LINE)
    write_atomically(folder / FILE, [_line(dict(items[start : start + _PER_LINE])) for start in starts])
    sync_folder(folder)


def _line(serials: dict[str, int]) -> bytes:
    """The line break comes first, so that a line which a full disk tore does not spoil the next."""
    encoded = msgspec.json.encode(serials)
    return b"\n" + _checksum(encoded) + encoded


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)
