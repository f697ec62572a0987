"""Qwen2, Qwen2.5 and Qwen3. All may have sliding windows on their later layers."""

from dataclasses import replace
from typing import Literal

from kvactors.models.families.base import ExpertCount, Family, LayerTypes
from kvactors.models.rope import Count
from kvactors.models.spec import Experts


class _Qwen(Family, kw_only=True):
    sliding_window: Count | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28
    layer_types: LayerTypes | None = None

    def window(self, index: int) -> int | None:
        kinds = self.layer_types
        slides = kinds[index] == "sliding_attention" if kinds else index >= (self.max_window_layers or 0)
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2(_Qwen, kw_only=True):
    def biased(self, module: str) -> bool:
        return module == "qkv"


class Qwen3(_Qwen, kw_only=True):
    QK_NORMS = "q_norm", "k_norm"

    head_dim: Count | None = 128
    attention_bias: bool | None = None


class Qwen3Moe(Qwen3, kw_only=True):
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
