"""Where a conversation's KV lives, and how its work gets done wherever that turns out to be."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio

from kvactors._threads import resolve, wait
from kvactors.actors.mailbox import Letter
from kvactors.engine.sequence import Job
from kvactors.errors import ContextOverflow, DeviceFailed, InvalidRequest
from kvactors.kvcache.base import Engine, Holding, KvImage, Slot, Tokens
from kvactors.options import Options
from kvactors.workers import placement
from kvactors.workers.worker import Worker

T = TypeVar("T")
_seats = itertools.count()


class Fleet:
    """The workers, and the jobs that are on them."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.in_flight: dict[Job, tuple[Residence, float]] = {}

    @property
    def context(self) -> int:
        """The longest log that some device can serve."""
        alive = [worker for worker in self.workers if worker.alive]
        return max(worker.traits.context for worker in alive or self.workers)

    def named(self, label: str) -> Worker:
        for worker in self.workers:
            if isinstance(label, str) and worker.label == label.upper():
                if not worker.alive:
                    raise DeviceFailed(f"{worker.label} was retired: {worker.failure}.")
                return worker
        raise InvalidRequest(
            f"Unknown device {label!r}. This runtime has: {', '.join(w.label for w in self.workers)}."
        )

    def settle(self, tokens: Tokens, options: Options, device: str | None) -> "Residence":
        """A place for a new conversation. Even with no device left it can be read and saved."""
        pin = None if device is None else self.named(device)
        need = placement.Need(tokens, options.max_tokens, options.workload_type == "Efficient")
        return Residence(self, placement.choose(self.workers, need, pin) or self.workers[0], pin)

    def rebalance(self) -> None:
        """Call back jobs that wait on one device while another is idle, if they would now go there."""
        idle = {worker: 0.0 for worker in self.workers if worker.alive and not worker.backlog}
        for job, (residence, load) in reversed(list(self.in_flight.items()) if idle else []):
            home = residence.worker
            if job.phase == "queued" or home.backlog > home.traits.rows:
                need = residence.need(job)._replace(load=load + sum(idle.values()))
                if (target := placement.choose(self.workers, need, residence.pin)) in idle:
                    # Counted twice, as home loses what the target gains.
                    idle[target] += load + placement.occupancy(target, need)
                    residence.bound_for = target
                    home.withdraw(job)


class Residence:
    __slots__ = ("_fleet", "bound_for", "job", "moves", "on_move", "pin", "seat", "worker")

    def __init__(self, fleet: Fleet, worker: Worker, pin: Worker | None) -> None:
        self._fleet, self.worker, self.pin = fleet, worker, pin
        self.seat = next(_seats)
        self.job: Job | None = None
        self.bound_for: Worker | None = None
        self.moves = 0
        self.on_move: Callable[[], None] | None = None
        worker.residents.add(self.seat)

    def holding(self) -> Holding:
        return self.worker.holding(self.seat)

    def need(self, job: Job) -> placement.Need:
        held = min(self.holding().length, len(job.tokens))
        return placement.Need(
            job.tokens, job.remaining, job.options.workload_type == "Efficient", self.worker, held
        )

    async def run(self, job: Job, letter: Letter, deadline: float = math.inf) -> None:
        """Returns when the job is done or the letter is halted, however many devices that takes."""
        self.job = job
        try:
            while not job.done and not letter.halted.done():
                await self._run_once(job, letter, deadline)
        finally:
            self.job = self.bound_for = None

    def align(self, tokens: Tokens) -> None:
        """Let go of the KV that `tokens` do not need, without waiting for the device."""
        seat = self.seat
        self.worker.send(lambda lineup: lineup.engine.align(lineup.slot(seat), tokens))

    async def use(self, action: Callable[[Engine[Any], Slot], T]) -> T | None:
        seat = self.seat
        return await wait(self.worker.call(lambda lineup: action(lineup.engine, lineup.slot(seat))))

    async def export(self) -> KvImage | None:
        return await self.use(lambda engine, slot: engine.export(slot))

    async def adopt(self, tokens: Tokens, image: KvImage | None) -> None:
        """Take `image` if it suits this device, and in any case what the prefix cache has."""
        if image is not None and image.layout == self.worker.traits.layout:
            await self.use(lambda engine, slot: engine.adopt(slot, tokens, image))
        else:
            self.align(tokens)

    def neighbour(self) -> "Residence":
        return Residence(self._fleet, self.worker, self.pin)

    async def fork(self, tokens: Tokens) -> "Residence":
        twin, seat = self.neighbour(), self.seat
        await wait(self.worker.call(lambda up: up.engine.fork(up.slot(seat), up.slot(twin.seat), tokens)))
        return twin

    async def move(self, target: Worker, tokens: Tokens) -> None:
        if target is self.worker:
            return
        image = (
            await self.export() if self.holding().length and placement.can_copy(self.worker, target) else None
        )
        self.vacate()
        self.worker = target
        target.residents.add(self.seat)
        await self.adopt(tokens, image)
        self.moves += 1
        target.moves += 1
        if self.on_move is not None:
            self.on_move()

    def vacate(self) -> None:
        seat = self.seat
        self.worker.residents.discard(seat)
        self.worker.send(lambda lineup: lineup.vacate(seat))

    async def flush(self) -> None:
        """Wait until the device has obeyed all that it was sent."""
        await wait(self.worker.call(lambda _: None))

    async def _run_once(self, job: Job, letter: Letter, deadline: float) -> None:
        fleet, bound_for, self.bound_for = self._fleet, self.bound_for, None
        need = self.need(job)
        worker = placement.choose(fleet.workers, need, bound_for or self.pin)
        if worker is None:
            if any(each.alive for each in fleet.workers):
                raise ContextOverflow(
                    len(job.tokens), 0, fleet.context, "The device that had room has failed."
                )
            reasons = "; ".join(f"{each.label}: {each.failure}" for each in fleet.workers)
            raise DeviceFailed(f"No device is left ({reasons}). Conversations can still be read and saved.")
        load = placement.occupancy(worker, need)
        worker.load += load
        try:
            await self.move(worker, job.tokens[: job.wanted])
            left = worker.submit(job, self.seat)
            fleet.in_flight[job] = self, load
            letter.halted.add_done_callback(lambda _: worker.withdraw(job))
            with anyio.CancelScope(deadline=deadline) as timer:
                await wait(left)
            if timer.cancelled_caught:
                resolve(letter.halted, "timeout")
                await wait(left)
        finally:
            worker.load -= load
            fleet.in_flight.pop(job, None)
