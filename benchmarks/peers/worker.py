"""The measured process: loads one model in one runtime and runs some workloads on it."""

import resource
import sys
from pathlib import Path
from time import perf_counter

import msgspec

from . import drivers
from .drivers import Decoding, Setup
from .models import MODELS, ModelFiles
from .results import Measurement, Process
from .runtimes import RUNTIMES
from .stage import Stage
from .text import Text, repetition
from .workloads import WORKLOADS


class Job(msgspec.Struct, frozen=True):
    runtime: str
    model: str
    source: str
    threads: int
    room: int
    speculate: bool = False
    draft: str | None = None
    """The draft model's folder."""
    round: int = 1
    laps: int = 1
    saved: str = ""
    questions: list[list[str]] = []
    workloads: list[str] = []
    prepare: list[str] = []
    """Workloads whose `before` step runs here."""


def work(job: Job) -> Process:
    files, runtime = ModelFiles(Path(job.source)), RUNTIMES[job.runtime]
    text = Text(files.source, seed=job.round)
    text.use_part(len(WORKLOADS), len(WORKLOADS) + 1)
    opening = text.passage(8)

    started = perf_counter()
    draft = ModelFiles(Path(job.draft)) if job.draft else None
    driver = drivers.module(runtime).start(Setup(runtime, files, job.threads, job.room, job.speculate, draft))
    try:
        stage = Stage(driver, text, Path(job.saved), job.questions, MODELS[job.model].rewinds)
        stage.prefill([(driver.open(), opening)])
        startup = perf_counter() - started
        if job.workloads:
            _warm_up(stage)

        measurements = {}
        for index, (name, workload) in enumerate(WORKLOADS.items()):
            # Runtimes skip different workloads, and must still get the same ids in those that they share.
            text.use_part(index, len(WORKLOADS) + 1)
            if name in job.workloads:
                outcomes = [workload.run(stage) for _ in range(job.laps if workload.laps else 1)]
                replies = [reply for outcome in outcomes for reply in outcome.replies]
                measurements[name] = Measurement(
                    [outcome.value for outcome in outcomes],
                    replies=[text.decode(reply) for reply in replies],
                    repetition=max(map(repetition, replies), default=None),
                )
            if name in job.prepare and workload.before:
                workload.before(stage)
        return Process(
            runtime=job.runtime,
            model=job.model,
            speculate=job.speculate,
            room=job.room,
            round=job.round,
            startup=startup,
            peak_bytes=_peak_bytes(),
            settings=driver.settings(),
            measurements=measurements,
        )
    finally:
        driver.close()


def _warm_up(stage: Stage) -> None:
    """The first steps of a process build kernels and fault the weights in."""
    for width in (3, 1):
        stage.clear(width)
        stage.generate([(stage.driver.open(), stage.text.passage(16)) for _ in range(width)], Decoding(4))


def _peak_bytes() -> int:
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes.
    # Linux's ru_maxrss starts at the parent's size; VmHWM does not.
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    process = work(msgspec.json.decode(sys.stdin.buffer.read(), type=Job))
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(process))
