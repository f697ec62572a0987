"""Which jobs are on the device, which wait, and whose turn it is."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import Any

from kvactors.engine.sequence import Sequence
from kvactors.kvcache.base import Engine, SequenceCache

PRIORITY_STEPS = 64
"""One point of priority is worth having waited this many steps, so that nobody waits for ever."""
EFFICIENT_STEPS = 512
"""Efficient work queues as if it had come this many steps later."""
TIME_SLICE = 256
"""After this many steps of its own, a job gives way to one that waits."""
HEADROOM = 32
"""Tokens that each running job should be able to add before another is let in."""


@dataclass(eq=False)
class Ticket:
    job: Sequence
    seq_id: int
    rank: int = 0
    """Its place in the queue; lower goes first."""
    spent: float = 0.0
    """Virtual time: service received, weighted by priority."""
    steps: int = 0
    slot: SequenceCache = field(default_factory=SequenceCache)

    @property
    def efficient(self) -> bool:
        return self.job.options.workload_type == "Efficient"

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - self.slot.length


class Queues:
    def __init__(self, engine: Engine[Any], policy: str) -> None:
        self.engine = engine
        self.slots: dict[int, SequenceCache] = {}
        """By seq_id: a conversation's number on this device, which outlives a restart."""
        self.running: dict[Sequence, Ticket] = {}
        self.waiting: dict[Sequence, Ticket] = {}
        self.now = 0
        """Steps so far."""
        self._policy = policy
        self._queue: list[tuple[int, int, Ticket]] = []
        self._order = itertools.count()
        self._virtual_now = 0.0

    def slot(self, seq_id: int) -> SequenceCache:
        if seq_id not in self.slots:
            self.slots[seq_id] = self.engine.open()
        return self.slots[seq_id]

    def vacate(self, seq_id: int) -> None:
        if (slot := self.slots.pop(seq_id, None)) is not None:
            self.engine.close(slot)

    def add(self, job: Sequence, seq_id: int) -> None:
        ticket = Ticket(job, seq_id)
        ticket.rank = self._rank(ticket)
        self._enqueue(ticket)

    def remove(self, job: Sequence) -> None:
        self.waiting.pop(job, None)
        if (ticket := self.running.pop(job, None)) is not None:
            self.engine.deactivate(ticket.slot)

    def preempt(self, ticket: Ticket) -> None:
        self.remove(ticket.job)
        self._enqueue(ticket)

    def clear(self) -> None:
        """Let go of the engine and all its KV. Given another `engine`, the jobs replay their tokens."""
        if (engine := vars(self).pop("engine", None)) is not None:
            engine.shutdown()
        running, self.running, self.slots = self.running, {}, {}
        for ticket in running.values():
            ticket.slot = SequenceCache()
            self._enqueue(ticket)

    def admit(self) -> None:
        """Start waiting jobs, strictly in order, while there is room."""
        if self._policy == "static_batch" and self.running:
            return
        while self._queue:
            ticket = self._queue[0][2]
            waits = self.waiting.get(ticket.job) is ticket
            if waits and not self._start(ticket):
                if not self._make_way(ticket):
                    return
            else:
                heapq.heappop(self._queue)

    def in_turn(self) -> list[Ticket]:
        """The running jobs, least served first."""
        return sorted(self.running.values(), key=lambda ticket: (ticket.spent, ticket.rank))

    def charge(self, served: list[tuple[Ticket, int]]) -> None:
        """Note a step in which each ticket, least served first, had that many tokens."""
        self.now += 1
        self._virtual_now = max(self._virtual_now, served[0][0].spent)
        for ticket, tokens in served:
            weight = 2.0 ** max(-4, min(ticket.job.options.priority, 4))
            ticket.spent = max(ticket.spent, self._virtual_now) + (1 + tokens / 8) / weight
            ticket.steps += 1

    def _rank(self, ticket: Ticket) -> int:
        return self.now - PRIORITY_STEPS * ticket.job.options.priority + EFFICIENT_STEPS * ticket.efficient

    def _enqueue(self, ticket: Ticket) -> None:
        ticket.job.phase = "queued"
        self.waiting[ticket.job] = ticket
        heapq.heappush(self._queue, (ticket.rank, next(self._order), ticket))

    def _start(self, ticket: Ticket) -> bool:
        engine, job, others = self.engine, ticket.job, self.running.values()
        if len(others) >= engine.capabilities.active:
            return False
        if others and self._policy != "max_utilization":
            worst = sum(engine.cost(len(t.job.tokens) + t.job.remaining) for t in (ticket, *others))
            if worst > engine.capabilities.budget:
                return False
        if self.slot(ticket.seq_id).source != job.options.encoder_tokens:
            self.vacate(ticket.seq_id)  # All of its KV depends on the encoder's input.
            self.slot(ticket.seq_id).source = job.options.encoder_tokens
        ticket.slot = self.slot(ticket.seq_id)
        engine.align(ticket.slot, job.tokens[: job.wanted])
        promised = sum(other.pending + min(other.job.remaining, HEADROOM) for other in others)
        if not engine.activate(ticket.slot, len(job.tokens), promised):
            return False
        engine.set_workload(job.options.workload_type)
        ticket.spent, ticket.steps, job.phase = self._virtual_now, 0, "prefill"
        self.running[job] = self.waiting.pop(job)
        return True

    def _make_way(self, waiting: Ticket) -> bool:
        """Send a job that has had its time slice to the back of the queue."""
        if self._policy == "max_utilization":
            for ticket in self.running.values():
                if ticket.steps >= TIME_SLICE and self._rank(ticket) > waiting.rank:
                    ticket.rank = self._rank(ticket)
                    self.preempt(ticket)
                    return True
        return False
