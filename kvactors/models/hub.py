"""Turns a folder or a hub id into a local folder."""

import contextlib
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models.cache import cache_dir
from kvactors.models.files import COMPANIONS, GRAPH, digest

Need = Literal["model", "tokenizer"]

_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_HUB_TIMEOUT = 30

# Many repositories hold the same weights in several forms. Only the first form present is fetched.
_WEIGHT_FILES = (
    (GRAPH, "openvino_model.bin"),
    ("openvino_encoder_model.xml", "openvino_encoder_model.bin", "openvino_decoder*"),
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*-of-*.safetensors"),
    ("model.onnx", "model.onnx?data*", "genai_config.json"),
    ("onnx/model.onnx", "onnx/model.onnx?data*"),
)
# From these, transformers can make a tokenizer.json during an export.
_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model", "spiece.model")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path


def find(source: object, need: Need = "model") -> Source:
    """An existing path wins over a hub id. A model fetched once is found again with no network."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidRequest(f"The {need} must be a hub id or a folder, not {source!r}.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's version raises for an unknown user)
    try:
        if path.is_dir():
            return Source(path.resolve().name, path.resolve())
        if path.is_file():
            raise ModelError(f"{path} is a file. Give the folder that holds the {need}.")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if hub_id is None:
        raise ModelError(f"There is no folder {path}. Give a {need} folder, or a hub id such as owner/name.")

    note = cache_dir() / "hub" / f"{digest(text, need)[:20]}.json"
    folder = _recall(note)
    if folder is None:
        folder = _download(hub_id["repo"], hub_id["revision"], need, note)
    return Source(text, folder)


def _recall(note: Path) -> Path | None:
    try:
        record = json.loads(note.read_bytes())
        folder = Path(record["folder"])
        return folder if all((folder / name).is_file() for name in record["files"]) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def choose_files(available: Collection[str], need: Need) -> list[str]:
    """Picks what to download. Code and pickles are never among it."""
    patterns = list(COMPANIONS)
    if need == "model":
        patterns += next((form for form in _WEIGHT_FILES if form[0] in available), ())
        if "tokenizer.json" not in available:
            patterns += _VOCABULARIES
    return [
        name
        for name in available
        if any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
    ]


def _download(repo: str, revision: str | None, need: Need, note: Path) -> Path:
    import huggingface_hub as hub  # Slow to import, and a warm start never gets here.

    try:
        info = hub.model_info(repo, revision=revision, timeout=_HUB_TIMEOUT)
        files = choose_files([file.rfilename for file in info.siblings or ()], need)
        if not files:
            raise ModelError("it holds no model files")
        # The client draws the progress bars, resumes, and locks against other processes.
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=files))
    except Exception as error:  # The client's errors, and its HTTP library's, differ between releases.
        # Another program may have fetched it. Without the hub's list of files, it is used but not noted.
        for name in [form[0] for form in _WEIGHT_FILES] if need == "model" else ["tokenizer.json"]:
            with contextlib.suppress(ValueError):
                if isinstance(path := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                    return Path(path).parent
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{repo!r} is not a folder, and cannot be fetched from the Hugging Face hub ({cause}). "
            "Check the name and the connection; for a private or gated model, set HF_TOKEN."
        ) from error
    # The note only saves time, and a torn one reads as absent.
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps({"folder": str(folder), "files": files}), encoding="utf-8")
    return folder
