"""Gemma 3's text model: a norm on both sides of each module, GELU, and local layers among global ones."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from kvactors.models.families.base import Family, LayerTypes
from kvactors.models.rope import Count, Positive, rope_settings
from kvactors.models.spec import Attention, Decoder, Layer, Norm


class Gemma(Family, kw_only=True):
    """What Gemma 3 and Gemma 4 share."""

    QK_NORMS = "q_norm", "k_norm"
    RESIDUAL_SCALE: ClassVar[float] = 1
    """Multiplies the residual stream. Only norms read that, so a power of two changes no f32 logit."""

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None
    """transformers reads only `hidden_activation`."""
    attention_bias: bool | None = None
    layer_types: LayerTypes | None = None

    def decoder(self) -> Decoder:
        return replace(
            super().decoder(),
            embedding_scale=self.hidden_size**0.5 * self.RESIDUAL_SCALE,
            final_norm=self._reader("model.norm"),
        )

    def layer(self, index: int) -> Layer:
        at = f"model.layers.{index}"
        return Layer(
            mixer_norm=self._reader(f"{at}.input_layernorm"),
            mixer=self.attention(index),
            mixer_post_norm=self._writer(f"{at}.post_attention_layernorm"),
            mlp_norm=self._reader(f"{at}.pre_feedforward_layernorm"),
            mlp=self.mlp(index)._replace(activation="gelu"),
            mlp_post_norm=self._writer(f"{at}.post_feedforward_layernorm"),
        )

    def _reader(self, name: str) -> Norm:
        """Returns a norm that reads the residual stream."""
        return self.norm(name)._replace(epsilon=self.rms_norm_eps * self.RESIDUAL_SCALE**2)

    def _writer(self, name: str) -> Norm:
        """Returns a norm whose result is added to the residual stream."""
        return self.norm(name)._replace(scale=self.RESIDUAL_SCALE)


class Gemma3(Gemma, kw_only=True):
    RESIDUAL_SCALE = 1 / 64  # A trained model's stream outgrows f16, in which GPUs and NPUs compute.

    # The multimodal models' configs leave out every key that has its default.
    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    max_position_embeddings: Count = 131_072
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    rope_theta: float | None = 1_000_000.0
    rope_local_base_freq: float = 10_000.0

    def norm(self, name: str, size: int | None = None) -> Norm:
        return super().norm(name, size)._replace(offset=1)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.query_pre_attn_scalar**-0.5)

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
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return (index + 1) % self.sliding_window_pattern != 0
