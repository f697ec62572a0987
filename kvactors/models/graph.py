"""Builds a stateful decoder graph with the interface of an optimum-intel export.

The CPU plugin's fusions, the paged-attention transformation and the NPU's LLM pipeline all find their
work by matching patterns of nodes. An equivalent way to write a step here may well lose one of them.
"""

import tempfile
from itertools import chain
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable, VariableInfo

from kvactors.errors import ModelError
from kvactors.models.checkpoint import Checkpoint
from kvactors.models.files import GRAPH
from kvactors.models.ir import facts_of, record_facts
from kvactors.models.model import ROWS_TENSOR, SYMMETRIC_GROUP
from kvactors.models.quantize import Compressor, Matrix
from kvactors.models.spec import Decoder, Layer, Projection

# Finite even in f16: a padded row is masked entirely, and infinities would fill its K and V with NaN.
_MASKED = -65504.0
_END = np.iinfo(np.int64).max


def write_graph(decoder: Decoder, paths: list[Path], weights: str, folder: Path) -> None:
    """Converts the safetensors files at `paths` to an IR in `folder`."""
    checkpoint = Checkpoint(paths)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        widths = (decoder.hidden_size, decoder.mlp_size, decoder.heads * decoder.head_size)
        by_row = any(width % SYMMETRIC_GROUP for width in widths)
        compressor = Compressor(scratch, weights, checkpoint.size, by_row=by_row)
        graph = _Builder(decoder, checkpoint, compressor).build()
        # Some checkpoints store the RoPE frequencies, or a second copy of a tied embedding.
        unused = [n for n in checkpoint.unread if not n.endswith(("rotary_emb.inv_freq", "lm_head.weight"))]
        if unused:
            raise ModelError(
                f"The checkpoint in {paths[0].parent} has tensors that its config.json does not account "
                f"for, such as {min(unused)}. Use the model's original files."
            )
        record_facts(graph, facts_of(decoder))
        try:
            ov.save_model(graph, folder / GRAPH, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"OpenVINO could not save the graph in {folder}") from error


def _ints(*values: int) -> ov.Node:
    return ops.constant(np.array(values, np.int64))


def _int(value: int) -> ov.Node:
    return ops.constant(np.array(value, np.int64))


def _floats(values: object, rank: int = 0) -> ov.Node:
    return ops.constant(np.array(values, np.float32, ndmin=rank))


def _named(constant: ov.Node, name: str) -> ov.Node:
    """The kernels' packer finds weights by these names."""
    constant.set_friendly_name(name)
    return constant


def _slice(x: ov.Node, start: int, stop: int) -> ov.Node:
    return ops.slice(x, _ints(start), _ints(stop), _ints(1), _ints(3))


def _dimension(x: ov.Node, axis: int) -> ov.Node:
    return ops.gather(ops.shape_of(x), _ints(axis), _int(0))


def _input(name: str, rank: int, element: ov.Type) -> ov.Node:
    parameter = ops.parameter([-1] * rank, element, name=name)
    parameter.output(0).set_names({name})
    return parameter


