"""Shorthands for the small nodes of a graph."""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as ops


def ints(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def scalar(value: int) -> ov.Node:
    return ops.constant(np.array(value, np.int64))


def floats(values: object, rank: int = 0) -> ov.Node:
    return ops.constant(np.array(values, np.float32, ndmin=rank))


def dimension(x: ov.Node, axis: int) -> ov.Node:
    return ops.gather(ops.shape_of(x), ints(axis), scalar(0))


def parameter(name: str, shape: list[int], element: ov.Type) -> ov.Node:
    node = ops.parameter(shape, element, name=name)
    node.output(0).set_names({name})
    return node


def split(x: ov.Node, *sizes: int) -> list[ov.Output]:
    """Splits the last axis."""
    return list(ops.variadic_split(x, scalar(-1), ints(*sizes)).outputs())


def shaped(x: ov.Node, *shape: int) -> ov.Node:
    """Reshapes to [batch, new, *shape]."""
    return ops.reshape(x, ints(0, 0, *shape), special_zero=True)


def gather_heads(x: ov.Node, starts: Sequence[int], size: int) -> ov.Node:
    """Returns [batch, new, heads, size], where each head is the channels of `x` from one of `starts` on.

    A split and a reshape would do, but the GPU plugin makes a view of those, which some kernels misread.
    """
    width = x.output(0).get_partial_shape()[2].get_length()
    unit = math.gcd(width, size, *starts)
    units = ints(*(at // unit for start in starts for at in range(start, start + size, unit)))
    return shaped(ops.gather(shaped(x, width // unit, unit), units, scalar(2)), len(starts), size)
