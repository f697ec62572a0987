"""Runs the measured processes, one at a time, in interleaved rounds."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import TypeVar

import msgspec
import psutil

from . import accuracy, worker
from .bandwidth import read_bandwidth
from .convert import convert
from .models import ModelFiles, download
from .results import Accuracy, Process, Results
from .runtimes import RUNTIMES
from .workloads import ROOM, WORKLOADS, Workload

SPECULATORS = ("kvactors", "genai")
"""llama.cpp's speculation lives in its server and examples, not in the C API."""

ROOT = Path(__file__).parents[2]
TIMEOUT = 1800
"""Seconds after which a measured process counts as hung."""

Report = TypeVar("Report")


@dataclass(frozen=True)
class Plan:
    workloads: list[Workload]
    accuracy: bool
    """Whether to measure ours. A peer's is measured once, as the check on its conversion, and cached."""
    runtimes: list[str]
    models: list[str]
    rounds: range
    laps: int
    threads: int
    questions: list[list[str]]
    prompts: str | None

    def selected(self, model: str, runtime: str) -> list[Workload]:
        return [w for w in self.workloads if model in w.models and runtime in w.runtimes]

    def entrants(self, model: str) -> list[str]:
        return [runtime for runtime in self.runtimes if self.accuracy or self.selected(model, runtime)]


@dataclass
class _Share:
    """The part of a runtime's workloads that one process runs."""

    room: int
    speculate: bool
    workloads: list[str] = field(default_factory=list)
    prepare: list[str] = field(default_factory=list)


def run(plan: Plan, path: Path) -> Results:
    """Writes the results to `path` after every process, so that an interrupted run keeps what it has."""
    # OpenVINO and NNCF send usage statistics from a background thread unless they believe they are in CI.
    os.environ.update(CI="true", NNCF_CI="1")
    results = Results(_machine(), plan.threads, plan.prompts)
    for model in filter(plan.entrants, plan.models):
        files = download(model)
        results.weight_bytes[model], results.accuracy[model] = {}, {}
        with TemporaryDirectory() as scratch:
            for runtime in plan.entrants(model):
                _prepare(plan, model, files, runtime, results)
                results.write(path)
            for round_ in plan.rounds:
                if WORKLOADS["solo"] in plan.workloads:
                    results.bandwidth.append(read_bandwidth(plan.threads))
                for job in _jobs(plan, model, files, round_, Path(scratch)):
                    _time(job, results)
                    results.write(path)
    return results


def _prepare(plan: Plan, model: str, files: ModelFiles, name: str, results: Results) -> None:
    """Converts the model, measures its accuracy, and warms every cache that a start-up reads."""
    runtime, started = RUNTIMES[name], perf_counter()
    print(f"{model}, {name}: preparing", end="", file=sys.stderr, flush=True)
    weights = convert(files, runtime)
    results.weight_bytes[model][name] = weights.stat().st_size

    job = accuracy.Job(name, str(files.checkpoint), plan.threads)
    if not runtime.ours:
        if not (cached := files.accuracy(name)).exists():
            cached.write_bytes(msgspec.json.encode(_spawn(job, Accuracy)))
        results.accuracy[model][name] = msgspec.json.decode(cached.read_bytes(), type=Accuracy)
        with weights.open("rb") as file:
            while plan.selected(model, name) and file.read(2**20):  # Into the page cache.
                pass
    elif plan.accuracy:
        results.accuracy[model][name] = _spawn(job, Accuracy)
    else:
        # A first start, such as the one above, builds the kernels and packs the weights.
        _spawn(worker.Job(name, model, str(files.checkpoint), plan.threads, ROOM[model]), Process)

    if (found := results.accuracy[model].get(name)) and found.mean > runtime.max_divergence:
        results.failures.append(f"{model}, {name}: KL {found.mean:.4f} is above {runtime.max_divergence}")
    print(f" ({perf_counter() - started:.0f} s){f': KL {found.mean:.4f}' if found else ''}", file=sys.stderr)


def _time(job: worker.Job, results: Results) -> None:
    label = f"round {job.round}, {job.model}, {job.runtime}{' speculating' * job.speculate}"
    started, before = perf_counter(), _others_cpu_seconds()
    try:
        process = _spawn(job, Process, TIMEOUT)
    except subprocess.SubprocessError as error:
        # The other runtimes' figures are still worth having.
        status = getattr(error, "returncode", "none (timed out)")
        results.failures.append(f"{label}: {', '.join(job.workloads)}: exit status {status}")
        print(f"{label}: FAILED", file=sys.stderr)
    else:
        seconds = perf_counter() - started
        process.other_load = (_others_cpu_seconds() - before) / seconds
        results.processes.append(process)
        figures = ", ".join(f"{name} {median(m.values):.4g}" for name, m in process.measurements.items())
        print(f"{label} ({seconds:.0f} s, other load {process.other_load:.2f}): {figures}", file=sys.stderr)


def _others_cpu_seconds() -> float:
    """The machine's busy time so far, less that of the finished processes that this one started."""
    machine, own = psutil.cpu_times()._asdict(), os.times()
    busy = sum(machine.get(kind, 0) for kind in ("user", "nice", "system", "steal"))
    return busy - own.children_user - own.children_system


def _jobs(plan: Plan, model: str, files: ModelFiles, round_: int, scratch: Path) -> Iterator[worker.Job]:
    runtimes = [runtime for runtime in plan.runtimes if plan.selected(model, runtime)]
    # Each round starts with another runtime, so that a drifting machine favours none.
    turn = (round_ - 1) % max(len(runtimes), 1)
    for runtime in runtimes[turn:] + runtimes[:turn]:
        for share in _shares(plan.selected(model, runtime), runtime, ROOM[model]):
            yield worker.Job(
                runtime=runtime,
                model=model,
                checkpoint=str(files.checkpoint),
                threads=plan.threads,
                round=round_,
                laps=plan.laps,
                saved=str(scratch / f"{runtime}-{round_}.saved"),
                questions=plan.questions,
                **vars(share),
            )


def _shares(workloads: list[Workload], runtime: str, room: int) -> list[_Share]:
    """Workloads share a process unless they need another KV room, speculation, or a fresh process."""
    main, speculating, apart = _Share(room, False), _Share(room, True), []
    for workload in workloads:
        if workload.before:
            main.prepare.append(workload.name)
        if workload.before or workload.room:
            apart.append(_Share(workload.room or room, False, [workload.name]))
        else:
            main.workloads.append(workload.name)
        if workload.speculative and runtime in SPECULATORS:
            speculating.workloads.append(workload.name)
    return [share for share in (main, speculating, *apart) if share.workloads or share.prepare]


def _spawn(job: worker.Job | accuracy.Job, report: type[Report], timeout: float | None = None) -> Report:
    """Runs the job's module as a process. It reports through a file, because runtimes write to stdout."""
    with TemporaryDirectory() as scratch:
        output = Path(scratch) / "report.json"
        command = [sys.executable, "-m", type(job).__module__, output]
        stdin = msgspec.json.encode(job)
        subprocess.run(command, input=stdin, stdout=sys.stderr, cwd=ROOT, timeout=timeout, check=True)
        return msgspec.json.decode(output.read_bytes(), type=report)


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    wanted = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile")
    features = [flag for flag in wanted if flag in cpu.get("flags", "").split()] or [platform.machine()]
    return (
        f"{cpu.get('model name') or platform.processor()} ({', '.join(features)}), "
        f"{psutil.cpu_count()} logical CPUs, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )
