"""KV in files that are named by their content, so that what conversations share is stored once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from kvactors.errors import SnapshotError
from kvactors.kvcache.base import Bytes, KvImage
from kvactors.store.files import Data, Sync, reporting, write_atomically

SUFFIX = ".kvblock"
TEMPORARY = ".part-"
"""How a file's name starts while it is being written."""
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


def digest(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def split(image: KvImage) -> list[tuple[str, memoryview]]:
    """Returns the image's pages with their digests. KV that has no pages is one block."""
    pages = image.data.reshape(-1, image.page_bytes or image.data.size)
    return [(digest(page.data), page.data) for page in pages]


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}{SUFFIX}"


def write(folder: Path, name: str, data: Data, *, sync: Sync) -> None:
    """Writes the block `name`, unless its file is already there and sound."""
    path = path_of(folder, name)
    with reporting(f"write {path}"):
        if not path.exists() or digest(path.read_bytes()) != name:
            write_atomically(path, [data], prefix=TEMPORARY, sync=sync)


def read(folder: Path, names: Sequence[str]) -> Bytes | None:
    """Returns the blocks `names`, joined, or None if one is missing, as KV can be recomputed."""
    joined = bytearray()
    for name in names:
        with reporting(f"read {(path := path_of(folder, name))}"):
            try:
                data = path.read_bytes()
            except FileNotFoundError:
                return None
        if digest(data) != name:
            raise SnapshotError(f"{path} is damaged. It holds only KV: delete it, and that is recomputed.")
        joined += data
    return np.frombuffer(joined, np.uint8)
