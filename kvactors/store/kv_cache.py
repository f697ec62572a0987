"""The KV of stored conversations: a folder of blocks within a budget. Losing any of it only costs time."""

import logging
import shutil
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from kvactors.errors import Closed, SnapshotError, StoreError
from kvactors.kvcache.base import CacheKey, KvImage
from kvactors.settings import Size, parse_size
from kvactors.store import blocks
from kvactors.store.files import reporting, sync_folder, write_atomically
from kvactors.store.prefix_index import MIN_TOKENS, Prefix, PrefixIndex

logger = logging.getLogger("kvactors")
FOLDER = "kv-cache-2"
"""Another format takes another folder."""
DEFAULT_BUDGET = 4 * 2**30
_SUFFIX = ".manifest"
File = tuple[str, int]
"""A file's name and size."""


class Manifest(msgspec.Struct, frozen=True):
    """A KV image, with the digests of its blocks in place of its bytes."""

    layout: str
    tokens: list[int]
    cache_key: CacheKey
    page_bytes: int
    blocks: list[blocks.Digest]
    block_bytes: int
    is_prefix: bool = False
    """Whether it belongs to no conversation, and is found by its tokens."""

    def files(self, own: File) -> set[File]:
        """Returns the manifest's `own` file and those of its blocks."""
        return {own, *((f"{block}{blocks.SUFFIX}", self.block_bytes) for block in self.blocks)}


class StoredKv:
    """The KV folder, safe from any thread. Its manifests are the only record of who uses a block."""

    def __init__(self, store: Path, budget: Size | None) -> None:
        self._folder, self._lock, self._closed = store / FOLDER, threading.Lock(), False
        self._entries: dict[str, set[File]] = {}
        """The files that each manifest needs, least recently written manifest first."""
        self._users, self._size, self._counted = Counter[File](), 0, False
        self._given_budget, self._budget = budget, parse_size(budget, DEFAULT_BUDGET)
        self.prefixes, self.prefixes_known = PrefixIndex(), False

    def put_prefix(self, image: KvImage) -> None:
        """Stores KV that belongs to no conversation. It replaces a stored prefix that it continues."""
        prefix = Prefix.of(image.layout, image.cache_key, image.tokens)
        shared, nearest = self.prefixes.nearest(prefix)
        self.put(prefix.name, image, is_prefix=True)
        if shared and nearest != prefix and nearest.length - shared < MIN_TOKENS:
            with suppress(StoreError), self._changing():
                self._release(_manifest_name(nearest.name))

    def put(self, name: str, image: KvImage, *, is_prefix: bool = False) -> None:
        pages, own = blocks.split(image), _manifest_name(name)
        digests, size = [digest for digest, _ in pages], len(pages[0][1])
        manifest = Manifest(
            image.layout, image.tokens, image.cache_key, image.page_bytes, digests, size, is_prefix
        )
        encoded = msgspec.msgpack.encode(manifest)
        content = blocks.digest(encoded).encode() + encoded
        files = manifest.files((own, len(content)))
        try:
            with self._changing():
                if sum(size for _, size in files) > self._budget:
                    return
                self._add(own, files)
                self._evict()
                for digest, data in dict(pages).items():
                    blocks.write(self._folder, digest, data, sync=None)
                write_atomically(self._folder / own, [content], prefix=blocks.TEMPORARY, sync=None)
                self._index(own, manifest, warm=True)
        except SnapshotError as error:
            logger.warning("The KV of %r was not kept, and will be recomputed. %s", name, error)

    def get(self, name: str, layout: str | None) -> KvImage | None:
        """Returns the KV of `name`, if it is there, is sound, and has `layout` where one is given."""
        try:
            manifest = _read_manifest(self._folder / _manifest_name(name))
            if manifest is None or layout not in (None, manifest.layout):
                return None
            data = blocks.read(self._folder, manifest.blocks)
        except SnapshotError as error:
            logger.warning("The KV of %r will be recomputed. %s", name, error)
            return None
        if data is None:
            return None
        return KvImage(manifest.layout, manifest.tokens, data, manifest.cache_key, manifest.page_bytes)

    def delete(self, name: str) -> None:
        with self._changing():
            if self._release(_manifest_name(name)):
                sync_folder(self._folder)

    def tokens(self, name: str) -> tuple[int, ...]:
        """Returns the ids that the KV of `name` has, whatever its layout. Unreadable KV counts as none."""
        with suppress(StoreError):
            if manifest := _read_manifest(self._folder / _manifest_name(name)):
                return tuple(manifest.tokens)
        return ()

    def count(self) -> None:
        """Reads the folder, after which `prefixes` is complete."""
        with suppress(StoreError), self._changing():
            pass
        self.prefixes_known = True

    def close(self) -> None:
        with self._lock:
            self._closed = True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The folder is counted before the first change, and again after a change that failed."""
        with self._lock, reporting(f"change {self._folder}", StoreError):
            if self._closed:
                raise Closed("The runtime is closed.")
            counted, self._counted = self._counted, False
            if not counted:
                self._count()
            yield
            self._counted = True

    def _count(self) -> None:
        """Reads every manifest. A file that no sound one needs belongs to nobody, and is removed."""
        self._folder.mkdir(0o700, exist_ok=True)
        self._entries, self._users, self._size = {}, Counter(), 0
        for path in sorted(self._folder.glob(f"*{_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns):
            if manifest := _read_manifest(path):
                self._add(path.name, manifest.files((path.name, path.stat().st_size)))
                self._index(path.name, manifest, warm=False)
        present = {path for path in self._folder.iterdir() if path.is_file()}
        for path in present - {self._folder / name for name, _ in self._users}:
            path.unlink()
        room = (self._size + shutil.disk_usage(self._folder).free) // 4
        self._budget = parse_size(self._given_budget, min(DEFAULT_BUDGET, room))
        self._evict()

    def _index(self, entry: str, manifest: Manifest, *, warm: bool) -> None:
        if manifest.is_prefix:
            prefix = Prefix.of(manifest.layout, manifest.cache_key, manifest.tokens)
            self.prefixes.add(entry, prefix, warm=warm)

    def _add(self, entry: str, files: set[File]) -> None:
        self._size += sum(size for name, size in files if (name, size) not in self._users)
        self._users.update(files)
        self._release(entry)  # Only now, so that the blocks which both versions have stay.
        self._entries[entry] = files

    def _release(self, entry: str) -> bool:
        """Removes the files that only `entry` needs. Returns whether there was such an entry."""
        files = self._entries.pop(entry, set())
        self.prefixes.remove(entry)
        self._users.subtract(files)
        for name, size in files:
            if not self._users[name, size]:
                del self._users[name, size]
                (self._folder / name).unlink(missing_ok=True)
                self._size -= size
        return bool(files)

    def _evict(self) -> None:
        while self._size > self._budget:
            self._release(next(iter(self._entries)))


def _manifest_name(name: str) -> str:
    return f"{blocks.digest(name.encode())}{_SUFFIX}"


def _read_manifest(path: Path) -> Manifest | None:
    """Returns None for a file that is missing or damaged."""
    with reporting(f"read {path}", StoreError):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
    sound = blocks.digest(content[32:]).encode() == content[:32]
    return msgspec.msgpack.decode(content[32:], type=Manifest) if sound else None
