"""Writes a Llama source as the bf16 GGUF file that llama.cpp's quantiser starts from."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file


def write_gguf(source: Path, target: Path) -> None:
    """Matrices stay bf16 and norms become f32, as with llama.cpp's own converter."""
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError(f"{source} is not a plain Llama model, the only kind this writer converts.")
    writer = gguf.GGUFWriter(target, "llama")
    _add_shape(writer, config)
    _add_vocabulary(writer, source, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(source.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith("q_proj.weight"):
                weight = _pair_rotary_rows(weight, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                weight = _pair_rotary_rows(weight, config["num_key_value_heads"])
            renamed = names.get_name(name, try_suffixes=(".weight",))
            if weight.ndim == 2:
                raw = weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint8)
                writer.add_tensor(renamed, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(renamed, weight.astype(np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_rotary_rows(weight: NDArray[Any], heads: int) -> NDArray[Any]:
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbouring rows."""
    size = len(weight) // heads
    within_head = np.arange(size) // 2 + np.arange(size) % 2 * (size // 2)
    return weight[(np.arange(heads)[:, None] * size + within_head).ravel()]


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    # The workloads pass ids, but every runtime's start-up time should include loading a tokenizer.
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    added = {entry["id"]: entry["content"] for entry in tokenizer["added_tokens"]}
    pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces[token] for token in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
