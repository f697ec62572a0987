"""Everything a run records. The table and the chart are drawn from this alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec


class Measurement(msgspec.Struct, omit_defaults=True):
    values: list[float]
    """One for each lap."""
    replies: list[str] = []
    repetition: float | None = None
    """Of the most repetitive reply: see `text.repetition`."""


class Process(msgspec.Struct):
    """What one measured process reports."""

    runtime: str
    model: str
    speculate: bool
    room: int
    round: int
    startup: float
    """Seconds from before the runtime's import to its first token, with the model already converted."""
    peak_bytes: int
    settings: dict[str, Any]
    measurements: dict[str, Measurement]
    other_load: float = 0.0
    """The mean number of CPUs that other processes, or the hypervisor, took meanwhile."""


class Accuracy(msgspec.Struct):
    """The KL divergence from f32 of a runtime's next-token distributions, in nats."""

    positions: int
    mean: float
    error: float
    """The standard error of the mean."""
    percentile_99: float
    same_top: float
    """The share of positions at which both favour the same token."""


class Results(msgspec.Struct):
    machine: str
    threads: int
    prompts: str | None = None
    """Where the chat workload's questions come from, if it ran."""
    bandwidth: dict[str, list[float]] = {}
    """By model, the bytes that `threads` threads read in a second, before each round that has solo."""
    weight_bytes: dict[str, dict[str, int]] = {}
    """By model and runtime, as is `accuracy`."""
    accuracy: dict[str, dict[str, Accuracy]] = {}
    processes: list[Process] = []
    failures: list[str] = []

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)


def merge(parts: Sequence[Results]) -> Results:
    """One run from its slices. Where two have the same round of the same thing, the later one counts."""
    if len({(part.machine, part.threads) for part in parts}) > 1:
        raise ValueError("These results come from different machines or thread counts.")
    whole = Results(parts[0].machine, parts[0].threads)
    for part in parts:
        whole.prompts = part.prompts or whole.prompts
        for model, rates in part.bandwidth.items():
            whole.bandwidth.setdefault(model, []).extend(rates)
        whole.failures += part.failures
        for model, sizes in part.weight_bytes.items():
            whole.weight_bytes.setdefault(model, {}).update(sizes)
            whole.accuracy.setdefault(model, {}).update(part.accuracy[model])
        again = {(_series(p), name) for p in part.processes for name in p.measurements}
        earlier, whole.processes = whole.processes, []
        for process in earlier:
            kept = {
                name: m for name, m in process.measurements.items() if (_series(process), name) not in again
            }
            if kept:
                whole.processes.append(msgspec.structs.replace(process, measurements=kept))
        whole.processes += part.processes
    return whole


def _series(process: Process) -> tuple[str, str, bool, int]:
    return process.model, process.runtime, process.speculate, process.round
