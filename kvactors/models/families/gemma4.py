"""Gemma 4's dense text model. Beyond Gemma 3, it has wider heads in its global layers, a norm on the values,
late layers that read earlier layers' KV, an embedding for each layer, and capped logits."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from kvactors.models.families.gemma3 import Gemma
from kvactors.models.hf_config import text_part
from kvactors.models.rope import Count, Positive, rope_settings
from kvactors.models.spec import (
    Attention,
    Decoder,
    EmbeddingGate,
    Layer,
    LayerEmbeddings,
    Mlp,
    Projection,
    Tensor,
)

_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma, kw_only=True):
    vocab_size: Count = 262_144
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None
    """How transformers saves the two keys above: by the index of the layer."""
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None
    sliding_window: Count = 512
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0)] | None = 256
    vocab_size_per_layer_input: int = 262_144
    final_logit_softcapping: Positive | None = None

    @classmethod
    def covers(cls, config: dict[str, Any]) -> bool:
        return not (config | text_part(config)).get("enable_moe_block")

    def decoder(self) -> Decoder:
        sharing = range(self._first_sharing, self.num_hidden_layers)
        return replace(
            super().decoder(),
            layer_embeddings=self._layer_embeddings(),
            logit_cap=self.final_logit_softcapping,
            unused=tuple(f"model.layers.{index}.self_attn.{name}_" for index in sharing for name in "kv"),
        )

    def layer(self, index: int) -> Layer:
        at, hidden, own = f"model.layers.{index}", self.hidden_size, self.hidden_size_per_layer_input
        layer = super().layer(index)._replace(scale=Tensor(f"{at}.layer_scalar", (1,)))
        if not own:
            return layer
        gate = EmbeddingGate(
            gate=Projection({f"{at}.per_layer_input_gate": own}, hidden, sensitive=True),
            output=Projection({f"{at}.per_layer_projection": hidden}, own, sensitive=True),
            norm=self.norm(f"{at}.post_per_layer_input_norm"),
        )
        return layer._replace(embedding_gate=gate)

    def kv_heads(self, index: int) -> int:
        return self._heads(index).num_key_value_heads or super().kv_heads(index)

    def head_size(self, index: int) -> int:
        return self._heads(index).head_dim or super().head_size(index)

    def attention(self, index: int) -> Attention:
        at = f"model.layers.{index}.self_attn"
        plain = replace(super().attention(index), scale=1.0)
        queries, keys, values = plain.qkv.parts.items()
        if index >= self._first_sharing:
            alike = [each for each in range(self._first_sharing) if self._kind(each) == self._kind(index)]
            if not alike or self._heads(alike[-1]) != self._heads(index):
                raise ValueError(f"`num_kv_shared_layers` leaves layer {index} no KV of its kind to read")
            qkv = plain.qkv._replace(parts=dict([queries]))
            return replace(plain, qkv=qkv, key_norm=None, shares=alike[-1])
        if self.attention_k_eq_v and self._kind(index) == "full_attention":
            values = f"{keys[0]}#values", keys[1]
        return replace(
            plain,
            qkv=plain.qkv._replace(parts=dict([queries, keys, values])),
            value_norm=self.norm(f"{at}.v_norm", plain.head_size)._replace(learned=False),
        )

    def mlp(self, index: int) -> Mlp:
        doubled = self.use_double_wide_mlp and index >= self._first_sharing
        return self.gated_mlp(f"model.layers.{index}.mlp", self.intermediate_size * (2 if doubled else 1))

    def window(self, index: int) -> int | None:
        return self.sliding_window if self._kind(index) == "sliding_attention" else None

    def rope_settings(self, index: int) -> dict[str, Any]:
        nested = (self.rope_parameters or _ROPE).get(self._kind(index))
        if self.rope_scaling or not nested:
            raise ValueError("`rope_parameters` must have an entry for each type of layer")
        settings = rope_settings({"rope_parameters": nested})
        if settings.get("partial_rotary_factor", 1) != 1 and settings.get("rope_type") != "proportional":
            raise ValueError("`partial_rotary_factor` is implemented only for Gemma 4's proportional RoPE")
        return settings

    @property
    def _first_sharing(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _kind(self, index: int) -> str:
        """As in transformers, the last layer is global whatever the config says."""
        kinds = self.layer_types
        local = kinds[index] == "sliding_attention" if kinds else (index + 1) % 6 != 0
        return "sliding_attention" if local and index < self.num_hidden_layers - 1 else "full_attention"

    def _heads(self, index: int) -> _Heads:
        """Where the layer's heads differ from `head_dim` and `num_key_value_heads`."""
        if self.per_layer_config is not None:
            return {int(key): heads for key, heads in self.per_layer_config.items()}.get(index, _Heads())
        if self._kind(index) == "sliding_attention":
            return _Heads()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Heads(self.global_head_dim, kv_heads)

    def _layer_embeddings(self) -> LayerEmbeddings | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        if self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("`vocab_size_per_layer_input` differs from `vocab_size`")
        width, hidden, half = size * self.num_hidden_layers, self.hidden_size, 0.5**0.5
        table = {"model.embed_tokens_per_layer": self.vocab_size}
        norm = self.norm("model.per_layer_projection_norm", size)
        return LayerEmbeddings(
            table=Projection(table, width, sensitive=True, scale=size**0.5 * half),
            projection=Projection({"model.per_layer_model_projection": width}, hidden, sensitive=True),
            # transformers divides the projection by sqrt(hidden), which to the norm is a larger epsilon.
            norm=norm._replace(epsilon=norm.epsilon * hidden, scale=half),
        )


class Gemma4Unified(Gemma4, kw_only=True):
    """The 12B model. Its text model differs only in its defaults."""

    sliding_window: Count = 1024
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0, le=0)] | None = 0
