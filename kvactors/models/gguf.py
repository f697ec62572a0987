"""Recognises llama.cpp's and Ollama's models, to tell their users what to give instead."""

import re
from collections.abc import Collection
from pathlib import Path

from kvactors.errors import ModelError

# One letter before the colon is a Windows drive.
_OLLAMA_NAME = re.compile(r"\w[\w.-]+(/[\w.-]+)*:\w[\w.-]*", re.ASCII)
_READABLE = (".safetensors", ".onnx", ".xml")


def _refusal(what: str, original: object = None) -> ModelError:
    example = f"here {original!r}" if original else "such as HuggingFaceTB/SmolLM2-360M-Instruct"
    return ModelError(
        f"{what}, and kvactors does not read GGUF. Give the hub id or the folder of the original model in "
        f'safetensors, {example}. kvactors quantises it, to 4 bits with weights="int4".'
    )


def refuse_name(text: str) -> None:
    """For a name that is no file and no folder."""
    if text.lower().endswith(".gguf"):
        raise _refusal(f"{text} names a file for llama.cpp")
    if _OLLAMA_NAME.fullmatch(text):
        raise _refusal(f"{text!r} is how Ollama and llama.cpp name a GGUF model")


def refuse_file(path: Path) -> None:
    """Ollama's files have no suffix."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF":
            raise _refusal(f"{path} is a file for llama.cpp")


def refuse_listing(name: object, files: Collection[str], original: object = None) -> None:
    """For a folder or a hub repository. `original` is the model that its card says it was made from."""
    names = [file.lower() for file in files]
    if any(each.endswith(".gguf") for each in names) and not any(each.endswith(_READABLE) for each in names):
        raise _refusal(f"{name} has its weights only in files for llama.cpp", original)
