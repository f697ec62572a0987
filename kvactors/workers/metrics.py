"""A worker's recent rates."""

import time
from collections import deque

WINDOW = 2.0


class Meter:
    def __init__(self) -> None:
        self.ttft: float | None = None
        self._generated: deque[tuple[float, int]] = deque([(0.0, 0)], maxlen=64)

    def note_ttft(self, seconds: float) -> None:
        self.ttft = seconds if self.ttft is None else 0.8 * self.ttft + 0.2 * seconds

    def note_total(self, generated: int) -> None:
        """Keeps ten samples a second, however quick the steps are."""
        now = time.monotonic()
        if now - self._generated[-1][0] >= 0.1:
            self._generated.append((now, generated))

    def tokens_per_second(self) -> float:
        samples, start = self._generated.copy(), time.monotonic() - WINDOW
        before = max((total for at, total in samples if at <= start), default=samples[0][1])
        return (samples[-1][1] - before) / WINDOW
