"""A checkpoint: a folder of snapshots, and an index that says which of them belong together.

Files are named by their content, so a save changes none that the earlier index lists. Replacing the index
is therefore the one step at which it takes effect. docs/snapshots.md specifies the folder.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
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
Saved = tuple[Record, KvImage | None]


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


def write(
    folder: Path,
    origin: Origin,
    conversations: Iterable[Saved | str],
    meta: dict[str, Any],
    check_cancelled: Callable[[], None],
) -> None:
    """Replaces the checkpoint in `folder`, after any other save into it. It can take long.

    A bare name stands for a conversation that cannot be read: the earlier save's copy is kept, if any.
    """
    from filelock import FileLock  # Imported late, as it would slow every start.

    with reporting(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    with reporting(f"write in {folder}"), contextlib.ExitStack() as stack:
        lock = FileLock(folder / ".lock", mode=0o600)
        while not lock.is_locked:
            check_cancelled()
            with contextlib.suppress(TimeoutError):
                stack.enter_context(lock.acquire(timeout=0.05))
        earlier: list[str] = []
        with contextlib.suppress(SnapshotError):
            earlier = [file for file in read_index(folder).snapshots if file.endswith(".kva")]
        stack.callback(_sweep, folder, earlier)
        files, digests = list[str](), set[str]()
        for each in conversations:
            if isinstance(each, str):
                files += _earlier_copy(folder, earlier, each, digests)
            else:
                files.append(_write_snapshot(folder, origin, *each, digests))
            check_cancelled()
        sync_folder(folder)
        index = msgspec.json.encode(Index(VERSION, files, sorted(digests), meta))
        write_atomically(folder / INDEX, [index], prefix=blocks.TEMPORARY)
        sync_folder(folder)


def _stem(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', name)[:40]}-"


def _write_snapshot(
    folder: Path, origin: Origin, record: Record, image: KvImage | None, digests: set[str]
) -> str:
    """Writes a snapshot and the blocks that `digests` lacks, which it adds. Returns the snapshot's file."""
    image = snapshot.matching(image, record)
    pages = [] if image is None else blocks.split(image)
    for digest, data in pages:
        if digest not in digests:
            blocks.write(folder, digest, data, sync=os.fsync)
            digests.add(digest)
    parts = snapshot.encode(origin, record, image, [digest for digest, _ in pages])
    file = f"{_stem(record.name)}{parts[-1].hex()}{_SUFFIX}"
    write_atomically(folder / file, parts, prefix=blocks.TEMPORARY, sync=os.fsync)
    return file


def _earlier_copy(folder: Path, earlier: list[str], name: str, digests: set[str]) -> list[str]:
    """Returns the one of the `earlier` files that holds `name`, if any, and adds its blocks to `digests`."""
    for file in (file for file in earlier if file.startswith(_stem(name))):
        with contextlib.suppress(SnapshotError):
            if (header := snapshot.read(folder / file, kv=False).header).name == name:
                digests.update(header.kv_blocks)
                return [file]
    return []


def _sweep(folder: Path, earlier: list[str]) -> None:
    """Removes what the index on disk does not need, be that the `earlier` save's files or this one's."""
    with contextlib.suppress(SnapshotError, OSError):  # The next save tries again.
        index = read_index(folder) if (folder / INDEX).exists() else Index(VERSION)
        needed = {*index.snapshots, *(blocks.path_of(folder, name).name for name in index.blocks)}
        ours = {path.name for pattern in _OURS for path in folder.glob(pattern)}
        for file in ours.union(earlier) - needed:
            (folder / file).unlink(missing_ok=True)
