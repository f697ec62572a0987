"""Llama, whose layers are the base's, with optional biases."""

from collections.abc import Mapping
from typing import ClassVar

from kvactors.models.families.base import Family


class Llama(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"llama": "LlamaForCausalLM"}

    attention_bias: bool | None = None
    mlp_bias: bool | None = None

    def biased(self, module: str) -> bool:
        return bool(self.mlp_bias if module == "mlp" else self.attention_bias)
