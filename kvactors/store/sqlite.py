"""Opening SQLite databases as the store wants them, and reporting their errors."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from kvactors.errors import StoreError
from kvactors.store.files import reporting

_NOT_DAMAGE = tuple(
    f"SQLITE_{code}"
    for code in ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM", "PROTOCOL", "READONLY")
)


class Damaged(ValueError):
    """What the store holds does not match its checksums, or contradicts itself."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"it is damaged: {cause}")


def connect(path: Path) -> sqlite3.Connection:
    """Returns a connection for one thread at a time, whose commits outlast a power cut."""
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        # On macOS a plain fsync stops at the drive's cache.
        db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
    except BaseException:
        db.close()
        raise
    return db


def read_only(path: Path) -> closing[sqlite3.Connection]:
    """Returns a connection that leaves the write-ahead log as it is. Closing any other would fold it in."""
    return closing(sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?mode=ro", uri=True))


def check(db: sqlite3.Connection, schema: Sequence[str]) -> None:
    """Raises unless the database has the tables and indexes of `schema`, and its structure is sound."""
    if set(schema) - {sql for (sql,) in db.execute("SELECT rtrim(sql, '\n') FROM sqlite_master")}:
        raise Damaged("its schema is wrong")
    if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise Damaged(finding.splitlines()[-1])


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN")
        yield


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the files' content caused `error`, and not the disk, a permission or another program."""
    name = getattr(error, "sqlite_errorname", "")
    return name == "SQLITE_IOERR_SHORT_READ" or not name.startswith(_NOT_DAMAGE)


@contextmanager
def noticing_damage() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
        raise Damaged(error) from None


@contextmanager
def store_errors(what: str) -> Iterator[None]:
    """Turns SQLite's and the system's errors into a StoreError that says "Cannot `what`", and why."""
    try:
        with reporting(what, StoreError), noticing_damage():
            yield
    except sqlite3.Error as error:
        raise StoreError(f"Cannot {what}: {error}.") from None
