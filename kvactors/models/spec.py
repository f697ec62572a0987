"""What a model computes, as plain data.

A family (`families/`) reads the spec from config.json, and a source (`sources/`) yields the tensors that it
names. The OpenVINO lowering (`stock_graph/`) and the native one (`backends/native/`) each read both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvactors.models.rope import Rope


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Projection(NamedTuple):
    """A weight matrix, stacked from one or more of the source's modules."""

    parts: dict[str, int]
    """Each module's name and number of rows. A module that is stacked again has a "#suffix" on its name."""
    columns: int
    bias: bool = False
    sensitive: bool = False
    """Whether it keeps 8 bits in an int4 model."""
    scale: float = 1
    """A factor on the output. `Source.matrix` and `Source.bias` have applied it."""

    @property
    def name(self) -> str:
        return "+".join(self.parts)

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def weights(self) -> list[Tensor]:
        return [Tensor(f"{name}.weight", (rows, self.columns)) for name, rows in self._modules()]

    @property
    def biases(self) -> list[Tensor]:
        return [Tensor(f"{name}.bias", (rows,)) for name, rows in self._modules() if self.bias]

    def _modules(self) -> list[tuple[str, int]]:
        return [(name.partition("#")[0], rows) for name, rows in self.parts.items()]


class Norm(NamedTuple):
    """An RMSNorm over each run of `size` channels: x / sqrt(mean(x²) + epsilon) * gain.

    The gain, which `Source.gain` returns, is (`offset` + the stored weight) * `scale`.
    """

    name: str
    size: int
    epsilon: float
    offset: float = 0
    scale: float = 1
    learned: bool = True
    """If not, the source has no weight for it, and the gain is 1."""

    @property
    def weight(self) -> Tensor:
        return Tensor(f"{self.name}.weight", (self.size,))


@dataclass(frozen=True)
class Attention:
    """output(softmax(`scale` * q k) v). Each head is normed first, then RoPE turns the queries and keys."""

    qkv: Projection
    """All heads' queries, then their keys, then their values."""
    output: Projection
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    """Of n frequencies, the i-th turns channels i and n + i. Channels from 2n on stay as they are."""
    scale: float
    window: int | None = None
    """A position sees this many positions, its own included."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gated: bool = False
    """Whether each head's query in `qkv` is followed by a gate, whose sigmoid multiplies its result."""
    shares: int | None = None
    """An index into `Decoder.attentions`. The layer then reads that one's KV, and `qkv` has only queries."""


class Convolution(NamedTuple):
    """Each channel becomes a weighted sum of its own last `taps` values, which are zeros before the start."""

    name: str
    channels: int
    taps: int
    biased: bool = False

    @property
    def weight(self) -> Tensor:
        """The last tap weighs the newest position."""
        return Tensor(f"{self.name}.weight", (self.channels, 1, self.taps))

    @property
    def bias(self) -> Tensor | None:
        return Tensor(f"{self.name}.bias", (self.channels,)) if self.biased else None


@dataclass(frozen=True)
class ShortConvolution:
    """output(after * convolution(before * signal))."""

    input: Projection
    """Three equal parts: before, after and signal."""
    convolution: Convolution
    output: Projection


@dataclass(frozen=True)
class GatedDelta:
    """Linear attention. Each value head keeps a matrix S of [key_size, value_size], which starts as zeros.

    q, k, v = silu(convolution(qkv)). Each head's q and k are divided by sqrt(their sum of squares + 1e-6),
    and q also by sqrt(key_size). Then, for each position:

        S *= exp(-exp(log_decay) * softplus(step + step_bias))
        S += outer(k, sigmoid(rate) * (v - k S))
        y = output(norm(q S) * silu(gate))
    """

    name: str
    input: Projection
    """All heads' queries, then their keys, their values, and a gate for each channel of the values."""
    controls: Projection
    """Each value head's rate, then each one's step."""
    convolution: Convolution
    log_decay: Tensor
    step_bias: Tensor
    norm: Norm
    output: Projection
    key_heads: int
    key_size: int
    value_size: int
    key_head_of: tuple[int, ...]
    """For each value head, the head whose query and key it uses. GGUF files have another order."""

    @property
    def value_heads(self) -> int:
        return len(self.key_head_of)


Mixer = Attention | ShortConvolution | GatedDelta


class Mlp(NamedTuple):
    """down(activation(gate(x)) * up(x))."""

    gate_up: tuple[Projection, ...]
    """Two matrices, or one that holds the gate above the other."""
    down: Projection
    activation: Literal["silu", "gelu"] = "silu"
    """GELU is the tanh approximation."""


