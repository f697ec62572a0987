"""One step of a device: plan a batch, run it, record the results."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvactors.engine.cost_model import StepCostModel
from kvactors.engine.queues import Queues, Ticket
from kvactors.engine.sequence import Sequence
from kvactors.errors import KvActorsError
from kvactors.kvcache.base import Fault, Logits, Row, common_prefix
from kvactors.sampling.ngram import MAX_DRAFT

EFFICIENT_SHARE = 8
"""While there is Default work, Efficient work takes part in one step of this many."""


class Planned(NamedTuple):
    ticket: Ticket
    row: Row
    draft: list[int]


class LastStep(NamedTuple):
    seconds: float
    prefills: list[bool]
    """For each row, whether its job had yet to give a token."""


class BadLogits(Fault):
    def __init__(self, jobs: list[Sequence]) -> None:
        super().__init__("an inference returned NaN or infinity")
        self.jobs = jobs


@dataclass
class Totals:
    steps: int = 0
    computed: int = 0
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0


class Scheduler:
    def __init__(self, queues: Queues, cost_model: StepCostModel) -> None:
        self.queues, self.cost_model = queues, cost_model
        self.totals = Totals()
        self.last = LastStep(0.0, [])
        self.finished: list[tuple[Sequence, KvActorsError | None]] = []
        """For the caller to collect. A job that is neither done nor failed has outgrown the device."""

    def plan(self) -> list[Planned]:
        self.queues.admit()
        shares = self._share_out()
        plan: list[Planned] = []
        for (ticket, count), draft in zip(shares.items(), self._drafts(shares), strict=True):
            job, start = ticket.job, ticket.slot.length
            if job in self.queues.running and self._reserve(ticket, count + len(draft), plan):
                logits = max(0, start + count - job.wanted) + len(draft)
                row = Row(ticket.slot, job.tokens[start : start + count] + draft, logits)
                plan.append(Planned(ticket, row, draft))
        return plan

    def run(self, plan: list[Planned]) -> Logits:
        """Changes no job, so that a fault here loses nothing."""
        started = time.perf_counter()
        logits = self.queues.engine.run([planned.row for planned in plan])
        seconds = time.perf_counter() - started
        self.cost_model.observe(sum(len(planned.row.tokens) for planned in plan), seconds)
        self.totals.seconds += seconds
        self.last = LastStep(seconds, [planned.ticket.job.phase == "prefill" for planned in plan])
        if not (sound := np.isfinite(logits.max(axis=1))).all():
            owners = [planned.ticket.job for planned in plan for _ in range(planned.row.logits)]
            raise BadLogits(list({job: None for job, ok in zip(owners, sound, strict=True) if not ok}))
        return logits

    def record(self, plan: list[Planned], logits: Logits) -> None:
        queues, totals, at = self.queues, self.totals, 0
        queues.charge([(ticket, len(row.tokens)) for ticket, row, _ in plan])
        totals.steps += 1
        for ticket, row, draft in plan:
            job, fed, before = ticket.job, len(row.tokens) - len(draft), len(ticket.job.tokens)
            job.computed += max(0, min(fed, job.prompt_length - row.slot.length))
            right, error = 0, None
            if row.logits:
                totals.cached += job.cached * (before == job.prompt_length and fed == ticket.pending)
                job.phase, job.strikes = "decode", 0
                try:
                    right = job.take(logits[at : at + row.logits], draft)
                except KvActorsError as failure:
                    error = failure
                at += row.logits
            queues.engine.commit(row.slot, row.tokens[: fed + right])
            totals.computed += len(row.tokens)
            totals.generated += len(job.tokens) - before
            totals.drafted += len(draft)
            totals.accepted += right
            if job.done or error or len(job.tokens) > queues.engine.capabilities.context:
                self.finish(job, error)

    def finish(self, job: Sequence, error: KvActorsError | None = None) -> None:
        self.queues.remove(job)
        self.finished.append((job, error))

    def _eligible(self) -> list[Ticket]:
        tickets = self.queues.in_turn()
        # A job that was present at a fault runs alone until it is cleared or shown to be the cause.
        if suspects := [ticket for ticket in tickets if ticket.job.strikes]:
            return [max(suspects, key=lambda ticket: (ticket.job.strikes, -ticket.rank))]
        if self.queues.now % EFFICIENT_SHARE:
            return [ticket for ticket in tickets if not ticket.efficient] or tickets
        return tickets

    def _share_out(self) -> dict[Ticket, int]:
        """How many tokens each job feeds. Every decoding job gets its one, and prompts share a chunk."""
        capabilities = self.queues.engine.capabilities
        shares: dict[Ticket, int] = {}
        chunk = capabilities.chunk
        for ticket in self._eligible():
            if len(shares) == capabilities.rows:
                break
            if ticket.pending > 1 and not (chunk and self._catch_up(ticket, shares)):
                continue
            if ticket.pending > 1:
                shares[ticket] = min(ticket.pending, chunk)
                chunk -= shares[ticket]
            elif ticket.pending:
                shares[ticket] = 1
            else:
                ticket.job.done = True
                self.finish(ticket.job)
        return shares

    def _catch_up(self, ticket: Ticket, shares: dict[Ticket, int]) -> bool:
        """Take what others have computed of this prompt. False if one of them computes more of it now."""
        engine, job = self.queues.engine, ticket.job
        if not (engine.capabilities.shares and engine.can_trim):
            return True
        engine.align(ticket.slot, job.tokens[: job.wanted])
        upto = ticket.slot.length + 1
        return upto > job.wanted or not any(
            other.slot.length < upto <= other.slot.length + count
            and common_prefix(other.job.tokens, job.tokens[:upto]) == upto
            for other, count in shares.items()
        )

    def _drafts(self, shares: dict[Ticket, int]) -> list[list[int]]:
        """For each job, its part of the likeliest guesses, as many in all as pay for themselves."""
        engine = self.queues.engine
        offers = [
            ticket.job.draft(max(0, min(MAX_DRAFT, engine.capabilities.context - len(ticket.job.tokens))))
            if count == ticket.pending and engine.can_trim
            else []
            for ticket, count in shares.items()
        ]
        ranked = sorted(
            ((guess, owner) for owner, guesses in enumerate(offers) for guess in guesses),
            key=lambda pair: -pair[0].chance,
        )
        drafts: list[list[int]] = [[] for _ in offers]
        if ranked:
            chances = [guess.chance for guess, _ in ranked]
            for guess, owner in ranked[
                : self.cost_model.worth_drafting(chances, len(shares), sum(shares.values()))
            ]:
                drafts[owner].append(guess.token)
        return drafts

    def _reserve(self, ticket: Ticket, count: int, plan: list[Planned]) -> bool:
        """Pauses the jobs that rank last until there is room, even if that comes to this one."""
        length = ticket.slot.length
        while not self.queues.engine.reserve(ticket.slot, count):
            planned = {planned.ticket for planned in plan}
            others = (other for other in reversed(self.queues.running.values()) if other not in planned)
            victim = ticket if ticket.slot.length < length else max(others, key=lambda t: t.rank)
            self.queues.preempt(victim)
            if victim is ticket:
                return False
        return True
