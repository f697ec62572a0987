"""Builds a stateful decoder graph with the interface of an optimum-intel export.

The CPU plugin's fusions, the paged-attention transformation and the NPU's LLM pipeline all find their
work by matching patterns of nodes. An equivalent way to write a step here may well lose one of them.
"""

import tempfile
from pathlib import Path

import openvino as ov
import openvino.opset13 as ops

from kvactors._base.own_threads import stop_if_closed
from kvactors.models.ir import facts_of, record_facts, write_ir
from kvactors.models.model import ROWS_TENSOR, SYMMETRIC_GROUP
from kvactors.models.rope import Rope
from kvactors.models.sources import Source
from kvactors.models.spec import (
    Attention,
    Decoder,
    EmbeddingGate,
    LayerEmbeddings,
    Mixer,
    Mlp,
    Norm,
    Projection,
    ShortConvolution,
    Tensor,
    projections,
)
from kvactors.models.stock_graph import recurrent
from kvactors.models.stock_graph.attention import StatefulParts, kv_name, repeat_heads, rotate
from kvactors.models.stock_graph.nodes import (
    dimension,
    floats,
    gather_heads,
    ints,
    parameter,
    scalar,
    shaped,
    split,
)
from kvactors.models.stock_graph.quantize import Compressor, Matrix


