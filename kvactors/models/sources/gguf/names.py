"""Picks one model's GGUF files out of a folder or a repository."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from kvactors.errors import ModelError
from kvactors.models.files import ADAPTER

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Vision encoders, calibration data and draft heads lie beside the models, in files of the same kind.
_NO_MODEL = re.compile(r"mmproj|imatrix[^-]*$|^mtp-", re.IGNORECASE)
_OTHER_FORMS = (".safetensors", ".onnx", ".xml", ADAPTER)
_USUAL = "Q4_K_M"
"""The quantisation that llama.cpp and Ollama take when none is named."""


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def parts_of(name: str) -> list[str]:
    """Returns the names of all parts of a split file, given any one of them."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, max(int(count), 1) + 1)]


def choose_gguf(place: object, names: Collection[str], tag: str | None) -> list[str]:
    """Returns the files of the model that `tag` names, or else of the only or usual one, if there is any.

    With no tag, weights in another form go first.
    """
    if tag is None and any(name.lower().endswith(_OTHER_FORMS) for name in names):
        return []
    models = {
        parts_of(name)[0]
        for name in names
        if name.lower().endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(name).name)
    }
    tag = None if tag == "latest" else tag
    if tag is None and len(models) <= 1:
        return [part for name in models for part in parts_of(name)]
    wanted = re.escape((tag or _USUAL).removesuffix(".gguf"))
    pattern = re.compile(rf"(?:(.*)[-._/])?{wanted}(-00001-of-\d+)?\.gguf", re.IGNORECASE)
    # A whole file goes before the same model in parts, and Q4_K_M before a variant such as UD-Q4_K_M.
    matches = sorted(filter(None, map(pattern.fullmatch, models)), key=lambda match: len(match[0]))
    stems = [(match[1] or "").lower() for match in matches]
    if matches and all(stems[0] in stem for stem in stems):
        return parts_of(matches[0][0])
    if not models:
        raise ModelError(f"{place} has no GGUF files. Leave out `:{tag}`.")
    problem = f"no GGUF file for {tag}" if tag and not matches else "several GGUF models"
    raise ModelError(f"{place} has {problem}. Name one of these: {', '.join(sorted(models))}.")
