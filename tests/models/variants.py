"""Configs that between them use every feature of the builder."""

from tests.models.edits import edit_tensors
from tests.tiny import write_tiny_model
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_hybrids import HYBRIDS, SIZES

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "model_type": "phi3",
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 48,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + index / 20 for index in range(12)],
        "long_factor": [1.0 + index for index in range(12)],
    },
}
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
}
GRANITE4 = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 192,
    "position_embedding_type": "rope",
    "tie_word_embeddings": True,
    **MULTIPLIERS,
}
GEMMA3 = {
    "model_type": "gemma3_text",
    "head_dim": 48,
    "query_pre_attn_scalar": 24,
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "rope_theta": 1e6,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}

VARIANTS = {
    "llama": {},
    "llama-tied-mha": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama-biases-mqa": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
    "llama3-rope": {"rope_scaling": LLAMA3},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "mistral-window": {"model_type": "mistral", "sliding_window": 9},
    "qwen2-window-off": {"model_type": "qwen2", "sliding_window": 9, "use_sliding_window": False},
    "qwen2-mixed-windows": {"model_type": "qwen2", **MIXED_WINDOWS},
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "attention_bias": True},
    "phi3-window": {"model_type": "phi3", "sliding_window": 33},
    "phi3-longrope": LONGROPE,
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "gemma3": GEMMA3,
    "granite": {"model_type": "granite", "attention_bias": True, "mlp_bias": True, **MULTIPLIERS},
    "granite4": GRANITE4,
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    # Sizes that are no multiple of a tile. Under int4, only the MLP's last matrix divides into groups.
    "awkward-sizes": {
        "hidden_size": 98,
        "intermediate_size": 64,
        "head_dim": 48,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
}

# What llama.cpp has no key for takes the value that it assumes.
GGUF_VARIANTS = {
    **{name: VARIANTS[name] for name in ("llama-biases-mqa", "llama3-rope", "qwen2-yarn", "phi3-longrope")},
    **{name: VARIANTS[name] for name in ("granite", "granite4")},
    **{name: config for name, config in (HYBRIDS | FAMILIES).items() if name != "qwen3_moe-mixed"},
    "qwen3": {"model_type": "qwen3", "head_dim": 64, "tie_word_embeddings": True},
    "gemma3": GEMMA3 | {"head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": False},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
}


def write_variant(folder, config):
    """Takes a whole config, or the changes to a tiny Llama's."""
    return (
        write_family(folder, config) if SIZES.keys() <= config.keys() else write_tiny_model(folder, **config)
    )


def with_large_activations(folder):
    """Makes one channel of a tiny Gemma's residual stream far too large for f16, as training does."""

    def enlarge(tensors):
        tensors["model.layers.0.post_feedforward_layernorm.weight"][5] = 4e5
        return tensors

    edit_tensors(folder, enlarge)
    return folder
