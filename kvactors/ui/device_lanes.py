"""A runtime's devices as the dashboard shows them: their figures now, and their last minute of activity."""

from collections import defaultdict
from typing import Any

import msgspec

from kvactors.events import DeviceStats
from kvactors.ui.live import SURVEY_SECONDS

SAMPLES = 240
_QUIET_SAMPLES = 4


class DeviceLanes:
    def __init__(self) -> None:
        self._clock = self._quiet = 0
        self._last: dict[str, tuple[int, float]] = {}
        # Samples are keyed by number, so that moving the window adds one key and drops one.
        self._history: dict[str, dict[str, tuple[int, float]]] = defaultdict(dict)

    def sample(self, devices: list[DeviceStats], closed: bool) -> list[dict[str, Any]]:
        """The history stands still while nothing happens, so an idle dashboard sends nothing."""
        samples = {device.name: (device.kv.device, device.tokens_per_second) for device in devices}
        idle = samples == self._last and not any(device.running for device in devices)
        self._quiet, self._last = self._quiet + 1 if idle else 0, samples
        if self._quiet < _QUIET_SAMPLES:
            self._clock += 1
            for name, sample in samples.items():
                self._history[name][str(self._clock)] = sample
                self._history[name].pop(str(self._clock - SAMPLES), None)
        return [self._lane(device, closed) for device in devices]

    def _lane(self, device: DeviceStats, closed: bool) -> dict[str, Any]:
        return {
            **msgspec.to_builtins(device),
            "state": "closed" if closed else device.state,
            "history": dict(self._history[device.name]),
            "sampleSeconds": SURVEY_SECONDS,
        }
