"""Reads attention as PyTorch exports it: MatMul, Softmax and MatMul, or ONNX's Attention, under a mask.

Exporters build the mask from dozens of nodes, differently in each release. So it is not matched but
computed, for the last positions of a full context, and has to come out as a causal one.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from kvactors.models.onnx.attention import Attention, Unrecognised
from kvactors.models.onnx.interface import Interface

_NEW = 2
"""How many positions the mask is computed for. With two, a sliding window differs from fixed chunks."""
_HIDDEN = -1e4
"""A mask term up to this hides a position."""
_UNUSUAL = "its attention is not a plain softmax over the cached keys"


class _Operands(NamedTuple):
    query: ov.Output
    """The queries, with every scale applied."""
    keys: ov.Output
    """The cached and new keys, perhaps repeated for each head. The same holds for `values`."""
    values: ov.Output
    mask: ov.Output


def read_masked(graph: ov.Model, interface: Interface, context: int) -> list[Attention]:
    """Returns each layer's attention, in the order of `interface.layers`."""
    found: dict[tuple[ov.Output, ov.Output], tuple[ov.Node, _Operands]] = {}
    for node in graph.get_ops():
        if read := _READERS.get(node.get_type_name()):
            with contextlib.suppress(Unrecognised):
                operands = read(node)
                found[_unrepeated(operands.keys), _unrepeated(operands.values)] = node, operands
    caches = [(layer.keys.present, layer.values.present) for layer in interface.layers]
    if not all(pair in found for pair in caches):
        raise Unrecognised(_UNUSUAL)
    matches, context = [found[pair] for pair in caches], max(context, 2 * _NEW)
    wanted = [value for _, each in matches for value in (ops.shape_of(each.query).output(0), each.mask)]
    computed = _computed(wanted, graph, interface, context)
    attentions = []
    for (node, operands), layer, shape, mask in zip(
        matches, interface.layers, computed[::2], computed[1::2], strict=True
    ):
        if list(shape[2:]) != [_NEW, layer.keys.head_size] or shape[1] % layer.keys.heads:
            raise Unrecognised(_UNUSUAL)
        key, value = (_appended(cache.present, cache.past) for cache in (layer.keys, layer.values))
        heads, window = int(shape[1]), _window(mask, context)
        attentions.append(Attention(operands.query, key, value, node.output(0), heads, 1.0, window))
    return attentions


def _spelled_out(product: ov.Node) -> _Operands:
    """Walks up from the product of the weights and the values."""
    weights = _uncast(product.input_value(0))
    if _is(weights, "Select") and _is(weights.get_node().input_value(0), "IsNaN"):
        weights = _uncast(weights.get_node().input_value(2))  # Only a row that is all masked is NaN.
    softmax = _expect(weights, "Softmax")
    masked = _expect(_uncast(softmax.input_value(0)), "Add")
    scalings: list[ov.Node] = []
    scores = _expect(_unscaled(masked.input_value(0), scalings), "MatMul")
    keys = _unscaled(_untransposed(_unscaled(scores.input_value(1), scalings)), scalings)
    transposes = [*scores.get_attributes().values(), *product.get_attributes().values()]
    if softmax.get_attributes()["axis"] not in (-1, 3) or any(transposes):
        raise Unrecognised(_UNUSUAL)
    query = ops.convert(scores.input_value(0), ov.Type.f32)
    for scaling in scalings:
        apply = ops.multiply if scaling.get_type_name() == "Multiply" else ops.divide
        query = apply(query, ops.convert(scaling.input_value(1), ov.Type.f32))
    return _Operands(query.output(0), keys, product.input_value(1), masked.input_value(1))


def _fused(node: ov.Node) -> _Operands:
    if node.get_attributes()["causal"] or node.get_input_size() != 5:
        raise Unrecognised(_UNUSUAL)
    query, keys, values, mask, scale = node.input_values()
    scaled = ops.multiply(ops.convert(query, ov.Type.f32), ops.convert(scale, ov.Type.f32))
    return _Operands(scaled.output(0), keys, values, mask)


_READERS = {"MatMul": _spelled_out, "ScaledDotProductAttention": _fused}


