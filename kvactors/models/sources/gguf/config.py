"""Turns a GGUF file's metadata into the config.json that the families read."""

from typing import Any

from kvactors.models.sources.gguf.header import Header

MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "lfm2": "lfm2",
    "llama": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "smollm3": "smollm3",
}
"""transformers' name for each of llama.cpp's architectures. Mistral is a llama, and Granite 4 a granite."""

# A family refuses any of these that is set and that it does not implement.
_KEYS = {
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shortconv.l_cache": "conv_L_cache",
    "full_attention_interval": "full_attention_interval",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attn_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_GEMMA3_27B_LAYERS = 62


def read_config(header: Header, architecture: str) -> dict[str, Any]:
    """Raises KeyError for a key that the file lacks, and ValueError for a model that is no text decoder."""
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    if own.get("attention.causal") is False or own.get("pooling_type"):
        raise ValueError("it is an embedding model")
    if any("hadamard" in key for key in own):
        raise ValueError("its weights are rotated")
    layers, names = own["block_count"] - own.get("nextn_predict_layers", 0), header.tensors
    if not 0 < layers <= len(names):
        raise ValueError(f"it has {len(names)} tensors for {layers} layers")

    def per_layer(key: str, default: object = None) -> list[Any]:
        value = own.get(key, default)
        return value[:layers] if isinstance(value, list) else [value] * layers

    kv_heads = per_layer("attention.head_count_kv", own["attention.head_count"])
    widths = per_layer("feed_forward_length", 1)
    config: dict[str, Any] = {new: own[old] for old, new in _KEYS.items() if own.get(old)}
    config |= {
        "model_type": MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "vocab_size": int(names["token_embd.weight"].shape[1]),
        "intermediate_size": widths[0] or 1,
        "num_key_value_heads": max(kv_heads),
        "tie_word_embeddings": "output.weight" not in names,
        "attention_bias": any(name.endswith("attn_output.bias") for name in names),
        "mlp_bias": "blk.0.ffn_down.bias" in names,
    }
    head = config.setdefault("head_dim", own["embedding_length"] // own["attention.head_count"])
    rope = config["rope_parameters"] = _rope(header, own, head)
    local_rope = {"rope_theta": own.get("rope.freq_base_swa", 1e4)}
    pattern = own.get("attention.sliding_window_pattern", 6)
    local = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(layers)]

    match architecture:
        case "llama":
            config.pop("sliding_window", None)  # llama.cpp does not read it.
        case "granite" | "granitemoe":
            if own.get("rope.scaling.finetuned") is False:
                raise ValueError("a Granite without RoPE is read only from safetensors")
            config.setdefault("attention_multiplier", head**-0.5)
            config["num_local_experts"] = config.pop("num_experts", 0)
        case "qwen3moe":
            config["norm_topk_prob"] = True
        case "lfm2":
            config["layer_types"] = ["full_attention" if count else "conv" for count in kv_heads]
            config |= {"norm_eps": config["rms_norm_eps"], "block_auto_adjust_ff_dim": False}
        case "qwen35" | "qwen35moe":
            if recurrent := own.get("attention.recurrent_layers"):
                kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
                config["layer_types"] = kinds[:layers]
            config |= {
                "linear_conv_kernel_dim": own["ssm.conv_kernel"],
                "linear_num_key_heads": own["ssm.group_count"],
                "linear_key_head_dim": own["ssm.state_size"],
                "linear_num_value_heads": own["ssm.time_step_rank"],
                "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
                "tiled_value_heads": True,
            }
            if size := own.get("expert_shared_feed_forward_length"):
                config["shared_expert_intermediate_size"] = size
        case "gemma3":
            # The file has no key for this. llama.cpp too knows the one exception by its depth.
            wide = config["hidden_size"] // config["num_attention_heads"]
            config["query_pre_attn_scalar"] = wide if layers == _GEMMA3_27B_LAYERS else head
            local = local if "sliding_window" in config else [False] * layers
        case "gemma4":
            heads = ("attention.key_length" + "_swa" * bool(is_local) for is_local in local)
            config["per_layer_config"] = {
                str(index): {"head_dim": own[key], "num_key_value_heads": count}
                for index, (key, count) in enumerate(zip(heads, kv_heads, strict=True))
            }
            first_global = f"blk.{[bool(each) for each in local].index(False)}"
            config |= {
                "attention_k_eq_v": not {f"{first_global}.attn_{v}.weight" for v in ("v", "qkv")}
                & names.keys(),
                "use_double_wide_mlp": widths[-1] != widths[0],
                "vocab_size_per_layer_input": config["vocab_size"],
            }
            config.setdefault("hidden_size_per_layer_input", 0)
    if architecture.startswith("gemma"):
        config["layer_types"] = ["sliding_attention" if each else "full_attention" for each in local]
        config["rope_parameters"] = {"sliding_attention": local_rope, "full_attention": rope}
    return config


def _rope(header: Header, own: dict[str, Any], head: int) -> dict[str, Any]:
    def factors(name: str) -> list[float] | None:
        return header.tensors[name].data.tolist() if name in header.tensors else None

    rope = {"rope_theta": own.get("rope.freq_base", 1e4)}
    rope["partial_rotary_factor"] = own.get("rope.dimension_count", head) / head
    scaling = {key.removeprefix("rope.scaling."): own[key] for key in own if key.startswith("rope.scaling.")}
    kind, factor = scaling.get("type", "linear"), scaling.get("factor") or own.get("rope.scale_linear") or 1
    divisors = factors("rope_freqs.weight")
    if divisors and divisors[-1] > 1e20:  # Gemma 4 stops its slow channels with a huge divisor.
        return rope | {
            "rope_type": "proportional",
            "partial_rotary_factor": divisors.count(1) / len(divisors),
        }
    # Llama 3's scaling is stored as a divisor for each frequency, which is longrope with one set of factors.
    if long := divisors or factors("rope_factors_long.weight"):
        return rope | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": divisors or factors("rope_factors_short.weight"),
            "attention_factor": scaling.get("attn_factor", 1.0),
            "original_max_position_embeddings": scaling.get("original_context_length", own["context_length"]),
        }
    if kind == "none" or factor == 1:
        return rope
    yarn = {new: scaling[old] for old, new in _YARN_KEYS.items() if old in scaling and kind == "yarn"}
    return rope | {"rope_type": kind, "factor": factor} | yarn
