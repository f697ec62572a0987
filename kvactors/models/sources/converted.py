"""Reads the weights back out of an IR that `stock_graph/` wrote, for a folder that has no others."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvactors.models.files import GRAPH
from kvactors.models.ir import read_ir
from kvactors.models.sources.base import Blocks, Floats, Shape, Source
from kvactors.models.spec import Decoder, Norm, Projection, projections, tensors

_BLOCK = 32
"""Values in a block of Q8_0, Q4_0 and Q4_1."""


class ConvertedGraph(Source):
    """The graph's constants are named after the spec's, and already have its scales and offsets applied."""

    def __init__(self, folder: Path, spec: Decoder) -> None:
        super().__init__([(folder / GRAPH).with_suffix(".bin")], folder, spec)
        self._spec = spec

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return dict(tensors(self._spec))

    def rows(self, projection: Projection, start: int, stop: int) -> Floats:
        return super().rows(projection._replace(scale=1), start, stop)

    def blocks(self, projection: Projection) -> list[Blocks] | None:
        return super().blocks(projection._replace(scale=1))

    def bias(self, projection: Projection) -> Floats | None:
        return super().bias(projection._replace(scale=1))

    def gain(self, norm: Norm) -> Floats:
        return super().gain(norm._replace(offset=0, scale=1))

    def stored_rows(self, name: str, start: int, stop: int) -> Floats:
        shape = self.shapes[name]
        if self._quantised(name):
            codes, scales, zeros = self._codes(name, start, stop)
            values = (codes - zeros.astype(np.float32)) * scales
        else:
            stack, first = self._stacks.get(name, (None, 0))
            constant = f"{stack.name}.{name.rpartition('.')[2]}" if stack else name
            values = self._constants[constant].data.reshape(-1, *shape[1:])[first + start : first + stop]
        return np.array(values, np.float32).reshape(-1, *shape[1:])

    def stored_blocks(self, name: str) -> Blocks | None:
        """Each of the graph's formats fits one of ggml's, with every code unchanged."""
        rows, columns = self.shapes[name]
        kind = self._quantised(name)
        if not kind or columns % _BLOCK:
            return None
        codes, scales, zeros = self._codes(name, 0, rows)
        headers = [scales, (scales * -zeros.astype(np.float16))] if kind == "u4" else [scales]
        headers = [header.repeat(codes.shape[2] // _BLOCK, axis=1) for header in headers]
        codes = codes.reshape(rows, -1, _BLOCK)
        if kind != "i8":
            codes = codes[..., : _BLOCK // 2] | codes[..., _BLOCK // 2 :] << 4
        data = np.concatenate([part.view(np.uint8) for part in (*headers, codes)], axis=2)
        return Blocks({"i8": "Q8_0", "i4": "Q4_0", "u4": "Q4_1"}[kind], data.reshape(rows, -1))

    def _quantised(self, name: str) -> str | None:
        """OpenVINO's name for the type of a matrix's codes. None for any tensor of floats."""
        if name not in self._stacks or not name.endswith(".weight"):
            return None
        kind: str = self._constants[f"{self._stacks[name][0].name}.weight"].get_element_type().get_type_name()
        return kind if kind in ("i8", "i4", "u4") else None

    def _codes(self, name: str, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Returns codes of [rows, groups, values], and each group's scale and zero point."""
        stack, first = self._stacks[name]
        rows, kind = slice(first + start, first + stop), self._quantised(name)
        scales = self._constants[f"{stack.name}.scales"].data.reshape(stack.rows, -1, 1)
        codes = self._constants[f"{stack.name}.weight"].data.reshape(stack.rows, -1)[rows]
        zeros: NDArray[Any] = np.zeros((1, 1, 1), np.uint8)
        if kind == "i4":
            codes, zeros = _nibbles(codes) ^ 8, zeros + 8
        elif kind == "u4":
            stored = _nibbles(self._constants[f"{stack.name}.zeros"].data)
            codes, zeros = _nibbles(codes), stored[: scales.size].reshape(scales.shape)[rows]
        return codes.reshape(stop - start, scales.shape[1], -1), scales[rows].copy(), zeros

    @cached_property
    def _constants(self) -> dict[str, Any]:
        graph = read_ir(self.paths[0].parent)
        return {op.friendly_name: op for op in graph.get_ops() if op.get_type_name() == "Constant"}

    @cached_property
    def _stacks(self) -> dict[str, tuple[Projection, int]]:
        """For each module's weight and bias, the projection that it is stacked in and its first row there."""
        found: dict[str, tuple[Projection, int]] = {}
        for projection in projections(self._spec):
            for parts in projection.weights, projection.biases:
                first = 0
                for name, shape in parts:
                    found[name] = projection, first
                    first += shape[0]
        return found


def _nibbles(packed: NDArray[Any]) -> NDArray[np.uint8]:
    data = packed.reshape(-1).view(np.uint8)
    return np.stack([data & 15, data >> 4], axis=1).reshape(-1)
