"""Runs the measured processes, one at a time, in interleaved rounds."""

import compileall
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
from .models import MODELS, ModelFiles, download
from .results import Accuracy, Process, Results
from .runtimes import RUNTIMES
from .targets import COMPARISONS, MAX_DIVERGENCE
from .workloads import WORKLOADS, Workload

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
        listed = _listed(model, runtime)
        return [w for w in self.workloads if w.name in listed and runtime not in w.without]

    def entrants(self, model: str) -> list[str]:
        scored = self.accuracy and MODELS[model].scored
        return [
            name for name in self.runtimes if (scored and _listed(model, name)) or self.selected(model, name)
        ]


def _listed(model: str, runtime: str) -> set[str]:
    """The workloads on which some comparison needs that runtime."""
    return {name for each in COMPARISONS if runtime in each.runtimes for name in each.targets.get(model, ())}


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
    compileall.compile_dir(ROOT / "kvactors", quiet=1)  # As pip has done for the peers.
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
                    size = min(results.weight_bytes[model].values())
                    results.bandwidth.setdefault(model, []).append(read_bandwidth(plan.threads, size))
                for job in _jobs(plan, model, files, round_, Path(scratch)):
                    _time(job, results)
                    results.write(path)
    return results


def _prepare(plan: Plan, model: str, files: ModelFiles, name: str, results: Results) -> None:
    """Converts the model, measures its accuracy, and warms every cache that a start-up reads."""
    runtime, started = RUNTIMES[name], perf_counter()
    print(f"{model}, {name}: preparing", end="", file=sys.stderr, flush=True)
    results.weight_bytes[model][name] = convert(files, runtime)
    if (draft := _draft(model)) and any(each.speculative for each in plan.selected(model, name)):
        convert(draft, runtime)

    if MODELS[model].scored and (plan.accuracy or not runtime.ours):
        if runtime.ours or not files.accuracy(name).exists():
            job = accuracy.Job(name, str(files.source), plan.threads)
            files.accuracy(name).write_bytes(msgspec.json.encode(_spawn(job, Accuracy)))
        results.accuracy[model][name] = msgspec.json.decode(files.accuracy(name).read_bytes(), type=Accuracy)
    if plan.selected(model, name):  # A start reads the weights into the page cache, and packs ours.
        _spawn(worker.Job(name, model, str(files.source), plan.threads, MODELS[model].room), Process)

    limit = MAX_DIVERGENCE.get((name, model), runtime.max_divergence)
    if (found := results.accuracy[model].get(name)) and found.mean > limit:
        results.failures.append(f"{model}, {name}: KL {found.mean:.4f} is above {limit}")
    print(f" ({perf_counter() - started:.0f} s){f': KL {found.mean:.4f}' if found else ''}", file=sys.stderr)


def _draft(model: str) -> ModelFiles | None:
    return download(name) if (name := MODELS[model].draft) else None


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
    draft = _draft(model)
    # Each round starts with another runtime, so that a drifting machine favours none.
    turn = (round_ - 1) % max(len(runtimes), 1)
    for runtime in runtimes[turn:] + runtimes[:turn]:
        # llama.cpp looks tokens up only in its server and examples, not in the C API.
        speculates = draft is not None or RUNTIMES[runtime].driver != "llama"
        for share in _shares(plan.selected(model, runtime), MODELS[model].room, speculates):
            yield worker.Job(
                runtime=runtime,
                model=model,
                source=str(files.source),
                threads=plan.threads,
                draft=str(draft.source) if draft and share.speculate else None,
                round=round_,
                laps=plan.laps,
                saved=str(scratch / f"{runtime}-{round_}.saved"),
                questions=plan.questions,
                **vars(share),
            )


def _shares(workloads: list[Workload], room: int, speculates: bool) -> list[_Share]:
    """Workloads share a process unless they need another KV room, speculation, or a fresh process."""
    main, speculating, apart = _Share(room, False), _Share(room, True), []
    for workload in workloads:
        if workload.before:
            main.prepare.append(workload.name)
        if workload.before or workload.room:
            apart.append(_Share(workload.room or room, False, [workload.name]))
        else:
            main.workloads.append(workload.name)
        if workload.speculative and speculates:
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
