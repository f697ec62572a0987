"""Granite: Llama with multipliers on the embedding, the scores, each half-layer and the logits."""

from dataclasses import replace
from typing import Any, Literal

from kvactors.models.families.base import ExpertCount
from kvactors.models.families.llama import Llama
from kvactors.models.rope import Count, Positive, Rope
from kvactors.models.spec import Attention, Decoder, Experts, Layer, Mlp


class Granite(Llama, kw_only=True):
    """Granite 3."""

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        final_norm = decoder.final_norm._replace(scale=1 / self.logits_scaling)
        return replace(decoder, embedding_scale=self.embedding_multiplier, final_norm=final_norm)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        output = attention.output._replace(scale=self.residual_multiplier)
        return replace(attention, output=output, scale=self.attention_multiplier)

    def layer(self, index: int) -> Layer:
        layer, scale = super().layer(index), self.residual_multiplier
        if isinstance(mlp := layer.mlp, Experts):
            return layer._replace(mlp=replace(mlp, scale=scale))
        return layer._replace(mlp=mlp._replace(down=mlp.down._replace(scale=scale)))


class GraniteMoe(Granite, kw_only=True):
    """Granite 3 with experts."""

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def experts(self, index: int) -> Experts:
        at, count = f"model.layers.{index}.block_sparse_moe", self.num_local_experts
        return self.routed(at, "router", count, self.num_experts_per_tok, self.intermediate_size)


class GraniteMoeHybrid(Granite, kw_only=True):
    """All of Granite 4 has one `model_type`. The dense models have no experts and no Mamba layer."""

    UNUSED_KEYS = frozenset(
        {"init_method", "num_experts_per_tok", "time_step_limit"}
        | {"mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias", "mamba_expand"}
        | {"mamba_n_groups", "mamba_n_heads", "mamba_d_conv", "mamba_d_head", "mamba_d_state"}
    )

    mlp_bias: Literal[False] | None = None
    layer_types: list[str]
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    @classmethod
    def covers(cls, config: dict[str, Any]) -> bool:
        kinds = config.get("layer_types")
        attends = isinstance(kinds, list) and all(kind in ("attention", "full_attention") for kind in kinds)
        return attends and config.get("num_local_experts") == 0

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.position_embedding_type == "rope" else None

    def mlp(self, index: int) -> Mlp:
        at = f"model.layers.{index}.shared_mlp"
        return self.gated_mlp(at, self.shared_intermediate_size, ["input_linear"], "output_linear")
