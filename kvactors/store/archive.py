"""A checkpoint: a folder of snapshots, and an index that says which of them belong together.

Files are named by their content, so a save changes none that the earlier index lists. Replacing the index
is therefore the one step at which it takes effect. docs/snapshots.md specifies the folder.
"""

import contextlib
import os
import re
import threading
from pathlib import Path
from typing import Any

import msgspec

from kvactors.errors import SnapshotError
from kvactors.kvcache.base import KvImage
from kvactors.store import blocks, snapshot
from kvactors.store.files import reporting, sync_folder, write_atomically
from kvactors.store.record import Origin, Record

INDEX = "conversations.json"
VERSION = 2
_SUFFIX = ".checkpoint.kva"
_OURS = (f"*{_SUFFIX}", f"*{blocks.SUFFIX}", f"{blocks.TEMPORARY}*.tmp")


class Index(msgspec.Struct, frozen=True):
    version: int
    snapshots: list[str] = []
    blocks: list[str] = []
    meta: dict[str, Any] = {}


def read_index(folder: Path) -> Index:
    with reporting(f"read {folder / INDEX}, which Runtime.save writes"):
        found = msgspec.json.decode((folder / INDEX).read_text("utf-8-sig"), type=list[str] | dict[str, Any])
        if isinstance(found, list):
            index = Index(1, found)
        elif found.get("version") == VERSION and set(found) == set(Index.__struct_fields__):
            index = msgspec.convert(found, Index)
        else:
            raise SnapshotError(f"{folder / INDEX} is damaged, or needs a newer kvactors.")
    return msgspec.structs.replace(index, snapshots=[Path(file).name for file in index.snapshots])


def _stem(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', name)[:40]}-"


class Writer:
    """One save: `begin`, `add` each conversation, `commit`, and always `end`. Any thread may call it."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        from filelock import FileLock  # Imported late, as it would slow every start.

        self._folder, self._origin = folder, origin
        self._snapshots: list[str] = []
        self._blocks: dict[str, None] = {}
        self._superseded: list[str] = []
        self._folder_lock = FileLock(folder / ".lock", mode=0o600, thread_local=False)
        # A cancelled caller goes on to `end` while its last call may still be running, or yet to run.
        self._one_call, self._ended = threading.Lock(), False

    def begin(self) -> bool:
        """Takes the folder's lock. Returns False while another save holds it."""
        with self._one_call:
            with reporting(f"make the folder {self._folder}"):
                self._folder.mkdir(parents=True, exist_ok=True)
            with reporting(f"write in {self._folder}"), contextlib.suppress(TimeoutError):
                if not self._ended:
                    self._folder_lock.acquire(timeout=0)
            return self._folder_lock.is_locked

    def add(self, record: Record, image: KvImage | None) -> None:
        with self._one_call:
            if self._ended:
                return
            image = snapshot.matching(image, record)
            pages = [] if image is None else blocks.split(image)
            for name, data in pages:
                if name not in self._blocks:
                    blocks.write(self._folder, name, data, sync=os.fsync)
                    self._blocks[name] = None
            parts = snapshot.encode(self._origin, record, image, [name for name, _ in pages])
            file = f"{_stem(record.name)}{parts[-1].hex()}{_SUFFIX}"
            write_atomically(self._folder / file, parts, prefix=blocks.TEMPORARY, sync=os.fsync)
            self._snapshots.append(file)

    def keep_earlier(self, name: str) -> None:
        """Carries over the earlier save's copy of a conversation that cannot be read, if there is one."""
        with self._one_call, contextlib.suppress(SnapshotError):
            for file in read_index(self._folder).snapshots:
                header = snapshot.read(self._folder / file).header if file.startswith(_stem(name)) else None
                if header and header.name == name:
                    self._snapshots.append(file)
                    self._blocks |= dict.fromkeys(header.kv_blocks)

    def commit(self, meta: dict[str, Any]) -> None:
        with self._one_call, reporting(f"write in {self._folder}"):
            if self._ended:
                return
            with contextlib.suppress(SnapshotError):
                earlier = read_index(self._folder)
                self._superseded = [file for file in earlier.snapshots if file.endswith(".kva")]
            index = Index(VERSION, self._snapshots, list(self._blocks), meta)
            sync_folder(self._folder)
            write_atomically(self._folder / INDEX, [msgspec.json.encode(index)], prefix=blocks.TEMPORARY)
            sync_folder(self._folder)

    def end(self) -> None:
        """Removes what the index on disk does not need, be that the earlier save's files or this one's."""
        with self._one_call:
            self._ended = True
            if self._folder_lock.is_locked:
                with contextlib.suppress(SnapshotError, OSError):  # The next save tries again.
                    self._sweep()
                self._folder_lock.release()

    def _sweep(self) -> None:
        folder = self._folder
        index = read_index(folder) if (folder / INDEX).exists() else Index(VERSION)
        needed = {*index.snapshots, *(blocks.path_of(folder, name).name for name in index.blocks)}
        ours = {path.name for pattern in _OURS for path in folder.glob(pattern)}
        for file in ours.union(self._superseded) - needed:
            (folder / file).unlink(missing_ok=True)
