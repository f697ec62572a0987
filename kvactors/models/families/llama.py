"""Llama, whose layers are the base's, with optional biases."""

from kvactors.models.families.base import Family


class Llama(Family, kw_only=True):
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
