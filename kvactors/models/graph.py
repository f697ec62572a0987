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

from kvactors.errors import ModelError
from kvactors.models.attention import StatefulParts, kv_name, repeat_heads, rotate
from kvactors.models.checkpoint import Checkpoint
from kvactors.models.files import GRAPH
from kvactors.models.ir import facts_of, record_facts
from kvactors.models.model import ROWS_TENSOR, SYMMETRIC_GROUP
from kvactors.models.nodes import dimension, floats, ints, parameter, scalar
from kvactors.models.quantize import Compressor, Matrix
from kvactors.models.rope import Rope
from kvactors.models.spec import Attention, Decoder, Mlp, Norm, Projection


def write_graph(decoder: Decoder, checkpoint: Checkpoint, weights: str, folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        widths = {p.columns for layer in decoder.layers for p in (*layer.mixer.projections, layer.mlp.down)}
        by_row = any(width % SYMMETRIC_GROUP for width in widths)
        compressor = Compressor(scratch, weights, checkpoint.size, by_row=by_row)
        graph = Builder(decoder, checkpoint, compressor).build()
        # Some checkpoints store the RoPE frequencies.
        unused = [name for name in checkpoint.unread if not name.endswith("rotary_emb.inv_freq")]
        if unused:
            raise ModelError(
                f"The checkpoint in {checkpoint.folder} has tensors that its config.json does not account "
                f"for, such as {min(unused)}. Use the model's original files."
            )
        record_facts(graph, facts_of(decoder))
        try:
            ov.save_model(graph, folder / GRAPH, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"OpenVINO could not save the graph in {folder}") from error


def _named(constant: ov.Node, name: str) -> ov.Node:
    """The kernels' packer finds weights by these names."""
    constant.set_friendly_name(name)
    return constant


class Builder(StatefulParts):
    """A layer's mixer adds its own nodes, with these methods."""

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, compressor: Compressor) -> None:
        names = ("input_ids", "attention_mask", "position_ids")
        super().__init__(*(parameter(name, [-1, -1], ov.Type.i64) for name in names))
        self.decoder, self.checkpoint, self.compressor = decoder, checkpoint, compressor
        self.waves = {rope: self.angles(rope) for rope in decoder.ropes}
        self.masks = {window: self.mask(window) for window in dict.fromkeys(decoder.windows)}
        self.kv_layers = 0

    def build(self) -> ov.Model:
        d = self.decoder
        embedding = self.matrix(d.embedding)
        x = ops.gather(embedding.expand(), ops.convert(self.input_ids, ov.Type.i32), scalar(0))
        if d.embedding_scale != 1:
            x = ops.multiply(x, floats(d.embedding_scale, rank=3))
        for layer in d.layers:
            mixed = layer.mixer.build(self, self.norm(x, layer.mixer_norm))
            x = ops.add(x, self.norm(mixed, layer.mixer_post_norm))
            if layer is d.layers[-1]:
                x.output(0).set_names({ROWS_TENSOR})
            x = ops.add(x, self.norm(self.mlp(self.norm(x, layer.mlp_norm), layer.mlp), layer.mlp_post_norm))
        head = embedding if d.tied else self.matrix(d.head)
        logits = ops.matmul(self.norm(x, d.final_norm), head.expand(), False, True, name="lm_head")
        logits.output(0).set_names({"logits"})
        inputs = [self.input_ids, self.attention_mask, self.position_ids, self.beam_idx]
        return ov.Model([ops.result(logits)], self.sinks, inputs, "decoder")

    def matrix(self, projection: Projection) -> Matrix:
        parts, columns = projection.parts, projection.columns
        blocks = (self.checkpoint.blocks(f"{name}.weight", (rows, columns)) for name, rows in parts.items())
        sensitive = projection.sensitive
        if self.compressor.weights == "int4-sym":  # Intel's format for NPUs has 4 bits in every layer.
            sensitive = projection in (self.decoder.embedding, self.decoder.head)
        scaled = (block * projection.scale for block in chain.from_iterable(blocks))
        matrix = self.compressor.matrix(scaled, (projection.rows, columns), sensitive=sensitive)
        for suffix, node in (("weight", matrix.values), ("scales", matrix.scales), ("zeros", matrix.zeros)):
            if node is not None:
                _named(node, f"{projection.name}.{suffix}")
        return matrix

    def linear(self, x: ov.Node, projection: Projection) -> ov.Node:
        y = ops.matmul(x, self.matrix(projection).expand(), False, True, name=next(iter(projection.parts)))
        if not projection.bias:
            return y
        biases = [self.checkpoint.vector(f"{name}.bias", rows) for name, rows in projection.parts.items()]
        bias = floats(np.concatenate(biases) * projection.scale, rank=3)
        return ops.add(y, _named(bias, f"{projection.name}.bias"))

    def norm(self, x: ov.Node, norm: Norm | None) -> ov.Node:
        if norm is None:
            return x
        shape = x.output(0).get_partial_shape()
        rank, name = len(shape), f"{norm.name}.weight"
        stored = self.checkpoint.vector(name, shape[rank - 1].get_length())
        gain = _named(floats((stored + norm.offset) * norm.scale, rank), name)
        mean_square = ops.reduce_mean(ops.power(x, floats(2, rank)), ints(-1), keep_dims=True)
        root = ops.sqrt(ops.add(mean_square, floats(self.decoder.epsilon_of(norm), rank)))
        return ops.multiply(gain, ops.multiply(x, ops.divide(floats(1, rank), root)))

    def mlp(self, x: ov.Node, mlp: Mlp) -> ov.Node:
        halves = [self.linear(x, projection) for projection in mlp.gate_up]
        if len(halves) == 1:
            size = mlp.down.columns
            halves = ops.variadic_split(halves[0], scalar(-1), ints(size, size)).outputs()
        gate, up = halves
        opened = ops.gelu(gate, "tanh") if mlp.activation == "gelu" else ops.swish(gate)
        return self.linear(ops.multiply(opened, up), mlp.down)

    def split_heads(self, qkv: ov.Node) -> list[ov.Node]:
        """The queries, keys and values, each [batch, new, heads, head_size]."""
        d = self.decoder
        heads = (d.heads, d.kv_heads, d.kv_heads)
        parts = ops.variadic_split(qkv, scalar(-1), ints(*(count * d.head_size for count in heads)))
        return [
            ops.reshape(part, ints(0, 0, count, d.head_size), special_zero=True)
            for part, count in zip(parts.outputs(), heads, strict=True)
        ]

    def attend(self, q: ov.Node, k: ov.Node, v: ov.Node, attention: Attention) -> ov.Node:
        """All between the two projections, from split heads to [batch, new, heads * head_size]."""
        d = self.decoder
        if attention.qk_norms:
            q, k = map(self.norm, (q, k), attention.qk_norms)
        q, k, v = (ops.transpose(part, ints(0, 2, 1, 3)) for part in (q, k, v))
        if attention.rope:
            cos, sin = self.waves[attention.rope]
            k, q = (rotate(part, cos, sin, 2 * len(attention.rope.frequencies)) for part in (k, q))
        keys, values = (repeat_heads(self.remember(*each), d.heads) for each in ((k, "key"), (v, "value")))
        self.kv_layers += 1
        mask, scale = self.masks[attention.window], floats(attention.scale)
        y = ops.scaled_dot_product_attention(q, keys, values, mask, scale, causal=False)
        y = ops.transpose(y, ints(0, 2, 1, 3))
        return ops.reshape(y, ints(0, 0, d.heads * d.head_size), special_zero=True)

    def remember(self, new: ov.Node, kind: str) -> ov.Node:
        """Appends to this layer's cached keys or values, and returns them all."""
        d = self.decoder
        past, variable = self.state(kv_name(self.kv_layers, kind), [d.kv_heads, -1, d.head_size])
        present = ops.concat([past, new], -2)
        self.sinks.append(ops.assign(present, variable))
        return present

    def angles(self, rope: Rope) -> tuple[ov.Node, ov.Node]:
        """Cosines and sines of the positions, [batch, 1, positions, rotated channels]."""
        # An outer product would do. In this longer form the NPU plugin swaps it for a table, which
        # matters because f16 cannot hold the angles of late positions.
        column = floats([[frequency] for frequency in rope.frequencies], rank=3)
        shape = ops.concat([dimension(self.position_ids, 0), ints(1), ints(1)], 0)
        columns = ops.broadcast(column, shape, broadcast_spec="BIDIRECTIONAL")
        positions = ops.convert(ops.unsqueeze(self.position_ids, scalar(1)), ov.Type.f32)
        angles = ops.transpose(ops.matmul(columns, positions, False, False), ints(0, 2, 1))
        angles = ops.concat([angles, angles], -1)
        cos, sin = ops.cos(angles), ops.sin(angles)
        if rope.amplitude != 1:
            cos, sin = (ops.multiply(wave, floats(rope.amplitude, rank=3)) for wave in (cos, sin))
        return ops.unsqueeze(cos, scalar(1)), ops.unsqueeze(sin, scalar(1))
