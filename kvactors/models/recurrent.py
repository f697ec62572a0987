"""The steps of a stock graph that carry state of a fixed size from one inference to the next."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.models.nodes import floats, ints, scalar

if TYPE_CHECKING:
    from kvactors.models.graph import Builder

Taps = Annotated[int, msgspec.Meta(ge=2, le=64)]
_END = np.iinfo(np.int64).max


def causal_convolution(builder: "Builder", x: ov.Output, name: str, taps: int, *, bias: bool) -> ov.Node:
    """Each channel of `x`, [batch, new, channels], becomes a weighted sum of its last `taps` values."""
    channels = x.get_partial_shape()[2].get_length()
    weights = np.concatenate(list(builder.checkpoint.blocks(f"{name}.weight", (channels, 1, taps))))
    past, variable = builder.state(name, [taps - 1, channels])
    window = ops.concat([past, x], 1)

    def positions(start: int, stop: int) -> ov.Node:
        return ops.slice(window, ints(start), ints(stop), ints(1), ints(1))

    builder.sinks.append(ops.assign(positions(1 - taps, _END), variable))
    y = ops.multiply(x, floats(weights[:, 0, -1], rank=3))
    for tap in range(taps - 1):
        y = ops.add(y, ops.multiply(positions(tap, tap + 1 - taps), floats(weights[:, 0, tap], rank=3)))
    return ops.add(y, floats(builder.checkpoint.vector(f"{name}.bias", channels), rank=3)) if bias else y


def gated_delta_rule(
    builder: "Builder", name: str, q: ov.Node, k: ov.Node, v: ov.Node, log_decay: ov.Node, rate: ov.Node
) -> ov.Node:
    """Linear attention. Each head's state is a matrix that maps keys to values.

    At each position it decays, moves at `rate` towards giving that value for that key, and is read with the
    query. `q`, `k`, `v` and the result are [batch, new, heads, size]; the others are [batch, new, heads].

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
    builder.sinks.append(ops.assign(ops.convert(state, ov.Type.f32), variable))  # It takes only a whole node.
    return ops.transpose(outputs, ints(0, 2, 1, 3))


def _unit_length(x: ov.Node) -> ov.Node:
    squares = ops.reduce_sum(ops.multiply(x, x), ints(-1), keep_dims=True)
    return ops.multiply(x, ops.divide(floats(1), ops.sqrt(ops.add(squares, floats(1e-6)))))


def _delta_step(heads: int, key_size: int, value_size: int) -> ov.Model:
    """The loop's body, for one position."""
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
