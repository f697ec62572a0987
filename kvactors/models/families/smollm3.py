"""SmolLM3: Llama with no RoPE on every few layers, which may have a sliding window instead."""

from kvactors.models.families.base import LayerTypes
from kvactors.models.families.llama import Llama
from kvactors.models.rope import Count, Rope


class SmolLM3(Llama, kw_only=True):
    UNUSED_KEYS = frozenset({"max_window_layers"})

    num_key_value_heads: Count | None = 4
    tie_word_embeddings: bool = True
    rope_theta: float | None = 2_000_000.0
    no_rope_layers: list[int] | None = None
    """In spite of its name, this list has 1 for a layer with RoPE."""
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool | None = False
    sliding_window: Count | None = None
    layer_types: LayerTypes | None = None

    def rope(self, index: int) -> Rope | None:
        flags = self.no_rope_layers
        rotates = flags[index] if flags else (index + 1) % self.no_rope_layer_interval
        return super().rope(index) if rotates else None

    def window(self, index: int) -> int | None:
        if kinds := self.layer_types:
            return self.sliding_window if kinds[index] == "sliding_attention" else None
        return self.sliding_window if self.use_sliding_window and self.rope(index) is None else None
