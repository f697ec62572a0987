"""Reads ONNX Runtime's GroupQueryAttention operator, which onnxruntime-genai's builder writes."""

import openvino as ov
import openvino.opset13 as ops

from kvactors.models.onnx.attention import Attention, Unrecognised
from kvactors.models.onnx.interface import Layer
from kvactors.models.stock_graph.attention import rotate
from kvactors.models.stock_graph.nodes import floats, ints, scalar

OPERATOR = "GroupQueryAttention"
_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"),
    *("q_norm_weight", "k_norm_weight"),
)
_UNUSUAL_INPUTS = {"position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"}
_READ = {"num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "qk_norm_epsilon"}


def read_grouped(layer: Layer, position_ids: ov.Node) -> Attention:
    keys, values = layer
    node = keys.present.get_node()
    settings = node.get_attributes()
    # An input that was left out is there as an empty constant.
    inputs = {
        _INPUTS[index] if index < len(_INPUTS) else f"input {index}": value
        for index, value in enumerate(node.input_values())
        if value.get_partial_shape() != ov.PartialShape([0])
    }
    unusual = [name for name in inputs if name in _UNUSUAL_INPUTS or name not in _INPUTS]
    unusual += (
        name
        for name, value in settings.items()
        if name not in _READ and value not in ((True,) if name == "causal" else (0, "NONE"))
    )
    if unusual:
        raise Unrecognised(f"its {OPERATOR} uses {', '.join(unusual)}")
    if (inputs.get("past_key"), inputs.get("past_value")) != (keys.past, values.past):
        raise Unrecognised(f"its {OPERATOR} does not read the cache as it is given")

    query, key = (ops.convert(inputs[name], ov.Type.f32) for name in ("query", "key"))
    if "q_norm_weight" in inputs:
        query = _norm(query, inputs["q_norm_weight"], settings["qk_norm_epsilon"])
        key = _norm(key, inputs["k_norm_weight"], settings["qk_norm_epsilon"])
    if settings["do_rotary"]:
        if not (table := inputs["cos_cache"].get_partial_shape()).is_static:
            raise Unrecognised("it changes its rotary table with the length")
        _, half = table.to_shape()
        cos, sin = (_look_up(inputs[name], position_ids) for name in ("cos_cache", "sin_cache"))
        query, key = (rotate(part, cos, sin, 2 * half) for part in (query, key))
    window = settings.get("local_window_size", -1)
    return Attention(
        query=query.output(0),
        key=key.output(0),
        value=inputs["value"],
        output=node.output(0),
        heads=settings["num_heads"],
        scale=settings["scale"] or keys.head_size**-0.5,
        window=window if window > 0 else None,
        joins_heads=True,
    )


def _norm(x: ov.Node, gain: ov.Output, epsilon: float) -> ov.Node:
    mean_square = ops.reduce_mean(ops.multiply(x, x), ints(-1), keep_dims=True)
    normed = ops.divide(x, ops.sqrt(ops.add(mean_square, floats(epsilon))))
    return ops.multiply(normed, ops.convert(gain, ov.Type.f32))


def _look_up(table: ov.Output, position_ids: ov.Node) -> ov.Node:
    half = ops.convert(ops.gather(table, position_ids, scalar(0)), ov.Type.f32)
    return ops.unsqueeze(ops.concat([half, half], -1), scalar(1))
