"""Watching a runtime's devices and this machine's memory while a simulation runs."""

import contextlib
import time
from datetime import datetime

import psutil

from kvactors.api.runtime import Runtime
from kvactors.sim.machine import describe_machine
from kvactors.sim.metrics import Metrics
from kvactors.sim.report import DeviceUse, Sample

MAX_SAMPLES = 400
"""A timeline with more samples than this is thinned. Peaks are still taken from every sample."""
_COUNTERS = ("busy_seconds", "computed_tokens", "generated_tokens", "restarts")


class Monitor:
    def __init__(self, runtime: Runtime, metrics: Metrics) -> None:
        self._runtime, self._metrics = runtime, metrics
        self._last = runtime.stats(actors=False).devices
        self.devices = [DeviceUse(name=d.name, engine=d.engine, kv_budget=d.kv_budget) for d in self._last]
        self.timeline: list[Sample] = []
        self.start_memory = self.peak_memory = _memory()
        self._taken, self._stride = 0, 1
        self.machine = describe_machine(device.name for device in self.devices)
        self.started = datetime.now().astimezone()
        self._start = time.perf_counter()

    def sample(self, *, final: bool = False) -> Sample:
        metrics, devices = self._metrics, self._runtime.stats(actors=False).devices
        for use, before, now in zip(self.devices, self._last, devices, strict=True):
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
        self.peak_memory = max(self.peak_memory, sample.memory)
        if len(self.timeline) == MAX_SAMPLES:
            self.timeline, self._stride = self.timeline[::2], self._stride * 2
        if final or self._taken % self._stride == 0:
            self.timeline.append(sample)
        self._taken += 1
        return sample


def _memory() -> int:
    me, total = psutil.Process(), 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # It has just ended.
            total += process.memory_info().rss
    return total
