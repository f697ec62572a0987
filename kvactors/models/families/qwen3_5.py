"""Qwen3.5, for text: the gated delta rule in most layers, and attention with an output gate in the rest."""

from dataclasses import replace
from typing import Any, Literal

from kvactors.models.families.base import ExpertCount, Family, Taps
from kvactors.models.rope import Count
from kvactors.models.spec import Attention, Convolution, Experts, GatedDelta, Layer, Norm, Projection, Tensor


class Qwen3_5(Family, kw_only=True):
    QK_NORMS = "q_norm", "k_norm"
    UNUSED_KEYS = frozenset({"mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"})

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
    tiled_value_heads: bool = False
    """Set only for GGUF files, in which the value heads that share a key head are not neighbours."""

    def norm(self, name: str, size: int | None = None) -> Norm:
        return super().norm(name, size)._replace(offset=1)

    def layer(self, index: int) -> Layer:
        kinds, layer = self.layer_types, super().layer(index)
        linear = kinds[index] == "linear_attention" if kinds else (index + 1) % self.full_attention_interval
        return layer._replace(mixer=self.delta_net(index)) if linear else layer

    def attention(self, index: int) -> Attention:
        at, plain = f"model.layers.{index}.self_attn", super().attention(index)
        qkv = plain.qkv._replace(parts=plain.qkv.parts | {f"{at}.q_proj": 2 * plain.output.columns})
        return replace(plain, qkv=qkv, gated=True)

    def delta_net(self, index: int) -> GatedDelta:
        at, hidden = f"model.layers.{index}.linear_attn", self.hidden_size
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        if heads % key_heads:
            raise ValueError("`linear_num_value_heads` is not a multiple of `linear_num_key_heads`")
        keys, values = key_heads * self.linear_key_head_dim, heads * self.linear_value_head_dim
        tiled = self.tiled_value_heads
        return GatedDelta(
            name=at,
            input=Projection({f"{at}.in_proj_qkv": 2 * keys + values, f"{at}.in_proj_z": values}, hidden),
            # This matrix is tiny, and an error in a decay compounds from token to token.
            controls=Projection({f"{at}.in_proj_b": heads, f"{at}.in_proj_a": heads}, hidden, sensitive=True),
            convolution=Convolution(f"{at}.conv1d", 2 * keys + values, self.linear_conv_kernel_dim),
            log_decay=Tensor(f"{at}.A_log", (heads,)),
            step_bias=Tensor(f"{at}.dt_bias", (heads,)),
            norm=Norm(f"{at}.norm", self.linear_value_head_dim, self.rms_norm_eps),
            output=Projection({f"{at}.out_proj": hidden}, values),
            key_heads=key_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            key_head_of=tuple(h % key_heads if tiled else h * key_heads // heads for h in range(heads)),
        )

    def rope_settings(self, index: int) -> dict[str, Any]:
        """Multimodal RoPE gives a token three positions. For text they are equal, which is plain RoPE."""
        settings = {"partial_rotary_factor": 0.25} | super().rope_settings(index)
        return {key: value for key, value in settings.items() if not key.startswith("mrope_")}


class Qwen3_5Moe(Qwen3_5, kw_only=True):
    intermediate_size: Count = 1
    """This key is unused, as every layer has experts."""
    num_key_value_heads: Count | None = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: Literal[True] = True

    def experts(self, index: int) -> Experts:
        at = f"model.layers.{index}.mlp"
        return replace(
            self.routed(at, "gate", self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size),
            shared=self.gated_mlp(f"{at}.shared_expert", self.shared_expert_intermediate_size),
            shared_gate=Projection({f"{at}.shared_expert_gate": 1}, self.hidden_size, sensitive=True),
        )
