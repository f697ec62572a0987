"""Rearranges a built graph's quantised weights into the panels that `src/kernels.h` describes.

No weight changes its value, so the kernels and the stock operations run the same model.
"""

import contextlib
import json
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from kvactors.backends.native.build import Unavailable
from kvactors.errors import ModelError
from kvactors.kvcache.base import Bytes
from kvactors.models.cache import cached
from kvactors.models.model import Built
from kvactors.models.spec import Attention, Decoder, Norm, Projection

VERSION = 1
"""Raise this with any change to the packed format."""
GROUP, PANEL, STEPS = 64, 32, 16
_HEADER_BYTES = 2 * PANEL * 4
_PANELS_AT_ONCE = 32
_HUGE_PAGE = 2 * 2**20
_DATA, _INDEX = "packed.bin", "packed.json"


class Packed(NamedTuple):
    data: Bytes
    bits: int
    """Of each weight: 4 or 8 in a matrix, and 32 in a norm's gain."""


def packed_weights(built: Built, read_graph: Callable[[], ov.Model]) -> dict[str, Packed]:
    """Maps them from the cache, by the name of the norm or of the first projection."""
    try:
        folder = cached(
            f"{built.weights}-packed",
            built.origin,
            [VERSION, built.fingerprint],
            lambda folder: _write(built.spec, read_graph(), folder),
        )
    except ModelError as error:
        raise Unavailable(f"the weights cannot be packed in the cache ({error.__cause__})") from error
    with (folder / _DATA).open("rb") as file:
        # Copy-on-write only because OpenVINO refuses a read-only array. Nothing writes to it.
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Fewer TLB misses make a step about a tenth quicker. Linux may be built without huge pages.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(memory, np.uint8)
    index = json.loads((folder / _INDEX).read_bytes())
    return {name: Packed(data[start:stop], bits) for name, (start, stop, bits) in index.items()}


