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
    """A request's variables as one run of bytes: the recurrent ones, and then the keys and values."""

    def __init__(self, graph: ov.Model, kv_precision: str) -> None:
        self._variables: dict[str, _Variable] = {}
        for read in sorted(_reads(graph), key=lambda op: (bool(_growing_axis(op)), op.get_variable_id())):
            shape, axis = list(read.get_output_partial_shape(0)), _growing_axis(read)
            native = np.dtype(read.get_output_element_type(0).to_dtype())
            stored = np.dtype(np.float16) if axis and kv_precision == "f16" and native.kind == "f" else native
            dims = [1 if dim.is_dynamic else dim.get_length() for dim in shape]
            self._variables[read.get_variable_id()] = _Variable(dims, axis, stored, native)
        self.recurrent = has_recurrent_state(graph)
        self.fixed_bytes = sum(variable.size(0) for variable in self._variables.values())
        self.token_bytes = sum(variable.size(1) for variable in self._variables.values()) - self.fixed_bytes

    def size(self, length: int) -> int:
        return self.fixed_bytes + length * self.token_bytes

    def read(
        self, request: ov.InferRequest, held: int, keep: NDArray[np.intp], recurrent: Bytes | None
    ) -> Copying[Bytes | None]:
        """Copies positions `keep` of the request's `held`. Returns None if its state has another shape.

        `recurrent` is the recurrent state that goes with them, if that is not the request's present one.
        """
        states, data = _states(request), np.empty(self.size(len(keep)), np.uint8)
        data[: self.fixed_bytes] = self.read_recurrent(request) if recurrent is None else recurrent
        for name, variable, part in self._views(data, len(keep)):
            yield part.nbytes
            if variable.axis is not None:
                array = states[name].state.data
                if list(array.shape) != variable.shape(held):
                    return None
                part[...] = array if len(keep) == held else array.take(keep, variable.axis)
        return data

    def read_recurrent(self, request: ov.InferRequest) -> Bytes:
        """Copies the variables that do not grow, laid out as a whole state of no positions."""
        data = np.empty(self.fixed_bytes, np.uint8)
        if self.recurrent:
            states = _states(request)
            for name, variable, part in self._views(data, 0):
                if variable.axis is None:
                    part[...] = states[name].state.data
        return data

    def write(self, request: ov.InferRequest, data: Bytes, length: int) -> None:
        """With a `length` of 0, `data` is recurrent state, and the keys and values stay as they are."""
        states = _states(request)
        for name, variable, part in self._views(data, length):
            if length or variable.axis is None:
                # A plugin may keep the tensor, so it gets memory of its own.
                tensor = ov.Tensor(ov.Type(variable.native), ov.Shape(list(part.shape)))
                tensor.data[...] = part
                states[name].state = tensor

    def shorten(self, data: Bytes, length: int, keep: int, recurrent: Bytes | None) -> Bytes:
        """Returns the first `keep` positions of `data`, which has `length`, with their `recurrent` state."""
        short = np.empty(self.size(keep), np.uint8)
        for (*_, whole), (*_, part) in zip(self._views(data, length), self._views(short, keep), strict=True):
            part[...] = whole[tuple(map(slice, part.shape))]
        if recurrent is not None:
            short[: self.fixed_bytes] = recurrent
        return short

    def _views(self, data: Bytes, length: int) -> list[tuple[str, _Variable, NDArray[Any]]]:
        views, at = [], 0
        for name, variable in self._variables.items():
            part = data[at : at + variable.size(length)]
            views.append((name, variable, part.view(variable.stored).reshape(variable.shape(length))))
            at += part.size
        return views


def has_recurrent_state(graph: ov.Model) -> bool:
    return any(_growing_axis(read) is None for read in _reads(graph))


def _reads(graph: ov.Model) -> list[ov.Node]:
    return [op for op in graph.get_ops() if op.get_type_name() == "ReadValue"]


def _growing_axis(read: ov.Node) -> int | None:
    """Returns a variable's last axis of unknown size, unless that is the batch."""
    dynamic = [axis for axis, dim in enumerate(read.get_output_partial_shape(0)) if axis and dim.is_dynamic]
    return max(dynamic, default=None)


def _states(request: ov.InferRequest) -> dict[str, Any]:
    return {state.name: state for state in request.query_state()}
