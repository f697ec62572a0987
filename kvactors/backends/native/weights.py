"""A model's packed weights: one file in the order in which a step reads it, and an index."""

import contextlib
import mmap
import sys
from collections.abc import Callable
from typing import IO, Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from kvactors.backends.native.library import Unavailable
from kvactors.backends.native.operations import Format, Matrix, Precision
from kvactors.kvcache.base import Bytes
from kvactors.models.sources import Floats, Source
from kvactors.models.spec import Projection


class Product(NamedTuple):
    """What a lowering asks to have packed: projections that are stacked, for each expert or just once."""

    experts: tuple[tuple[Projection, ...], ...]
    gated: bool = False
    """Whether the first half of the rows gates the second."""
    least: Literal["int4", "int8", "f16"] = "int4"
    """The narrowest format that it may be rounded to."""

    @property
    def name(self) -> str:
        return self.experts[0][0].name

    @property
    def inputs(self) -> int:
        return self.experts[0][0].columns


class Weights(Protocol):
    index: "Index"

    def matrices(self, product: Product) -> list[Matrix]:
        """Usually one. Where parts are stored in different formats, each matrix gives the next outputs."""

    def vector(self, name: str, size: int, read: Callable[[Source], Floats]) -> Floats:
        """`read` is called only while packing."""


class Entry(msgspec.Struct, array_like=True):
    start: int
    stop: int
    format: Format | None = None
    """None for a vector."""
    rows: int = 0


class Index(msgspec.Struct):
    version: int
    fingerprint: str
    """The model's."""
    entries: dict[str, list[Entry]] = {}
    digest: str = ""
    """Of the file's bytes, and of the fields that say how to use them."""
    errors: dict[str, float] = {}
    """For each matrix that was rounded, the relative error of its outputs on the calibration text."""
    widened: dict[str, str] = {}
    """The matrices that got more bits, with the reason."""
    wide_kv: dict[str, tuple[Precision, str]] = {}
    """The attention layers whose KV must not be int8: the least precision, and the reason."""
    wide_embedding: bool = False
    """Whether tokens are looked up in a table of f16."""
    divergence: tuple[float, float] | None = None
    """From the unrounded model on the calibration text, in nats: the kernels' and OpenVINO's."""


class PackedWeights:
    """Maps the file, so that processes share its memory."""

    def __init__(self, file: IO[bytes], index: Index) -> None:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":
            # Fewer TLB misses make a step about a tenth quicker. Linux may be built without huge pages.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.data: Bytes = np.frombuffer(memory, np.uint8)
        self.index = index

    def matrices(self, product: Product) -> list[Matrix]:
        return [
            Matrix(data, len(data), entry.format, product.inputs, entry.rows, len(product.experts))
            for entry in self.index.entries.get(product.name, ())
            if entry.format is not None
            and entry.rows > 0
            and len(data := self.data[entry.start : entry.stop])
        ]

    def vector(self, name: str, size: int, read: Callable[[Source], Floats]) -> Floats:
        for entry in self.index.entries.get(name, ()):
            if len(data := self.data[entry.start : entry.stop]) == 4 * size:
                return data.view(np.float32)
        raise Unavailable(f"the packed weights lack {name}")
