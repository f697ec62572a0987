"""Turns whatever the user names into a `Model`."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import openvino as ov

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import export, hf_config, ir, onnx
from kvactors.models.adapters import with_base
from kvactors.models.built import open_built, open_converted, read_built_graph
from kvactors.models.cache import cached, remembered
from kvactors.models.encoder_decoder import check_pair
from kvactors.models.families import is_built
from kvactors.models.files import (
    ADAPTER,
    COMPANIONS,
    GRAPH,
    read_json,
    safetensors_files,
    stamp,
)
from kvactors.models.hub import Location, find
from kvactors.models.model import WEIGHT_FORMATS, Built, Model
from kvactors.models.sources.safetensors import Safetensors


def load_model(
    source: str | os.PathLike[str] | ov.Model,
    *,
    weights: str = "int8",
    max_context: int | None = None,
    tokenizer: Any = None,
    needs_tokenizer: bool = True,
    config: dict[str, Any] | None = None,
    encoder: ov.Model | None = None,
) -> Model:
    """Loads a hub id, a folder, a GGUF or ONNX file, or a graph in memory.

    `weights` applies to safetensors and GGUF: an IR, an ONNX file or a graph is used as it is.
    `tokenizer` is a folder, a hub id or a tokenizer object, and replaces the model's own.
    Without `needs_tokenizer`, a model that has none is loaded for work in token ids.
    `config` stands in for config.json, for a graph in memory. With `encoder`, `source` is its decoder.
    """
    _check_arguments(weights, max_context)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _tokenizer_folder(find(tokenizer, "tokenizer").folder)

    read: Callable[[], ov.Model]
    signature = None
    found = source if isinstance(source, ov.Model) else find_model(source)
    if isinstance(found, ov.Model):
        if tokenizer is None and needs_tokenizer:
            raise InvalidRequest("An openvino.Model needs tokenizer=: a folder, a hub id or a tokenizer.")
        name, folder, built, read = found.get_friendly_name(), None, None, cache(found.clone)
        configs = tokenizer if isinstance(tokenizer, Path) else None
        fingerprint = ir.graph_digest(read())
    elif isinstance(found, onnx.OnnxLocation):
        name, configs, folder, built = found.name, found.folder, None, None
        config = onnx.read_config(configs) if config is None else config
        graph, signature = onnx.read_decoder(name, found.file, config)
        read, fingerprint = cache(graph.clone), ir.graph_digest(graph)
        if tokenizer is None and (needs_tokenizer or (configs / "tokenizer.json").is_file()):
            tokenizer = _tokenizer_folder(configs)
    else:
        name, configs = found.name, found.folder
        opened = found.folder if (found.folder / GRAPH).is_file() else _open(found, weights, max_context)
        if isinstance(opened, Built):
            folder, built, fingerprint = None, opened, opened.fingerprint
            read = partial(read_built_graph, name, built)
        else:
            folder, read = opened, partial(ir.read_ir, opened)
            version = stamp(folder.glob("openvino_model.*"))
            fingerprint = remembered(name, str(folder), version, lambda: ir.graph_digest(read()))
            built = open_converted(folder, fingerprint)
            fingerprint, read = (built.fingerprint, read) if built else (fingerprint, cache(read))
        if tokenizer is None:
            # An export makes a tokenizer.json for a model that has only an older vocabulary file.
            places = (at for at in (folder, found.folder) if at and (at / "tokenizer.json").is_file())
            tokenizer = next(places, None)
        if tokenizer is None and needs_tokenizer:
            raise _no_tokenizer(found.folder)

    vocab_size = built.spec.vocab_size if built else ir.check_decoder(name, read())
    if config is None:
        config = read_json(configs / "config.json", optional=True) if configs else {}
    generation = read_json(configs / "generation_config.json", optional=True) if configs else {}
    limit: int | None
    if facts := ir.facts_of(built.spec) if built else ir.built_facts(read()):
        limit, windows = facts.limit, facts.windows
    else:
        limit, windows = hf_config.context_limit(config), hf_config.declared_windows(config)
    context = hf_config.choose_context(name, limit, max_context)
    # An exported window counts masked positions too, and with no config there may be one.
    exact_mask = facts is not None or (bool(config) and not any(windows) and not ir.paging_obstacle(read()))
    return Model(
        name=name,
        read_graph=read if built else lambda: read().clone(),
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        max_context=context,
        eos_tokens=hf_config.eos_tokens(vocab_size, generation, config, hf_config.text_part(config)),
        generation=generation,
        windows=windows if any(window and window < context for window in windows) else (),
        fingerprint=fingerprint,
        rewinds_by_mask=built is not None or (exact_mask and ir.only_attends(read())),
        folder=folder,
        encoder=None
        if built and encoder is None
        else check_pair(name, encoder, read(), config | generation, vocab_size),
        built=built,
        onnx=signature,
    )


def export_encoder_decoder(source: str | os.PathLike[str], *, weights: str = "f32") -> Path:
    """Returns a cached folder with openvino_encoder_model.xml and a stateful openvino_decoder_model.xml."""
    _check_arguments(weights, None)
    found = find_model(source)
    if (found.folder / "openvino_encoder_model.xml").is_file():
        return found.folder
    config = read_json(found.folder / "config.json")
    if not config.get("is_encoder_decoder"):
        raise ModelError(f"{found.name} is not an encoder-decoder model. Load it with load_model.")
    return _export(found, config, export.ENCODER_DECODER, weights)


def find_model(source: str | os.PathLike[str]) -> Location:
    if named := onnx.named_file(source):
        return named
    found = find(source)
    return with_base(found) if (found.folder / ADAPTER).is_file() else onnx.in_folder(found) or found


def _check_arguments(weights: object, max_context: object) -> None:
    if weights not in WEIGHT_FORMATS:
        raise InvalidRequest(f"weights must be one of {', '.join(WEIGHT_FORMATS)}, not {weights!r}.")
    if max_context is not None and (type(max_context) is not int or max_context < 1):
        raise InvalidRequest(f"max_context must be a positive integer, not {max_context!r}.")


def _tokenizer_folder(folder: Path) -> Path:
    if not (folder / "tokenizer.json").is_file():
        raise _no_tokenizer(folder)
    return folder


def _no_tokenizer(folder: Path) -> ModelError:
    return ModelError(f"{folder} has no tokenizer.json. Add it, or pass tokenizer= with one.")


def _open(source: Location, weights: str, max_context: int | None) -> Built | Path:
    """Opens a model of one of the families. Another is exported, to the cached folder that is returned."""
    config = read_json(source.folder / "config.json")
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ModelError(f"The config.json of {source.name} has no `model_type`. Give a transformers model.")
    if config.get("is_encoder_decoder"):
        raise ModelError(f"{source.name} is an encoder-decoder model. Conversations need a decoder-only one.")
    if is_built(config):
        stored = source.source or Safetensors(safetensors_files(source.folder))
        return open_built(source.name, config, stored, weights, max_context)
    # Refused now rather than after minutes of conversion.
    hf_config.choose_context(source.name, hf_config.trained_limit(config), max_context)
    return _export(source, config, export.DECODER, weights)


def _export(source: Location, config: dict[str, Any], task: str, weights: str) -> Path:
    write = partial(export.export, source, config, task, weights)
    companions = [path for name in COMPANIONS if (path := source.folder / name).is_file()]
    version = stamp(safetensors_files(source.folder) + companions)
    return cached(f"{source.name}-{weights}", [str(source.folder), weights, task], version, write)
