"""Mistral: a sliding window on every layer."""

from kvactors.models.families.base import Family
from kvactors.models.rope import Count


class Mistral(Family, kw_only=True):
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window
