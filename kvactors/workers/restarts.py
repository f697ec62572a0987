"""Whom to blame for a fault: the device, or a request."""

import time
from collections import deque
from collections.abc import Collection

from kvactors.engine.sequence import Sequence

WINDOW = 60.0
"""The restart budget counts faults in this many seconds."""
MAX_STRIKES = 4


class RestartBudget:
    """Jobs that were present at a fault run alone afterwards. If one then faults again on an engine
    that has just passed its warm-up, that counts against the job and not against the device."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._faults: deque[float] = deque()

    @property
    def spent(self) -> bool:
        return len(self._faults) > self._allowed

    def blame(self, present: Collection[Sequence]) -> Sequence | None:
        """Notes a fault. Returns the job that has been shown to cause it, if any."""
        now = time.monotonic()
        while self._faults and self._faults[0] < now - WINDOW:
            self._faults.popleft()
        for job in present:
            job.strikes += 1
        alone = next(iter(present)) if len(present) == 1 else None
        if alone is None or alone.strikes == 1:
            self._faults.append(now)
        elif alone.strikes >= MAX_STRIKES:
            if self._faults:
                self._faults.pop()  # Its first fault was not the device's either.
            return alone
        return None
