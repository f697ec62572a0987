"""What the users of one run have experienced so far, timed by their own clocks."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from kvactors.errors import KvActorsError
from kvactors.replies import Usage
from kvactors.sim.load import Goal


class Metrics:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self.active = self.peak_active = self.done = 0
        self.replies = self.good = self.tokens = 0
        self.usage = Usage(0, 0, 0)
        self.actions: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.ttfts, self.gaps = array("f"), array("f")
        self._examples: dict[type, str] = {}

    @property
    def failed(self) -> int:
        return self.errors.total()

    def arrive(self) -> None:
        self.active += 1
        self.peak_active = max(self.peak_active, self.active)

    def leave(self) -> None:
        self.active -= 1
        self.done += 1

    def reply(self, sent: float, arrivals: Sequence[tuple[float, int]], usage: Usage) -> None:
        """`arrivals` are each delta's time and number of tokens. A delta's tokens share the wait for it."""
        self.replies += 1
        self.usage += usage
        if not arrivals:
            return
        ttft = arrivals[0][0] - sent
        gaps = [(now - then) / count for (then, _), (now, count) in pairwise(arrivals) for _ in range(count)]
        self.ttfts.append(ttft)
        self.gaps.extend(gaps)
        self.good += ttft <= self._goal.ttft and sum(gaps) <= self._goal.itl * len(gaps)

    def fail(self, error: KvActorsError) -> None:
        self.errors[self._examples.setdefault(type(error), f"{type(error).__name__}: {error}")] += 1
