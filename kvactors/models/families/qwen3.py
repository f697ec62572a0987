"""Qwen3: Qwen2's windows, norms on the queries and keys, and an optional attention bias."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from kvactors.models.families.qwen2 import Qwen2
from kvactors.models.rope import Count
from kvactors.models.spec import Attention


class Qwen3(Qwen2, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"qwen3": "Qwen3ForCausalLM"}

    head_dim: Count | None = 128
    attention_bias: bool | None = None

    def biased(self, module: str) -> bool:
        return module != "mlp" and bool(self.attention_bias)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norms=self.qk_norms(index))
