"""From whatever the user names to a `Model`."""

import os
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import openvino as ov

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import export, hf_config, ir, onnx
from kvactors.models.built import build, read_built
from kvactors.models.cache import cached
from kvactors.models.encoder_decoder import check_pair
from kvactors.models.families import is_built
from kvactors.models.files import (
    BUILT,
    COMPANIONS,
    GRAPH,
    checkpoint_files,
    read_json,
    stamp,
)
from kvactors.models.hub import Source, find
from kvactors.models.model import WEIGHT_FORMATS, Model

# Beside an exported graph, so that its weights are hashed only once.
_DIGEST = "fingerprint"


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
    """Loads a hub id, a folder of safetensors or OpenVINO IR, an ONNX decoder, or a graph in memory.

    `weights` applies to safetensors: an IR, an ONNX file or a graph is used as it is.
    `tokenizer` is a folder, a hub id or a tokenizer object, and replaces the model's own.
    Without `needs_tokenizer`, a model that has none is loaded for work in token ids.
    `config` stands in for config.json, for a graph in memory. With `encoder`, `source` is its decoder.
    """
    _check_arguments(weights, max_context)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _tokenizer_folder(find(tokenizer, "tokenizer").folder)

    read: Callable[[], ov.Model]
    signature = None
    found = source if isinstance(source, ov.Model) else _find_model(source)
    if isinstance(found, ov.Model):
        if tokenizer is None and needs_tokenizer:
            raise InvalidRequest("An openvino.Model needs tokenizer=: a folder, a hub id or a tokenizer.")
        name, folder, built, read = found.get_friendly_name(), None, None, cache(found.clone)
        configs = tokenizer if isinstance(tokenizer, Path) else None
        fingerprint = ir.graph_digest(read())
    elif isinstance(found, onnx.OnnxSource):
        name, configs, folder, built = found.name, found.folder, None, None
        config = onnx.read_config(configs) if config is None else config
        graph, signature = onnx.read_decoder(name, found.file, config)
        read, fingerprint = cache(graph.clone), ir.graph_digest(graph)
        if tokenizer is None and (needs_tokenizer or (configs / "tokenizer.json").is_file()):
            tokenizer = _tokenizer_folder(configs)
    else:
        name, configs = found.name, found.folder
        is_ir = (found.folder / GRAPH).is_file()
        folder = found.folder if is_ir else _convert(found, weights, max_context)
        # The kernels need no stock graph, so a start with warm caches never reads it.
        read, built = cache(partial(ir.read_ir, folder)), read_built(folder)
        if is_ir:
            fingerprint = _remembered_digest(found, read)
            built = built if built and built.fingerprint == fingerprint else None
        else:
            fingerprint = built.fingerprint if built else (folder / _DIGEST).read_text("ascii")
        if tokenizer is None:
            # An export makes a tokenizer.json for a model that has only an older vocabulary file.
            tokenizer = next((at for at in (folder, found.folder) if (at / "tokenizer.json").is_file()), None)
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
        read_graph=lambda: read().clone(),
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


def convert_model(
    source: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    weights: str = "int8",
    max_context: int | None = None,
) -> Path:
    """Converts a model ahead of time, and returns the folder with its IR.

    With `output`, a new or empty folder, the result is a self-contained copy that `load_model` takes.
    """
    target = None if output is None else Path(output).expanduser().absolute()
    try:
        if target and target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidRequest(f"{target} is in use. Give a new or empty folder as the output.")
        model = load_model(source, weights=weights, max_context=max_context)
        originals = _find_model(source).folder
        converted = model.folder or onnx.write_ir(model, originals)
        if target is None:
            return converted
        files = {
            name: at / name
            for at in (originals, converted)
            for name in (*COMPANIONS, BUILT)
            if (at / name).is_file()
        }
        # The graph goes last: until it is there, the folder does not pass for a model.
        files |= {name: converted / name for name in ("openvino_model.bin", GRAPH)}
        _copy_all(files, target)
    except OSError as error:
        raise ModelError(f"Cannot write the converted model to {target}: {error}.") from error
    return target


def export_encoder_decoder(source: str | os.PathLike[str], *, weights: str = "f32") -> Path:
    """Returns a cached folder with openvino_encoder_model.xml and a stateful openvino_decoder_model.xml."""
    _check_arguments(weights, None)
    found = find(source)
    if (found.folder / "openvino_encoder_model.xml").is_file():
        return found.folder
    config = read_json(found.folder / "config.json")
    if not config.get("is_encoder_decoder"):
        raise ModelError(f"{found.name} is not an encoder-decoder model. Load it with load_model.")
    return _export(found, config, export.ENCODER_DECODER, weights)


def _find_model(source: str | os.PathLike[str]) -> Source:
    if named := onnx.named_file(source):
        return named
    found = find(source)
    return onnx.in_folder(found) or found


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


def _convert(source: Source, weights: str, max_context: int | None) -> Path:
    """Returns the cached folder with the model's IR."""
    config = read_json(source.folder / "config.json")
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ModelError(f"The config.json of {source.name} has no `model_type`. Give a transformers model.")
    if config.get("is_encoder_decoder"):
        raise ModelError(f"{source.name} is an encoder-decoder model. Conversations need a decoder-only one.")
    if is_built(config):
        return build(source, config, weights, max_context)
    # Refused now rather than after minutes of conversion.
    hf_config.choose_context(source.name, hf_config.trained_limit(config), max_context)
    return _export(source, config, export.DECODER, weights)


def _export(source: Source, config: dict[str, Any], task: str, weights: str) -> Path:
    def write(folder: Path) -> None:
        export.export(source, config, task, weights, folder)
        if task == export.DECODER:
            _write_digest(partial(ir.read_ir, folder), folder)

    companions = [path for name in COMPANIONS if (path := source.folder / name).is_file()]
    version = stamp(checkpoint_files(source.folder) + companions)
    return cached(f"{source.name}-{weights}", [str(source.folder), weights, task], version, write)


def _write_digest(read: Callable[[], ov.Model], folder: Path) -> None:
    (folder / _DIGEST).write_text(ir.graph_digest(read()), "ascii")


def _remembered_digest(source: Source, read: Callable[[], ov.Model]) -> str:
    try:
        version = stamp(source.folder.glob("openvino_model.*"))
        note = cached(source.name, [str(source.folder), _DIGEST], version, partial(_write_digest, read))
        return (note / _DIGEST).read_text("ascii")
    except (ModelError, OSError):
        # An IR needs no conversion, so it loads even where the cache cannot be written.
        return ir.graph_digest(read())


def _copy_all(files: dict[str, Path], target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    try:
        for name, path in files.items():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target / name)
    except BaseException:
        for name in files:
            (target / name).unlink(missing_ok=True)
        raise
