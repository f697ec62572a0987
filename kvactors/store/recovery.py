"""Checking a store's database, and replacing one that is damaged or old with a copy of what can be read."""

import logging
import mmap
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from kvactors.errors import StoreError
from kvactors.store import cells, migration, receipts, sqlite, tables
from kvactors.store.files import sync_folder
from kvactors.store.record import Origin, Record
from kvactors.store.sqlite import Damaged

logger = logging.getLogger("kvactors")
FILE, LOG = "conversations.db", "conversations.db-wal"
REPLACED = "replaced"
"""The folder that keeps a damaged database, for recovery by hand, until the next delete."""
_UNFINISHED, _REBUILT, _SCRATCH = "conversations.new", "conversations.rebuilt", "conversations.scratch"
_SIGNATURE = b"SQLite format 3\0\x10\0\2\2\0\x40\x20\x20"
"""The start of every store's database: pages of 4,096 bytes, and a write-ahead log."""
_LOG_SIGNATURE = b"\x37\x7f\x06"
_LOG_LOST = (
    f"it was not closed, and {LOG} and {receipts.FILE} are lost, so any conversation may lack messages"
)

Receipts = dict[str, int] | None
"""The serial of each conversation's last acknowledged commit, or None if that is not known."""


def lock(folder: Path) -> AbstractContextManager[object]:
    try:
        return filelock.FileLock(folder / "lock", 0, mode=0o600, thread_local=False).acquire()
    except filelock.Timeout:
        raise StoreError(
            f"The store {folder} is in use by another process or runtime. Close that one first."
        ) from None


def prepare(folder: Path, origin: Origin) -> dict[str, int]:
    """Creates, migrates or repairs the database, as it needs. Returns `tables.serials`."""
    install(folder)
    path, acknowledged = folder / FILE, receipts.read(folder)
    if not path.exists() and not acknowledged and not (folder / LOG).exists():
        _build(folder, _Salvage({}).contents({}))
        install(folder)
    if (version := _version(path)) > tables.VERSION:
        raise ValueError(
            f"it has format version {version}, and needs a newer kvactors. If none has written to it, "
            "it is damaged, and `kvactors backup` copies what can be read"
        )
    if _lost_log_and_receipts(folder, acknowledged):
        raise Damaged(f"{_LOG_LOST}. Put them back, or have `kvactors backup` copy what is left")
    try:
        return _checked(path, acknowledged, origin)
    except ValueError as error:
        return rebuild(folder, origin, acknowledged, {}, error)


def rebuild(
    folder: Path, origin: Origin, acknowledged: Receipts, spare: Mapping[bytes, bytes], cause: Exception
) -> dict[str, int]:
    """Replaces the database, which must be closed. `spare` has nodes that may stand in for damaged ones."""
    with _contents(folder, acknowledged, spare, folder / _SCRATCH) as (contents, is_old):
        lost = _build(folder, contents, origin)
    erase_replaced(folder)
    install(folder)
    if is_old and not lost:
        erase_replaced(folder)
    else:
        logger.warning(
            f"The store {folder} was {'migrated' if is_old else f'rebuilt ({cause})'}. "
            f"{len(lost)} of {len(contents.serials)} conversations could not be read: {list(lost)!r:.1000}. "
            f"Its old files stay in {REPLACED} until the next delete."
        )
    with sqlite.read_only(folder / FILE) as db:
        return tables.serials(db)


def back_up(folder: Path, target: Path) -> tuple[int, dict[str, str]]:
    """Copies a closed store's readable conversations into the new store `target`.

    Returns how many were copied, and why each of the others could not be read.
    """
    with sqlite.store_errors(f"back up the store {folder}"):
        if not any((folder / name).exists() for name in (FILE, LOG, _REBUILT, receipts.FILE)):
            raise ValueError(f"it has no {FILE}")
        if target.exists() and any(target.iterdir()):
            raise ValueError(f"{target} is not empty")
        with lock(folder):
            install(folder)
            target.mkdir(0o700, parents=True, exist_ok=True)
            with _contents(folder, receipts.read(folder), {}, target / _SCRATCH) as (contents, _):
                lost = _build(target, contents)
        install(target)
        receipts.rewrite(target, contents.serials)
    return len(contents.serials) - len(lost), lost


def erase_replaced(folder: Path) -> None:
    """Erases the copies of earlier databases, and what a killed repair or migration left."""
    (folder / _UNFINISHED).unlink(missing_ok=True)
    for copy in (folder / REPLACED, folder / _SCRATCH, folder / migration.KV):
        if copy.exists():
            shutil.rmtree(copy)


def _header(path: Path) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(100)
    return b""


def _version(path: Path) -> int:
    """Returns the format that the file claims to have, or 0 if it does not claim to be a store."""
    claims = _application_id(path) in (tables.CLOSED, tables.OPEN)
    return int.from_bytes(_header(path)[60:64]) if claims else 0


def _application_id(path: Path) -> int:
    return int.from_bytes(_header(path)[68:72])


def _lost_log_and_receipts(folder: Path, acknowledged: Receipts) -> bool:
    """Whether commits may be gone with nothing left to name them, as in a copy of an open store's file."""
    has_log = _header(folder / LOG).startswith(_LOG_SIGNATURE)
    return _application_id(folder / FILE) == tables.OPEN and not has_log and acknowledged is None


