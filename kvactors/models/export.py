"""Converts the architectures that no family builds, with optimum-intel."""

import os
import re
import subprocess
import sys
import textwrap
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.files import COMPANIONS, files_in, safetensors_files, stamp
from kvactors.models.locate import Location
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
_KILLED = -9
# The libraries' own advice for these cannot be followed here: it names options and upgrades that we lack.
_CAUSES = {
    r"requires `(transformers\S+)`, but transformers==(\S+)": (
        r"optimum-intel exports it only with \1, and \2 is installed. Run `kvactors convert --output` in "
        r"another environment that has such a version, and load the folder that it writes."
    ),
    r"trust_remote_code": "it needs remote code, which kvactors never runs.",
    r"Transformers does not recognize this architecture": "the installed transformers does not know it.",
    r"custom or unsupported architecture": "optimum-intel does not support that architecture.",
    r"only supports the tasks (.+?) for ": r"optimum-intel exports it only for \1, and not for plain text.",
}


def exported(source: Location, config: dict[str, Any], task: str, weights: str) -> Path:
    """Returns the cached folder with the model's IR, which the first call exports."""
    version = stamp([*safetensors_files(source.folder), *files_in(source.folder, COMPANIONS).values()])
    write = partial(export, source, config, task, weights)
    return cached(f"{source.name}-{weights}", [str(source.folder), weights, task], version, write)


def export(source: Location, config: dict[str, Any], task: str, weights: str, folder: Path) -> None:
    """Writes a stateful IR to `folder`. The model's own code is never trusted, so never run."""
    if find_spec("optimum") is None or find_spec("optimum.intel") is None:
        raise ModelError(
            f"{source.name} is a {config.get('model_type')!r} model of a kind that kvactors does not build "
            "itself. optimum-intel converts many architectures, though not all. To try it, install the "
            '`export` extra (`pip install ".[export]"` in the kvactors folder). Or load an OpenVINO IR.'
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
        cause = explain(result.returncode, result.stderr)
        error = ModelError(f"Cannot export {source.name}, a {config.get('model_type')!r} model: {cause}")
        error.add_note("\n".join(result.stderr.splitlines()[-30:]))
        raise error


def explain(status: int, log: str) -> str:
    """Says why an export failed, from its exit status and its standard error."""
    if status < 0:
        hint = ", as happens when memory runs out" if status == _KILLED else ""
        return f"optimum-intel was ended by signal {-status}{hint}."
    # A traceback's last unindented lines are the exception.
    _, traced, traceback = log.rpartition("Traceback (most recent call last):\n")
    exception = re.search(r"^\S.*", traceback, re.MULTILINE | re.DOTALL) if traced else None
    if exception is None:
        return f"optimum-intel wrote no graph, and its exit status was {status}."
    text = " ".join(exception[0].split())
    for pattern, meaning in _CAUSES.items():
        if found := re.search(pattern, text):
            return found.expand(meaning)
    return f"optimum-intel failed with {textwrap.shorten(text, 400)}"
