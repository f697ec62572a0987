"""What any architecture's config files say about context, windows and the end of a reply."""

from pathlib import Path
from typing import Any

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models.files import read_json

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size")
_ASSUMED_CONTEXT = 2048


def read_config(folder: Path) -> dict[str, Any]:
    """Returns config.json, or what stands in for it in a folder that onnxruntime-genai wrote, or nothing."""
    if config := read_json(folder / "config.json", optional=True):
        return config
    model = read_json(folder / "genai_config.json", optional=True).get("model")
    if not isinstance(model, dict):
        return {}
    return {"max_position_embeddings": model.get("context_length"), "eos_token_id": model.get("eos_token_id")}


def _count(config: dict[str, Any], *keys: str) -> int | None:
    """Returns the value of the first of the keys that is set."""
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) is not int or value < 1:
                raise ModelError(f"config.json is damaged: `{key}` is {value!r}, not a positive integer.")
            return value
    return None


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's part of a multimodal config. For any other config it is empty."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else {}


def trained_limit(config: dict[str, Any]) -> int | None:
    return _count(config, *_LIMIT_KEYS)


def context_limit(config: dict[str, Any]) -> int | None:
    """Returns the longest context that an exported graph gets right."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, dict) and "long_factor" in rope:
        # An exported graph switches frequencies beyond this length, which would stale the cache.
        return _count(config | rope, "original_max_position_embeddings", *_LIMIT_KEYS)
    return trained_limit(config)


def choose_context(name: str, limit: int | None, asked: int | None) -> int:
    if asked is not None and limit is not None and asked > limit:
        raise InvalidRequest(f"max_context is {asked}, but {name} allows at most {limit} tokens.")
    return asked or limit or _ASSUMED_CONTEXT


def declared_windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    """Returns each layer's sliding window in an exported graph. In doubt, a layer is taken to have one."""
    keys = [key for key in _WINDOW_KEYS if config.get(key)]
    if not keys or config.get("use_sliding_window") is False:
        return ()
    window = _count(config, *keys)
    if isinstance(kinds := config.get("layer_types"), list):
        return tuple(None if kind == "full_attention" else window for kind in kinds)
    return (window,) * (_count(config, "num_hidden_layers", "num_layers", "n_layer") or 1)


def eos_tokens(vocab_size: int, *configs: dict[str, Any]) -> tuple[int, ...]:
    """Returns the end tokens of all the configs, since chat models often list theirs in only one."""
    tokens: list[int] = []
    for config in configs:
        value = config.get("eos_token_id")
        named = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in named):
            raise ModelError(f"The model's config is damaged: `eos_token_id` is {value!r}, not token ids.")
        tokens += (token for token in named if 0 <= token < vocab_size)
    return tuple(dict.fromkeys(tokens))
