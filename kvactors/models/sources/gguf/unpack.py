"""Writes out what a GGUF file holds besides its weights, as the small files of a transformers model."""

from pathlib import Path

import msgspec

from kvactors.errors import ModelError
from kvactors.models.families import read_family
from kvactors.models.sources.gguf.config import MODEL_TYPES, read_config
from kvactors.models.sources.gguf.header import read_header
from kvactors.models.sources.gguf.index import index_tensors
from kvactors.models.sources.gguf.source import INDEX
from kvactors.models.sources.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def unpack(paths: list[Path], folder: Path) -> None:
    header = read_header(paths)
    metadata, architecture = header.metadata, header.metadata.get("general.architecture")
    if metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{paths[0]} is an adapter for llama.cpp. Give the PEFT folder that it was made from."
        )
    if not isinstance(architecture, str) or architecture not in MODEL_TYPES:
        raise ModelError(
            f"{paths[0]} has the architecture {architecture!r}. From GGUF, kvactors reads "
            f"{', '.join(MODEL_TYPES)}. Give the original model in safetensors."
        )
    try:
        config = read_config(header, architecture)
        spec = read_family(config).decoder()
        vocabulary = Vocabulary(metadata)
        sampling = {new: metadata.get(f"general.sampling.{old}") for old, new in _SAMPLING.items()}
        generation = {key: value for key, value in sampling.items() if value is not None}
        generation["do_sample"] = bool(generation)  # The file has no such switch, and llama.cpp samples.
        generation["repetition_penalty"] = metadata.get("general.sampling.penalty_repeat")
        generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
        files = {
            INDEX: index_tensors(header, architecture, spec),
            "config.json": config,
            "generation_config.json": generation
            | {"bos_token_id": vocabulary.start_token(), "eos_token_id": vocabulary.end_tokens()},
            "tokenizer_config.json": vocabulary.config(),
        }
        tokenizer = vocabulary.tokenizer().to_str()
    except Exception as error:  # Any key may be absent or of any type, and tokenizers raises bare Exceptions.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"Cannot load {paths[0]}: {cause}. Give the original model in safetensors."
        ) from error
    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    for name, contents in files.items():
        (folder / name).write_bytes(msgspec.json.encode(contents))
