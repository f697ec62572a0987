"""Opening SQLite databases as the store wants them, and reporting their errors."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kvactors.errors import StoreError
from kvactors.store.files import reporting, sync_folder


def create(path: Path, script: str) -> None:
    """Makes a database whole or not at all, so that an empty file can only mean damage."""
    new = path.with_suffix(".new")
    new.unlink(missing_ok=True)
    new.touch(0o600)  # SQLite gives its other files the same mode.
    with closing(sqlite3.connect(new)) as db:
        db.executescript(f"PRAGMA auto_vacuum = NONE; BEGIN; {script}; COMMIT; PRAGMA journal_mode = WAL;")
    new.replace(path)
    sync_folder(path.parent)


def connect(path: Path, *, sync: bool) -> sqlite3.Connection:
    """For one thread at a time. With `sync`, a commit outlasts a power cut."""
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
        db.execute("PRAGMA secure_delete = ON")
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN")
        yield


def empty_log(db: sqlite3.Connection) -> bool:
    """Cuts the write-ahead log, which holds earlier content, to nothing. False if a reader prevents it."""
    return not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def is_damage(error: sqlite3.Error) -> bool:
    return not isinstance(error, sqlite3.OperationalError | sqlite3.ProgrammingError)


@contextmanager
def store_errors(what: str) -> Iterator[None]:
    """Turns SQLite's and the system's errors into a StoreError that says "Cannot `what`", and why."""
    try:
        with reporting(what, StoreError):
            yield
    except sqlite3.Error as error:
        raise StoreError(f"Cannot {what}: {'it is damaged: ' * is_damage(error)}{error}.") from None
