"""Samples a runtime's devices and this machine's memory while a simulation runs, and makes its report."""

import contextlib
import itertools
import time
from collections.abc import Callable
from datetime import datetime

import anyio
import psutil

from kvactors.api.runtime import Runtime
from kvactors.sim.load import Habits, Load
from kvactors.sim.machine import describe_machine
from kvactors.sim.metrics import Metrics
from kvactors.sim.report import DeviceUse, Percentiles, Report, Sample

Watcher = Callable[[Load, Sample], object]
SAMPLE_SECONDS = 0.25
MAX_SAMPLES = 400
"""A timeline with more samples than this is thinned. Peaks are still taken from every sample."""
_COUNTERS = ("busy_seconds", "computed_tokens", "generated_tokens", "restarts")


class Monitor:
    def __init__(self, runtime: Runtime, load: Load, metrics: Metrics, on_sample: Watcher | None) -> None:
        self._runtime, self._load, self._metrics, self._on_sample = runtime, load, metrics, on_sample
        self._last = runtime.stats(actors=False).devices
        self._uses = [DeviceUse(name=d.name, engine=d.engine, kv_budget=d.kv_budget) for d in self._last]
        self._timeline: list[Sample] = []
        self._start_memory = self._peak_memory = _memory()
        self._started, self._start = datetime.now().astimezone(), time.perf_counter()

    async def watch(self) -> None:
        stride = 1
        for number in itertools.count():
            sample = self._sample()
            if number % stride == 0:
                self._timeline.append(sample)
            if len(self._timeline) == MAX_SAMPLES:
                self._timeline, stride = self._timeline[::2], 2 * stride
            await anyio.sleep(SAMPLE_SECONDS)

    def report(self) -> Report:
        metrics, usage, last = self._metrics, self._metrics.usage, self._sample()
        return Report(
            model=self._runtime.model,
            load=self._load,
            duration=last.time,
            users_finished=metrics.done - metrics.failed,
            peak_users=metrics.peak_active,
            requests=last.requests,
            errors=dict(metrics.errors),
            actions={habit: metrics.actions[habit] for habit in Habits.__struct_fields__},
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            generated_tokens=usage.completion_tokens,
            ttft=Percentiles.of(metrics.ttfts),
            itl=Percentiles.of(metrics.gaps),
            tokens_per_second=usage.completion_tokens / last.time,
            requests_per_second=metrics.replies / last.time,
            goodput=metrics.good / last.time,
            good_share=metrics.good / last.requests,
            cache_hit_rate=usage.cached_tokens / max(1, usage.prompt_tokens),
            start_memory=self._start_memory,
            peak_memory=self._peak_memory,
            devices=self._uses,
            timeline=[*self._timeline, last],
            started=self._started,
            machine=describe_machine(use.name for use in self._uses),
        )

    def _sample(self) -> Sample:
        metrics, devices = self._metrics, self._runtime.stats(actors=False).devices
        for use, before, now in zip(self._uses, self._last, devices, strict=True):
            for name in _COUNTERS:
                # A worker that was restarted counts from zero again.
                setattr(use, name, getattr(use, name) + max(0, getattr(now, name) - getattr(before, name)))
            use.peak_kv_device = max(use.peak_kv_device, now.kv.device)
            use.peak_kv_host = max(use.peak_kv_host, now.kv.host)
            use.peak_kv_disk = max(use.peak_kv_disk, now.kv.disk)
        self._last = devices
        sample = Sample(
            time=time.perf_counter() - self._start,
            users_active=metrics.active,
            users_done=metrics.done,
            requests=metrics.replies + metrics.failed,
            failed=metrics.failed,
            tokens=metrics.tokens,
            running=sum(device.running for device in devices),
            queued=sum(device.queued for device in devices),
            kv_device=sum(device.kv.device for device in devices),
            kv_host=sum(device.kv.host for device in devices),
            kv_disk=sum(device.kv.disk for device in devices),
            memory=_memory(),
        )
        self._peak_memory = max(self._peak_memory, sample.memory)
        if self._on_sample is not None:
            self._on_sample(self._load, sample)
        return sample


def _memory() -> int:
    me, total = psutil.Process(), 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # A child process has just ended.
            total += process.memory_info().rss
    return total
