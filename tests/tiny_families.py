"""Tiny random models with experts, and of Gemma 4, stored as the published ones are."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

from kvactors.models.families import read_decoder
from kvactors.models.spec import tensors
from tests.tiny import write_tiny_model
from tests.tiny_hybrids import QWEN3_5, SIZES

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GRANITE_MOE = SIZES | {
    "model_type": "granitemoe",
    "intermediate_size": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
QWEN3_MOE = SIZES | _EXPERTS | {"model_type": "qwen3_moe", "intermediate_size": 192, "norm_topk_prob": True}
QWEN3_5_MOE = QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128}
GEMMA4 = SIZES | {
    "model_type": "gemma4_text",
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "final_logit_softcapping": 6.0,
}
EXPERTS = {
    "granitemoe": GRANITE_MOE,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-mixed": QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_5_moe": QWEN3_5_MOE,
}
GEMMAS = {
    "gemma4": GEMMA4,
    # The large ones have no per-layer embeddings or shared KV, and their global layers' values are the keys.
    "gemma4-large": GEMMA4
    | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}
FAMILIES = EXPERTS | GEMMAS

_STACKS = {
    "granitemoe": ("input_linear.weight", "output_linear.weight"),
    "qwen3_5_moe_text": ("experts.gate_up_proj", "experts.down_proj"),
}


def write_family(folder, config, *, seed=0):
    """Writes a model of any family, with the tensors that its spec names."""
    folder, rng, kind = write_tiny_model(folder), np.random.default_rng(seed), config["model_type"]
    shapes = dict(tensors(read_decoder("tiny", config, None)))
    stored = {name: _draw(rng, kind, name, shape).astype(np.float32) for name, shape in shapes.items()}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_tensors(folder, kind, stored)
    return folder


def save_tensors(folder, kind, stored):
    """Takes tensors under a spec's names, and stores them under those of the `model_type`."""
    if kind in _STACKS:
        _stack_experts(stored, *_STACKS[kind])
    stored = {name.replace(".router.", ".router.layer."): tensor for name, tensor in stored.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def _draw(rng, kind, name, shape):
    if name.endswith("A_log"):
        return np.linspace(0, -6, *shape)
    if name.endswith("bias"):
        return rng.normal(0, 0.3, shape)
    if len(shape) > 1:
        gain = 2 if re.search(r"embed_tokens\.|lm_head|router|\.gate\.", name) else 1
        return rng.standard_normal(shape, np.float32) * (gain / shape[-1] ** 0.5)
    adds_one = kind.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
    # Gemma 4 does not scale its scores, so its query norms do.
    small = kind.startswith("gemma4") and "q_norm" in name
    return rng.uniform(0.7, 1.3, shape) * (0.25 if small else 1) - adds_one


def _stack_experts(stored, gate_up, down):
    for at in {name.partition(".experts.")[0] for name in stored if ".experts." in name}:
        count = sum(name.startswith(f"{at}.experts.") for name in stored) // 3
        gates, ups, downs = (
            np.stack([stored.pop(f"{at}.experts.{index}.{kind}_proj.weight") for index in range(count)])
            for kind in ("gate", "up", "down")
        )
        stored[f"{at}.{gate_up}"], stored[f"{at}.{down}"] = np.concatenate([gates, ups], axis=1), downs
