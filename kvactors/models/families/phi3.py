"""Phi-3 and Phi-4: fused projections, a sliding window, and RoPE on a part of each head."""

from dataclasses import replace
from typing import Annotated

import msgspec

from kvactors.models.families.base import Family
from kvactors.models.rope import Count
from kvactors.models.spec import Attention, Mlp


class Phi3(Family, kw_only=True):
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
        return self.gated_mlp(f"model.layers.{index}.mlp", self.intermediate_size, ["gate_up_proj"])
