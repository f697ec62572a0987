"""Telling a thread that hangs from a process that was suspended."""

import math
import time

MAX_GAP = 0.5
"""A longer gap between two looks counts as this long: the watcher was not running, so maybe nothing was."""


class Watchdog:
    """The watched thread calls `allow` before each piece of work, and another keeps calling `expired`."""

    def __init__(self) -> None:
        self._looked = time.monotonic()
        self.allow(math.inf)

    def allow(self, seconds: float) -> None:
        # A new list each time, so that the watcher's subtraction cannot undo this reset.
        self.limit, self._left = seconds, [seconds]

    def expired(self) -> bool:
        now, left = time.monotonic(), self._left
        left[0] -= min(now - self._looked, MAX_GAP)
        self._looked = now
        return left[0] < 0
