"""Which worker a job goes to: the one that would finish it first."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvactors.errors import ContextOverflow, DeviceFailed, InvalidRequest
from kvactors.workers.base import Assignment, Worker
from kvactors.workers.placement import Need, finish_time, occupancy

REBALANCE_BATCH = 32
"""How many jobs one rebalance looks at, so that its cost does not grow with the queue."""
Pin = Sequence[Worker]
"""The workers that a conversation is confined to: one, those of one Ray actor, or none for any."""


@dataclass
class Route:
    """Where a job in flight is, and where a rebalance wants it."""

    worker: Worker
    need: Need
    pin: Pin
    load: float
    redirect: Worker | None = None


class Router:
    """Any thread may read the router and call `choose`. The rest belongs to the supervisor's loop."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._places: dict[str, list[Worker]] = {}
        for worker in workers:  # "W1/CPU" also answers to "W1".
            self._places.setdefault(worker.label.partition("/")[0], []).append(worker)
        self._whole, self._part = ("cluster", "worker") if "/" in workers[0].label else ("runtime", "device")
        self._places |= {worker.label: [worker] for worker in workers}
        self._movable: OrderedDict[Assignment, Route] = OrderedDict()

    @property
    def context(self) -> int:
        """The longest log that some device can serve."""
        alive = [worker for worker in self.workers if worker.alive]
        return max(worker.capabilities.context for worker in alive or self.workers)

    def named(self, label: str) -> Pin:
        workers = self._places.get(label.upper()) if isinstance(label, str) else None
        if workers is None:
            known = ", ".join(self._places)
            raise InvalidRequest(f"Unknown device {label!r:.80}. This {self._whole} has: {known}.")
        if not any(worker.alive and worker.reachable for worker in workers):
            state = "is restarting" if workers[0].alive else "was retired"
            raise DeviceFailed(f"{label.upper()} {state}: {workers[0].failure}.")
        return workers

    def choose(self, need: Need, pin: Pin) -> Worker | None:
        """Returns the best worker, or None if none fits. A pin gives way while its workers cannot serve."""
        able = [w for w in self.workers if w.alive and need.context <= w.capabilities.context]
        able = [worker for worker in able if worker.reachable] or able
        able = [worker for worker in able if worker in pin] or able
        if need.efficient:
            able = [worker for worker in able if worker.capabilities.kind == "npu"] or able
        if len(able) < 2:
            return next(iter(able), None)
        return min(able, key=lambda worker: finish_time(worker, need))

    @contextmanager
    def route(self, assignment: Assignment, need: Need, pin: Pin) -> Iterator[Route]:
        """Chooses a worker, and counts the job towards its load until the block ends."""
        if (worker := self.choose(need, pin)) is None:
            if any(each.alive for each in self.workers):
                raise ContextOverflow(need.context, 0, self.context, "The device that had room has failed.")
            reasons = "; ".join(f"{each.label}: {each.failure}" for each in self.workers)
            raise DeviceFailed(
                f"No {self._part} is left ({reasons}). Conversations can still be read and saved."
            )
        route = Route(worker, need, pin, occupancy(worker, need) if len(self.workers) > 1 else 0.0)
        worker.load += route.load
        if len(pin or self.workers) > 1:
            self._movable[assignment] = route
        try:
            yield route
        finally:
            worker.load -= route.load
            self._movable.pop(assignment, None)

    def rebalance(self) -> None:
        """Hands back jobs that wait on one worker while another is idle, if they would now go there."""
        idle = {worker for worker in self.workers if worker.alive and worker.reachable and not worker.backlog}
        # Each job that moves narrows the gap between two workers' loads by what one sheds plus what the
        # other gains. Without counting that, the whole queue would move and then want to move back.
        narrowed = 0.0
        for assignment in list(itertools.islice(reversed(self._movable), REBALANCE_BATCH if idle else 0)):
            self._movable.move_to_end(assignment, last=False)
            route = self._movable[assignment]
            home, need = route.worker, route.need
            if assignment.phase == "queued" or home.backlog > home.capabilities.rows:
                held = min(home.cache_usage(assignment.seq_id).length, len(need.tokens))
                need = need._replace(home=home, held=held, load=route.load + narrowed)
                if (target := self.choose(need, route.pin)) in idle and target not in (None, home):
                    narrowed += route.load + occupancy(target, need)
                    route.redirect = target
                    assignment.end()
