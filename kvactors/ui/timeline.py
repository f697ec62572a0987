"""A conversation's KV length over time."""

MAX_POINTS = 600
MAX_PAUSE = 0.5
"""A longer wait counts as this many seconds, or a coffee break would flatten the chart."""
Point = tuple[float, int, int]
"""Seconds of activity, the KV length, and how many tokens a rewind dropped to get there."""


class Timeline:
    def __init__(self, length: int, now: float) -> None:
        self.points: list[Point] = [(0.0, length, 0)]
        self._noted = now

    def note(self, length: int, now: float, dropped: int = 0) -> None:
        seconds, last, _ = self.points[-1]
        if length == last and not dropped:
            return
        pause, self._noted = now - self._noted, now
        seconds = round(seconds + min(pause, MAX_PAUSE), 3)
        level = [(seconds, last, 0)] if dropped or pause > MAX_PAUSE else []
        points = [*self.points, *level, (seconds, length, dropped)]
        self.points = _thinned(points) if len(points) > MAX_POINTS else points


def _thinned(points: list[Point]) -> list[Point]:
    """Keeps every other point, and both corners of each rewind. If that is too many, the oldest go."""
    last = len(points) - 1
    kept = [p for i, p in enumerate(points) if i % 2 == 0 or i == last or p[2] or points[i + 1][2]]
    return kept[-MAX_POINTS * 3 // 4 :]
