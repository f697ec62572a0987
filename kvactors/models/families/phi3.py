"""Phi-3 and Phi-4: fused projections, a sliding window, and RoPE on a part of each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec

from kvactors.models.families.base import Family
from kvactors.models.rope import Count
from kvactors.models.spec import Attention, Mlp


class Phi3(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {"phi3": "Phi3ForCausalLM"}

    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    sliding_window: Count | None = None
    partial_rotary_factor: float | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        parts = {f"model.layers.{index}.self_attn.qkv_proj": attention.qkv.rows}
        return replace(attention, qkv=attention.qkv._replace(parts=parts))

    def mlp(self, index: int) -> Mlp:
        mlp = super().mlp(index)
        parts = {f"model.layers.{index}.mlp.gate_up_proj": 2 * self.intermediate_size}
        return mlp._replace(gate_up=(mlp.gate_up[0]._replace(parts=parts),))
