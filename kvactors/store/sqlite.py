"""Opening SQLite databases as the store wants them, and reporting their errors."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from kvactors.errors import StoreError
from kvactors.store.files import reporting

_NOT_DAMAGE = tuple(
    f"SQLITE_{code}"
    for code in ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM", "PROTOCOL", "READONLY")
)


def connect(path: Path) -> sqlite3.Connection:
    """A connection for one thread at a time, whose commits outlast a power cut."""
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        # On macOS a plain fsync stops at the drive's cache.
        db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
    except BaseException:
        db.close()
        raise
    return db


def read_only(path: Path) -> closing[sqlite3.Connection]:
    """A connection that leaves the write-ahead log as it is. Closing any other would fold it in."""
    return closing(sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?mode=ro", uri=True))


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN")
        yield


def is_damage(error: BaseException) -> bool:
    """Whether the content of the files caused `error`, and not the disk, a permission or another program."""
    if isinstance(error, sqlite3.Error):
        return not getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE)
    return isinstance(error, ValueError)


@contextmanager
def store_errors(what: str) -> Iterator[None]:
    """Turns SQLite's and the system's errors into a StoreError that says "Cannot `what`", and why."""
    try:
        with reporting(what, StoreError):
            yield
    except sqlite3.Error as error:
        raise StoreError(f"Cannot {what}: {'it is damaged: ' * is_damage(error)}{error}.") from None
