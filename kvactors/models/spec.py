"""What a model computes, apart from its weights.

A family (`models/families/`) reads it from config.json. The stock graph (`models/graph.py`) and the
kernels' graph (`kernels/graph.py`) are both built from it.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import openvino as ov

from kvactors.models.rope import Rope

if TYPE_CHECKING:
    from kvactors.models.graph import Builder


class Projection(NamedTuple):
    """A weight matrix, stacked from one or more of the checkpoint's modules."""

    parts: dict[str, int]
    """Each module's name and number of rows."""
    columns: int
    bias: bool = False
    sensitive: bool = False
    """Whether it keeps 8 bits in an int4 model."""
    scale: float = 1
    """Multiplies its output. It is folded into the weights and the bias."""

    @property
    def name(self) -> str:
        return "+".join(self.parts)

    @property
    def rows(self) -> int:
        return sum(self.parts.values())


class Norm(NamedTuple):
    """An RMSNorm whose gain is (`offset` + the checkpoint's weight) * `scale`."""

    name: str
    offset: float = 0
    scale: float = 1
    input_scale: float = 1
    """Its input is this multiple of the original model's."""


class Mixer(Protocol):
    """The half of a layer that mixes positions. Its `repr` must tell all that it computes."""

    @property
    def projections(self) -> tuple[Projection, ...]:
        """All that `build` gives to `Builder.linear`, in that order."""

    def build(self, builder: "Builder", x: ov.Node) -> ov.Node:
        """Adds its nodes to the stock graph. `x` and the result are [batch, new, hidden]."""


@dataclass(frozen=True)
class Attention:
    """The mixer that keeps keys and values."""

    qkv: Projection
    output: Projection
    rope: Rope | None
    scale: float
    window: int | None = None
    qk_norms: tuple[Norm, ...] = ()
    """The queries' and the keys', or none."""

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.output

    def build(self, builder: "Builder", x: ov.Node) -> ov.Node:
        q, k, v = builder.split_heads(builder.linear(x, self.qkv))
        return builder.linear(builder.attend(q, k, v, self), self.output)


class Mlp(NamedTuple):
    gate_up: tuple[Projection, ...]
    """Two matrices, or one that holds the gate above the other."""
    down: Projection
    activation: Literal["silu", "gelu"] = "silu"
    """GELU is the tanh approximation."""


class Layer(NamedTuple):
    """Two halves. Each adds post_norm(module(norm(x))) to the residual stream x."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp
    mixer_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None


@dataclass(frozen=True)
class Decoder:
    embedding: Projection
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    limit: int
    """The longest context that it gets right."""
    embedding_scale: float = 1
    """Not folded into the embedding, which may also be the head."""

    def epsilon_of(self, norm: Norm) -> float:
        return self.epsilon * norm.input_scale**2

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
        """The KV cache numbers its layers as this list does."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def only_attends(self) -> bool:
        """Whether it keeps no state but keys and values."""
        return len(self.attentions) == len(self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(attention.window for attention in self.attentions)

    @property
    def ropes(self) -> list[Rope]:
        """The different ones, in order of first use."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))
