"""The native lowering: from a model's spec to the operations of one step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvactors.backends.native import operations as ops
from kvactors.backends.native.formats import round_up
from kvactors.backends.native.library import Operation, Unavailable
from kvactors.backends.native.operations import Activation
from kvactors.backends.native.weights import Product, Weights
from kvactors.models.rope import Rope
from kvactors.models.sources import Floats, Source
from kvactors.models.spec import (
    Attention,
    Convolution,
    Decoder,
    Experts,
    GatedDelta,
    Layer,
    Mlp,
    Norm,
    Projection,
    ShortConvolution,
    Tensor,
)

_DELTA_COLUMNS = 64
"""COLUMNS in src/kernels/recurrent.cpp."""


def balance_name(layer: Attention) -> str:
    """Names the vector that multiplies a layer's keys and divides its queries, so that both round better."""
    return f"{layer.qkv.name}.balance"


class Lowering:
    """The `operations` for steps of up to `rows` tokens, which leave the wanted tokens' `logits` in order."""

    def __init__(self, spec: Decoder, weights: Weights, caches: Mapping[str, ops.Cache], rows: int) -> None:
        self._spec, self._weights, self._rows = spec, weights, rows
        self._caches = caches
        self._buffers: dict[tuple[Any, ...], Floats] = {}
        self._waves: dict[Rope, Floats] = {}
        self._carried: list[Floats] = []
        """The buffers that live from one layer to the next."""
        self.operations: list[Operation] = []
        self.origins: dict[int, Any] = {}
        """By an operation's place: a Linear's `Key`, an Embed's table, or the layer that attends."""
        self.state_bytes = 0
        """The size of a sequence's recurrent state."""
        self.logits = np.empty((rows, spec.vocab_size), np.float32)
        self._decoder()

    def _decoder(self) -> None:
        spec = self._spec
        x = self._x = self._buffer("residual", spec.hidden_size)
        self._carried.append(x)
        self._embed(self._embedding_table(), x, scale=spec.embedding_scale)
        if extra := spec.layer_embeddings:
            embeddings = self._linear(x, extra.projection, "layer embeddings")
            self._normalise(embeddings, extra.norm, embeddings)
            self._embed(Product(((extra.table,),), least="int8"), embeddings, adds=True)
            self._carried.append(embeddings)
        # Once this layer has stored its keys or state, only the tokens that need logits go on.
        self._last_writer = [
            each.mixer
            for each in spec.layers
            if not isinstance(each.mixer, Attention) or each.mixer.shares is None
        ][-1]
        for index, layer in enumerate(spec.layers):
            self._layer(layer)
            if gate := layer.embedding_gate:
                size, opened = gate.gate.rows, self._linear(x, gate.gate, "mixed")
                self._add(ops.Gate(opened, embeddings[:, index * size :], opened, Activation.gelu, size))
                self._add_to_residual(opened, gate.output, gate.norm)
            if layer.scale:
                self._add(ops.Scale(x, spec.hidden_size, float(self._tensor(layer.scale)[0])))
        self._product(x, Product(((spec.head,),), least="int8"), self.logits, spec.final_norm)
        if spec.logit_cap:
            self._add(ops.Scale(self.logits, spec.vocab_size, spec.logit_cap, caps=True))

    def _layer(self, layer: Layer) -> None:
        match mixer := layer.mixer:
            case Attention():
                mixed = self._attention(mixer, layer.mixer_norm)
            case ShortConvolution():
                mixed = self._short_convolution(mixer, layer.mixer_norm)
            case GatedDelta():
                mixed = self._gated_delta(mixer, layer.mixer_norm)
        self._add_to_residual(mixed, mixer.output, layer.mixer_post_norm)
        if isinstance(layer.mlp, Experts):
            assert layer.mlp_post_norm is None
            self._experts(layer.mlp, layer.mlp_norm)
        else:
            self._add_to_residual(self._gated(layer.mlp, layer.mlp_norm), layer.mlp.down, layer.mlp_post_norm)

    def _attention(self, layer: Attention, norm: Norm) -> Floats:
        owner = layer if layer.shares is None else self._spec.attentions[layer.shares]
        size, cache, qkv = (
            layer.head_size,
            self._caches[owner.qkv.name],
            self._linear(self._x, layer.qkv, "input", norm),
        )
        stride, shape = size * (1 + layer.gated), (owner.kv_heads, size)
        balance = self._weights.vector(
            balance_name(owner), shape[0] * size, lambda _: np.ones(shape, np.float32)
        )
        balance = balance.reshape(shape)
        if owner is layer:
            keys, values = np.split(qkv[:, layer.heads * stride :], 2, axis=1)
            remember = ops.Remember(
                cache,
                self._heads(keys, size, layer.key_norm, balance, layer.rope),
                self._heads(values, size, layer.value_norm, np.ones_like(balance), None),
            )
            self._add(remember, layer)
        self._keep_wanted(layer, qkv[:, : layer.heads * stride])
        factors = np.repeat(np.reciprocal(balance), layer.heads // owner.kv_heads, axis=0)
        y = self._buffer("mixed", layer.heads * size)
        queries = self._heads(qkv, stride, layer.query_norm, factors, layer.rope)
        self._add(ops.Attend(cache, queries, layer.heads, layer.scale, y), layer)
        if layer.gated:
            self._add(ops.Gate(qkv[:, size:], y, y, Activation.sigmoid, size, layer.heads, stride))
        return y

    def _heads(
        self, x: Floats, stride: int, norm: Norm | None, factors: Floats, rope: Rope | None
    ) -> ops.Heads:
        gains = factors * self._gain(norm) if norm else factors
        heads = ops.Heads(x, stride, norm.epsilon if norm else -1, gains.reshape(-1))
        if rope is None:
            return heads
        pairs = len(rope.frequencies)
        if rope not in self._waves:
            waves = self._waves[rope] = self._buffer(rope, 2 * pairs)
            self._add(ops.Waves(waves, np.array(rope.frequencies, np.float32), pairs, rope.amplitude))
            self._carried.append(waves)
        return heads._replace(waves=self._waves[rope], pairs=pairs)

    def _short_convolution(self, layer: ShortConvolution, norm: Norm) -> Floats:
        before, after, signal = np.split(self._linear(self._x, layer.input, "input", norm), 3, axis=1)
        size = layer.convolution.channels
        self._add(ops.Gate(before, signal, signal, Activation.identity, size))
        self._convolve(signal, layer.convolution, Activation.identity)
        self._add(ops.Gate(after, signal, signal, Activation.identity, size))
        self._keep_wanted(layer, signal)
        return signal

    def _gated_delta(self, layer: GatedDelta, norm: Norm) -> Floats:
        heads, size, width = layer.value_heads, layer.key_size, layer.value_heads * layer.value_size
        inputs = self._linear(self._x, layer.input, "input", norm)
        # The controls are few, and an error in a decay compounds from token to token.
        controls = self._buffer("controls", 2 * heads)
        self._product(self._x, Product(((layer.controls,),), least="f16"), controls, norm)
        self._convolve(inputs, layer.convolution, Activation.silu)
        keys_at = layer.key_heads * size
        queries, keys, values, gates = np.split(inputs, [keys_at, 2 * keys_at, 2 * keys_at + width], axis=1)
        for part, gain in (queries, 1 / size), (keys, 1 / np.sqrt(size)):
            self._add(ops.Normalise(part, part, keys_at, size, np.full(size, gain, np.float32), 1e-6 / size))
        y = self._buffer("mixed", width)
        offset = self._reserve_state(heads * size * round_up(layer.value_size, _DELTA_COLUMNS))
        vectors = (
            self._tensor(layer.log_decay),
            self._tensor(layer.step_bias),
            np.array(layer.key_head_of, np.int32),
        )
        self._add(
            ops.Delta(queries, keys, values, controls, y, heads, size, layer.value_size, offset, *vectors)
        )
        self._normalise(y, layer.norm, y)
        self._add(ops.Gate(gates, y, y, Activation.silu, width))
        self._keep_wanted(layer, y)
        return y

    def _convolve(self, x: Floats, convolution: Convolution, activation: Activation) -> None:
        name, channels, taps, _ = convolution

        def read(source: Source) -> Floats:
            bias = source.read(convolution.bias) if convolution.bias else np.zeros(channels, np.float32)
            return np.vstack([source.read(convolution.weight)[:, 0].T, bias])

        weights = self._weights.vector(name, (taps + 1) * channels, read)
        offset = self._reserve_state((taps - 1) * round_up(channels, 16))
        self._add(ops.Convolve(x, channels, taps, offset, weights, activation))

    def _gated(self, mlp: Mlp, norm: Norm) -> Floats:
        y = self._buffer("gated", mlp.down.columns)
        self._product(self._x, Product((mlp.gate_up,), gated=True), y, norm, gate=Activation[mlp.activation])
        return y

    def _experts(self, layer: Experts, norm: Norm) -> None:
        x, hidden, chosen = self._x, self._spec.hidden_size, layer.chosen
        scores, shares = self._buffer("scores", layer.count), self._buffer("shares", chosen)
        choices = self._buffers.setdefault(
            ("choices", chosen), np.empty(self._rows * chosen, np.float32)
        ).view(np.int32)
        self._product(x, Product(((layer.router,),), least="f16"), scores, norm)
        self._add(ops.Route(scores, shares, choices, layer.count, chosen, layer.normalised))
        mlps = [layer.expert(index) for index in range(layer.count)]
        gated, results = self._buffer("gated", layer.size, chosen), self._buffer("results", hidden, chosen)
        routed: dict[str, Any] = {"choices": choices, "chosen": chosen}
        gate_up = Product(tuple(mlp.gate_up for mlp in mlps), gated=True)
        self._product(x, gate_up, gated, norm, gate=Activation[mlps[0].activation], repeats=chosen, **routed)
        self._product(gated, Product(tuple((mlp.down,) for mlp in mlps)), results, **routed)
        if layer.shared and layer.shared_gate:
            share = self._buffer("shared gate", 1)
            self._product(x, Product(((layer.shared_gate,),), least="f16"), share, norm)
            shared = self._linear(self._gated(layer.shared, norm), layer.shared.down, "output")
            self._add(ops.Combine(shared, share, x, hidden, 1, Activation.sigmoid))
        elif layer.shared:
            self._add_to_residual(self._gated(layer.shared, norm), layer.shared.down, None)
        self._add(ops.Combine(results, shares, x, hidden, chosen, Activation.identity))

    def _embedding_table(self) -> Product:
        """An f16 table has a name of its own, as a tied head is packed under the embedding's name."""
        table = self._spec.embedding
        if not self._weights.index.wide_embedding:
            return Product(((table,),), least="int8")
        return Product(((table._replace(parts={f"{table.name}#wide": table.rows}),),), least="f16")

    def _embed(self, table: Product, y: Floats, **options: Any) -> None:
        matrices = self._weights.matrices(table)
        if [matrix.rows for matrix in matrices] != [self._spec.vocab_size]:
            raise Unavailable(f"the packed {table.name} has another shape than the model's")
        self._add(ops.Embed(y, matrices[0], **options), table.experts[0][0])

    def _add_to_residual(self, x: Floats, projection: Projection, norm: Norm | None) -> None:
        if norm:
            self._normalise(self._linear(x, projection, "output"), norm, self._x, adds=True)
        else:
            self._product(x, Product(((projection,),)), self._x, adds=True)

    def _linear(self, x: Floats, projection: Projection, buffer: str, norm: Norm | None = None) -> Floats:
        y = self._buffer(buffer, projection.rows)
        self._product(x, Product(((projection,),)), y, norm)
        return y

    def _product(
        self, x: Floats, product: Product, y: Floats, norm: Norm | None = None, **options: Any
    ) -> None:
        if norm:
            options |= {"gain": self._gain(norm), "epsilon": norm.epsilon}
        first = 0
        for place, matrix in enumerate(self._weights.matrices(product)):
            outputs = y.shape[1] if product.gated else matrix.rows
            self._add(ops.Linear(x, y[:, first:], matrix, outputs, **options), (product.name, place))
            first += outputs
        if (first, x.shape[1]) != (y.shape[1], product.inputs):
            raise Unavailable(f"the packed {product.name} has another shape than the model's")

    def _normalise(self, x: Floats, norm: Norm, y: Floats, *, adds: bool = False) -> None:
        self._add(ops.Normalise(x, y, x.shape[1], norm.size, self._gain(norm), norm.epsilon, adds))

    def _keep_wanted(self, mixer: object, x: Floats) -> None:
        """`x` is what the rest of the mixer needs."""
        if mixer is self._last_writer:
            for each in (*self._carried, x):
                self._add(ops.KeepWanted(each, each.shape[1], last=each is x))

    def _gain(self, norm: Norm) -> Floats:
        return self._weights.vector(norm.name, norm.size, lambda source: source.gain(norm))

    def _tensor(self, tensor: Tensor) -> Floats:
        return self._weights.vector(
            tensor.name, int(np.prod(tensor.shape)), lambda source: source.read(tensor)
        )

    def _reserve_state(self, floats: int) -> int:
        self.state_bytes += 4 * floats
        return self.state_bytes - 4 * floats

    def _buffer(self, name: object, width: int, rows_a_token: int = 1) -> Floats:
        """Layers share it. Its rows start on cache lines, and are an odd number of them apart."""
        if (key := (name, width, rows_a_token)) not in self._buffers:
            pitch, rows = round_up(width, 16) | 16, self._rows * rows_a_token
            memory = np.empty(rows * pitch + 16, np.float32)
            start = -memory.ctypes.data % 64 // 4
            self._buffers[key] = memory[start : start + rows * pitch].reshape(rows, pitch)[:, :width]
        return self._buffers[key]

    def _add(self, operation: Operation, origin: object = None) -> None:
        self.origins[len(self.operations)] = origin
        self.operations.append(operation)
