"""Mistral: a sliding window on every layer."""

from collections.abc import Mapping
from typing import ClassVar

from kvactors.models.families.base import Family
from kvactors.models.rope import Count


class Mistral(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"mistral": "MistralForCausalLM"}

    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window
