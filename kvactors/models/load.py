"""Turns whatever the user names into a `Model`."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import export, hf_config, ir, onnx
from kvactors.models.adapters import with_base
from kvactors.models.built import open_built, open_converted, read_built_graph
from kvactors.models.cache import remembered
from kvactors.models.encoder_decoder import check_pair
from kvactors.models.families import is_built
from kvactors.models.files import ADAPTER, ENCODER_GRAPH, GRAPH, read_json, safetensors_files, stamp
from kvactors.models.locate import Location, find
from kvactors.models.model import WEIGHT_FORMATS, Built, Model, Signature
from kvactors.models.sources.safetensors import Safetensors


class _Opened(NamedTuple):
    """The weights of a model. A built model's graph is not read until something needs it."""

    contents: Built | ov.Model
    fingerprint: str
    folder: Path | None = None
    onnx: Signature | None = None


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
        tokenizer = _with_tokenizer(find(tokenizer, "tokenizer").folder, required=True)
    if isinstance(source, ov.Model):
        if tokenizer is None and needs_tokenizer:
            raise InvalidRequest("An openvino.Model needs tokenizer=: a folder, a hub id or a tokenizer.")
        name, configs = source.get_friendly_name(), tokenizer if isinstance(tokenizer, Path) else None
        opened = _Opened(graph := source.clone(), ir.graph_digest(graph))
    else:
        found = find_model(source)
        name, configs, opened = found.name, found.folder, _open(found, weights, max_context)
        if tokenizer is None:
            # An export makes a tokenizer.json for a model that has only an older vocabulary file.
            tokenizer = _with_tokenizer(opened.folder, found.folder, required=needs_tokenizer)
    if config is None:
        config = hf_config.read_config(configs) if configs else {}
    generation = read_json(configs / "generation_config.json", optional=True) if configs else {}

    if isinstance(opened.contents, Built):
        built = opened.contents
        read = partial(ir.read_ir, opened.folder) if opened.folder else partial(read_built_graph, name, built)
        vocab_size, facts, masks = built.spec.vocab_size, ir.facts_of(built.spec), True
        pair = None if encoder is None else check_pair(name, encoder, read(), config, vocab_size)
    else:
        built, read = None, opened.contents.clone
        vocab_size = ir.check_decoder(name, opened.contents)
        facts, masks = _attention_of(opened.contents, config)
        pair = check_pair(name, encoder, opened.contents, config | generation, vocab_size)
    context = hf_config.choose_context(name, facts.limit, max_context)
    return Model(
        name=name,
        read_graph=read,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        max_context=context,
        eos_tokens=hf_config.eos_tokens(vocab_size, generation, config, hf_config.text_part(config)),
        generation=generation,
        windows=facts.windows if any(window and window < context for window in facts.windows) else (),
        fingerprint=opened.fingerprint,
        rewinds_by_mask=masks,
        folder=opened.folder,
        encoder=pair,
        built=built,
        onnx=opened.onnx,
    )


def export_encoder_decoder(source: str | os.PathLike[str], *, weights: str = "f32") -> Path:
    """Returns a cached folder with openvino_encoder_model.xml and a stateful openvino_decoder_model.xml."""
    _check_arguments(weights, None)
    found = find_model(source)
    if (found.folder / ENCODER_GRAPH).is_file():
        return found.folder
    config = read_json(found.folder / "config.json")
    if not config.get("is_encoder_decoder"):
        raise ModelError(f"{found.name} is not an encoder-decoder model. Load it with load_model.")
    return export.exported(found, config, export.ENCODER_DECODER, weights)


def find_model(source: str | os.PathLike[str]) -> Location:
    found = find(source)
    return with_base(found) if not found.onnx and (found.folder / ADAPTER).is_file() else found


def _check_arguments(weights: object, max_context: object) -> None:
    if weights not in WEIGHT_FORMATS:
        raise InvalidRequest(f"weights must be one of {', '.join(WEIGHT_FORMATS)}, not {weights!r}.")
    if max_context is not None and (type(max_context) is not int or max_context < 1):
        raise InvalidRequest(f"max_context must be a positive integer, not {max_context!r}.")


def _with_tokenizer(*folders: Path | None, required: bool) -> Path | None:
    """Returns the first of the folders that has a tokenizer."""
    found = next((at for at in folders if at and (at / "tokenizer.json").is_file()), None)
    if required and found is None:
        raise ModelError(f"{folders[-1]} has no tokenizer.json. Add it, or pass tokenizer= with one.")
    return found


def _open(found: Location, weights: str, max_context: int | None) -> _Opened:
    if found.onnx:
        graph, signature = onnx.read_decoder(found.name, found.onnx, hf_config.read_config(found.folder))
        return _Opened(graph, ir.graph_digest(graph), onnx=signature)
    if (found.folder / GRAPH).is_file():
        return _open_ir(found.name, found.folder)
    config = read_json(found.folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f"The config.json of {found.name} has no `model_type`. Give a transformers model.")
    if config.get("is_encoder_decoder"):
        raise ModelError(f"{found.name} is an encoder-decoder model. Conversations need a decoder-only one.")
    if is_built(config):
        source = found.source or Safetensors(safetensors_files(found.folder))
        built = open_built(found.name, config, source, weights, max_context)
        return _Opened(built, built.fingerprint)
    # Too long a context is refused now rather than after minutes of conversion.
    hf_config.choose_context(found.name, hf_config.trained_limit(config), max_context)
    return _open_ir(found.name, export.exported(found, config, export.DECODER, weights))


def _open_ir(name: str, folder: Path) -> _Opened:
    read, version = cache(partial(ir.read_ir, folder)), stamp(folder.glob("openvino_model.*"))
    digest = remembered(name, str(folder), version, lambda: ir.graph_digest(read()))
    built = open_converted(folder, digest)
    return _Opened(built, built.fingerprint, folder) if built else _Opened(read(), digest, folder)


def _attention_of(graph: ov.Model, config: dict[str, Any]) -> tuple[ir.BuiltFacts, bool]:
    """Returns a graph's context limit and windows, and whether it can rewind by mask."""
    if facts := ir.built_facts(graph):
        return facts, ir.only_attends(graph)
    facts = ir.BuiltFacts(hf_config.context_limit(config), hf_config.declared_windows(config))
    # An exported window counts masked positions too, and with no config there may be one.
    exact_mask = bool(config) and not any(facts.windows) and not ir.paging_obstacle(graph)
    return facts, exact_mask and ir.only_attends(graph)