@dataclass(frozen=True)
class Experts:
    """A weighted sum of the `chosen` experts that the router scores highest, plus the shared expert."""

    name: str
    router: Projection
    """The matrix that scores the experts, a row for each. Their weights are the softmax of the scores."""
    chosen: int
    size: int
    """The width of each expert."""
    normalised: bool = True
    """Whether the softmax is over the chosen experts alone, and not over all."""
    scale: float = 1
    """A factor on each routed expert's output, which `expert` puts in its `down`."""
    shared: Mlp | None = None
    shared_gate: Projection | None = None
    """One row, whose sigmoid multiplies the shared expert's result."""

    @property
    def count(self) -> int:
        return self.router.rows

    def expert(self, index: int) -> Mlp:
        at, hidden = f"{self.name}.{index}", self.router.columns
        return Mlp(
            gate_up=tuple(Projection({f"{at}.{name}_proj": self.size}, hidden) for name in ("gate", "up")),
            down=Projection({f"{at}.down_proj": hidden}, self.size, scale=self.scale),
        )


class LayerEmbeddings(NamedTuple):
    """Gives each layer an embedding of its own: its slice of table[token] + norm(projection(x)).

    x is the first layer's input. Each slice has `norm.size` channels, and is normed by itself.
    """

    table: Projection
    """The embeddings of all layers, in one row for each token."""
    projection: Projection
    norm: Norm


class EmbeddingGate(NamedTuple):
    """Adds norm(output(gelu(gate(x)) * the layer's embedding)) to the residual stream x."""

    gate: Projection
    output: Projection
    norm: Norm


class Layer(NamedTuple):
    """The mixer and then the MLP each add post_norm(module(norm(x))) to the residual stream x."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp | Experts
    mixer_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None
    embedding_gate: EmbeddingGate | None = None
    """A third module, which follows the MLP."""
    scale: Tensor | None = None
    """One number, which multiplies the residual stream at the layer's end."""


@dataclass(frozen=True)
class Decoder:
    embedding: Projection
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    limit: int
    """The longest context that the model gets right."""
    embedding_scale: float = 1
    """A factor on each token's embedding. It is not folded into that matrix, which may also be the head."""
    layer_embeddings: LayerEmbeddings | None = None
    logit_cap: float | None = None
    """If set, the logits are cap * tanh(head(x) / cap)."""
    unused: tuple[str, ...] = ()
    """Prefixes of the names of tensors that a source may store, and that nothing reads."""

    def untied(self) -> "Decoder":
        return replace(self, head=self.embedding._replace(parts={"lm_head": self.vocab_size}))

    @property
    def vocab_size(self) -> int:
        return self.head.rows

    @property
    def hidden_size(self) -> int:
        return self.head.columns

    @property
    def tied(self) -> bool:
        return self.head == self.embedding

    @property
    def attentions(self) -> list[Attention]:
        """The layers that store keys and values. The KV cache numbers its layers as this list does."""
        mixers = (layer.mixer for layer in self.layers)
        return [mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.shares is None]

    @property
    def only_attends(self) -> bool:
        """Whether the model keeps no state but keys and values."""
        return all(isinstance(layer.mixer, Attention) for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, Experts) for layer in self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(attention.window for attention in self.attentions)

    @property
    def ropes(self) -> list[Rope]:
        """The distinct RoPE settings, in order of first use."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))


def _leaves(part: object) -> Iterator[Projection | Tensor]:
    match part:
        case Projection() | Tensor():
            yield part
        case Norm():
            yield from _leaves(part.weight if part.learned else None)
        case Convolution():
            yield from _leaves((part.weight, part.bias))
        case Experts():
            yield from _leaves((*vars(part).values(), *map(part.expert, range(part.count))))
        case tuple():
            for each in part:
                yield from _leaves(each)
        case Decoder() | Attention() | ShortConvolution() | GatedDelta():
            yield from _leaves(tuple(vars(part).values()))


def projections(part: object) -> Iterator[Projection]:
    """Yields every matrix of a spec, or of any part of one. A tied one comes twice."""
    return (leaf for leaf in _leaves(part) if isinstance(leaf, Projection))


def tensors(part: object) -> Iterator[Tensor]:
    """Yields every tensor that a spec, or any part of one, reads from the source."""
    for leaf in _leaves(part):
        yield from leaf.weights + leaf.biases if isinstance(leaf, Projection) else [leaf]
