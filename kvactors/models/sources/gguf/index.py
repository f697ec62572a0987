"""Finds each of a spec's tensors among a GGUF file's."""

import math
import re
from collections.abc import Iterator

import gguf
import numpy as np

from kvactors.models.sources.gguf.header import Header
from kvactors.models.sources.gguf.source import Entry
from kvactors.models.spec import Attention, Decoder, Tensor, tensors

# llama.cpp rotates neighbouring channels in these, so its converter reorders the rows of Q and K.
_PAIRED = ("llama", "granite", "granitemoe", "smollm3")
# A converter may stack these, in this order.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_EXPERT = re.compile(r"model\.layers\.(\d+)\..*\.experts\.\d+\.(gate|up|down)_proj\.weight")
_RENAMED = {
    ".dt_bias": ".dt_proj.bias",
    ".layer_scalar": ".layer_scalar.weight",
    ".router.": ".router.layer.",
}


def index_tensors(header: Header, architecture: str, spec: Decoder) -> dict[str, Entry]:
    """Raises ValueError if the file lacks a tensor, has one in another shape, or has one too many."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, len(spec.layers))
    # The spec lists stacked experts and fused matrices in the order of their rows.
    pieces: dict[str, list[Tensor]] = {}
    for tensor in dict.fromkeys(tensors(spec)):
        pieces.setdefault(_stored_name(header, names, tensor.name), []).append(tensor)

    for name in header.tensors.keys() - pieces.keys():
        layer = re.match(r"blk\.(\d+)\.(attn_[kv])?", name)
        mixer = spec.layers[int(layer[1])].mixer if layer and int(layer[1]) < len(spec.layers) else None
        shared = layer and layer[2] and isinstance(mixer, Attention) and mixer.shares is not None
        drafts = layer and mixer is None and header.metadata.get(f"{architecture}.nextn_predict_layers")
        if not (name.startswith("rope_") or shared or drafts):
            raise ValueError(f"its tensor {name} belongs to nothing that kvactors implements")

    head = spec.attentions[0].head_size if architecture in _PAIRED else 0
    return {
        name: entry._replace(paired_head=head) if re.search(r"\.[qk]_proj\.", name) else entry
        for stored, parts in pieces.items()
        for name, entry in _entries(header.tensors[stored], header.file_of[stored], parts)
    }


def _stored_name(header: Header, names: gguf.TensorNameMap, name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    if expert := _EXPERT.fullmatch(name):
        usual = f"blk.{expert[1]}.ffn_{expert[2]}_exps.weight"
    else:
        usual = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
    fused = (usual.replace(f".{part}.", f".{whole}.") for whole, parts in _FUSED.items() for part in parts)
    for candidate in usual, *fused:
        if candidate in header.tensors:
            return candidate
    raise ValueError(f"it has no tensor {usual}")


def _entries(stored: gguf.ReaderTensor, file: int, parts: list[Tensor]) -> Iterator[tuple[str, Entry]]:
    values = sum(math.prod(part.shape) for part in parts)
    # GGUF lists the innermost axis first.
    if stored.n_elements != values or (len(parts[0].shape) > 1 and stored.shape[0] != parts[0].shape[-1]):
        raise ValueError(
            f"the shape of {stored.name}, {stored.shape[::-1].tolist()}, does not suit its metadata"
        )
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[stored.tensor_type][1], np.uint8), stored.tensor_type)
    except NotImplementedError:
        raise ValueError(f"the `gguf` package cannot decode {stored.tensor_type.name} weights") from None
    offset = stored.data_offset
    for name, shape in parts:
        size = stored.n_bytes * math.prod(shape) // values
        yield name, Entry(file, offset, size, stored.tensor_type.name, shape)
        offset += size
