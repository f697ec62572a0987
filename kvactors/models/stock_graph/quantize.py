"""Compresses weight matrices into the subgraphs that OpenVINO's plugins run without expanding."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from kvactors.errors import ModelError
from kvactors.models.model import SYMMETRIC_GROUP
from kvactors.models.sources import Floats

# The NPU plugin unpacks groups only in multiples of 64.
INT4_GROUP = 64

_TYPES = {
    "f32": ov.Type.f32,
    "f16": ov.Type.f16,
    "int8": ov.Type.i8,
    "int4": ov.Type.u4,
    "int4-sym": ov.Type.i4,
}
_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6)
# Scales are stored as f16, and must not round to zero.
_SMALLEST_SCALE = float(np.finfo(np.float16).smallest_subnormal)


@dataclass(frozen=True)
class Matrix:
    values: ov.Node
    scales: ov.Node | None = None
    zeros: ov.Node | None = None

    def expand(self) -> ov.Node:
        """Returns the f32 matrix. Plugins fuse these nodes into a consumer, so each needs its own."""
        if self.scales is None:
            node = self.values
            if node.get_element_type() != ov.Type.f32:
                node = ops.convert(node, ov.Type.f32)
                # The mark that keeps a plugin from folding the conversion into an f32 copy.
                node.get_rt_info()["decompression_0"] = ""
            return node
        node = ops.convert(self.values, ov.Type.f16)
        if self.zeros is not None:
            node = ops.subtract(node, ops.convert(self.zeros, ov.Type.f16))
        node = ops.multiply(node, self.scales)
        rows, *groups = self.values.get_output_shape(0)
        if len(groups) > 1:
            node = ops.reshape(node, np.array([rows, np.prod(groups)], np.int64), special_zero=False)
        return ops.convert(node, ov.Type.f32)


class Compressor:
    """Keeps finished matrices in a mapped scratch file, so that memory holds one block at a time."""

    def __init__(self, scratch: IO[bytes], weights: str, values: int, *, by_row: bool) -> None:
        """With `by_row`, int4-sym has a scale for each row rather than for each group."""
        self._scratch, self.weights, self._by_row = scratch, weights, by_row
        # An upper bound, with room for alignment; what is never written takes no disk on most systems.
        size = values * max(_TYPES[weights].bitwidth // 8, 1) + (1 << 20)
        self._mapped = np.memmap(scratch, np.uint8, "w+", shape=size)
        scratch.seek(0)

    def matrix(self, blocks: Iterable[Floats], shape: tuple[int, int], *, sensitive: bool = False) -> Matrix:
        """With 4 bits, a `sensitive` matrix, or one that does not divide into groups, stays int8."""
        rows, columns = shape
        kind, row = _layout(self.weights, columns, sensitive, self._by_row)
        start = self._scratch.seek(-self._scratch.tell() % 64, 1)
        extras = []
        for block in blocks:
            values, *rest = _ENCODERS[kind](block.reshape(len(block), *row))
            # Through the file and not the map, a full disk is an OSError instead of a crash.
            self._scratch.write((_pack(values) if _TYPES[kind].bitwidth == 4 else values).tobytes())
            extras.append(rest)
        self._scratch.flush()
        stored = self._mapped[start : self._scratch.tell()]
        scales, zeros = [*(np.concatenate(parts) for parts in zip(*extras, strict=True)), None, None][:2]
        return Matrix(
            _constant(stored, [rows, *row], _TYPES[kind], shared=True),
            None if scales is None else ops.constant(scales),
            None if zeros is None else _constant(_pack(zeros), list(zeros.shape), ov.Type.u4, shared=False),
        )


def as_rounded(block: Floats, weights: str, sensitive: bool) -> Floats:
    """The values that a graph of whole-number `weights` has in place of some rows."""
    kind, row = _layout(weights, block.shape[1], sensitive, by_row=False)
    codes, scales, *zeros = _ENCODERS[kind](block.reshape(len(block), *row))
    values: Floats = codes.astype(np.float32)
    if zeros:
        values -= zeros[0]
    values *= scales.astype(np.float32)
    return values.reshape(block.shape)


def _layout(kind: str, columns: int, sensitive: bool, by_row: bool) -> tuple[str, list[int]]:
    """The format that a matrix gets, and the shape of its rows."""
    if _TYPES[kind].bitwidth == 4 and (sensitive or columns % INT4_GROUP):
        kind = "int8"
    group = {"int4": INT4_GROUP, "int4-sym": None if by_row else SYMMETRIC_GROUP}.get(kind)
    return kind, [columns] if group is None else [columns // group, group]


def _constant(data: NDArray[np.uint8], shape: list[int], element: ov.Type, *, shared: bool) -> ov.Node:
    return ov.op.Constant(ov.Tensor(data, ov.Shape(shape), element), shared_memory=shared)


def _half(values: Floats) -> NDArray[np.float16]:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise ModelError('The model has weights too large for 16 bits. Load it with weights="f32".')
    return values.astype(np.float16)


def _pack(nibbles: NDArray[Any]) -> NDArray[np.uint8]:
    flat = nibbles.reshape(-1).view(np.uint8) & 15
    if flat.size % 2:
        flat = np.append(flat, np.uint8(0))
    return (flat[0::2] | (flat[1::2] << 4)).astype(np.uint8, copy=False)


def _int8(block: Floats) -> tuple[NDArray[Any], ...]:
    """Rounds symmetrically, with one scale for each row."""
    scales = _half(np.maximum(np.abs(block).max(axis=1, keepdims=True) / 127, _SMALLEST_SCALE))
    return np.rint(block / scales.astype(np.float32)).clip(-127, 127).astype(np.int8), scales


def _int4(groups: Floats) -> tuple[NDArray[Any], ...]:
    """Rounds asymmetrically, with a scale and a zero point for each group of a row."""
    low = np.minimum(groups.min(axis=2, keepdims=True), 0)
    high = np.maximum(groups.max(axis=2, keepdims=True), 0)
    scales = _half(np.maximum((high - low) / 15, _SMALLEST_SCALE))
    step = scales.astype(np.float32)
    zeros = np.rint(-low / step).clip(0, 15)
    values = (np.rint(groups / step) + zeros).clip(0, 15)
    return values.astype(np.uint8), scales, zeros.astype(np.uint8)


def _int4_symmetric(groups: Floats) -> tuple[NDArray[Any], ...]:
    """Codes run from -8 to 7, so a scale takes the sign that puts the group's extreme at -8.

    Clipping the extreme refines all the other weights, so each group takes the clip with the least error.
    """
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)

    def codes(scales: NDArray[np.float16]) -> Any:
        return np.rint(groups / scales.astype(np.float32)).clip(-8, 7)

    tried = [
        _half(np.copysign(np.maximum(np.abs(extreme) * c / 8, _SMALLEST_SCALE), -extreme)) for c in _CLIPS
    ]
    errors = [np.square(codes(scales) * scales - groups).sum(axis=-1, keepdims=True) for scales in tried]
    best = np.choose(np.argmin(errors, axis=0), tried)
    return codes(best).astype(np.int8), best


_ENCODERS = {
    "f32": lambda block: (block,),
    "f16": lambda block: (_half(block),),
    "int8": _int8,
    "int4": _int4,
    "int4-sym": _int4_symmetric,
}
