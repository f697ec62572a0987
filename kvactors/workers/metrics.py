"""A worker's recent rate of generation."""

import time
from collections import deque

WINDOW = 2.0


class Meter:
    def __init__(self) -> None:
        self._generated: deque[tuple[float, int]] = deque([(0.0, 0)], maxlen=64)

    def note_total(self, generated: int) -> None:
        """Keeps ten samples a second, however quick the steps are."""
        now = time.monotonic()
        if now - self._generated[-1][0] >= 0.1:
            self._generated.append((now, generated))

    def tokens_per_second(self) -> float:
        samples, start = self._generated.copy(), time.monotonic() - WINDOW
        before = max((total for at, total in samples if at <= start), default=samples[0][1])
        return (samples[-1][1] - before) / WINDOW
