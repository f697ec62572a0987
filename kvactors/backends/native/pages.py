"""Where each attention layer's keys and values lie in a page of the native KV cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvactors.backends.native.formats import round_up
from kvactors.backends.native.operations import Cache, Precision
from kvactors.backends.native.weights import Index
from kvactors.backends.pages import MappedPages
from kvactors.kvcache.base import Bytes
from kvactors.models.spec import Attention, Decoder

PAGE = 32
"""Tokens in a page."""
_LEAST_BYTES = 4096


def block_layout(head_size: int, precision: Precision) -> np.dtype[np.void]:
    """One head's part of a page, as src/kernels/attention.cpp has it."""
    width = round_up(head_size, 32)
    if precision == Precision.int8:
        keys, values = ("keys", "u1", (width // 4, PAGE, 4)), ("values", "i1", (PAGE // 4, width, 4))
        return np.dtype([keys, values, ("scales", "f4", (3, PAGE))])
    number = "f2" if precision == Precision.f16 else "f4"
    return np.dtype([("keys", number, (width, PAGE, 1)), ("values", number, (PAGE, width, 1))])


class NativePages(MappedPages):
    """A page is one run of bytes. Sliding-window layers have pages apart, which the KV cache allocates."""

    page_tokens = PAGE

    def __init__(
        self, spec: Decoder, precision: str, budget: int = 0, context: int = 0, index: Index | None = None
    ) -> None:
        """`index` may widen a layer's precision. A window as long as `context` needs no own pages."""
        least = {name: kind for name, (kind, _) in index.wide_kv.items()} if index else {}

        def precision_of(layer: Attention) -> Precision:
            return max(Precision[precision], least.get(layer.qkv.name, Precision.int8))

        def layout(layers: list[Attention]) -> np.dtype[np.void]:
            blocks = ((each, block_layout(each.head_size, precision_of(each))) for each in layers)
            return np.dtype([(each.qkv.name, block, (each.kv_heads,)) for each, block in blocks])

        sliding = [layer for layer in spec.attentions if layer.window and layer.window < context]
        self._full = layout([layer for layer in spec.attentions if layer not in sliding])
        self._sliding = layout(sliding)
        super().__init__([max(self._full.itemsize, _LEAST_BYTES)], budget)
        self.window_bytes = self._sliding.itemsize
        self.window = max((layer.window or 0 for layer in sliding), default=0)
        self.caches: dict[str, Cache] = {}
        """For each of the spec's `attentions`, by the name of its `qkv`."""
        for memory, page in (self.arrays[0].reshape(-1), self._full), (None, self._sliding):
            fields: Mapping[str, Any] = page.fields or {}
            for layer in spec.attentions:
                if (name := layer.qkv.name) in fields:
                    blocks, offset = fields[name]
                    place = memory, len(self.arrays[0]), self.page_bytes, offset, blocks.base.itemsize
                    shape = layer.kv_heads, layer.head_size, layer.window or 0
                    self.caches[name] = Cache(*place, precision_of(layer), *shape)

    def erase(self, data: Bytes, keep: int) -> None:
        _erase(data, self._full, keep)

    def erase_window(self, data: Bytes, keep: int) -> None:
        _erase(data, self._sliding, keep)


def _erase(data: Bytes, layout: np.dtype[np.void], keep: int) -> None:
    for name in layout.names or ():
        blocks = data[: layout.itemsize].view(layout)[name]
        values = blocks["values"]
        whole, rest = divmod(keep, values.shape[-1])
        blocks["keys"][..., keep:, :] = 0
        values[..., whole : whole + 1, :, rest:] = values[..., whole + 1 :, :, :] = 0
        if "scales" in (blocks.dtype.names or ()):
            blocks["scales"][..., keep:] = 0
