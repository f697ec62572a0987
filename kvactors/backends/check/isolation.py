"""Running a backend's first compile and inferences in a child process, in case its driver crashes."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import openvino as ov

from kvactors.backends.runner import Fault, gist
from kvactors.backends.stock import StockCandidate
from kvactors.errors import KvActorsError
from kvactors.models.files import GRAPH
from kvactors.models.ir import read_ir

T = TypeVar("T")
_STOPPED = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP")
"""Signals that come from the user or from a lack of memory, and say nothing about the device."""
_CONTROL_C_EXIT = 0xC000013A
_TIME_LIMIT_FACTOR = 15
"""The child's time limit, as a multiple of `watchdog`. An NPU compiles a large model for many minutes."""
_CHILD = f"import {__name__} as module; module.serve()"


class Crashed(Exception):
    """The child died or hung in native code."""


def in_child(function: Callable[[StockCandidate], T], candidate: StockCandidate) -> T:
    """Calls the importable `function` in a child. What it raises comes back as a KvActorsError or a Fault."""
    with tempfile.TemporaryDirectory(prefix="kvactors-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, _picklable(candidate, folder))))
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-c", _CHILD, name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(at).absolute()) for at in sys.path)},
                check=False,
                timeout=_TIME_LIMIT_FACTOR * candidate.settings.watchdog,
            )
        except subprocess.TimeoutExpired as late:
            raise Crashed(f"it hung the process that checked it for {late.timeout:.0f} s") from None
        if (folder / "answer").exists():
            answer: T | Exception = pickle.loads((folder / "answer").read_bytes())
            if isinstance(answer, Exception):
                raise answer
            return answer
        began = (folder / "began").exists()
    code, said = child.returncode, child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    cause = next((each.name for each in signal.Signals if each == -code), f"exit status {code}")
    detail = f"{cause}: {said:.200}" if said else cause
    if not began or cause in _STOPPED or code == _CONTROL_C_EXIT:
        raise Fault(f"the process that was to check it ended early ({detail})")
    raise Crashed(f"it crashed the process that checked it ({detail})")


def serve() -> None:
    """Runs in the child: makes the call that `in_child` left in a folder, and writes the answer there."""
    folder = Path(sys.argv[1])
    function, candidate = pickle.loads((folder / "call").read_bytes())
    (folder / "began").touch()
    try:
        answer = function(candidate)
    except Exception as error:
        answer = error if isinstance(error, KvActorsError) else Fault(gist(error))
    (folder / "answer").write_bytes(pickle.dumps(answer))
    os._exit(0)  # A hung inference would keep the interpreter from ending.


def portable(value: Any) -> Any:
    """A property's value as plain data that OpenVINO reads alike."""
    if isinstance(value, Mapping):
        return {str(key): portable(each) for key, each in value.items()}
    if isinstance(value, ov.Type):
        return value.get_type_name()
    if isinstance(value, str | int | float | os.PathLike):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    return getattr(value, "name", None) or str(value)


def _picklable(candidate: StockCandidate, folder: Path) -> StockCandidate:
    """Returns a copy of `candidate` whose graphs are read from files. `folder` takes those that have none."""

    def saved(read_graph: Callable[[], ov.Model], file: str) -> Callable[[], ov.Model]:
        ov.save_model(read_graph(), folder / file, compress_to_fp16=False)
        return partial(read_ir, folder, file)

    model, encoder = candidate.model, candidate.model.encoder
    if model.built:
        read_graph = model.read_graph
        read_graph()  # The first call converts the model, which the user should see happen.
    else:
        read_graph = partial(read_ir, model.folder) if model.folder else saved(model.read_graph, GRAPH)
    model = replace(
        model,
        read_graph=read_graph,
        encoder=encoder and replace(encoder, read_graph=saved(encoder.read_graph, "encoder.xml")),
        tokenizer=None,
    )
    return replace(
        candidate, model=model, plan=replace(candidate.plan, properties=portable(candidate.plan.properties))
    )
