"""Whether cost follows the work: `python -m benchmarks.growth [NAME ...]`. Run it on a quiet machine.

Each workload runs at a usual size and at ten times that size. The figure is the process's CPU time for
one item, less that of the inferences, on a tiny model that leaves the runtime's own cost in view.
"""

import asyncio
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import kvactors as kv
from tests.tiny import write_tiny_model

SETTINGS: dict[str, Any] = {"devices": ["CPU"], "threads": 1, "kv_budget": "256MiB", "speculate": False}


def cpu_outside_inference(rt: kv.BlockingRuntime, work: Callable[[], object]) -> float:
    def spent() -> float:
        """Inferences run in OpenVINO's threads, which Python does not list."""
        ours = {thread.native_id for thread in threading.enumerate()}
        others = (thread for thread in psutil.Process().threads() if thread.id not in ours)
        return time.process_time() - sum(thread.user_time + thread.system_time for thread in others)

    rt.spawn().generate("Warm up.", max_tokens=2)
    before = spent()
    work()
    return spent() - before


def turns(model: Path, count: int) -> float:
    """Turns of one conversation"""
    with kv.start(model, **SETTINGS) as rt:
        chat = rt.spawn("Be brief.", max_tokens=2, ignore_eos=True)
        return cpu_outside_inference(rt, lambda: [chat.generate("Hello") for _ in range(count)])


def callers(model: Path, count: int) -> float:
    """Calls of `complete` at once"""

    async def crowd(rt: kv.Runtime) -> None:
        asks = ([{"role": "user", "content": f"Hello {number}"}] for number in range(count))
        await asyncio.gather(*(rt.complete(ask, max_tokens=4, ignore_eos=True) for ask in asks))

    with kv.start(model, **SETTINGS) as rt:
        return cpu_outside_inference(rt, lambda: asyncio.run(crowd(rt.aio)))


def queued(model: Path, count: int) -> float:
    """Replies queued on one device while another is idle"""
    with kv.start(model, **SETTINGS | {"devices": ["CPU", "CPU"], "threads": 2, "max_batch": 4}) as rt:
        chats = [rt.spawn(device="CPU", max_tokens=4, ignore_eos=True) for _ in range(count)]
        return cpu_outside_inference(rt, lambda: [p.result() for p in [c.submit("Hello") for c in chats]])


def waiters(model: Path, count: int) -> float:
    """Threads that each await a streamed request of the executor"""

    def read(request_id: int) -> None:
        while not any(r.result is None or r.result.is_final for r in executor.await_responses(request_id)):
            pass

    requests = [kv.Request([3 + number % 200], 16, True, ignore_eos=True) for number in range(count)]
    with kv.Executor(model, kv.ExecutorConfig(**SETTINGS)) as executor, ThreadPoolExecutor(count) as pool:
        return cpu_outside_inference(
            executor.runtime, lambda: list(pool.map(read, executor.enqueue_requests(requests)))
        )


WORKLOADS = {
    f.__name__: (f, usual) for f, usual in [(turns, 100), (callers, 300), (queued, 200), (waiters, 32)]
}

if __name__ == "__main__":
    print("| Workload | Sizes | CPU for each, outside inference | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny_model(folder, max_position_embeddings=32768)
        for name in sys.argv[1:] or WORKLOADS:
            workload, usual = WORKLOADS[name]
            small = statistics.median(workload(tiny, usual) for _ in range(3)) / usual * 1000
            large = workload(tiny, 10 * usual) / (10 * usual) * 1000
            figures = f"{usual:,} and {10 * usual:,} | {small:.2f} and {large:.2f} ms | {large / small:.2f}"
            print(f"| {workload.__doc__} | {figures} |", flush=True)