@sqlite.noticing_damage()
def _checked(path: Path, acknowledged: Receipts, origin: Origin) -> dict[str, int]:
    """Returns the serials of a database that is safe to write to. Text is checked only when it is used."""
    if not _header(path).startswith(_SIGNATURE) or _version(path) != tables.VERSION:
        raise Damaged("its header is wrong")
    if _application_id(path) == tables.OPEN and acknowledged is None:
        raise Damaged("it was not closed, and has no receipts to reveal commits that its log may have lost")
    with sqlite.read_only(path) as db:
        sqlite.check(db, tables.TABLES)
        serials = tables.serials(db)
        states = (state for name in serials for state in tables.read_states(db, [name]).values())
        if state := next(states, None):
            msgspec.msgpack.decode(state, type=tables.Summary).stamp.check(origin)
    if any(serials.get(name, 0) < serial for name, serial in (acknowledged or {}).items()):
        raise Damaged("it lacks commits that were acknowledged")
    return serials


@contextmanager
def _contents(
    folder: Path, acknowledged: Receipts, spare: Mapping[bytes, bytes], scratch: Path
) -> Iterator[tuple[tables.Contents, bool]]:
    """Gives what can be read of the database, and whether that has an earlier format."""
    with ExitStack() as stack:
        found = _Salvage(spare)
        for path in (folder / FILE, folder / LOG):
            if path.exists() and path.stat().st_size:
                with path.open("rb") as file:
                    found.scan(stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        path, version = folder / FILE, _version(folder / FILE)
        emptied = (folder / receipts.FILE).exists() and _header(path) and version in (0, tables.VERSION)
        if not found.states and not emptied:
            yield stack.enter_context(migration.version_1_store(path, scratch, certain=version == 1)), True
            return
        gap = _LOG_LOST if _lost_log_and_receipts(folder, acknowledged) else None
        if acknowledged is None:
            try:
                with sqlite.read_only(path) as db:
                    acknowledged = tables.serials(db)
            except (sqlite3.Error, ValueError):
                gap = gap or "its list of conversations cannot be read, so some may be missing"
        contents = found.contents(acknowledged or {})
        yield contents.incomplete(gap) if gap else contents, False


class _Salvage:
    """The conversations in a database's raw bytes, found without any help from SQLite's own structure."""

    def __init__(self, spare: Mapping[bytes, bytes]) -> None:
        self._spare = spare
        self._places: defaultdict[bytes, dict[int, tuple[mmap.mmap, int]]] = defaultdict(dict)
        """Where each part of each value lies."""
        self.states: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        """The keys of each conversation's states, by serial. The write-ahead log may hold several."""

    def scan(self, file: mmap.mmap) -> None:
        keys = set()
        for at, cell in cells.scan(file):
            self._places[cell.key][cell.part] = file, at
            keys.add(cell.key)
        for key in keys:
            with suppress(Damaged):
                if tables.state_key(value := self._value(key)) == key:
                    summary = msgspec.msgpack.decode(value, type=tables.Summary)
                    self.states[summary.name][summary.stamp.serial] = key

    def contents(self, acknowledged: dict[str, int]) -> tables.Contents:
        def read(name: str) -> tuple[Record, tables.Stamp]:
            problem = Damaged("its latest state was lost")
            for serial, key in sorted(self.states[name].items(), reverse=True):
                if serial >= acknowledged.get(name, 0):
                    state = msgspec.msgpack.decode(self._value(key), type=tables.State)
                    try:
                        return state.record(self._value), state.stamp
                    except Damaged as error:  # A kill may have cut this commit short.
                        problem = error
            raise problem

        others = {name: min(states) for name, states in self.states.items() if name not in acknowledged}
        return tables.Contents(acknowledged | dict(sorted(others.items(), key=lambda item: item[1])), read)

    def _value(self, key: bytes) -> bytes:
        if key in self._spare:
            return self._spare[key]
        places, parts = self._places.get(key, {}), list[bytes]()
        while (place := places.get(len(parts))) and (cell := cells.parse(*place)):
            parts.append(cell.data)
            if not cell.following:
                return b"".join(parts)
        raise Damaged("some of its text is missing, or does not match its checksum")


def _build(folder: Path, contents: tables.Contents, origin: Origin | None = None) -> dict[str, str]:
    """Writes a whole new database beside the old one. Returns why each conversation that it lacks is lost."""
    path, lost, sound = folder / _UNFINISHED, {}, set[bytes]()
    path.unlink(missing_ok=True)
    path.touch(0o600)  # SQLite gives its other files the same mode.
    try:
        with closing(sqlite.connect(path)) as db:
            db.executescript(
                "PRAGMA page_size = 4096; PRAGMA auto_vacuum = NONE; PRAGMA journal_mode = MEMORY; "
                f"BEGIN; {tables.SCHEMA}"
            )
            for name, serial in contents.serials.items():
                try:
                    with sqlite.noticing_damage():
                        record, stamp = contents.read(name)
                except ValueError as error:
                    tables.put_lost(db, name, serial)
                    lost[name] = str(error)
                else:
                    if origin:
                        stamp.check(origin)
                    tables.put(db, record, stamp, sound)
            db.commit()
            db.execute("PRAGMA journal_mode = WAL")
        path.replace(folder / _REBUILT)
    finally:
        path.unlink(missing_ok=True)
    sync_folder(folder)
    return lost


def install(folder: Path) -> None:
    """Puts a rebuilt database in place, if one waits. After a kill, the next call finishes the job."""
    if not (folder / _REBUILT).exists():
        return
    (folder / f"{FILE}-shm").unlink(missing_ok=True)
    for name in (LOG, migration.RESPONSES, FILE):
        if (folder / name).exists():
            (folder / REPLACED).mkdir(0o700, exist_ok=True)
            (folder / name).replace(folder / REPLACED / name)
    sync_folder(folder)  # The old log must never meet the new database.
    (folder / _REBUILT).replace(folder / FILE)
    sync_folder(folder)
