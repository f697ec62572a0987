"""The mixers that carry state of a fixed size from one inference to the next, up to their output matrix."""

from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.models.spec import Convolution, GatedDelta, ShortConvolution
from kvactors.models.stock_graph.nodes import floats, gather_heads, ints, scalar, shaped, split

if TYPE_CHECKING:
    from kvactors.models.stock_graph.builder import Builder

_END = np.iinfo(np.int64).max


def short_convolution(builder: "Builder", x: ov.Node, spec: ShortConvolution) -> ov.Node:
    before, after, signal = ops.split(builder.linear(x, spec.input), scalar(-1), 3).outputs()
    return ops.multiply(after, _convolve(builder, ops.multiply(before, signal), spec.convolution))


def gated_delta(builder: "Builder", x: ov.Node, spec: GatedDelta) -> ov.Node:
    heads, key_size = spec.value_heads, spec.key_size
    keys, values = spec.key_heads * key_size, heads * spec.value_size
    qkv, gate = split(builder.linear(x, spec.input), 2 * keys + values, values)
    qkv = ops.swish(_convolve(builder, qkv, spec.convolution))
    q, k = (
        gather_heads(qkv, [at + head * key_size for head in spec.key_head_of], key_size) for at in (0, keys)
    )
    v = gather_heads(qkv, range(2 * keys, 2 * keys + values, spec.value_size), spec.value_size)

    rate, step = split(builder.linear(x, spec.controls), heads, heads)
    step = ops.softplus(ops.add(step, builder.constant(spec.step_bias)))
    log_decay = ops.multiply(step, ops.negative(ops.exp(builder.constant(spec.log_decay))))
    y = builder.norm(_delta_rule(builder, spec.name, q, k, v, log_decay, ops.sigmoid(rate)), spec.norm)
    return ops.multiply(shaped(y, values), ops.swish(gate))


def _convolve(builder: "Builder", x: ov.Node, spec: Convolution) -> ov.Node:
    taps, weights = spec.taps, builder.constant(spec.weight)
    past, variable = builder.state(spec.name, [taps - 1, spec.channels])
    window = ops.concat([past, x], 1)

    def positions(start: int, stop: int) -> ov.Node:
        return ops.slice(window, ints(start), ints(stop), ints(1), ints(1))

    def weight(tap: int) -> ov.Node:
        return ops.reshape(ops.gather(weights, scalar(tap), scalar(2)), ints(1, 1, -1), special_zero=False)

    builder.sinks.append(ops.assign(positions(1 - taps, _END), variable))
    y = ops.multiply(x, weight(taps - 1))
    for tap in range(taps - 1):
        y = ops.add(y, ops.multiply(positions(tap, tap + 1 - taps), weight(tap)))
    return ops.add(y, builder.constant(spec.bias)) if spec.bias else y


def _delta_rule(
    builder: "Builder", name: str, q: ov.Node, k: ov.Node, v: ov.Node, log_decay: ov.Node, rate: ov.Node
) -> ov.Node:
    """`q`, `k`, `v` and the result are [batch, new, heads, size]; the others are [batch, new, heads].

    OpenVINO's plugins replace the loop with one GatedDeltaNet kernel, but only if its inputs and its body
    are in just this form.
    """
    heads, key_size, value_size = (
        x.output(0).get_partial_shape()[axis].get_length() for x, axis in ((v, 2), (k, 3), (v, 3))
    )
    past, variable = builder.state(name, [heads, key_size, value_size])
    q, k, v = (ops.transpose(x, ints(0, 2, 1, 3)) for x in (_unit_length(q), _unit_length(k), v))
    size = ops.convert(ops.gather(ops.shape_of(q), scalar(3), scalar(0)), ov.Type.f32)
    q = ops.divide(q, ops.power(size, floats(0.5)))
    sliced = [q, k, v, *(ops.transpose(x, ints(0, 2, 1)) for x in (log_decay, rate))]

    body = _delta_step(heads, key_size, value_size)
    _, *slices, state_in, outputs_in = body.get_parameters()
    _, state_out, outputs_out = (result.output(0) for result in body.get_results())
    loop = ops.loop(ops.gather(ops.shape_of(v), scalar(2), scalar(0)), ops.constant(np.array(True)))
    loop.set_function(body)
    loop.set_special_body_ports([0, 0])
    for inner, outer in zip(slices, sliced, strict=True):
        loop.set_sliced_input(inner, outer.output(0), start=0, stride=1, part_size=1, end=-1, axis=2)
    loop.set_merged_input(state_in, past.output(0), state_out)
    loop.set_merged_input(outputs_in, ops.broadcast(floats(0), ops.shape_of(v)).output(0), outputs_out)
    outputs, state = (loop.get_iter_value(each, -1) for each in (outputs_out, state_out))
    loop.validate_and_infer_types()
    builder.sinks.append(ops.assign(ops.convert(state, ov.Type.f32), variable))  # Assign takes only a node.
    return ops.transpose(outputs, ints(0, 2, 1, 3))


def _unit_length(x: ov.Node) -> ov.Node:
    squares = ops.reduce_sum(ops.multiply(x, x), ints(-1), keep_dims=True)
    return ops.multiply(x, ops.divide(floats(1), ops.sqrt(ops.add(squares, floats(1e-6)))))


def _delta_step(heads: int, key_size: int, value_size: int) -> ov.Model:
    """Returns the loop's body, for one position."""
    index = ops.parameter([], ov.Type.i64)
    shapes = [
        [1, key_size],
        [1, key_size],
        [1, value_size],
        [1],
        [1],
        [key_size, value_size],
        [-1, value_size],
    ]
    inputs = [ops.parameter([-1, heads, *shape], ov.Type.f32) for shape in shapes]
    q, k, v, log_decay, rate, state, outputs = inputs
    q, k = (ops.unsqueeze(ops.squeeze(x, scalar(2)), scalar(-1)) for x in (q, k))

    state = ops.multiply(state, ops.unsqueeze(ops.exp(log_decay), scalar(-1)))
    recalled = ops.reduce_sum(ops.multiply(state, k), scalar(-2), keep_dims=False)
    correction = ops.multiply(ops.subtract(ops.squeeze(v, scalar(2)), recalled), rate)
    state = ops.add(state, ops.multiply(k, ops.unsqueeze(correction, scalar(-2))))
    read = ops.reduce_sum(ops.multiply(state, q), scalar(-2), keep_dims=True)
    outputs = ops.scatter_update(outputs, ops.unsqueeze(index, scalar(0)), read, scalar(2))
    return ov.Model([ops.constant(np.array([True])), state, outputs], [index, *inputs])
