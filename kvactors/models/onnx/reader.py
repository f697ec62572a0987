"""Reads an ONNX file with OpenVINO, and explains why one cannot be read."""

import glob
import io
import re
import shutil
from pathlib import Path

import openvino as ov
from openvino import frontend

from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.files import damaged, stamp

# OpenVINO's front end raises these, which derive from Exception and from nothing else.
_FAILURES = (
    RuntimeError,
    frontend.GeneralFailure,
    frontend.InitializationFailure,
    frontend.NotImplementedFailure,
    frontend.OpConversionFailure,
    frontend.OpValidationFailure,
)


def read_graph(source: Path | bytes) -> ov.Model:
    """Reads an ONNX model. Its external data is mapped rather than read."""
    reader = frontend.FrontEndManager().load_by_framework("onnx")
    try:
        loaded = reader.load(str(_without_links(source)) if isinstance(source, Path) else io.BytesIO(source))
        return reader.convert(loaded)
    except _FAILURES as error:
        raise _explained(source, str(error).strip()) from error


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
