"""The store's database: one process owns it, and one thread commits to it, in groups."""

import itertools
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from kvactors._base.own_threads import start_thread
from kvactors._base.threads import Promise
from kvactors.errors import Closed, SnapshotError, as_error
from kvactors.store import catalog, receipts, recovery, sqlite, tables
from kvactors.store.catalog import StoredConversation
from kvactors.store.record import Origin, Record

T = TypeVar("T")
_LISTED_AT_ONCE = 2000
"""A listing lets commits through after this many conversations."""


class _Change(NamedTuple):
    committed: Promise[None]
    records: Sequence[Record] = ()
    only_new: bool = False
    deleted: str | None = None


class Database:
    """The open database, safe from any thread. Changes are committed in order, each whole or not at all."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder, self._origin = folder, origin
        self._db: sqlite3.Connection | None = None
        """The connection, which a repair closes and the next use opens again."""
        self.commits = 0
        """Rises whenever the catalog may have changed."""
        self._receipts_added = 0
        with ExitStack() as stack, sqlite.store_errors(f"open the store {folder}"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(recovery.lock(folder))
            stack.callback(self._disconnect)
            self._adopt(recovery.prepare(folder, origin))
            self._next_serial = itertools.count(max(self._serials.values(), default=0) + 1)
            db = self._connection()
            self.first_number = (db.execute("SELECT max(id) FROM conversations").fetchone()[0] or 0) + 1
            """Where to start looking for a free numbered name."""
            self._using, self._queueing, self._closed = threading.Lock(), threading.Lock(), False
            self._changes: SimpleQueue[_Change | None] = SimpleQueue()
            self._thread = start_thread(self._commit_until_closed, "kvactors-store")
            self._resources = stack.pop_all()

    def __contains__(self, name: object) -> bool:
        return name in self._serials

    def names(self) -> list[str]:
        """Returns every stored name, oldest first."""
        return list(self._serials)

    def read(self, name: str) -> Record | None:
        def read(db: sqlite3.Connection) -> Record | None:
            return tables.read(db, name, self._serials[name]) if name in self else None

        return self._reading(f"read {name!r} from", read)

    def catalog(self, search: str = "") -> list[StoredConversation]:
        """Lists every conversation, or those that match `search`. It reads only what has changed."""
        entries = self._listed.copy()
        unread = sorted(name for name, entry in entries.items() if entry is None)
        for start in range(0, len(unread), _LISTED_AT_ONCE):
            entries |= self._list(unread[start : start + _LISTED_AT_ONCE])
        return catalog.matching(list(filter(None, entries.values())), search)

    def summary(self, name: str) -> StoredConversation | None:
        """Returns one conversation's entry in the catalog."""
        return self._list([name]).get(name)

    def put(self, *records: Record) -> Promise[None]:
        """Commits all of `records`, or none."""
        return self._submit(_Change(Promise(), records))

    def create(self, records: Sequence[Record]) -> Promise[None]:
        """Like `put`, but a conversation that a `put` has already added is newer, and stays."""
        return self._submit(_Change(Promise(), records, only_new=True))

    def delete(self, name: str) -> Promise[None]:
        """Erases a conversation. If its text stays in any file, the promise fails; it can be repeated."""
        return self._submit(_Change(Promise(), deleted=name))

    def close(self) -> None:
        """Commits the changes that wait, and lets go of the store."""
        with self._queueing:
            self._closed = True
            self._changes.put(None)
        self._thread.join()
        with self._using, self._resources, suppress(ValueError):
            self._check_files()  # The folder may be another store's by now.
            if self._receipts_added:
                self._rewrite_receipts()
            self._mark(tables.CLOSED)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            recovery.install(self._folder)
            self._db = sqlite.connect(path := self._folder / recovery.FILE)
            self._inode = path.stat().st_ino
            self._rewrite_receipts()
            self._mark(tables.OPEN)
        return self._db

    def _check_files(self) -> None:
        """SQLite goes on committing to a file that was removed, which no later start would read."""
        path = self._folder / recovery.FILE
        if self._db is not None and not (path.exists() and path.stat().st_ino == self._inode):
            raise ValueError(f"its {path.name} was removed or replaced while it was open")
        if not (self._folder / recovery.LOG).exists():
            self._disconnect()  # Closing moves the removed log's commits into the database.

    def _mark(self, application_id: int) -> None:
        """Writes the id into the database file itself, where it outlasts the loss of all other files."""
        if self._db is not None:
            with suppress(sqlite3.Error):  # A store on a full disk can still be read.
                self._db.executescript(f"PRAGMA application_id = {application_id}; PRAGMA wal_checkpoint")

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _reading(self, verb: str, work: Callable[[sqlite3.Connection], T]) -> T:
        """Repairs the database's own structure, but leaves damaged text, which a commit may still mend."""
        with self._using, sqlite.store_errors(f"{verb} the store {self._folder}"):
            self._check_open()
            try:
                return work(self._connection())
            except sqlite3.Error as error:
                if not sqlite.is_damage(error):
                    raise
                self._repair([], error)
            return work(self._connection())

    def _adopt(self, serials: dict[str, int]) -> None:
        self._serials = serials
        """The serial of each conversation's last commit. It, not a fallible index, says who is stored."""
        self._listed: dict[str, StoredConversation | None] = dict.fromkeys(serials)
        """The catalog. An entry is None until it has been read since the conversation's last commit."""

    def _list(self, names: list[str]) -> dict[str, StoredConversation]:
        def read(db: sqlite3.Connection) -> dict[str, StoredConversation]:
            states = tables.read_states(db, names)
            entries = {name: catalog.listed(name, states.get(name)) for name in names if name in self}
            self._listed |= entries
            return entries

        return self._reading("list", read)

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("The runtime is closed.")

    def _submit(self, change: _Change) -> Promise[None]:
        with self._queueing:
            self._check_open()
            self._changes.put(change)
        return change.committed

    def _commit_until_closed(self) -> None:
        """The changes that arrive during one commit go into the next, so they share one wait for the disk."""
        closed = False
        while not closed:
            group = [self._changes.get()]
            group += [self._changes.get() for _ in range(self._changes.qsize())]
            closed = group[-1] is None
            if any(group):
                self._commit(list(filter(None, group)))
            del group  # An idle thread must not keep the last records in memory.

    def _commit(self, group: list[_Change]) -> None:
        try:
            with self._using, sqlite.store_errors(f"write to the store {self._folder}"):
                self._check_files()
                try:
                    self._write(group)
                except sqlite.Damaged as error:
                    self._repair(group, error)
                    self._write(group)
        except Exception as error:
            if len(group) == 1:
                group[0].committed.fail(as_error(error, "Storing"))
            else:  # One change's failure must not be the others'.
                for change in group:
                    self._commit([change])
            return
        if deletions := [change for change in group if change.deleted is not None]:
            try:
                self._erase_copies()
            except SnapshotError as error:
                for change in deletions:
                    change.committed.fail(error)
        for change in group:
            change.committed.set(None)

    @sqlite.noticing_damage()
    def _write(self, group: list[_Change]) -> None:
        origin, changed, sound = self._origin, dict[str, int](), set[bytes]()

        def serial_of(name: str) -> int:
            return changed.get(name, self._serials.get(name, receipts.DELETED))

        with sqlite.transaction(db := self._connection()):
            for change in group:
                stamp = tables.Stamp(
                    next(self._next_serial), time.time(), origin.model, origin.tokenizer_fingerprint
                )
                for record in change.records:
                    if not change.only_new or serial_of(record.name) == receipts.DELETED:
                        tables.put(db, record, stamp, sound)
                        changed[record.name] = stamp.serial
                if change.deleted is not None and serial_of(change.deleted) != receipts.DELETED:
                    tables.delete(db, change.deleted, serial_of(change.deleted), sound)
                    changed[change.deleted] = receipts.DELETED
            if deleted := {name: serial for name, serial in changed.items() if serial == receipts.DELETED}:
                receipts.append(self._folder, deleted, sync=True)
        for name, serial in changed.items():
            if serial == receipts.DELETED:
                self._serials.pop(name, None)
                self._listed.pop(name, None)
            else:
                self._serials[name], self._listed[name] = serial, None
        self.commits += 1
        self._receipts_added += len(changed)
        if self._receipts_added > len(self._serials) + 10_000:
            self._rewrite_receipts()
        with suppress(OSError):  # The commit stands without its receipt.
            receipts.append(self._folder, {n: serial for n, serial in changed.items() if n not in deleted})

    def _rewrite_receipts(self) -> None:
        self._receipts_added = 0
        with suppress(SnapshotError, OSError):  # A store on a full disk can still be read.
            receipts.rewrite(self._folder, self._serials)

    def _repair(self, group: list[_Change], cause: Exception) -> None:
        """Rebuilds the database. The group's own nodes mend those that they share with others."""
        nodes = (node for change in group for record in change.records for node in record.history.nodes())
        with suppress(sqlite3.Error), sqlite.read_only(self._folder / recovery.FILE) as reader:
            reader.execute("PRAGMA user_version")  # The last connection would copy the log's damage in.
            self._disconnect()
        self._disconnect()
        spare = {node.id: tables.node_value(node) for node in nodes}
        self._adopt(recovery.rebuild(self._folder, self._origin, self._serials, spare, cause))

    def _erase_copies(self) -> None:
        """Erases deleted text where a commit does not: in the old pages, the log and a replaced database."""
        with self._using, sqlite.store_errors(f"erase deleted text from the store {self._folder}"):
            if self._connection().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise ValueError("another program is reading it")
            self._mark(tables.OPEN)  # This starts the log again, as an empty one would look like a lost one.
            recovery.erase_replaced(self._folder)
