"""Qwen2 and Qwen2.5: a QKV bias, and optional sliding windows on some layers."""

from collections.abc import Mapping
from typing import ClassVar

from kvactors.models.families.base import Family, LayerTypes
from kvactors.models.rope import Count


class Qwen2(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"qwen2": "Qwen2ForCausalLM"}

    sliding_window: Count | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28
    layer_types: LayerTypes | None = None

    def biased(self, module: str) -> bool:
        return module == "qkv"

    def window(self, index: int) -> int | None:
        kinds = self.per_layer("layer_types")
        slides = kinds[index] == "sliding_attention" if kinds else index >= (self.max_window_layers or 0)
        return self.sliding_window if slides and self.use_sliding_window else None
