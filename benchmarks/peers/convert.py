"""Converts a checkpoint to a runtime's format, once."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .models import ModelFiles
from .runtimes import Runtime


def convert(files: ModelFiles, runtime: Runtime) -> Path:
    """Returns the file of weights. With tied embeddings, a step reads all of it, once."""
    if runtime.driver == "llama":
        return _once(files.gguf(runtime.weights), partial(_quantize, files, runtime.weights))
    if runtime.driver == "genai":
        folder = _once(files.export(runtime.weights), partial(_export, files, runtime.weights))
    else:
        from kvactors.models import convert_model

        folder = convert_model(files.checkpoint, weights=runtime.weights)
    return folder / "openvino_model.bin"


def _once(target: Path, write: Callable[[Path], None]) -> Path:
    """`target` appears only when it is whole."""
    if not target.exists():
        draft = target.with_name(f"{target.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        write(draft)
        draft.rename(target)
    return target


def _export(files: ModelFiles, weights: str, target: Path) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--task", "text-generation-with-past", "--weight-format", weights]
    subprocess.run([*command, "--model", files.checkpoint, *options, target], check=True)


def _quantize(files: ModelFiles, weights: str, target: Path) -> None:
    from .drivers.llama_context import quantize
    from .gguf_writer import write_gguf

    quantize(_once(files.gguf("BF16"), partial(write_gguf, files.checkpoint)), target, weights)
