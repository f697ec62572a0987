"""A runtime as the dashboard shows it: its devices over time, and recent failures."""

from collections import defaultdict
from typing import Any

from kvactors.api.runtime import RuntimeBase
from kvactors.events import DeviceChanged, DeviceStats, Event, MessageFailed

SAMPLE_SECONDS = 0.25
SAMPLES = 240
_QUIET_SAMPLES = 4
_FAILURES = 5


class DashboardModel:
    def __init__(self, runtime: RuntimeBase) -> None:
        self._runtime = runtime
        self._clock = self._quiet = self._event = 0
        self._last: list[tuple[int, float]] = []
        # Samples are keyed by number, so that moving the window adds one key and drops one.
        self._history: dict[str, dict[str, tuple[int, float]]] = defaultdict(dict)
        self._failures: list[str] = []

    def take(self) -> dict[str, Any]:
        runtime = self._runtime
        closed, stats = runtime.closed, runtime.stats(actors=False)
        self._sample(stats.devices)
        for event in runtime.events(after=self._event):
            self._event = event.id
            if (text := _failure(event)) is not None:
                self._failures = [*self._failures, text][-_FAILURES:]
        return {
            "model": runtime.model,
            "closed": closed,
            "limit": runtime.max_context,
            "sampleSeconds": SAMPLE_SECONDS,
            "devices": [self._lane(device, closed) for device in stats.devices],
            "failures": self._failures,
        }

    def _sample(self, devices: list[DeviceStats]) -> None:
        """Takes a sample unless nothing happens: an idle dashboard sends nothing and keeps its charts."""
        samples = [(device.kv.device, device.tokens_per_second) for device in devices]
        idle = samples == self._last and not any(device.running for device in devices)
        self._quiet, self._last = self._quiet + 1 if idle else 0, samples
        if self._quiet < _QUIET_SAMPLES:
            self._clock += 1
            for device, sample in zip(devices, samples, strict=True):
                history = self._history[device.name]
                history[str(self._clock)] = sample
                history.pop(str(self._clock - SAMPLES), None)

    def _lane(self, device: DeviceStats, closed: bool) -> dict[str, Any]:
        live = {
            "held": device.kv.device,
            "cached": device.kv.cached,
            "parked": device.kv.host + device.kv.disk,
            "running": device.running,
            "queued": device.queued,
            "rate": device.tokens_per_second,
            "ttft": device.ttft,
        }
        return {
            "name": device.name,
            "engine": device.engine,
            "state": "closed" if closed else device.state,
            "budget": device.kv_budget,
            "now": None if closed else live,
            "generated": device.generated_tokens,
            "reused": device.cached_tokens,
            "history": dict(self._history[device.name]),
        }


def _failure(event: Event) -> str | None:
    if isinstance(event, MessageFailed):
        return f"{event.actor}: {event.message} failed. {event.error}"
    return f"{event.device} {event.change}: {event.reason}" if isinstance(event, DeviceChanged) else None
