"""The KV of stored conversations: a folder of blocks within a budget. Losing any of it only costs time."""

import logging
import shutil
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from kvactors.errors import Closed, SnapshotError
from kvactors.kvcache.base import CacheKey, KvImage
from kvactors.settings import Size, parse_size
from kvactors.store import blocks, sqlite

logger = logging.getLogger("kvactors")
FOLDER = "kv-cache-1"
"""Another format takes another folder."""
DEFAULT_BUDGET = 4 * 2**30
_SCHEMA = """
CREATE TABLE entries (used INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, manifest TEXT NOT NULL);
CREATE TABLE uses (name TEXT, block TEXT, size INTEGER NOT NULL, PRIMARY KEY (name, block)) WITHOUT ROWID;
CREATE INDEX uses_by_block ON uses (block)
"""


class Manifest(msgspec.Struct, frozen=True):
    """An image with digests in place of its bytes. It is stored as a block too, as its tokens are text."""

    layout: str
    tokens: list[int]
    cache_key: CacheKey
    page_bytes: int
    blocks: list[blocks.Digest]


class StoredKv:
    """Safe from any thread. The index lists a file before it is written and until it is removed."""

    def __init__(self, store: Path, budget: Size | None) -> None:
        self._folder, self._lock, self._closed = store / FOLDER, threading.Lock(), False
        self._db: sqlite3.Connection | None = None
        self._size = 0
        with sqlite.store_errors(f"open {self._folder}"):
            self._open()
            self._budget = parse_size(
                budget, min(DEFAULT_BUDGET, (self._size + shutil.disk_usage(store).free) // 4)
            )
        with self._index() as db:
            self._evict(db)

    def put(self, name: str, image: KvImage) -> None:
        pages = blocks.split(image)
        listed = Manifest(
            image.layout, image.tokens, image.cache_key, image.page_bytes, [d for d, _ in pages]
        )
        manifest = memoryview(msgspec.msgpack.encode(listed))
        files = dict([*pages, (digest := blocks.digest(manifest), manifest)])
        if sum(map(len, files.values())) > self._budget:
            return
        try:
            with self._index() as db:
                self._release(db, name, but=files)
                db.execute("INSERT INTO entries (name, manifest) VALUES (?, ?)", (name, digest))
                for block, data in files.items():
                    self._size += 0 if self._used(db, block) else len(data)
                    db.execute("INSERT OR IGNORE INTO uses VALUES (?, ?, ?)", (name, block, len(data)))
                self._evict(db)
                db.commit()
                for block, data in files.items():
                    blocks.write(self._folder, block, data, sync=False)
        except SnapshotError as error:
            logger.warning("The KV of %s was not kept, and will be recomputed. %s", name, error)

    def get(self, name: str, layout: str | None) -> KvImage | None:
        """None unless it is there, is sound, and has that layout if one is given."""
        try:
            with self._index() as db:
                row = db.execute("SELECT manifest FROM entries WHERE name = ?", (name,)).fetchone()
            if row is None or (encoded := blocks.read(self._folder, row)) is None:
                return None
            manifest = msgspec.msgpack.decode(encoded.data, type=Manifest)
            data = blocks.read(self._folder, manifest.blocks) if layout in (None, manifest.layout) else None
        except SnapshotError as error:
            logger.warning("The KV of %s will be recomputed. %s", name, error)
            return None
        if data is None:
            return None
        return KvImage(manifest.layout, manifest.tokens, data, manifest.cache_key, manifest.page_bytes)

    def delete(self, name: str) -> None:
        with self._index() as db:
            self._release(db, name)
            db.commit()
            sqlite.empty_log(db)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._db is not None:
                self._db.close()

    @contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        """In a transaction. After any failure the index is opened anew, which counts the bytes again."""
        with self._lock, sqlite.store_errors(f"use {self._folder}"):
            if self._closed:
                raise Closed("The runtime is closed.")
            db, self._db = self._db or self._open(), None
            try:
                with sqlite.transaction(db):
                    yield db
            except BaseException as error:
                db.close()
                if isinstance(error, sqlite3.Error) and sqlite.is_damage(error):
                    shutil.rmtree(self._folder)
                raise
            self._db = db

    def _open(self) -> sqlite3.Connection:
        """If the index is lost, nobody knows whose the blocks are, so they go too."""
        path = self._folder / "index.db"
        if path.exists() and path.stat().st_size:
            try:
                return self._connect(path)
            except sqlite3.Error as error:
                if not sqlite.is_damage(error):
                    raise
        if self._folder.exists():
            shutil.rmtree(self._folder)
        self._folder.mkdir(0o700)
        sqlite.create(path, _SCHEMA)
        return self._connect(path)

    def _connect(self, path: Path) -> sqlite3.Connection:
        for unfinished in self._folder.glob(f"{blocks.TEMPORARY}*"):
            unfinished.unlink()
        db = sqlite.connect(path, sync=False)
        try:
            (size,) = db.execute("SELECT total(size) FROM (SELECT DISTINCT block, size FROM uses)").fetchone()
        except BaseException:
            db.close()
            raise
        self._db, self._size = db, int(size)
        return db

    def _used(self, db: sqlite3.Connection, block: str) -> bool:
        return db.execute("SELECT 1 FROM uses WHERE block = ? LIMIT 1", (block,)).fetchone() is not None

    def _release(self, db: sqlite3.Connection, name: str, but: Collection[str] = ()) -> None:
        db.execute("DELETE FROM entries WHERE name = ?", (name,))
        for block, size in db.execute("SELECT block, size FROM uses WHERE name = ?", (name,)).fetchall():
            if block not in but:
                db.execute("DELETE FROM uses WHERE name = ? AND block = ?", (name, block))
                if not self._used(db, block):
                    blocks.path_of(self._folder, block).unlink(missing_ok=True)
                    self._size -= size

    def _evict(self, db: sqlite3.Connection) -> None:
        """Those that were put longest ago go first."""
        oldest = "SELECT name FROM entries ORDER BY used LIMIT 1"
        while self._size > self._budget and (row := db.execute(oldest).fetchone()):
            self._release(db, row[0])
