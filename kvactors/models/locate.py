"""Finds the model that a path or a hub id names, and which form its weights have."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvactors._base.validation import checked_path
from kvactors.errors import InvalidRequest, ModelError
from kvactors.models.files import ADAPTER, ENCODER_GRAPH, GRAPH, SAFETENSORS, files_in
from kvactors.models.hub import HUB_ID, Need, fetch
from kvactors.models.sources import Source
from kvactors.models.sources.gguf import open_gguf
from kvactors.models.sources.gguf.names import choose_gguf, is_gguf

_BEFORE_ONNX = (GRAPH, ENCODER_GRAPH, ADAPTER, *SAFETENSORS)


@dataclass(frozen=True)
class Location:
    name: str
    folder: Path
    """Where the configs and the tokenizer lie, and also the weights unless another field gives them."""
    source: Source | None = None
    onnx: Path | None = None


def find(source: object, need: Need = "model") -> Location:
    """An existing path wins over a hub id."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidRequest(f"The {need} must be a hub id or a folder, not {source!r}.")
    path = checked_path(text)
    try:
        if path.is_dir():
            folder = path.resolve()
            return _in_folder(folder.name, folder, [file.name for file in folder.iterdir()], need)
        if path.is_file():
            # The file itself may be a link into the hub's cache, where it has no name and no companions.
            return _of_file(path.parent.resolve() / path.name, need)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    hub_id = HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if text.lower().endswith(".onnx"):
        raise ModelError(f"There is no file {path}.")
    if text.lower().endswith(".gguf") and not (hub_id and hub_id["tag"]):
        raise ModelError(f"There is no file {path}. For one on the hub, give owner/name:{path.name}.")
    if hub_id is None:
        raise ModelError(f"There is no folder {path}. Give a {need} folder, or a hub id such as owner/name.")
    return _in_folder(text, *fetch(hub_id, need), need)


def _of_file(file: Path, need: Need) -> Location:
    if file.suffix.lower() == ".onnx":
        folder = _companion_folder(file)
        return Location(f"{folder.name}/{file.name}", folder, onnx=file)
    if is_gguf(file):
        return Location(file.name, *open_gguf(file))
    raise ModelError(f"{file} is a file, and not GGUF. Give the folder that holds the {need}.")


def _in_folder(name: str, folder: Path, files: list[str], need: Need) -> Location:
    if need == "tokenizer" and "tokenizer.json" in files:
        return Location(name, folder)
    if gguf := choose_gguf(folder, files, None):
        return Location(name, *open_gguf(folder / gguf[0]))
    if need == "model" and (onnx := _onnx_file(folder)):
        return Location(name, _companion_folder(onnx), onnx=onnx)
    return Location(name, folder)


def _onnx_file(folder: Path) -> Path | None:
    """Finds model.onnx or else the only ONNX file, in the folder or its onnx/. Other weights go first."""
    if files_in(folder, _BEFORE_ONNX):
        return None
    for at in (folder, folder / "onnx"):
        found = [usual] if (usual := at / "model.onnx").is_file() else sorted(at.glob("*.onnx"))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ModelError(f"{at} has several ONNX files and no model.onnx. Give the path of one: {names}.")
        if found:
            return found[0]
    return None


def _companion_folder(onnx: Path) -> Path:
    """The hub's repositories keep the configs and the tokenizer above onnx/."""
    places = onnx.parents[:2] if onnx.parent.name == "onnx" else [onnx.parent]
    holders = (at for name in ("tokenizer.json", "config.json") for at in places if (at / name).is_file())
    return next(holders, onnx.parent)
