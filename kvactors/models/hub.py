"""Downloads the files that a hub id stands for, once."""

import contextlib
import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from kvactors.errors import ModelError
from kvactors.models.cache import cache_dir
from kvactors.models.files import ADAPTER, ADAPTER_WEIGHTS, COMPANIONS, GRAPH, digest, safetensors_files
from kvactors.models.sources.gguf.names import choose_gguf

Need = Literal["model", "tokenizer"]

# The prefix is how Ollama names the hub's models. One letter before a colon is a Windows drive.
HUB_ID = re.compile(
    r"(hf\.co/(?=.*/))?(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?((?<=..):(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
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


class _Note(msgspec.Struct):
    """The files that a hub id stands for, noted so that a later start needs no network."""

    files: list[str]
    folder: str | None = None
    """Where the files lie, once all of them have arrived."""


def fetch(hub_id: re.Match[str], need: Need) -> tuple[Path, list[str]]:
    """Returns the folder and its files. A model fetched once is found again with no network."""
    text, repo, revision, tag = hub_id.group(0, "repo", "revision", "tag")
    if tag and "/" not in repo:
        raise ModelError(
            f"{text!r} is a name in Ollama's registry, which kvactors does not use. Give a GGUF file, or a "
            "hub id such as owner/name:Q4_K_M."
        )
    path = cache_dir() / "hub" / f"{digest(text, need)[:20]}.json"
    note = _read_note(path)
    if not note.folder or _missing(Path(note.folder), note.files):
        note = _download(repo, revision, tag, need, path)
    return Path(note.folder or ""), note.files


def _read_note(path: Path) -> _Note:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Note)
    except (OSError, msgspec.DecodeError):
        return _Note([])


def _write_note(path: Path, note: _Note) -> None:
    # A model loads without its note, and a torn one reads as absent.
    with contextlib.suppress(OSError, UnicodeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(note))


def _missing(folder: Path, files: list[str]) -> list[str]:
    return [name for name in files if not os.path.isfile(folder / name)]  # noqa: PTH113 (Path's may raise)


def choose_files(available: Collection[str], need: Need) -> list[str]:
    """Picks what to download. Code and pickles are never among it."""
    patterns = list(COMPANIONS)
    if need == "model":
        patterns += ADAPTER, ADAPTER_WEIGHTS
        patterns += next((form for form in _WEIGHT_FILES if form[0] in available), ())
        if "tokenizer.json" not in available:
            patterns += _VOCABULARIES
    return [
        name
        for name in available
        if any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
    ]


def _download(repo: str, revision: str | None, tag: str | None, need: Need, note: Path) -> _Note:
    import huggingface_hub as hub  # Slow to import, and a warm start never gets here.

    try:
        info = hub.model_info(repo, revision=revision, timeout=_HUB_TIMEOUT)
    except Exception as error:  # The client's errors, and its HTTP library's, differ between releases.
        if not tag and (folder := _downloaded(repo, revision, need, _read_note(note).files)):
            return _Note([], str(folder))
        raise ModelError(
            f"{repo!r} is not a folder, and cannot be fetched from the Hugging Face hub ({_cause(error)}). "
            "Check the name and the connection; for a private or gated model, set HF_TOKEN."
        ) from error
    available = [file.rfilename for file in info.siblings or ()]
    gguf = choose_gguf(repo, available, tag) if tag or need == "model" else []
    files = gguf or choose_files(available, need)
    if not files:
        raise ModelError(f"{repo} on the Hugging Face hub holds no {need} files that kvactors reads.")
    # Noted first, so that a start with no connection does not take a part of the files for all of them.
    _write_note(note, _Note(files))
    try:
        # The client draws the progress bars, retries, and locks against other processes.
        folder = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=files))
        # Some releases return what they have, if they lose the connection at the start.
        if missing := _missing(folder, files):
            raise ConnectionError(f"{missing[0]} did not arrive")
    except Exception as error:
        if not gguf and (found := _downloaded(repo, revision, need, files)):
            return _Note([], str(found))
        gated = isinstance(error, hub.errors.GatedRepoError)
        advice = (
            "Accept its terms on the hub, and set HF_TOKEN"
            if gated
            else "Start again, and the files that arrived whole are kept"
        )
        raise ModelError(f"The download of {repo} failed ({_cause(error)}). {advice}.") from error
    _write_note(note, complete := _Note(files, str(folder)))
    return complete


def _downloaded(repo: str, revision: str | None, need: Need, expected: list[str]) -> Path | None:
    """Returns the folder in the client's cache, which another program may have filled, if it is complete."""
    from huggingface_hub import try_to_load_from_cache

    forms = [*_WEIGHT_FILES, (ADAPTER_WEIGHTS, ADAPTER)] if need == "model" else [("tokenizer.json",)]
    for first, *others in forms:
        with contextlib.suppress(ValueError, ModelError):
            if not isinstance(path := try_to_load_from_cache(repo, first, revision=revision), str):
                continue
            folder = Path(path).parents[first.count("/")]
            needed = [*expected, *(name for name in others if name.endswith((".bin", ADAPTER)))]
            if first.startswith("model.safetensors"):
                safetensors_files(folder)  # It raises for a missing shard.
                needed.append("config.json")
            if not _missing(folder, needed):
                return folder
    return None


def _cause(error: BaseException) -> str:
    """Says why the client failed. It words most failures alike, and chains the one that differs."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__
