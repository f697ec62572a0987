"""Dense Qwen3.5, for text: gated DeltaNet in most layers, and attention with an output gate in the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.models.families.base import Family
from kvactors.models.nodes import floats, ints, scalar
from kvactors.models.recurrent import Taps, causal_convolution, gated_delta_rule
from kvactors.models.rope import Count
from kvactors.models.spec import Attention, Layer, Norm, Projection

if TYPE_CHECKING:
    from kvactors.models.graph import Builder


def _split(x: ov.Node, *sizes: int) -> list[ov.Output]:
    return list(ops.variadic_split(x, scalar(-1), ints(*sizes)).outputs())


def _shaped(x: ov.Node, *shape: int) -> ov.Node:
    """As [batch, new, *shape]."""
    return ops.reshape(x, ints(0, 0, *shape), special_zero=True)


def _heads(x: ov.Node, starts: Sequence[int], size: int) -> ov.Node:
    """[batch, new, heads, size], where each head is the channels of `x` from one of `starts` on.

    A split and a reshape would do, but the GPU plugin makes a view of those, which some kernels misread.
    """
    width = x.output(0).get_partial_shape()[2].get_length()
    unit = math.gcd(width, size, *starts)
    units = ints(*(at // unit for start in starts for at in range(start, start + size, unit)))
    return _shaped(ops.gather(_shaped(x, width // unit, unit), units, scalar(2)), len(starts), size)


@dataclass(frozen=True)
class GatedAttention(Attention):
    """In `qkv`, each head's query is followed by a gate for that head's output."""

    def build(self, builder: "Builder", x: ov.Node) -> ov.Node:
        heads, kv_heads, size = builder.decoder.heads, builder.decoder.kv_heads, builder.decoder.head_size
        qkv, starts = builder.linear(x, self.qkv), range(0, 2 * (heads + kv_heads) * size, size)
        q, gate = (_heads(qkv, starts[first : 2 * heads : 2], size) for first in (0, 1))
        k, v = _heads(qkv, starts[2 * heads : -kv_heads], size), _heads(qkv, starts[-kv_heads:], size)
        y = builder.attend(q, k, v, self)
        return builder.linear(ops.multiply(y, ops.sigmoid(_shaped(gate, heads * size))), self.output)


@dataclass(frozen=True)
class GatedDeltaNet:
    name: str
    input: Projection
    """Gives the queries, keys and values, and a gate for the output."""
    controls: Projection
    """Gives each head's rate and time step."""
    output: Projection
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.input, self.controls, self.output

    def build(self, builder: "Builder", x: ov.Node) -> ov.Node:
        at, heads, vector = self.name, self.value_heads, builder.checkpoint.vector
        keys, values = self.key_heads * self.key_size, heads * self.value_size
        qkv, gate = _split(builder.linear(x, self.input), 2 * keys + values, values)
        qkv = ops.swish(causal_convolution(builder, qkv, f"{at}.conv1d", self.taps, bias=False))
        shared = [head * self.key_heads // heads * self.key_size for head in range(heads)]
        q, k = (_heads(qkv, [first + start for start in shared], self.key_size) for first in (0, keys))
        v = _heads(qkv, range(2 * keys, 2 * keys + values, self.value_size), self.value_size)

        rate, step = _split(builder.linear(x, self.controls), heads, heads)
        step = ops.softplus(ops.add(step, floats(vector(f"{at}.dt_bias", heads), rank=3)))
        log_decay = ops.multiply(step, floats(-np.exp(vector(f"{at}.A_log", heads)), rank=3))
        y = builder.norm(
            gated_delta_rule(builder, at, q, k, v, log_decay, ops.sigmoid(rate)), Norm(f"{at}.norm")
        )
        return builder.linear(ops.multiply(_shaped(y, values), ops.swish(gate)), self.output)


class Qwen35(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_text": "Qwen3_5ForCausalLM",
    }
    UNUSED_KEYS: ClassVar[frozenset[str]] = frozenset(
        {"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}
    )

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    partial_rotary_factor: float | None = None
    attention_bias: bool | None = None
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_num_key_heads: Count = 16
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 32
    linear_value_head_dim: Count = 128

    def norm(self, name: str) -> Norm:
        return Norm(name, offset=1)

    def biased(self, module: str) -> bool:
        return module != "mlp" and bool(self.attention_bias)

    def layer(self, index: int) -> Layer:
        kinds, layer = self.per_layer("layer_types"), super().layer(index)
        linear = kinds[index] == "linear_attention" if kinds else (index + 1) % self.full_attention_interval
        return layer._replace(mixer=self.delta_net(index)) if linear else layer

    def attention(self, index: int) -> Attention:
        plain, queries = super().attention(index), f"model.layers.{index}.self_attn.q_proj"
        qkv = plain.qkv._replace(parts=plain.qkv.parts | {queries: 2 * plain.qkv.parts[queries]})
        return GatedAttention(qkv, plain.output, plain.rope, plain.scale, qk_norms=self.qk_norms(index))

    def delta_net(self, index: int) -> GatedDeltaNet:
        at, hidden, heads = f"model.layers.{index}.linear_attn", self.hidden_size, self.linear_num_value_heads
        if heads % self.linear_num_key_heads:
            raise ValueError("`linear_num_value_heads` is not a multiple of `linear_num_key_heads`")
        keys, values = (
            self.linear_num_key_heads * self.linear_key_head_dim,
            heads * self.linear_value_head_dim,
        )
        return GatedDeltaNet(
            name=at,
            input=Projection({f"{at}.in_proj_qkv": 2 * keys + values, f"{at}.in_proj_z": values}, hidden),
            # It is tiny, and an error in a decay compounds from token to token.
            controls=Projection({f"{at}.in_proj_b": heads, f"{at}.in_proj_a": heads}, hidden, sensitive=True),
            output=Projection({f"{at}.out_proj": hidden}, values),
            key_heads=self.linear_num_key_heads,
            key_size=self.linear_key_head_dim,
            value_heads=heads,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def rope_settings(self, index: int) -> dict[str, Any]:
        """Multimodal RoPE gives a token three positions. For text they are equal, which is plain RoPE."""
        settings = {"partial_rotary_factor": 0.25} | super().rope_settings(index)
        return {key: value for key, value in settings.items() if not key.startswith("mrope_")}
