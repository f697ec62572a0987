"""Loading a model before its runtime starts, for the executor and for `kvactors batch`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import openvino as ov
from msgspec.structs import replace

from kvactors.errors import InvalidRequest
from kvactors.models import Model as Model
from kvactors.models import export_encoder_decoder, files, ir
from kvactors.models.files import DECODER_GRAPH, ENCODER_GRAPH, GRAPH, read_json
from kvactors.models.locate import find
from kvactors.settings import Settings
from kvactors.workers.local import model_for

Source: TypeAlias = str | os.PathLike[str] | ov.Model


def load(
    model: Source | Model, encoder: Source | None, settings: Settings, config: dict[str, Any] | None = None
) -> Model:
    """Loads a decoder, or a pair of an encoder and a decoder. `config` stands in for config.json."""
    if isinstance(model, Model):
        if encoder is not None:
            raise InvalidRequest("A loaded Model takes no encoder=. Give it to load_model.")
        return model
    decoder = None if isinstance(model, ov.Model) else _graph_file(model, DECODER_GRAPH, settings)
    if decoder is not None:
        folder = decoder.parent
        if encoder is None and decoder.name == DECODER_GRAPH:
            encoder = folder / ENCODER_GRAPH
        if settings.tokenizer is None and (folder / "tokenizer.json").is_file():
            settings = replace(settings, tokenizer=folder)
        config = read_json(folder / "config.json", optional=True)
        config |= read_json(folder / "generation_config.json", optional=True)
        model = ir.read_ir(folder, decoder.name)
        model.set_friendly_name(folder.name)
    if encoder is not None and not isinstance(encoder, ov.Model):
        file = _graph_file(encoder, ENCODER_GRAPH, settings) or find(encoder).folder / GRAPH
        encoder = ir.read_ir(file.parent, file.name)
    return model_for(model, settings, config=config, encoder=encoder, needs_tokenizer=False)


def _graph_file(source: str | os.PathLike[str], part: str, settings: Settings) -> Path | None:
    """The IR file that `source` names, or its `part` of a pair. None for a model that stands alone."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix == ".xml":
        return Path(source).expanduser().absolute()
    found = find(source)
    if not found.onnx and (found.folder / part).is_file():
        return found.folder / part
    if found.onnx or (found.folder / GRAPH).is_file():
        return None
    if read_json(found.folder / "config.json", optional=True).get("is_encoder_decoder"):
        return export_encoder_decoder(source, weights=settings.weights) / part
    return None


def identified(source: str, arguments: Mapping[str, Any]) -> tuple[Model, str]:
    """Loads a model. The digest changes with its weights, its tokenizer, its template and its defaults."""
    model = model_for(source, settings := Settings.parse(arguments))
    folder = model.tokenizer
    paths = files.files_in(folder, files.COMPANIONS).values() if isinstance(folder, Path) else ()
    texts = [files.file_digest(path) for path in paths]
    return model, files.digest(model.fingerprint, settings.weights, dict(model.generation), texts)
