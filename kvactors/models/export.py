"""Converts architectures that the builder lacks, with optimum-intel."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvactors.errors import ModelError
from kvactors.models.hub import Source
from kvactors.models.model import SYMMETRIC_GROUP

DECODER = "text-generation-with-past"
ENCODER_DECODER = "text2text-generation-with-past"

_FORMAT_OPTIONS = {
    "f32": ["fp32"],
    "f16": ["fp16"],
    "int8": ["int8"],
    "int4": ["int4", "--group-size", "32", "--ratio", "1"],
    "int4-sym": ["int4", "--sym", "--ratio", "1", "--backup-precision", "int8_sym", "--group-size"],
}
_WIDTHS = ("hidden_size", "intermediate_size", "n_embd", "n_inner", "d_model", "d_ff", "ffn_dim")


def export(source: Source, config: dict[str, Any], task: str, weights: str, folder: Path) -> None:
    """Writes a stateful IR to `folder`. The model's own code is never trusted, so never run."""
    if find_spec("optimum") is None or find_spec("optimum.intel") is None:
        raise ModelError(
            f"{source.name} is a {config.get('model_type')!r} model, which kvactors converts with "
            'optimum-intel. Install the `export` extra (`pip install ".[export]"` in the kvactors folder), '
            "or load an OpenVINO IR."
        )
    # In a process of its own, torch's memory, threads and logging are gone when the export ends.
    # -P keeps the current folder, which may be the model's, off the import path.
    command = [sys.executable, "-P", "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    command += ["--model", str(source.folder), "--task", task, "--library", "transformers"]
    command += ["--disable-convert-tokenizer", "--weight-format", *_FORMAT_OPTIONS[weights]]
    if weights == "int4-sym":
        by_row = any(type(width := config.get(key)) is int and width % SYMMETRIC_GROUP for key in _WIDTHS)
        # A matrix of a width that the config does not tell of, and that fits no group, keeps 8 bits.
        command += ["-1"] if by_row else [str(SYMMETRIC_GROUP), "--group-size-fallback", "ignore"]
    result = subprocess.run(
        [*command, str(folder)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"},
        check=False,
    )
    if result.returncode or not any(folder.glob("openvino_*model.xml")):
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
        error = ModelError(
            f"optimum-intel cannot export {source.name} ({cause}). Use an architecture that it supports "
            "without remote code, which kvactors never runs."
        )
        error.add_note("\n".join(lines[-30:]))
        raise error
