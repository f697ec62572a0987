"""Finds an ONNX file and its companions, and reads it."""

import glob
import io
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openvino as ov
from openvino import frontend

from kvactors._base.validation import checked_path
from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.files import COMPANIONS, GRAPH, SAFETENSORS, damaged, read_json, stamp
from kvactors.models.hub import Location
from kvactors.models.model import Model

_SUBFOLDER = "onnx"
_OTHER_FORMS = (GRAPH, *SAFETENSORS)
# OpenVINO's front end raises these, which derive from Exception and from nothing else.
_FAILURES = (
    RuntimeError,
    frontend.GeneralFailure,
    frontend.InitializationFailure,
    frontend.NotImplementedFailure,
    frontend.OpConversionFailure,
    frontend.OpValidationFailure,
)


@dataclass(frozen=True, kw_only=True)
class OnnxLocation(Location):
    """The place of an ONNX decoder, whose `file` may lie in a subfolder."""

    file: Path


def named_file(source: object) -> OnnxLocation | None:
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(text, str) or not text.lower().endswith(".onnx"):
        return None
    path = checked_path(text).absolute()
    # Unlike Path's, these take a path that cannot be read for one that is absent.
    if os.path.isdir(path):  # noqa: PTH112
        return None
    if not os.path.isfile(path):  # noqa: PTH113
        raise ModelError(f"There is no file {path}.")
    # The file itself may be a link into the hub's cache, where it has no companions.
    file = path.parent.resolve() / path.name
    folder = _companion_folder(file)
    return OnnxLocation(f"{folder.name}/{file.name}", folder, file=file)


def in_folder(source: Location) -> OnnxLocation | None:
    """Finds model.onnx or else the only ONNX file, in the folder or its onnx/. Other weights go first."""
    if any((source.folder / name).is_file() for name in _OTHER_FORMS):
        return None
    for at in (source.folder, source.folder / _SUBFOLDER):
        found = [usual] if (usual := at / "model.onnx").is_file() else sorted(at.glob("*.onnx"))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ModelError(f"{at} has several ONNX files and no model.onnx. Give the path of one: {names}.")
        if found:
            return OnnxLocation(source.name, _companion_folder(found[0]), file=found[0])
    return None


def _companion_folder(file: Path) -> Path:
    """The hub's repositories keep the configs and the tokenizer above onnx/."""
    places = file.parents[:2] if file.parent.name == _SUBFOLDER else [file.parent]
    holders = (at for name in ("tokenizer.json", "config.json") for at in places if (at / name).is_file())
    return next(holders, file.parent)


def read_config(folder: Path) -> dict[str, Any]:
    """Returns config.json, or what stands in for it in a folder that onnxruntime-genai wrote."""
    if config := read_json(folder / "config.json", optional=True):
        return config
    model = read_json(folder / "genai_config.json", optional=True).get("model")
    if not isinstance(model, dict):
        return {}
    return {"max_position_embeddings": model.get("context_length"), "eos_token_id": model.get("eos_token_id")}


def read_graph(source: Path | bytes) -> ov.Model:
    """Reads an ONNX model. Its external data is mapped rather than read."""
    reader = frontend.FrontEndManager().load_by_framework("onnx")
    try:
        loaded = reader.load(str(_without_links(source)) if isinstance(source, Path) else io.BytesIO(source))
        return reader.convert(loaded)
    except _FAILURES as error:
        raise _explained(source, str(error).strip()) from error


def write_ir(model: Model, companions: Path) -> Path:
    """Returns a cached folder with the stateful graph, which loads without being rewritten."""
    paths = [path for name in COMPANIONS if (path := companions / name).is_file()]

    def write(folder: Path) -> None:
        for path in paths:
            (copy := folder / path.relative_to(companions)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        (folder / "config.json").write_text(json.dumps(read_config(companions)), encoding="utf-8")
        try:
            ov.save_model(model.read_graph(), folder / GRAPH, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(f"OpenVINO could not save the graph in {folder}") from error

    return cached(model.name, [str(companions), model.name], [model.fingerprint, stamp(paths)], write)


def _without_links(file: Path) -> Path:
    """OpenVINO refuses external data that is a link out of its folder, which the hub's cache is made of.

    Links into the folder that the model's own link leads to are safe, so their targets are gathered.
    """

    def home(link: Path) -> Path | None:
        return (
            (link.parent / link.readlink()).parent.resolve() if link.is_symlink() and link.is_file() else None
        )

    siblings = file.parent.glob(f"{glob.escape(file.name)}?*")
    data = [path for path in siblings if home(path) == home(file) is not None]
    if not data:
        return file

    def gather(folder: Path) -> None:
        for path in (file, *data):
            try:
                (folder / path.name).hardlink_to(path.resolve())
            except OSError:  # The two caches are on different file systems.
                shutil.copyfile(path, folder / path.name)

    return cached(file.name, str(file), stamp([file, *data]), gather) / file.name


def _explained(source: Path | bytes, message: str) -> ModelError:
    subject = source if isinstance(source, Path) else "The ONNX model"
    if data := re.search(r"externally stored data in file \((.*), offset:", message):
        if not isinstance(source, Path):
            return ModelError(f"{subject} keeps its weights in {data[1]}. Give its path, and not its bytes.")
        if (path := source.parent / data[1]).is_file():
            return damaged(path, f"it is shorter than {source.name} says")
        return ModelError(f"{subject} keeps its weights in {path}, which is missing. Put that file there.")
    if outside := re.search(r"Path '(.*)' resolves to .* outside the base directory", message):
        return ModelError(
            f"{subject} keeps its weights in {outside[1]}, a path or link that leads out of its folder. "
            "Put the file itself there."
        )
    if unknown := re.search(r"No conversion rule found for operations: (.*)", message):
        return ModelError(f"{subject} has operators that OpenVINO does not know: {unknown[1]}.")
    # The message is a trail of source locations, with the cause at its end.
    cause = message.rpartition("\n")[2]
    return ModelError(f"{subject} is damaged, or is not an ONNX model that OpenVINO reads ({cause:.300}).")