class _Builder:
    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, compressor: Compressor) -> None:
        self.decoder, self.checkpoint, self.compressor = decoder, checkpoint, compressor
        self.input_ids = _input("input_ids", 2, ov.Type.i64)
        self.attention_mask = _input("attention_mask", 2, ov.Type.i64)
        self.position_ids = _input("position_ids", 2, ov.Type.i64)
        self.beam_idx = _input("beam_idx", 1, ov.Type.i32)
        self.batch = _dimension(self.input_ids, 0)
        self.cos, self.sin = self.angles()
        self.masks = {window: self.mask(window) for window in dict.fromkeys(decoder.windows)}
        self.sinks: list[ov.Node] = []

    def build(self) -> ov.Model:
        d = self.decoder
        embedding = self.matrix(d.embedding)
        x = ops.gather(embedding.expand(), ops.convert(self.input_ids, ov.Type.i32), _int(0))
        for index, layer in enumerate(d.layers):
            x = ops.add(x, self.attention(self.norm(x, layer.attention_norm), layer, index))
            if index == len(d.windows) - 1:
                x.output(0).set_names({ROWS_TENSOR})
            x = ops.add(x, self.mlp(self.norm(x, layer.mlp_norm), layer))
        head = embedding if d.tied else self.matrix(d.head)
        logits = ops.matmul(self.norm(x, d.FINAL_NORM), head.expand(), False, True, name="lm_head")
        logits.output(0).set_names({"logits"})
        inputs = [self.input_ids, self.attention_mask, self.position_ids, self.beam_idx]
        return ov.Model([ops.result(logits)], self.sinks, inputs, "decoder")

    def matrix(self, projection: Projection) -> Matrix:
        parts, columns = projection.parts, projection.columns
        blocks = (self.checkpoint.blocks(f"{name}.weight", (rows, columns)) for name, rows in parts.items())
        sensitive = projection.sensitive
        if self.compressor.weights == "int4-sym":  # Intel's format for NPUs has 4 bits in every layer.
            sensitive = projection in (self.decoder.embedding, self.decoder.head)
        matrix = self.compressor.matrix(
            chain.from_iterable(blocks), (projection.rows, columns), sensitive=sensitive
        )
        for suffix, node in (("weight", matrix.values), ("scales", matrix.scales), ("zeros", matrix.zeros)):
            if node is not None:
                _named(node, f"{projection.name}.{suffix}")
        return matrix

    def linear(self, x: ov.Node, projection: Projection) -> ov.Node:
        y = ops.matmul(x, self.matrix(projection).expand(), False, True, name=next(iter(projection.parts)))
        if not projection.bias:
            return y
        biases = [self.checkpoint.vector(f"{name}.bias", rows) for name, rows in projection.parts.items()]
        return ops.add(y, _named(_floats(np.concatenate(biases), rank=3), f"{projection.name}.bias"))

    def norm(self, x: ov.Node, name: str) -> ov.Node:
        shape = x.output(0).get_partial_shape()
        rank = len(shape)
        gain = _floats(self.checkpoint.vector(f"{name}.weight", shape[rank - 1].get_length()), rank)
        mean_square = ops.reduce_mean(ops.power(x, _floats(2, rank)), _ints(-1), keep_dims=True)
        root = ops.sqrt(ops.add(mean_square, _floats(self.decoder.epsilon, rank)))
        return ops.multiply(
            _named(gain, f"{name}.weight"), ops.multiply(x, ops.divide(_floats(1, rank), root))
        )

    def mlp(self, x: ov.Node, layer: Layer) -> ov.Node:
        halves = [self.linear(x, projection) for projection in layer.gate_up]
        if len(halves) == 1:
            size = self.decoder.mlp_size
            halves = ops.variadic_split(halves[0], _int(-1), _ints(size, size)).outputs()
        gate, up = halves
        return self.linear(ops.multiply(ops.swish(gate), up), layer.down)

    def attention(self, x: ov.Node, layer: Layer, index: int) -> ov.Node:
        d = self.decoder
        heads = (d.heads, d.kv_heads, d.kv_heads)
        sizes = [count * d.head_size for count in heads]
        qkv = self.linear(x, layer.qkv)
        q, k, v = (
            ops.reshape(part, _ints(0, 0, count, d.head_size), special_zero=True)
            for part, count in zip(
                ops.variadic_split(qkv, _int(-1), _ints(*sizes)).outputs(), heads, strict=True
            )
        )
        if layer.qk_norms:
            q, k = map(self.norm, (q, k), layer.qk_norms)
        q, k, v = (ops.transpose(part, _ints(0, 2, 1, 3)) for part in (q, k, v))
        keys = self.repeat_heads(self.remember(self.rotate(k), index, "key"))
        values = self.repeat_heads(self.remember(v, index, "value"))
        mask, scale = self.masks[layer.window], _floats(d.head_size**-0.5)
        y = ops.scaled_dot_product_attention(self.rotate(q), keys, values, mask, scale, causal=False)
        y = ops.reshape(ops.transpose(y, _ints(0, 2, 1, 3)), _ints(0, 0, sizes[0]), special_zero=True)
        return self.linear(y, layer.output)

    def remember(self, new: ov.Node, layer: int, kind: str) -> ov.Node:
        """Appends to a layer's cached keys or values, and returns them all."""
        d = self.decoder
        info = VariableInfo()
        # The NPU plugin parses this name to turn the variable into an input and an output.
        info.variable_id = f"past_key_values.{layer}.{kind}present.{layer}.{kind}"
        info.data_shape = ov.PartialShape([-1, d.kv_heads, -1, d.head_size])
        info.data_type = ov.Type.f32
        variable = Variable(info)
        empty = ops.broadcast(_floats(0), ops.concat([self.batch, _ints(d.kv_heads, 0, d.head_size)], 0))
        past = ops.gather(ops.read_value(empty, variable), self.beam_idx, _int(0))
        present = ops.concat([past, new], -2)
        self.sinks.append(ops.assign(present, variable))
        return present

    def repeat_heads(self, x: ov.Node) -> ov.Node:
        d = self.decoder
        if d.heads == d.kv_heads:
            return x
        grouped = ops.broadcast(
            ops.unsqueeze(x, _int(2)),
            _ints(1, 1, d.heads // d.kv_heads, 1, 1),
            broadcast_spec="BIDIRECTIONAL",
        )
        return ops.reshape(grouped, _ints(0, d.heads, -1, d.head_size), special_zero=True)

    def angles(self) -> tuple[ov.Node, ov.Node]:
        """Cosines and sines of the positions, [batch, 1, positions, rotated channels]."""
        rope = self.decoder.rope
        # An outer product would do. In this longer form the NPU plugin swaps it for a table, which
        # matters because f16 cannot hold the angles of late positions.
        column = _floats([[frequency] for frequency in rope.frequencies], rank=3)
        shape = ops.concat([_dimension(self.position_ids, 0), _ints(1), _ints(1)], 0)
        columns = ops.broadcast(column, shape, broadcast_spec="BIDIRECTIONAL")
        positions = ops.convert(ops.unsqueeze(self.position_ids, _int(1)), ov.Type.f32)
        angles = ops.transpose(ops.matmul(columns, positions, False, False), _ints(0, 2, 1))
        angles = ops.concat([angles, angles], -1)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if rope.amplitude != 1:
            cos, sin = (ops.multiply(wave, _floats(rope.amplitude, rank=3)) for wave in (cos, sin))
        return ops.unsqueeze(cos, _int(1)), ops.unsqueeze(sin, _int(1))

    def rotate(self, x: ov.Node) -> ov.Node:
        half = len(self.decoder.rope.frequencies)
        partial = 2 * half < self.decoder.head_size
        turning = _slice(x, 0, 2 * half) if partial else x
        negated = ops.multiply(_slice(turning, half, _END), _floats(-1, rank=4))
        swapped = ops.concat([negated, _slice(turning, 0, half)], -1)
        turned = ops.add(ops.multiply(turning, self.cos), ops.multiply(swapped, self.sin))
        return ops.concat([turned, _slice(x, 2 * half, _END)], -1) if partial else turned

    def mask(self, window: int | None) -> ov.Node:
        """What each new position may see, [batch, 1, new, all], as a term to add to the scores."""
        total, new = _dimension(self.attention_mask, 1), _dimension(self.input_ids, 1)
        slots = ops.range(_int(0), ops.squeeze(total, _int(0)), _int(1), ov.Type.i64)
        new_slots = ops.slice(slots, ops.subtract(total, new), total, _ints(1), _ints(0))
        causal = ops.less_equal(
            ops.unsqueeze(slots, _ints(0, 1, 2)), ops.unsqueeze(new_slots, _ints(0, 1, 3))
        )
        live = ops.unsqueeze(ops.not_equal(self.attention_mask, _int(0)), _ints(1, 2))
        if window is None:
            return ops.select(ops.logical_and(causal, live), _floats(0), _floats(_MASKED))

        # Distance counts live slots only, so that padding and rewound positions use up no window.
        rank = ops.cum_sum(self.attention_mask, _int(1))
        new_rank = ops.unsqueeze(ops.gather(rank, new_slots, _int(1)), _ints(1, 3))
        near = ops.greater(ops.unsqueeze(rank, _ints(1, 2)), ops.add(new_rank, _int(-window)))
        # The paged transformation takes the window from the constant above, but only if it finds it
        # beneath four conjunctions nested in just this way and a broadcast.
        always = ops.constant(np.array(True))
        visible = ops.bitwise_and(ops.bitwise_and(always, near), causal)
        visible = ops.bitwise_and(ops.bitwise_and(always, visible), live)
        shape = ops.concat([self.batch, _ints(1), new, total], 0)
        visible = ops.broadcast(visible, shape, broadcast_spec="BIDIRECTIONAL")
        return ops.select(visible, _floats(0), _floats(_MASKED))
