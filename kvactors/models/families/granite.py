"""Granite: Llama with multipliers on the embedding, the scores, each half-layer and the logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from kvactors.models.families.base import ExpertCount
from kvactors.models.families.llama import Llama
from kvactors.models.rope import Count, Positive, Rope
from kvactors.models.spec import Attention, Decoder, Experts, Mlp, Projection


class Granite(Llama, kw_only=True):
    """Granite 3."""

    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"granite": "GraniteForCausalLM"}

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

    def mlp(self, index: int) -> Mlp:
        mlp = super().mlp(index)
        return mlp._replace(down=mlp.down._replace(scale=self.residual_multiplier))


class GraniteMoe(Granite, kw_only=True):
    """Granite 3 with experts."""

    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"granitemoe": "GraniteMoeForCausalLM"}

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def experts(self, index: int) -> Experts:
        at, count = f"model.layers.{index}.block_sparse_moe", self.num_local_experts
        experts = self.routed(at, "router", count, self.num_experts_per_tok, self.intermediate_size)
        return replace(experts, scale=self.residual_multiplier)


class Granite4(Granite, kw_only=True):
    """All of Granite 4 has one `model_type`. The dense models have no experts and no Mamba layer."""

    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"granitemoehybrid": "GraniteMoeHybridForCausalLM"}
    UNUSED_KEYS: ClassVar[frozenset[str]] = frozenset(
        {"init_method", "num_experts_per_tok"}
        | {
            f"mamba_{key}"
            for key in ("chunk_size", "conv_bias", "proj_bias", "expand", "n_groups", "n_heads")
        }
        | {"mamba_d_conv", "mamba_d_head", "mamba_d_state", "time_step_limit"}
    )

    layer_types: list[str]
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    @classmethod
    def covers(cls, config: dict[str, Any]) -> bool:
        kinds = config.get("layer_types")
        attends = isinstance(kinds, list) and all(kind in ("attention", "full_attention") for kind in kinds)
        return attends and config.get("num_local_experts") == 0

    def decoder(self) -> Decoder:
        self.per_layer("layer_types")
        if self.mlp_bias:
            raise ValueError("`mlp_bias` is not implemented for granitemoehybrid")
        return super().decoder()

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.position_embedding_type == "rope" else None

    def mlp(self, index: int) -> Mlp:
        at, hidden, size = f"model.layers.{index}.shared_mlp", self.hidden_size, self.shared_intermediate_size
        return Mlp(
            gate_up=(Projection({f"{at}.input_linear": 2 * size}, hidden),),
            down=Projection({f"{at}.output_linear": hidden}, size, scale=self.residual_multiplier),
        )
