"""A layer's attention, apart from how an exporter spelled it."""

from dataclasses import dataclass

import openvino as ov


class Unrecognised(Exception):
    """The graph computes attention in a way that is not known to be the usual one."""


@dataclass(frozen=True)
class Attention:
    """Causal attention of new positions over cached and new ones."""

    query: ov.Output
    """[batch, heads, new, head_size]"""
    key: ov.Output
    """The keys of the new positions alone. The same holds for `value`."""
    value: ov.Output
    output: ov.Output
    """The result, shaped as `query` or with the heads joined: [batch, new, heads * head_size]."""
    heads: int
    scale: float
    window: int | None
    joins_heads: bool = False
