"""Writes a model folder as a GGUF file, with the conventions of llama.cpp's converter."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

from kvactors.models.families import read_family
from kvactors.models.files import safetensors_files
from kvactors.models.sources.gguf.config import MODEL_TYPES
from kvactors.models.sources.safetensors import Safetensors
from kvactors.models.spec import Attention, Experts, GatedDelta, ShortConvolution, Tensor
from kvactors.tokenizer.tokenizer import Tokenizer

_ARCHITECTURES = {new: old for old, new in MODEL_TYPES.items()} | {"mistral": "llama"}
_ARCHITECTURES |= {"granitemoehybrid": "granite", "qwen3_5": "qwen35"}
_STAY_F32 = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv")


def write_gguf(folder, path, kind="F32", *, pre="gpt-2", metadata=None, tensors=None, split=0):
    """`kind` is a type that the `gguf` package can write, such as BF16, Q8_0 or Q4_0.

    `pre` is llama.cpp's name for the folder's byte-level tokenizer. `metadata` replaces keys, or with None
    removes them, and `tensors` edits the dict of tensors. `split` is the most tensors in each part.
    """
    config = json.loads((folder / "config.json").read_bytes())
    architecture = _ARCHITECTURES[config["model_type"]]
    family = read_family(config)
    spec = family.decoder()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    fields = {f"{architecture}.{key}": value for key, value in _shape(family, spec, architecture).items()}
    for key, value in (fields | _vocabulary(folder, family.vocab_size, pre) | (metadata or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    stored = _tensors(folder, family, spec, architecture)
    for name, tensor in tensors(dict(stored)).items() if tensors else stored:
        wanted = GGMLQuantizationType[kind]
        if tensor.ndim == 1 or _STAY_F32.search(name) or tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            wanted = GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor), wanted), raw_dtype=wanted)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _shape(family, spec, architecture):
    mixers, last = [layer.mixer for layer in spec.layers], spec.attentions[-1]
    full = next((each for each in spec.attentions if each.window is None), last)
    rope = family.rope_settings(mixers.index(full))
    fields = {
        "block_count": len(mixers),
        "context_length": family.max_position_embeddings,
        "embedding_length": family.hidden_size,
        "feed_forward_length": family.intermediate_size,
        "attention.head_count": full.heads,
        "attention.head_count_kv": full.kv_heads,
        "attention.key_length": full.head_size,
        "attention.value_length": full.head_size,
        "attention.layer_norm_rms_epsilon": family.rms_norm_eps,
        "rope.freq_base": float(rope.get("rope_theta", 1e4)),
        "rope.dimension_count": 2 * len(spec.ropes[-1].frequencies),
        "final_logit_softcapping": spec.logit_cap,
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        fields |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope.get("rope_type") in ("yarn", "longrope"):
        fields["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "longrope":
        fields["rope.scaling.attn_factor"] = full.rope.amplitude
    if isinstance(mlp := spec.layers[0].mlp, Experts):
        fields |= {"expert_count": mlp.count, "expert_used_count": mlp.chosen}
        fields["expert_feed_forward_length"] = None if architecture == "granitemoe" else mlp.size
        fields["expert_shared_feed_forward_length"] = mlp.shared and mlp.shared.down.columns
    else:
        widths = [layer.mlp.down.columns for layer in spec.layers]
        fields["feed_forward_length"] = widths if len(set(widths)) > 1 else widths[0]
    if architecture.startswith("granite"):
        scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
        scales |= {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
        fields |= {key: float(getattr(family, name)) for key, name in scales.items()}
    if architecture.startswith("gemma"):
        local = next(each for each in mixers if each.window)
        fields["attention.sliding_window"] = local.window
        fields["attention.sliding_window_pattern"] = [each.window is not None for each in mixers]
        fields["rope.freq_base_swa"] = float(family.rope_settings(mixers.index(local))["rope_theta"])
    if architecture == "gemma4":
        sizes = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        fields |= dict.fromkeys(sizes, local.head_size)
        fields["attention.shared_kv_layers"] = family.num_kv_shared_layers
        fields["embedding_length_per_layer_input"] = family.hidden_size_per_layer_input
    if architecture in ("gemma4", "lfm2"):
        fields["attention.head_count_kv"] = [getattr(each, "kv_heads", 0) for each in mixers]
    for mixer in mixers:
        if isinstance(mixer, ShortConvolution):
            fields["shortconv.l_cache"] = mixer.convolution.taps
        elif isinstance(mixer, GatedDelta):
            fields |= {
                "ssm.conv_kernel": mixer.convolution.taps,
                "ssm.state_size": mixer.key_size,
                "ssm.group_count": mixer.key_heads,
                "ssm.time_step_rank": mixer.value_heads,
                "ssm.inner_size": mixer.output.columns,
                "attention.recurrent_layers": [not isinstance(each, Attention) for each in mixers],
                "rope.dimension_sections": [*family.rope_parameters["mrope_section"], 0],
            }
    return fields


def _vocabulary(folder, size, pre):
    tokenizer = Tokenizer.load(folder)
    added, named = tokenizer.backend.get_added_tokens_decoder(), tokenizer.named()
    tokens = [tokenizer.backend.id_to_token(token) for token in range(size)]

    def kind(token):
        if token in added:
            return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if tokens[token] else TokenType.UNUSED

    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [text or f"[PAD{token}]" for token, text in enumerate(tokens)],
        "token_type": [int(kind(token)) for token in range(size)],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.backend.to_str())["model"]["merges"]],
        "bos_token_id": tokens.index(named.get("bos_token", tokens[0])),
        "eos_token_id": tokens.index(named["eos_token"]),
        "add_bos_token": bool(tokenizer.prefix),
    }
    template = {"tokenizer.chat_template": tokenizer.templates.get("default")}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | template


def _tensors(folder, family, spec, architecture):
    source = Safetensors(safetensors_files(folder))
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, len(spec.layers))
    delta = next((layer.mixer for layer in spec.layers if isinstance(layer.mixer, GatedDelta)), None)
    yield from _rope_tensors(family, spec)
    for name, shape in source.shapes.items():
        if expert := re.fullmatch(r"model\.layers\.(\d+)\..*experts\.(\d+)\.(\w+)_proj\.weight", name):
            if expert[2] == "0":
                indices = range(spec.layers[int(expert[1])].mlp.count)
                each = (Tensor(name.replace("experts.0.", f"experts.{index}."), shape) for index in indices)
                yield f"blk.{expert[1]}.ffn_{expert[3]}_exps.weight", np.stack([*map(source.read, each)])
            continue
        tensor = source.read(Tensor(name, shape))
        if dense := re.fullmatch(r"model\.layers\.(\d+)\.shared_mlp\.(in|out)put_linear\.weight", name):
            kinds = ("gate", "up") if dense[2] == "in" else ("down",)
            for part, rows in zip(kinds, np.split(tensor, len(kinds)), strict=True):
                yield f"blk.{dense[1]}.ffn_{part}.weight", rows
            continue
        if architecture in ("llama", "granite", "granitemoe", "smollm3") and re.search(r"\.[qk]_proj", name):
            halves = tensor.reshape(-1, 2, spec.attentions[0].head_size // 2, *shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(shape)
        if ".linear_attn." in name:
            tensor = tile_value_heads(name, tensor, delta)
        elif name.endswith("norm.weight") and architecture.startswith(("gemma3", "qwen35")):
            tensor = tensor + 1
        if name.endswith("A_log"):
            tensor = -np.exp(tensor)
        if tensor.ndim == 3 or "shared_expert_gate" in name:
            tensor = tensor.squeeze()
        name = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        yield names.get_name(name.replace(".router.", ".router.layer."), (".weight", ".bias")), tensor


def _rope_tensors(family, spec):
    rope, frequencies = family.rope_settings(len(spec.layers) - 1), np.array(spec.ropes[-1].frequencies)
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(len(frequencies)) / len(frequencies))
        yield "rope_freqs.weight", (plain / frequencies).astype(np.float32)
    elif rope.get("rope_type") == "proportional":
        yield "rope_freqs.weight", np.where(frequencies, 1, 1e30).astype(np.float32)
    elif rope.get("rope_type") == "longrope":
        for length in "long", "short":
            yield f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32)


def tile_value_heads(name, tensor, delta):
    """Puts the first value head of every key head first, then the second of each, and so on."""
    heads = np.arange(delta.value_heads).reshape(delta.key_heads, -1).T.reshape(-1)
    channels = (heads[:, None] * delta.value_size + np.arange(delta.value_size)).reshape(-1)
    if "out_proj" in name:
        return tensor[:, channels]
    if re.search("qkv|conv1d|proj_z", name):
        first = len(tensor) - len(channels)
        return np.concatenate([tensor[:first], tensor[first + channels]])
    return tensor if ".norm." in name else tensor[heads]
