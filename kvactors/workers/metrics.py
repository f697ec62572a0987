"""A worker's recent rate of generation."""

import time
from collections import deque

WINDOW = 2.0


class Meter:
    def __init__(self) -> None:
        self._generated: deque[tuple[float, int]] = deque([(0.0, 0)], maxlen=64)

    def note_total(self, generated: int) -> None:
        """Keeps ten samples a second, however quick the steps are. The last has the latest total."""
        now, (began, _) = time.monotonic(), self._generated[-1]
        if now - began >= 0.1:
            self._generated.append((now, generated))
        else:
            self._generated[-1] = began, generated

    def tokens_per_second(self) -> float:
        samples, start = self._generated.copy(), time.monotonic() - WINDOW
        before = max((total for at, total in samples if at <= start), default=samples[0][1])
        return (samples[-1][1] - before) / WINDOW