def _untransposed(value: ov.Output) -> ov.Output:
    """Steps back over a swap of the last two axes, for which PyTorch may join the batch and the heads."""
    joined = _is(value, "Reshape")
    swap = _expect(value.get_node().input_value(0) if joined else value, "Transpose")
    if _ints(swap, 1) != ([0, 2, 1] if joined else [0, 1, 3, 2]):
        raise Unrecognised(_UNUSUAL)
    return _expect(swap.input_value(0), "Reshape").input_value(0) if joined else swap.input_value(0)


def _appended(present: ov.Output, past: ov.Output) -> ov.Output:
    joined = _expect(present, "Concat")
    parts = joined.input_values()
    if len(parts) != 2 or parts[0] != past or joined.get_attributes()["axis"] not in (-2, 2):
        raise Unrecognised(_UNUSUAL)
    return parts[1]


def _unscaled(value: ov.Output, scalings: list[ov.Node]) -> ov.Output:
    """Steps back over the nodes that scale a value by one number, and adds them to `scalings`."""
    while _is(value := _uncast(value), "Multiply") or _is(value, "Divide"):
        shape = value.get_node().get_input_partial_shape(1)
        if not shape.is_static or np.prod(list(shape.to_shape())) != 1:
            break
        scalings.append(value.get_node())
        value = value.get_node().input_value(0)
    return value


def _unrepeated(value: ov.Output) -> ov.Output:
    """Steps back over the repetition of grouped heads, which is along a new third axis."""
    if not _is(value := _uncast(value), "Reshape"):
        return value
    spread = _expect(value.get_node().input_value(0), "Broadcast")
    widened = _expect(spread.input_value(0), "Unsqueeze")
    if _ints(widened, 1) != [2]:
        raise Unrecognised(_UNUSUAL)
    return _uncast(widened.input_value(0))


def _uncast(value: ov.Output) -> ov.Output:
    while _is(value, "Convert") and value.get_element_type().is_real():
        value = value.get_node().input_value(0)
    return value


def _is(value: ov.Output, kind: str) -> bool:
    return bool(value.get_node().get_type_name() == kind)


def _expect(value: ov.Output, kind: str) -> ov.Node:
    if not _is(value, kind):
        raise Unrecognised(_UNUSUAL)
    return value.get_node()


def _ints(node: ov.Node, index: int) -> list[int]:
    return list(_expect(node.input_value(index), "Constant").data.ravel())


def _computed(
    wanted: list[ov.Output], graph: ov.Model, interface: Interface, context: int
) -> list[NDArray[Any]]:
    """Computes values that depend on no weight, when the last `_NEW` positions of `context` are fed."""
    given = {
        "attention_mask": np.ones((1, context)),
        "position_ids": np.arange(context - _NEW, context)[None],
    }
    shapes = {key: [1, context if key == "attention_mask" else _NEW] for key in interface.tokens}
    for cache in interface.caches:
        shapes[cache.name] = [1, cache.heads, context - _NEW, cache.head_size]
    try:
        trial = ov.Model([ops.result(value) for value in wanted], graph.get_parameters()).clone()
        trial.reshape(shapes)
        for node in trial.get_ordered_ops():
            if node.get_type_name() == "ShapeOf" and node.get_input_partial_shape(0).is_static:
                _fix(node, np.array(list(node.get_input_shape(0))))  # This cuts the weights off.
            elif node.get_type_name() == "Parameter" and node.get_friendly_name() in given:
                _fix(node, given[node.get_friendly_name()])
        # This raises if an input is still needed. Constant folding would stop at a GatherND.
        closed = ov.Model(trial.get_results(), [])
        outputs = ov.Core().compile_model(closed, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})({})
    except RuntimeError as error:
        raise Unrecognised("its attention mask cannot be computed ahead") from error
    return list(outputs.to_tuple())


def _fix(node: ov.Node, value: NDArray[Any]) -> None:
    constant = ops.constant(value.astype(node.get_output_element_type(0).to_dtype()))
    for reader in node.output(0).get_target_inputs():
        reader.replace_source_output(constant.output(0))


def _window(mask: NDArray[Any], context: int) -> int | None:
    if mask.shape[-2:] == (_NEW, context):
        visible = mask if mask.dtype == bool else mask == 0
        window = int(visible.reshape(-1, context)[-1].sum())
        distance = np.arange(context - _NEW, context)[:, None] - np.arange(context)
        hides = mask.dtype == bool or (mask[~visible] <= _HIDDEN).all()
        if hides and (visible == ((distance >= 0) & (distance < window))).all():
            return window if window < context else None
    raise Unrecognised("its attention mask is more than a causal one with a sliding window")
