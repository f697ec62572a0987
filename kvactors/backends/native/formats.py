"""Turns rows of weights into the panels that src/formats.h describes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvactors.backends.native.library import Program, Step
from kvactors.backends.native.operations import Format, Matrix, Pack
from kvactors.errors import ModelError
from kvactors.kvcache.base import Bytes
from kvactors.models.sources import Blocks, Floats

PANEL, BLOCK = 32, 32
_ROUNDED = {Format.int8: (64, 8), Format.int4: (64, 4.5), Format.f16: (32, 16)}
"""The formats that the kernels round to: the multiple that inputs are padded to, and a weight's bits."""


class Rounding(NamedTuple):
    """How a matrix is rounded. Its inputs are multiplied by `factors`, and its weights divided by them."""

    format: Format
    factors: Floats | None = None
    mean: Floats | None = None
    """Of the inputs."""

    def to(self, kind: Format) -> "Rounding":
        """f16 needs no balance."""
        return Rounding(kind) if kind == Format.f16 else self._replace(format=kind)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def pad_rows(rows: NDArray[Any], unit: int) -> NDArray[Any]:
    missing = -len(rows) % unit
    return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)]) if missing else rows


def input_factors(rounding: Rounding, inputs: int) -> Bytes:
    """What comes before a matrix's panels."""
    factors = np.ones(round_up(inputs, _ROUNDED.get(rounding.format, (BLOCK,))[0]), np.float32)
    if rounding.factors is not None:
        factors[:inputs] = rounding.factors
    return factors.view(np.uint8)


def packed_bytes(kind: Format, rows: int, inputs: int) -> int:
    unit, bits = _ROUNDED[kind]
    width = round_up(inputs, unit)
    return 4 * width + round_up(rows, PANEL) * (8 + int(width * bits) // 8)


def round_matrix(weights: Floats, bias: Floats, rounding: Rounding, threads: int = 1) -> Matrix:
    rows, inputs = weights.shape
    factors = input_factors(rounding, inputs)
    data = np.empty(packed_bytes(rounding.format, rows, inputs), np.uint8)
    data[: len(factors)] = factors
    headers = data[len(factors) :].view(np.float32).reshape(round_up(rows, PANEL) // PANEL, -1)
    headers[:, PANEL : 2 * PANEL] = pad_rows(bias, PANEL).reshape(-1, PANEL)
    matrix = Matrix(data, len(data), rounding.format, inputs, rows)
    mean = np.zeros(inputs, np.float32) if rounding.mean is None else rounding.mean
    Program([Pack(matrix, pad_rows(weights, PANEL), mean)], threads).run(Step.of_rows(1))
    return matrix


def round_runs(
    runs: Iterable[tuple[Floats, Floats]], inputs: int, rounding: Rounding, threads: int
) -> Iterator[Bytes]:
    """Yields the bytes of one matrix, from runs of whole panels' rows and their biases."""
    yield (factors := input_factors(rounding, inputs))
    for rows, bias in runs:
        yield round_matrix(rows, bias, rounding, threads).data[len(factors) :]


class _Decoded(NamedTuple):
    """ggml's blocks, taken apart. Each array has a row of bytes for each block."""

    codes: NDArray[Any]
    halves: NDArray[Any]
    """The f16 scale, and the minimum if there is one."""
    multipliers: NDArray[Any] | None = None


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks values of `bits` bits. In each `run` of bytes, the lowest bits hold the first `run` values."""
    runs = data.reshape(len(data), -1, run)
    parts = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=2).reshape(len(data), -1)


def _k_quant(data: Bytes) -> _Decoded:
    """Q4_K or Q5_K. Their minimums are subtracted, so that f16's sign is flipped."""
    low, high = data[:, 4:12].reshape(-1, 2, 4), _fields(data[:, 12:16], 4, 4).reshape(-1, 2, 4)
    multipliers = np.concatenate([low & 63, high | low >> 6 << 4], axis=2).swapaxes(1, 2).reshape(-1, 16)
    codes = _fields(data[:, -128:], 4, 32)
    if data.shape[1] > 144:
        codes |= _fields(data[:, 16:48], 1, 32) << 4
    return _Decoded(codes, data[:, :4] ^ np.array([0, 0, 0, 128], np.uint8), multipliers)


def _q6_k(data: Bytes) -> _Decoded:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) << 4
    return _Decoded(codes, data[:, 208:], data[:, 192:208])


GGML: dict[str, tuple[int, int, Callable[[Bytes], _Decoded]]] = {
    "Q4_0": (18, 4, lambda data: _Decoded(_fields(data[:, 2:], 4, 16), data[:, :2])),
    "Q4_1": (20, 4, lambda data: _Decoded(_fields(data[:, 4:], 4, 16), data[:, :4])),
    "Q8_0": (34, 8, lambda data: _Decoded(data[:, 2:] ^ 128, data[:, :2])),
    "Q4_K": (144, 4, _k_quant),
    "Q5_K": (176, 5, _k_quant),
    "Q6_K": (210, 6, _q6_k),
}
"""The formats that run with their values unchanged: a block's bytes, a code's bits, and a decoder."""


def rearrange(blocks: Blocks, bias: Floats) -> Bytes:
    """Returns the panels of some rows of a quantised matrix."""
    size, bits, decode = GGML[blocks.type]
    data = pad_rows(blocks.data, PANEL)
    codes, halves, multipliers = decode(data.reshape(-1, size))
    scales = np.ascontiguousarray(halves).view(np.float16)
    if not np.isfinite(scales).all():
        raise ModelError("The model's weights hold NaN or infinity. Download it again.")
    steps = codes.view(np.uint32).reshape(len(codes), -1, BLOCK // 4)
    if bits < 8:
        low, high = steps & 0x0F0F0F0F, steps >> 4 & 0x0F0F0F0F
        lines = [low[..., 0::2] | low[..., 1::2] << 4]
        for group in np.split(high, bits - 4, axis=2) if bits > 4 else ():
            lines.append(np.zeros_like(high[..., :1]))
            for step in range(group.shape[2]):
                lines[-1][..., 0] |= group[..., step] << step * (bits - 4)
        steps = np.concatenate(lines, axis=2)
    parts: list[NDArray[Any]] = [scales, steps]
    if multipliers is not None:
        parts.insert(1, np.ascontiguousarray(multipliers).view(np.uint32))
    panels, spans = len(data) // PANEL, data.shape[1] // size

    def by_panel(values: NDArray[Any]) -> Bytes:
        """From [rows, spans, values] to the bytes of [panels, spans, values, PANEL]."""
        turned = np.ascontiguousarray(values.reshape(panels, PANEL, spans, -1).transpose(0, 2, 3, 1))
        return turned.reshape(panels, spans, -1).view(np.uint8)

    body = np.concatenate([by_panel(each) for each in parts], axis=2).reshape(panels, -1)
    header = np.full((panels, 2 * PANEL), blocks.scale, np.float32)
    header[:, PANEL:] = pad_rows(bias, PANEL).reshape(panels, PANEL)
    return np.concatenate([header.view(np.uint8), body], axis=1).reshape(-1)
