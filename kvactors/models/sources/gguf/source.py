"""Reads a GGUF file's tensors, by an index that `unpack` has made of them."""

import math
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvactors.models.sources.base import Blocks, Floats, Shape, Source
from kvactors.models.spec import Norm

INDEX = "tensors.json"


class Entry(NamedTuple):
    """Where one of the spec's tensors lies. It may be a run of rows in a larger one."""

    file: int
    offset: int
    size: int
    type: str
    shape: Shape
    paired_head: int = 0
    """If set, each head of this size has the two channels that RoPE turns together as neighbouring rows."""


class Gguf(Source):
    def __init__(self, paths: list[Path], folder: Path) -> None:
        """`folder` has the index."""
        super().__init__(paths, paths, folder)
        self._folder = folder

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: entry.shape for name, entry in self._index.items()}

    def gain(self, norm: Norm) -> Floats:
        """llama.cpp's converter has added the offset."""
        return super().gain(norm._replace(offset=0))

    def stored_rows(self, name: str, start: int, stop: int) -> Floats:
        import gguf  # A warm start does not pay for this import.

        entry = self._index[name]
        values = gguf.dequantize(self._bytes(entry, start, stop), gguf.GGMLQuantizationType[entry.type])
        if name.endswith(".A_log"):  # It is stored as -exp(A_log).
            values = np.log(np.maximum(-values.astype(np.float64), math.ulp(0)))
        return np.array(values, np.float32).reshape(-1, *entry.shape[1:])

    def stored_blocks(self, name: str) -> Blocks | None:
        entry = self._index[name]
        return (
            None if entry.type in ("F32", "F16", "BF16") else Blocks(entry.type, self._bytes(entry, 0, None))
        )

    def _bytes(self, entry: Entry, start: int, stop: int | None) -> NDArray[np.uint8]:
        rows = entry.shape[0]
        mapped = np.asarray(
            np.memmap(self.paths[entry.file], np.uint8, "r", entry.offset, (rows, entry.size // rows))
        )
        if not entry.paired_head:
            return mapped[start:stop]
        order = np.arange(rows).reshape(-1, entry.paired_head // 2, 2).swapaxes(1, 2).reshape(-1)
        return mapped[order[start:stop]]

    @cached_property
    def _index(self) -> dict[str, Entry]:
        return msgspec.json.decode((self._folder / INDEX).read_bytes(), type=dict[str, Entry])
