"""Qwen3: Qwen2's windows, norms on the queries and keys, and an optional attention bias or experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from kvactors.models.families.base import ExpertCount
from kvactors.models.families.qwen2 import Qwen2
from kvactors.models.rope import Count
from kvactors.models.spec import Attention, Experts


class Qwen3(Qwen2, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"qwen3": "Qwen3ForCausalLM"}

    head_dim: Count | None = 128
    attention_bias: bool | None = None

    def biased(self, module: str) -> bool:
        return module != "mlp" and bool(self.attention_bias)

    def attention(self, index: int) -> Attention:
        return self.with_qk_norms(super().attention(index), f"model.layers.{index}.self_attn.{{}}_norm")


class Qwen3Moe(Qwen3, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"qwen3_moe": "Qwen3MoeForCausalLM"}

    use_qk_norm: Literal[True] = True
    """Qwen3-Coder's configs have this key."""
    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None
    """The name under which transformers 5 saves `num_experts`."""
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def experts(self, index: int) -> Experts | None:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return None
        count, size = self.num_local_experts or self.num_experts, self.moe_intermediate_size
        experts = self.routed(f"model.layers.{index}.mlp", "gate", count, self.num_experts_per_tok, size)
        return replace(experts, normalised=self.norm_topk_prob)
