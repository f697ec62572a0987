"""The store's database: one process owns it, and one thread commits to it, in groups."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from sqlite3 import Connection
from typing import NamedTuple

import filelock

from kvactors._base.threads import Promise, start_thread
from kvactors.errors import Closed, StoreError, as_error
from kvactors.store import sqlite, tables
from kvactors.store.record import Record
from kvactors.store.snapshot import Origin

logger = logging.getLogger("kvactors")
FILE = "conversations.db"


class _Change(NamedTuple):
    apply: Callable[[Connection], None]
    committed: Promise[None]
    erases: bool


class Database:
    """Safe from any thread. Changes are committed in the order given, each whole or not at all."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder, path = folder, folder / FILE
        with ExitStack() as stack, sqlite.store_errors(f"open the store {folder}"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / "lock", 0, mode=0o600, thread_local=False))
            except filelock.Timeout:
                raise StoreError(
                    f"The store {folder} is in use by another process or runtime. Close that one first."
                ) from None
            if not path.exists():
                if path.with_name(f"{FILE}-wal").exists():
                    raise ValueError(f"it is damaged: {FILE} is missing")
                sqlite.create(path, tables.SCHEMA)
            self._writer = stack.enter_context(closing(sqlite.connect(path, sync=True)))
            self._check(origin)
            self.first_number = tables.highest_id(self._writer) + 1
            """Where to start looking for a free numbered name."""
            self._reader = stack.enter_context(closing(sqlite.connect(path, sync=True)))
            self._resources = stack.pop_all()
        self._reading, self._queueing, self._closed = threading.Lock(), threading.Lock(), False
        self._changes: SimpleQueue[_Change | None] = SimpleQueue()
        self._thread = start_thread(self._commit_until_closed, "kvactors-store")

    def __contains__(self, name: object) -> bool:
        with self._read("read") as db:
            return isinstance(name, str) and tables.contains(db, name)

    def names(self) -> list[str]:
        with self._read("read") as db:
            return tables.names(db)

    def read(self, name: str) -> Record | None:
        with self._read(f"read {name!r} from") as db, sqlite.transaction(db):
            return tables.read(db, name)

    def put(self, *records: Record) -> Promise[None]:
        """Commits all of `records`, or none."""

        def apply(db: Connection) -> None:
            for record in records:
                tables.put(db, record)

        return self._submit(apply)

    def create(self, records: Sequence[Record]) -> Promise[None]:
        """Adds them all in one step. One that a `put` has already added is newer, and stays."""

        def apply(db: Connection) -> None:
            for record in records:
                if not tables.contains(db, record.name):
                    tables.put(db, record)

        return self._submit(apply)

    def delete(self, name: str) -> Promise[None]:
        return self._submit(partial(tables.delete, name=name), erases=True)

    def close(self) -> None:
        """Commits what it has been given."""
        with self._queueing:
            self._closed = True
            self._changes.put(None)
        self._thread.join()
        with self._reading:
            self._resources.close()

    def _check(self, origin: Origin) -> None:
        db = self._writer
        if db.execute("PRAGMA application_id").fetchone()[0] != tables.APPLICATION_ID:
            raise ValueError(f"{FILE} is damaged, or belongs to another program")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) != tables.VERSION:
            raise ValueError(f"it has format version {version}, and needs a newer kvactors")
        if (found := db.execute("SELECT model, tokenizer FROM origin").fetchone()) is None:
            db.execute("INSERT INTO origin VALUES (?, ?)", (origin.model, origin.tokenizer_fingerprint))
        elif found[1] != origin.tokenizer_fingerprint:
            raise ValueError(f"it was made with another tokenizer, that of {found[0]}. Load that model")

    @contextmanager
    def _read(self, verb: str) -> Iterator[Connection]:
        with self._reading, sqlite.store_errors(f"{verb} the store {self._folder}"):
            self._check_open()
            yield self._reader

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("The runtime is closed.")

    def _submit(self, apply: Callable[[Connection], None], *, erases: bool = False) -> Promise[None]:
        change = _Change(apply, Promise(), erases)
        with self._queueing:
            self._check_open()
            self._changes.put(change)
        return change.committed

    def _commit_until_closed(self) -> None:
        """Whatever arrives during one commit goes into the next, so a crowd shares its waits for the disk."""
        closed = False
        while not closed:
            group = [self._changes.get()]
            group += [self._changes.get() for _ in range(self._changes.qsize())]
            closed = group[-1] is None
            if any(group):
                self._commit(list(filter(None, group)))
            del group

    def _commit(self, group: list[_Change]) -> None:
        try:
            with sqlite.store_errors(f"write to the store {self._folder}"), sqlite.transaction(self._writer):
                for change in group:
                    change.apply(self._writer)
        except Exception as error:
            if len(group) == 1:
                group[0].committed.fail(as_error(error, "Storing"))
            else:  # One change's failure must not be the others'.
                for change in group:
                    self._commit([change])
            return
        if any(change.erases for change in group):
            self._empty_log()
        for change in group:
            change.committed.set(None)

    def _empty_log(self) -> None:
        try:
            with sqlite.store_errors(f"empty the log of the store {self._folder}"):
                if not sqlite.empty_log(self._writer):
                    raise ValueError("another program is reading it")
        except StoreError as error:
            logger.warning("%s Deleted text stays there until the next delete or close.", error)
