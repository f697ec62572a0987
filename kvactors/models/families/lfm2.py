"""LFM2 and LFM2.5: most layers have a short gated convolution in place of attention."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from kvactors.models.families.base import Family, Taps
from kvactors.models.rope import Count, Positive
from kvactors.models.spec import Attention, Convolution, Decoder, Layer, Mlp, Projection, ShortConvolution


class Lfm2(Family, kw_only=True):
    QK_NORMS = "q_layernorm", "k_layernorm"
    UNUSED_KEYS = frozenset(
        {"block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads"}
        | {"block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"}
        | {"block__name_mlp", "block_ffn_te_autocast", "ffn_te_autocast"}
        | {"block_sequence_parallel_norm_across_tp", "sequence_parallel_norm_across_tp"}
    )

    intermediate_size: Count = 12288
    block_ff_dim: Count | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256
    block_use_swiglu: Literal[True] = True
    use_pos_enc: Literal[True] = True
    theta: Positive = 1e6
    """An older name for `rope_theta`."""
    num_key_value_heads: Count | None = 8
    norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None
    taps: Taps = msgspec.field(default=3, name="conv_L_cache")
    conv_bias: bool = False
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    def __post_init__(self) -> None:
        self.rms_norm_eps = self.norm_eps
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    def decoder(self) -> Decoder:
        return replace(super().decoder(), final_norm=self.norm("model.embedding_norm"))

    def layer(self, index: int) -> Layer:
        kinds, listed = self.layer_types, self.full_attn_idxs
        attends = kinds[index] == "full_attention" if kinds else listed is None or index in listed
        return Layer(
            mixer_norm=self.norm(f"model.layers.{index}.operator_norm"),
            mixer=self.attention(index) if attends else self.convolution(index),
            mlp_norm=self.norm(f"model.layers.{index}.ffn_norm"),
            mlp=self.mlp(index),
        )

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        parts = {f"model.layers.{index}.self_attn.out_proj": self.hidden_size}
        return replace(attention, output=attention.output._replace(parts=parts))

    def convolution(self, index: int) -> ShortConvolution:
        at, hidden = f"model.layers.{index}.conv", self.hidden_size
        return ShortConvolution(
            input=Projection({f"{at}.in_proj": 3 * hidden}, hidden, self.conv_bias),
            convolution=Convolution(f"{at}.conv", hidden, self.taps, self.conv_bias),
            output=Projection({f"{at}.out_proj": hidden}, hidden, self.conv_bias),
        )

    def mlp(self, index: int) -> Mlp:
        return self.gated_mlp(f"model.layers.{index}.feed_forward", self.mlp_size, ["w1", "w3"], "w2")

    @property
    def mlp_size(self) -> int:
        """The config may give the width of an ungated MLP with about as many weights."""
        size = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return size
        if self.block_ffn_dim_multiplier is None:
            return 2 * size // 3
        size = int(2 * size // 3 * self.block_ffn_dim_multiplier)
        return size + -size % self.block_multiple_of

    def rope_settings(self, index: int) -> dict[str, Any]:
        return {"rope_theta": self.theta} | super().rope_settings(index)
