"""Tiny random LFM2 and Qwen3.5 models, with the keys and tensor names of the published ones."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import write_tiny_model

SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}
LFM2 = SIZES | {
    "model_type": "lfm2",
    "block_ff_dim": 250,  # Two thirds of it, rounded up, are 192.
    "block_multiple_of": 64,
    "block_use_swiglu": True,
    "conv_L_cache": 3,
    "conv_dim": 128,
    "full_attn_idxs": [1],
    "num_heads": 4,
    "use_pos_enc": True,
}
QWEN3_5 = SIZES | {
    "model_type": "qwen3_5_text",
    "intermediate_size": 192,
    "head_dim": 32,
    "attn_output_gate": True,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
HYBRIDS = {"lfm2": LFM2, "qwen3_5": QWEN3_5}


def write_hybrid(folder, config, *, multimodal=False):
    """`multimodal` nests it as Qwen3.5 is published, beside tensors that text never passes through."""
    folder = write_tiny_model(folder)  # For its tokenizer.
    tensors = _Tensors(config)
    (_lfm2 if config["model_type"] == "lfm2" else _qwen3_5)(config, tensors)
    if multimodal:
        tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
        tensors |= {"model.visual.pos_embed.weight": np.ones((4, 4)), "mtp.fc.weight": np.ones((4, 4))}
        config = {"model_type": "qwen3_5", "text_config": config, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tensors = {name: each.astype(np.float32) for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


class _Tensors(dict):
    def __init__(self, config):
        self.rng, self.hidden = np.random.default_rng(0), config["hidden_size"]
        self.linear("model.embed_tokens", config["vocab_size"], gain=3)

    def linear(self, name, rows, columns=None, *, gain=1.0, bias=False):
        columns = columns or self.hidden
        self[f"{name}.weight"] = self.rng.normal(0, gain / columns**0.5, (rows, columns))
        if bias:
            self[f"{name}.bias"] = self.rng.normal(0, 0.3, rows)

    def norms(self, at, *names, size=None, offset=0):
        for name in names:
            self[f"{at}.{name}.weight"] = self.rng.uniform(0.7, 1.3, size or self.hidden) - offset

    def convolution(self, name, channels, taps):
        self[f"{name}.weight"] = self.rng.normal(0, taps**-0.5, (channels, 1, taps))


def _lfm2(config, tensors):
    hidden, bias = config["hidden_size"], config.get("conv_bias")
    size = hidden // config["num_attention_heads"]
    for index in range(config["num_hidden_layers"]):
        at = f"model.layers.{index}"
        if index in config["full_attn_idxs"]:
            for name, rows in ("q", hidden), *((name, size * config["num_key_value_heads"]) for name in "kv"):
                tensors.linear(f"{at}.self_attn.{name}_proj", rows)
            tensors.linear(f"{at}.self_attn.out_proj", hidden, gain=4)
            tensors.norms(f"{at}.self_attn", "q_layernorm", "k_layernorm", size=size, offset=-0.5)
        else:
            tensors.linear(f"{at}.conv.in_proj", 3 * hidden, bias=bias)
            tensors.linear(f"{at}.conv.out_proj", hidden, bias=bias)
            tensors.convolution(f"{at}.conv.conv", hidden, config["conv_L_cache"])
            if bias:
                tensors[f"{at}.conv.conv.bias"] = tensors.rng.normal(0, 0.3, hidden)
        tensors.linear(f"{at}.feed_forward.w1", 192)
        tensors.linear(f"{at}.feed_forward.w3", 192)
        tensors.linear(f"{at}.feed_forward.w2", hidden, 192)
        tensors.norms(at, "operator_norm", "ffn_norm")
    tensors.norms("model", "embedding_norm")
    if config.get("tie_embedding") is False:
        tensors.linear("lm_head", config["vocab_size"], gain=2)


def _qwen3_5(config, tensors):
    hidden, mlp, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, bias = config["linear_num_value_heads"], config.get("attention_bias")
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values, queries = heads * config["linear_value_head_dim"], size * config["num_attention_heads"]
    for index, kind in enumerate(config["layer_types"]):
        at = f"model.layers.{index}"
        if kind == "full_attention":
            tensors.linear(f"{at}.self_attn.q_proj", 2 * queries, bias=bias)
            for name in "kv":
                tensors.linear(f"{at}.self_attn.{name}_proj", size * config["num_key_value_heads"], bias=bias)
            tensors.linear(f"{at}.self_attn.o_proj", hidden, queries, gain=4, bias=bias)
            tensors.norms(f"{at}.self_attn", "q_norm", "k_norm", size=size, offset=0.5)
        else:
            for name, rows in ("qkv", 2 * keys + values), ("z", values), ("a", heads), ("b", heads):
                tensors.linear(f"{at}.linear_attn.in_proj_{name}", rows)
            tensors.linear(f"{at}.linear_attn.out_proj", hidden, values)
            tensors.convolution(
                f"{at}.linear_attn.conv1d", 2 * keys + values, config["linear_conv_kernel_dim"]
            )
            tensors.norms(f"{at}.linear_attn", "norm", size=config["linear_value_head_dim"])
            # Its heads remember from a couple of tokens to hundreds.
            tensors[f"{at}.linear_attn.A_log"] = np.linspace(0, -6, heads)
            tensors[f"{at}.linear_attn.dt_bias"] = tensors.rng.normal(0, 0.5, heads)
        tensors.linear(f"{at}.mlp.gate_proj", mlp)
        tensors.linear(f"{at}.mlp.up_proj", mlp)
        tensors.linear(f"{at}.mlp.down_proj", hidden, mlp)
        tensors.norms(at, "input_layernorm", "post_attention_layernorm", offset=1)
    tensors.norms("model", "norm", offset=1)
    if not config.get("tie_word_embeddings"):
        tensors.linear("lm_head", config["vocab_size"], gain=2)
