"""Converts a model to a runtime's format, once."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from .models import ModelFiles, made_once
from .runtimes import Runtime


def convert(files: ModelFiles, runtime: Runtime) -> int:
    """Returns the size of the weights. Of a dense model with tied embeddings, a step reads all, once."""
    if runtime.reads_gguf:
        weights = made_once(files.gguf(runtime.weights), partial(_quantize, files, runtime.weights))
    elif runtime.driver == "genai":
        folder = made_once(files.export(runtime.weights), partial(_export, files, runtime.weights))
        weights = folder / "openvino_model.bin"
    else:
        from kvactors.backends.native.convert import packed_folder
        from kvactors.models import convert_model, load_model

        if runtime.engine == "stateful":
            weights = convert_model(files.source, weights=runtime.weights) / "openvino_model.bin"
        else:
            weights = packed_folder(load_model(files.source, weights=runtime.weights)) / "packed.bin"
    return weights.stat().st_size


def _export(files: ModelFiles, weights: str, target: Path) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--task", "text-generation-with-past", "--weight-format", weights]
    subprocess.run([*command, "--model", files.source, *options, target], check=True)


def _quantize(files: ModelFiles, weights: str, target: Path) -> None:
    from tests.tiny_gguf import write_gguf

    from .drivers.llama_context import quantize

    # The workloads pass ids, but every runtime's start-up time should include loading a tokenizer.
    write = partial(write_gguf, files.source, kind="BF16", pre="smollm")
    quantize(made_once(files.gguf("BF16"), write), target, weights)
