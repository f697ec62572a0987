"""Copying a stateful request's variables out and in."""

import math
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from kvactors.kvcache.base import Bytes, Copying


class _Variable(NamedTuple):
    dims: list[int]
    axis: int | None
    """The axis that grows with the tokens. Recurrent state has none."""
    stored: np.dtype[Any]
    native: np.dtype[Any]

    def shape(self, length: int) -> list[int]:
        return [length if axis == self.axis else dim for axis, dim in enumerate(self.dims)]

    def size(self, length: int) -> int:
        return math.prod(self.shape(length)) * self.stored.itemsize


class StateLayout:
    """A request's variables as one run of bytes, in the order of their names."""

    def __init__(self, graph: ov.Model, kv_precision: str) -> None:
        self._variables: dict[str, _Variable] = {}
        reads = (op for op in graph.get_ops() if op.get_type_name() == "ReadValue")
        for read in sorted(reads, key=lambda op: op.get_variable_id()):
            shape = list(read.get_output_partial_shape(0))
            axis = max((i for i, dim in enumerate(shape) if dim.is_dynamic), default=0) or None
            native = np.dtype(read.get_output_element_type(0).to_dtype())
            stored = np.dtype(np.float16) if axis and kv_precision == "f16" and native.kind == "f" else native
            dims = [1 if dim.is_dynamic else dim.get_length() for dim in shape]
            self._variables[read.get_variable_id()] = _Variable(dims, axis, stored, native)
        self.recurrent = any(variable.axis is None for variable in self._variables.values())
        self.fixed_bytes = sum(variable.size(0) for variable in self._variables.values())
        self.token_bytes = sum(variable.size(1) for variable in self._variables.values()) - self.fixed_bytes

    def size(self, length: int) -> int:
        return self.fixed_bytes + length * self.token_bytes

    def read(self, request: ov.InferRequest, held: int, keep: NDArray[np.intp]) -> Copying[Bytes | None]:
        """The positions `keep` of the `held` that the request has, or None if its state has another shape."""
        states = {state.name: state for state in request.query_state()}
        data = np.empty(self.size(len(keep)), np.uint8)
        for name, variable, part in self._views(data, len(keep)):
            yield part.nbytes
            array = states[name].state.data
            if list(array.shape) != variable.shape(held):
                return None
            part[...] = (
                array if variable.axis is None or len(keep) == held else array.take(keep, variable.axis)
            )
        return data

    def write(self, request: ov.InferRequest, data: Bytes, length: int) -> None:
        states = {state.name: state for state in request.query_state()}
        for name, variable, part in self._views(data, length):
            # A plugin may keep the tensor, so it gets memory of its own.
            tensor = ov.Tensor(ov.Type(variable.native), ov.Shape(list(part.shape)))
            tensor.data[...] = part
            states[name].state = tensor

    def shorten(self, data: Bytes, length: int, keep: int) -> Bytes:
        """The first `keep` positions of `data`, which has `length`."""
        if keep == length:
            return data
        short = np.empty(self.size(keep), np.uint8)
        for (_, _, whole), (_, _, part) in zip(
            self._views(data, length), self._views(short, keep), strict=True
        ):
            part[...] = whole[tuple(map(slice, part.shape))]
        return short

    def _views(self, data: Bytes, length: int) -> list[tuple[str, _Variable, NDArray[Any]]]:
        views, at = [], 0
        for name, variable in self._variables.items():
            part = data[at : at + variable.size(length)]
            views.append((name, variable, part.view(variable.stored).reshape(variable.shape(length))))
            at += part.size
        return views
