"""Computes the frequencies of rotary position embedding (RoPE) from a config's settings."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e38)]  # JSON as Python reads it may have Infinity.
Count = Annotated[int, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True):
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of rotated channels."""
    amplitude: float
    limit: int
    """The longest context that these frequencies serve."""


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: Literal["default", "linear", "llama3", "longrope", "su", "yarn", "proportional"] = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)] | None = None
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None

    def require(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise ValueError(f"{self.rope_type} RoPE scaling needs `{name}`")
        return value


class _Yarn(_Settings):
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] | None = None
    truncate: bool = True
    attn_factor: Positive = 1.0
    """vLLM's multiplier on the amplitude. DeepSeek-R1-0528-Qwen3-8B sets it to cancel YaRN's own."""


_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Gathers what transformers 4 spreads over the config and transformers 5 nests."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict):
        raise ValueError("`rope_scaling` must be an object")
    settings = {key: config[key] for key in _TOP_LEVEL if config.get(key) is not None} | nested
    if trained := config.get("original_max_position_embeddings"):  # For this key the top level wins.
        settings["original_max_position_embeddings"] = trained
    if "type" in settings:
        settings.setdefault("rope_type", settings.pop("type"))
    return settings


def read_rope(given: dict[str, Any], head_size: int, limit: int, max_context: int) -> Rope:
    """Raises ValueError for settings that are wrong or not implemented."""
    try:
        settings = msgspec.convert(given, _Yarn if given.get("rope_type") == "yarn" else _Settings)
    except msgspec.ValidationError as error:
        raise ValueError(f"unsupported RoPE settings (`rope_scaling`): {error}") from error
    proportional = settings.rope_type == "proportional"
    width = head_size if proportional else int(head_size * settings.partial_rotary_factor)
    if not 0 < width <= 2**16 or width % 2:  # A damaged file may ask for gigabytes of frequencies.
        raise ValueError(f"RoPE cannot rotate {width} channels")
    frequencies = settings.rope_theta ** -(np.arange(0, width, 2) / width)
    amplitude = 1.0

    if settings.rope_type == "linear":
        frequencies /= settings.require("factor")
    elif proportional:
        frequencies /= settings.factor or 1
        frequencies[int(settings.partial_rotary_factor * head_size // 2) :] = 0
    elif settings.rope_type == "llama3":
        # Channels that turn often within the training length stay, slow ones stretch, the rest blend.
        turns = frequencies * settings.require("original_max_position_embeddings") / (2 * math.pi)
        band = [settings.require("low_freq_factor"), settings.require("high_freq_factor")]
        frequencies *= np.interp(turns, band, [1 / settings.require("factor"), 1])
    elif settings.rope_type in ("longrope", "su"):
        # transformers chooses by the largest position in each call. That would stale the cache and
        # couple the sequences of a batch, so the choice is made once, from the context limit.
        trained = settings.require("original_max_position_embeddings")
        factors = settings.require("long_factor" if max_context > trained else "short_factor")
        if len(factors) != len(frequencies):
            raise ValueError(f"longrope needs {len(frequencies)} factors, not {len(factors)}")
        frequencies /= factors
        stretch = max(settings.factor or limit / trained, 1)
        amplitude = settings.attention_factor or math.sqrt(1 + math.log(stretch, trained))
        limit = limit if max_context > trained else min(trained, limit)
    elif isinstance(settings, _Yarn):
        trained = settings.original_max_position_embeddings or limit
        stretch = settings.factor or limit / trained
        frequencies *= np.interp(
            np.arange(width // 2), _yarn_band(settings, width, trained), [1, 1 / stretch]
        )
        amplitude = settings.attention_factor or _yarn_amplitude(settings, stretch) * settings.attn_factor
        # Qwen's instructions for YaRN leave `max_position_embeddings` at the unstretched length.
        limit = max(limit, int(trained * stretch))
    return Rope(tuple(frequencies.astype(np.float32).tolist()), amplitude, limit)


def _yarn_band(settings: _Yarn, width: int, trained: int) -> tuple[float, float]:
    """Pairs of channels below the band keep their frequency, those above it stretch, and the rest blend."""
    if settings.rope_theta <= 1:
        raise ValueError("YaRN needs a `rope_theta` above 1")
    # The pairs that make so many turns within the training length.
    low, high = (
        width / 2 * math.log(trained / (2 * math.pi * turns), settings.rope_theta)
        for turns in (settings.beta_fast or 32, settings.beta_slow or 1)
    )
    if settings.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    if low > high:
        raise ValueError("YaRN's `beta_fast` and `beta_slow` leave no channels between them")
    return low, high if high > low else low + 0.001


def _yarn_amplitude(settings: _Yarn, stretch: float) -> float:
    growth = 0.1 * math.log(max(stretch, 1))
    if settings.mscale and settings.mscale_all_dim:
        return (1 + settings.mscale * growth) / (1 + settings.mscale_all_dim * growth)
    return 1 + growth
