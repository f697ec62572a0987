"""Gemma 3's text model: a norm on both sides of each module, GELU, and local layers among global ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from kvactors.models.families.base import Family, LayerTypes
from kvactors.models.rope import Count, Positive, rope_settings
from kvactors.models.spec import Attention, Decoder, Layer, Mlp, Norm

# A trained Gemma 3's residual stream outgrows f16, in which GPUs and NPUs compute. Only norms read the
# stream, so the spec keeps it smaller. A power of two changes no bit of an f32 result.
RESIDUAL_SCALE = 1 / 64


class Gemma3(Family, kw_only=True):
    HEAD_CLASSES: ClassVar[Mapping[str, str]] = {
        "gemma3_text": "Gemma3ForCausalLM",
        "gemma3": "Gemma3ForConditionalGeneration",
    }

    # The multimodal models' configs leave out every key that has its default.
    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131_072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None
    """transformers reads only `hidden_activation`."""
    attention_bias: bool | None = None
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: LayerTypes | None = None
    rope_theta: float | None = 1_000_000.0
    rope_local_base_freq: float = 10_000.0

    def decoder(self) -> Decoder:
        return replace(
            super().decoder(),
            embedding_scale=self.hidden_size**0.5 * RESIDUAL_SCALE,
            final_norm=self._reader("model.norm"),
        )

    def layer(self, index: int) -> Layer:
        at = f"model.layers.{index}"
        return Layer(
            mixer_norm=self._reader(f"{at}.input_layernorm"),
            mixer=self.attention(index),
            mixer_post_norm=self._writer(f"{at}.post_attention_layernorm"),
            mlp_norm=self._reader(f"{at}.pre_feedforward_layernorm"),
            mlp=self.mlp(index),
            mlp_post_norm=self._writer(f"{at}.post_feedforward_layernorm"),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return super().norm(name, size)._replace(offset=1)

    def biased(self, module: str) -> bool:
        return module != "mlp" and bool(self.attention_bias)

    def attention(self, index: int) -> Attention:
        normed = self.with_qk_norms(super().attention(index), f"model.layers.{index}.self_attn.{{}}_norm")
        return replace(normed, scale=self.query_pre_attn_scalar**-0.5)

    def mlp(self, index: int) -> Mlp:
        return super().mlp(index)._replace(activation="gelu")

    def window(self, index: int) -> int | None:
        return self.sliding_window if self._is_local(index) else None

    def rope_settings(self, index: int) -> dict[str, Any]:
        """transformers 5 has settings for each type of layer. In version 4, only global layers are scaled."""
        by_type = self.rope_parameters or {}
        if not by_type.keys() <= {"full_attention", "sliding_attention"}:
            raise ValueError("`rope_parameters` must have an entry for each type of layer")
        if self._is_local(index):
            theta, nested = self.rope_local_base_freq, by_type.get("sliding_attention")
            settings = rope_settings({"rope_theta": theta, "rope_parameters": nested})
        else:
            settings = rope_settings(
                {"rope_theta": self.rope_theta, "rope_parameters": by_type.get("full_attention")}
            )
            settings |= rope_settings({"rope_scaling": self.rope_scaling})
        if settings.get("partial_rotary_factor", 1) != 1:
            raise ValueError("`partial_rotary_factor` is not implemented for Gemma 3")
        return settings

    def _is_local(self, index: int) -> bool:
        kinds = self.per_layer("layer_types")
        return (
            kinds[index] == "sliding_attention" if kinds else (index + 1) % self.sliding_window_pattern != 0
        )

    def _reader(self, name: str) -> Norm:
        """Returns a norm that reads the residual stream."""
        return self.norm(name)._replace(epsilon=self.rms_norm_eps * RESIDUAL_SCALE**2)

    def _writer(self, name: str) -> Norm:
        """Returns a norm whose result is added to the residual stream."""
        return self.norm(name)._replace(scale=RESIDUAL_SCALE)
