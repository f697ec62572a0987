"""The parts of attention that built graphs and rewritten ONNX graphs share.

OpenVINO's plugins and its paged transformation match these very patterns of nodes.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from kvactors.models.stock_graph.nodes import dimension, floats, ints, parameter, scalar

# Finite even in f16: a padded row is masked entirely, and infinities would fill its K and V with NaN.
_MASKED = -65504.0
_END = np.iinfo(np.int64).max


class StatefulParts:
    """A stateful graph's inputs, and the variables and masks that follow from them."""

    def __init__(self, input_ids: ov.Node, attention_mask: ov.Node, position_ids: ov.Node) -> None:
        self.input_ids, self.attention_mask, self.position_ids = input_ids, attention_mask, position_ids
        self.beam_idx = parameter("beam_idx", [-1], ov.Type.i32)
        self.batch = dimension(input_ids, 0)
        self.sinks: list[ov.Node] = []

    def state(self, name: str, shape: list[int]) -> tuple[ov.Node, Variable]:
        """Reads a new variable of [batch, *shape], which starts as zeros. An axis of -1 starts empty.

        The caller adds the assignment to `sinks`.
        """
        info = VariableInfo()
        info.variable_id, info.data_shape, info.data_type = name, ov.PartialShape([-1, *shape]), ov.Type.f32
        variable = Variable(info)
        start = ops.broadcast(floats(0), ops.concat([self.batch, ints(*(max(n, 0) for n in shape))], 0))
        return ops.gather(ops.read_value(start, variable), self.beam_idx, scalar(0)), variable

    def mask(self, window: int | None) -> ov.Node:
        """Returns what each new position may see, [batch, 1, new, all], as a term to add to the scores.

        The NPU's pipeline pads prompts on the left and decodes in the last slot of its cache, so the causal
        mask must compare slots. One built from `position_ids` is right on a CPU and wrong there.
        """
        total, new = dimension(self.attention_mask, 1), dimension(self.input_ids, 1)
        slots = ops.range(scalar(0), ops.squeeze(total, scalar(0)), scalar(1), ov.Type.i64)
        new_slots = ops.slice(slots, ops.subtract(total, new), total, ints(1), ints(0))
        causal = ops.less_equal(ops.unsqueeze(slots, ints(0, 1, 2)), ops.unsqueeze(new_slots, ints(0, 1, 3)))
        live = ops.unsqueeze(ops.not_equal(self.attention_mask, scalar(0)), ints(1, 2))
        if window is None:
            return ops.select(ops.logical_and(causal, live), floats(0), floats(_MASKED))

        # Distance counts live slots only, so that padding and rewound positions use up no window.
        rank = ops.cum_sum(self.attention_mask, scalar(1))
        new_rank = ops.unsqueeze(ops.gather(rank, new_slots, scalar(1)), ints(1, 3))
        near = ops.greater(ops.unsqueeze(rank, ints(1, 2)), ops.add(new_rank, scalar(-window)))
        # The paged transformation takes the window from the constant above, but only if it finds it
        # beneath four conjunctions nested in just this way and a broadcast.
        always = ops.constant(np.array(True))
        visible = ops.bitwise_and(ops.bitwise_and(always, near), causal)
        visible = ops.bitwise_and(ops.bitwise_and(always, visible), live)
        shape = ops.concat([self.batch, ints(1), new, total], 0)
        visible = ops.broadcast(visible, shape, broadcast_spec="BIDIRECTIONAL")
        return ops.select(visible, floats(0), floats(_MASKED))


def kv_name(layer: int, kind: str) -> str:
    """Names a KV variable. The NPU plugin parses the name to make it an input and an output."""
    return f"past_key_values.{layer}.{kind}present.{layer}.{kind}"


def repeat_heads(x: ov.Node, heads: int) -> ov.Node:
    """Repeats keys or values of [batch, kv_heads, positions, head_size] to one head for each query head."""
    kv_heads, head_size = _size(x, 1), _size(x, 3)
    if heads == kv_heads:
        return x
    grouped = ops.broadcast(
        ops.unsqueeze(x, scalar(2)), ints(1, 1, heads // kv_heads, 1, 1), broadcast_spec="BIDIRECTIONAL"
    )
    return ops.reshape(grouped, ints(0, heads, -1, head_size), special_zero=True)


def rotate(x: ov.Node, cos: ov.Node, sin: ov.Node, channels: int) -> ov.Node:
    """Applies RoPE to that many first channels. `cos` and `sin` are [batch, 1, positions, channels]."""
    half, partial = channels // 2, channels < _size(x, 3)
    turning = _slice(x, 0, channels) if partial else x
    negated = ops.multiply(_slice(turning, half, _END), floats(-1, rank=4))
    swapped = ops.concat([negated, _slice(turning, 0, half)], -1)
    turned = ops.add(ops.multiply(turning, cos), ops.multiply(swapped, sin))
    return ops.concat([turned, _slice(x, channels, _END)], -1) if partial else turned


def _size(x: ov.Node, axis: int) -> int:
    return int(x.output(0).get_partial_shape()[axis].get_length())


def _slice(x: ov.Node, start: int, stop: int) -> ov.Node:
    return ops.slice(x, ints(start), ints(stop), ints(1), ints(3))
