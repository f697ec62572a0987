"""Converts a model ahead of time, into the cache or into a folder that stands alone."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import hf_config, ir
from kvactors.models.built import graph_folder, write_provenance
from kvactors.models.cache import cached
from kvactors.models.files import (
    COMPANIONS,
    GRAPH,
    PACKED,
    PROVENANCE,
    SHARD_INDEX,
    copy_files,
    files_in,
    stamp,
)
from kvactors.models.load import find_model, load_model
from kvactors.models.model import Model


def convert_model(
    source: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    weights: str = "int8",
    max_context: int | None = None,
) -> Path:
    """Converts a model ahead of time, and returns the folder with its IR.

    With `output`, a new or empty folder, the result is a self-contained copy that `load_model` takes.
    A model with experts has no IR, so its own weights take that place.
    """
    target = None if output is None else Path(output).expanduser().absolute()
    try:
        if target and target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InvalidRequest(f"{target} is in use. Give a new or empty folder as the output.")
        model = load_model(source, weights=weights, max_context=max_context)
        originals = find_model(source).folder
        sources = model.built.source.paths if model.built and model.built.spec.has_experts else []
        converted = originals if sources else _ir_folder(model, originals)
        if target is None:
            return converted
        files = files_in(originals, COMPANIONS) | files_in(converted, COMPANIONS)
        # The weights go last: until they are there, the folder does not pass for a model.
        if sources:
            # Ollama's GGUF files have no suffix, but in a folder they are found by theirs.
            files |= {path.name + ".gguf" * (not path.suffix): path for path in sources}
            files |= files_in(sources[0].parent, [SHARD_INDEX])
        else:
            files |= files_in(converted, [PROVENANCE, "openvino_model.bin", GRAPH])
        _write_folder(model, files, target)
    except OSError as error:
        raise ModelError(f"Cannot write the converted model to {target}: {error}.") from error
    return target


def _ir_folder(model: Model, originals: Path) -> Path:
    if model.folder:
        return model.folder
    if model.built:
        return graph_folder(model.name, model.built)
    files = files_in(originals, COMPANIONS)

    def write_onnx_as_ir(folder: Path) -> None:
        copy_files(files, folder)
        (folder / "config.json").write_text(json.dumps(hf_config.read_config(originals)), encoding="utf-8")
        ir.write_ir(model.read_graph(), folder)

    version = [model.fingerprint, stamp(files.values())]
    return cached(model.name, [str(originals), model.name], version, write_onnx_as_ir)


def _write_folder(model: Model, files: dict[str, Path], target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    try:
        if model.built and model.built.spec.has_experts:
            write_provenance(model.built, target, None)
        _pack(model, target / PACKED)
        copy_files(files, target)
    except BaseException:
        shutil.rmtree(target / PACKED, ignore_errors=True)
        for name in (*files, PROVENANCE):
            (target / name).unlink(missing_ok=True)
        raise


def _pack(model: Model, folder: Path) -> None:
    """Adds the CPU kernels' own rounding of the weights, if they can run the model."""
    # The one import that points up the layers: a converted folder serves both lowerings.
    from kvactors.backends.native.convert import built_for_kernels, write_packed
    from kvactors.backends.native.library import Unavailable

    with contextlib.suppress(Unavailable):
        built_for_kernels(model)
        folder.mkdir()
        write_packed(model, folder)