class Embedding:
    """Looks rows up in a packed int8 matrix, which in a tied model is also the LM head."""

    def __init__(self, matrix: Packed, width: int) -> None:
        groups = -(-width // GROUP)
        panels = matrix.data.reshape(-1, _HEADER_BYTES + groups * GROUP * PANEL)
        self._scales = panels[:, : 4 * PANEL].view(np.float32)
        self._words = panels[:, _HEADER_BYTES:].view(np.uint32).reshape(-1, groups * STEPS, PANEL)
        self._width = width

    def __call__(self, tokens: Sequence[int], into: NDArray[np.float32]) -> None:
        panel, column = np.divmod(tokens, PANEL)
        codes = np.ascontiguousarray(self._words[panel, :, column] ^ np.uint32(0x80808080)).view(np.int8)
        rows = codes.reshape(len(tokens), -1, STEPS, 4).swapaxes(2, 3).reshape(len(tokens), -1)
        np.multiply(rows[:, : self._width], self._scales[panel, column, None], out=into)


class _Matrix(NamedTuple):
    """As the stock graph stores it. Each array has a row for each output."""

    values: Bytes
    """int8, or two 4-bit codes to a byte."""
    scales: NDArray[np.float16]
    zeros: Bytes
    """With no columns in an int8 matrix."""
    bias: NDArray[np.float32]

    def rows(self, start: int, stop: int) -> "_Matrix":
        return _Matrix._make(array[start:stop] for array in self)


class _Writer:
    def __init__(self, graph: ov.Model, file: IO[bytes]) -> None:
        self._constants = {op.friendly_name: op for op in graph.get_ops() if op.get_type_name() == "Constant"}
        self._file, self._pending = file, bytearray()
        self.index: dict[str, tuple[int, int, int]] = {}

    def norms(self, *norms: Norm | None) -> None:
        if names := [norm.name for norm in norms if norm]:
            self._add(names[0], (self._constants[f"{name}.weight"].data for name in names), 32)

    def matrix(self, projection: Projection) -> None:
        self._add_panels(projection.name, [self._read(projection)])

    def gated(self, gate_up: Sequence[Projection]) -> None:
        halves = [self._read(projection) for projection in gate_up]
        if len(halves) == 1:
            size = gate_up[0].rows // 2
            halves = [halves[0].rows(0, size), halves[0].rows(size, 2 * size)]
        self._add_panels(gate_up[0].name, halves)

    def flush(self, size: int | None = None) -> None:
        self._file.write(self._pending[:size])
        del self._pending[:size]

    def _read(self, projection: Projection) -> _Matrix:
        values, scales, zeros, bias = (
            self._constants.get(f"{projection.name}.{part}") for part in ("weight", "scales", "zeros", "bias")
        )
        assert values is not None
        assert scales is not None
        rows, count = projection.rows, 0 if zeros is None else scales.data.size
        matrix = _Matrix(
            values.data.reshape(-1).view(np.uint8).reshape(rows, -1),
            scales.data.reshape(rows, -1),
            (np.empty(0, np.uint8) if zeros is None else _nibbles(zeros.data))[:count].reshape(
                rows, count // rows
            ),
            np.zeros(rows, np.float32) if bias is None else bias.data.reshape(rows),
        )
        if values.get_element_type() != ov.Type.i4:
            return matrix
        # A signed code is an unsigned one with the zero point 8, and a long group is several short ones.
        spread = matrix.scales.repeat(projection.columns // GROUP // matrix.scales.shape[1], axis=1)
        return _Matrix(
            matrix.values ^ np.uint8(0x88), spread, np.full(spread.shape, 8, np.uint8), matrix.bias
        )

    def _add_panels(self, name: str, parts: Sequence[_Matrix]) -> None:
        step = _PANELS_AT_ONCE * PANEL // len(parts)
        starts = range(0, len(parts[0].values), step)
        pieces = (_panels([part.rows(start, start + step) for part in parts]) for start in starts)
        self._add(name, pieces, 4 if parts[0].zeros.size else 8)

    def _add(self, name: str, pieces: Iterable[NDArray[Any]], bits: int) -> None:
        self._pending += bytes(-len(self._pending) % 64)
        start = self._file.tell() + len(self._pending)
        for piece in pieces:
            self._pending += piece.tobytes()
            # Written in whole huge pages, the file is also cached and mapped in them.
            self.flush(len(self._pending) // _HUGE_PAGE * _HUGE_PAGE)
        self.index[name] = start, self._file.tell() + len(self._pending), bits


def _write(spec: Decoder, graph: ov.Model, folder: Path) -> None:
    """In the order in which they run, so that the prefetching of one matrix carries on into the next."""
    with (folder / _DATA).open("wb") as file:
        writer = _Writer(graph, file)
        for layer in spec.layers:
            writer.norms(layer.mixer_norm)
            if isinstance(layer.mixer, Attention):
                writer.norms(*layer.mixer.qk_norms)
            for projection in layer.mixer.projections:
                writer.matrix(projection)
            writer.norms(layer.mixer_post_norm)
            writer.norms(layer.mlp_norm)
            writer.gated(layer.mlp.gate_up)
            writer.matrix(layer.mlp.down)
            writer.norms(layer.mlp_post_norm)
        writer.norms(spec.final_norm)
        writer.matrix(spec.head)
        if not spec.tied:
            writer.matrix(spec.embedding)
        writer.flush()
    (folder / _INDEX).write_text(json.dumps(writer.index), encoding="utf-8")


def _panels(parts: Sequence[_Matrix]) -> Bytes:
    """[panels, bytes]. Each of `parts` fills an equal share of every panel."""
    share = PANEL // len(parts)
    values, scales, zeros, bias = (
        np.concatenate([_split(array, 0, share) for array in arrays], axis=1)
        for arrays in zip(*parts, strict=True)
    )
    codes = _nibbles(values).reshape(len(values), PANEL, -1) if zeros.size else values ^ np.uint8(128)
    # From [panel, output, group, quarter, step] to [panel, group, step, output, quarter].
    codes = _split(_split(codes, 2, GROUP), 3, STEPS).transpose(0, 2, 4, 1, 3)
    if not zeros.size:
        return _join([scales.astype(np.float32), bias, codes], axis=1)
    pairs = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
    blocks = _join([pairs, scales.swapaxes(1, 2), zeros.astype(np.float16).swapaxes(1, 2)], axis=2)
    return _join([np.ones_like(bias), bias, blocks], axis=1)


def _nibbles(packed: NDArray[Any]) -> Bytes:
    data = packed.reshape(-1).view(np.uint8)
    return np.stack([data & 15, data >> 4], axis=1).reshape(-1)


def _split(array: NDArray[Any], axis: int, size: int) -> NDArray[Any]:
    """Makes two axes of one, the second of `size`, after padding it with zeros to a multiple of that."""
    count = -(-array.shape[axis] // size)
    if missing := count * size - array.shape[axis]:
        array = np.pad(array, [(0, missing * (each == axis)) for each in range(array.ndim)])
    return array.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :])


def _join(arrays: Sequence[NDArray[Any]], axis: int) -> Bytes:
    """Concatenates the bytes of all that lies in `axis` and behind it."""
    flat = (np.ascontiguousarray(array).reshape(*array.shape[:axis], -1) for array in arrays)
    return np.concatenate([array.view(np.uint8) for array in flat], axis=axis)
