"""Shorthands for the small nodes of a graph."""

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
