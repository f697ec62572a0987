"""A folder of snapshots, with a list that says which of them were saved together."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from kvactors._threads import ThreadPool
from kvactors.errors import Closed, SnapshotError
from kvactors.messages import Close
from kvactors.store.snapshot import write_atomically

INDEX = "conversations.json"


class Saveable(Protocol):
    @property
    def name(self) -> str: ...

    async def save(self, path: Path, *, kv: bool) -> object: ...

    def tell(self, message: Close) -> object: ...

    async def close(self) -> None: ...


C = TypeVar("C", bound=Saveable)


async def save(
    conversations: Sequence[Saveable],
    folder: Path,
    kv: bool,
    check_open: Callable[[], None],
    pool: ThreadPool,
) -> None:
    """A conversation that closes meanwhile is left out. If the runtime closes, the earlier list stays."""
    check_open()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or error
        raise SnapshotError(f"Cannot make the folder {folder}: {problem}.") from None
    files = []
    for chat in conversations:
        # Names may differ only in case or in characters that no file name can have.
        digest = hashlib.sha256(chat.name.encode()).hexdigest()[:12]
        file = f"{re.sub(r'[^A-Za-z0-9-]', '_', chat.name)[:40]}-{digest}.kva"
        try:
            await chat.save(folder / file, kv=kv)
        except Closed:
            check_open()
        else:
            files.append(file)
    await pool.run(partial(write_atomically, folder / INDEX, [msgspec.json.encode(files)]))


async def restore(load: Callable[[Path], Awaitable[C]], folder: Path) -> list[C]:
    try:
        files = msgspec.json.decode((folder / INDEX).read_text("utf-8-sig"), type=list[str])
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or error
        raise SnapshotError(f"Cannot read {folder / INDEX}, which Runtime.save writes: {problem}.") from None
    loaded: list[C] = []
    try:
        for file in files:
            loaded.append(await load(folder / Path(file).name))
    except BaseException:
        for chat in loaded:  # All are told first, in case the caller is interrupted again.
            chat.tell(Close())
        for chat in loaded:
            await chat.close()
        raise
    return loaded