def write_graph(decoder: Decoder, source: Source, weights: str, folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        by_row = any(projection.columns % SYMMETRIC_GROUP for projection in projections(decoder.layers))
        size = sum({each.name: each.rows * each.columns for each in projections(decoder)}.values())
        # The graph's constants point into the compressor's memory, so it must live until the graph is saved.
        compressor = Compressor(scratch, weights, size, by_row=by_row)
        graph = Builder(decoder, source, compressor).build()
        record_facts(graph, facts_of(decoder))
        write_ir(graph, folder)


def _named(constant: ov.Node, name: str) -> ov.Node:
    """`sources/converted.py` finds the weights by these names."""
    constant.set_friendly_name(name)
    return constant


class Builder(StatefulParts):
    """Each method adds the nodes of one part of the spec. Activations are [batch, new, channels]."""

    def __init__(self, decoder: Decoder, source: Source, compressor: Compressor) -> None:
        names = ("input_ids", "attention_mask", "position_ids")
        super().__init__(*(parameter(name, [-1, -1], ov.Type.i64) for name in names))
        self.decoder, self.source, self.compressor = decoder, source, compressor
        self.waves = {rope: self.angles(rope) for rope in decoder.ropes}
        self.masks = {window: self.mask(window) for window in dict.fromkeys(decoder.windows)}
        self.cached: list[list[ov.Node]] = []
        """The keys and values of all positions, for each layer so far that stores them."""

    def build(self) -> ov.Model:
        d = self.decoder
        embedding = self.matrix(d.embedding)
        x = self.look_up(embedding)
        if d.embedding_scale != 1:
            x = ops.multiply(x, floats(d.embedding_scale, rank=3))
        own = self.layer_embeddings(x, d.layer_embeddings) if d.layer_embeddings else None
        for index, layer in enumerate(d.layers):
            mixed = self.mixer(self.norm(x, layer.mixer_norm), layer.mixer)
            x = rows = ops.add(x, self.norm(mixed, layer.mixer_post_norm))
            assert isinstance(layer.mlp, Mlp)
            x = ops.add(x, self.norm(self.mlp(self.norm(x, layer.mlp_norm), layer.mlp), layer.mlp_post_norm))
            if layer.embedding_gate:
                # The layer's embedding has a row for every position, so rows can be picked only after it.
                x = rows = self.add_embedding(
                    x, ops.gather(own, scalar(index), scalar(2)), layer.embedding_gate
                )
            if layer.scale:
                x = ops.multiply(x, self.constant(layer.scale))
        rows.output(0).set_names({ROWS_TENSOR})
        head = embedding if d.tied else self.matrix(d.head)
        logits = ops.matmul(self.norm(x, d.final_norm), head.expand(), False, True, name="lm_head")
        if d.logit_cap:
            cap = floats(d.logit_cap, rank=3)
            logits = ops.multiply(ops.tanh(ops.divide(logits, cap)), cap)
        logits.output(0).set_names({"logits"})
        inputs = [self.input_ids, self.attention_mask, self.position_ids, self.beam_idx]
        return ov.Model([ops.result(logits)], self.sinks, inputs, "decoder")

    def constant(self, tensor: Tensor) -> ov.Node:
        return _named(floats(self.source.read(tensor), rank=3), tensor.name)

    def matrix(self, projection: Projection) -> Matrix:
        stop_if_closed()
        sensitive = projection.sensitive
        if self.compressor.weights == "int4-sym":  # Intel's format for NPUs has 4 bits in every layer.
            sensitive = sensitive and projection.rows == self.decoder.vocab_size
        shape = projection.rows, projection.columns
        matrix = self.compressor.matrix(self.source.matrix(projection), shape, sensitive=sensitive)
        for suffix, node in (("weight", matrix.values), ("scales", matrix.scales), ("zeros", matrix.zeros)):
            if node is not None:
                _named(node, f"{projection.name}.{suffix}")
        return matrix

    def look_up(self, table: Matrix) -> ov.Node:
        return ops.gather(table.expand(), ops.convert(self.input_ids, ov.Type.i32), scalar(0))

    def linear(self, x: ov.Node, projection: Projection) -> ov.Node:
        y = ops.matmul(x, self.matrix(projection).expand(), False, True, name=next(iter(projection.parts)))
        bias = self.source.bias(projection)
        return y if bias is None else ops.add(y, _named(floats(bias, rank=3), f"{projection.name}.bias"))

    def norm(self, x: ov.Node, norm: Norm | None) -> ov.Node:
        if norm is None:
            return x
        rank = len(x.output(0).get_partial_shape())
        gain = _named(floats(self.source.gain(norm), rank), norm.weight.name)
        mean_square = ops.reduce_mean(ops.power(x, floats(2, rank)), ints(-1), keep_dims=True)
        root = ops.sqrt(ops.add(mean_square, floats(norm.epsilon, rank)))
        return ops.multiply(gain, ops.multiply(x, ops.divide(floats(1, rank), root)))

    def mlp(self, x: ov.Node, mlp: Mlp) -> ov.Node:
        halves = [self.linear(x, projection) for projection in mlp.gate_up]
        gate, up = halves if len(halves) == 2 else split(halves[0], mlp.down.columns, mlp.down.columns)
        opened = ops.gelu(gate, "tanh") if mlp.activation == "gelu" else ops.swish(gate)
        return self.linear(ops.multiply(opened, up), mlp.down)

    def layer_embeddings(self, x: ov.Node, spec: LayerEmbeddings) -> ov.Node:
        """Returns [batch, new, layers, channels]."""
        shape = len(self.decoder.layers), spec.norm.size
        projected = self.norm(shaped(self.linear(x, spec.projection), *shape), spec.norm)
        return ops.add(projected, shaped(self.look_up(self.matrix(spec.table)), *shape))

    def add_embedding(self, x: ov.Node, embedding: ov.Node, spec: EmbeddingGate) -> ov.Node:
        gated = ops.multiply(ops.gelu(self.linear(x, spec.gate), "tanh"), embedding)
        return ops.add(x, self.norm(self.linear(gated, spec.output), spec.norm))

    def mixer(self, x: ov.Node, mixer: Mixer) -> ov.Node:
        if isinstance(mixer, Attention):
            y = self.attention(x, mixer)
        elif isinstance(mixer, ShortConvolution):
            y = recurrent.short_convolution(self, x, mixer)
        else:
            y = recurrent.gated_delta(self, x, mixer)
        return self.linear(y, mixer.output)

    def attention(self, x: ov.Node, spec: Attention) -> ov.Node:
        heads, size, qkv = spec.heads, spec.head_size, self.linear(x, spec.qkv)
        kv_heads = [] if spec.shares is not None else [spec.kv_heads] * 2
        if spec.gated:
            starts = range(0, spec.qkv.rows, size)
            q, gate = (gather_heads(qkv, starts[first : 2 * heads : 2], size) for first in (0, 1))
            halves = starts[2 * heads : -spec.kv_heads], starts[-spec.kv_heads :]
            new = [gather_heads(qkv, half, size) for half in halves]
        else:
            counts = [heads, *kv_heads]
            parts = split(qkv, *(count * size for count in counts)) if kv_heads else [qkv]
            q, *new = (shaped(part, count, size) for part, count in zip(parts, counts, strict=True))
        q = self.prepare_heads(q, spec.query_norm, spec.rope)
        if new:
            keys = self.prepare_heads(new[0], spec.key_norm, spec.rope)
            values = self.prepare_heads(new[1], spec.value_norm, None)
            self.cached.append([self.remember(keys, "key", spec), self.remember(values, "value", spec)])
        keys, values = (repeat_heads(each, heads) for each in self.cached[-1 if new else spec.shares or 0])
        mask, scale = self.masks[spec.window], floats(spec.scale)
        y = ops.scaled_dot_product_attention(q, keys, values, mask, scale, causal=False)
        y = shaped(ops.transpose(y, ints(0, 2, 1, 3)), heads * size)
        return ops.multiply(y, ops.sigmoid(shaped(gate, heads * size))) if spec.gated else y

    def prepare_heads(self, x: ov.Node, norm: Norm | None, rope: Rope | None) -> ov.Node:
        """Norms and rotates [batch, new, heads, size], and returns [batch, heads, new, size]."""
        x = ops.transpose(self.norm(x, norm), ints(0, 2, 1, 3))
        return rotate(x, *self.waves[rope], 2 * len(rope.frequencies)) if rope else x

    def remember(self, new: ov.Node, kind: str, spec: Attention) -> ov.Node:
        """Appends to this layer's cached keys or values, and returns them all."""
        past, variable = self.state(kv_name(len(self.cached), kind), [spec.kv_heads, -1, spec.head_size])
        present = ops.concat([past, new], -2)
        self.sinks.append(ops.assign(present, variable))
        return present

    def angles(self, rope: Rope) -> tuple[ov.Node, ov.Node]:
        """Returns the cosines and sines of the positions, [batch, 1, positions, rotated channels]."""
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
