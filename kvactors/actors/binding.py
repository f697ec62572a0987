"""Where a conversation's KV lives, and how its work gets done wherever that turns out to be."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from kvactors._threads import resolve, wait
from kvactors.actors.mailbox import Envelope
from kvactors.engine.sequence import Sequence
from kvactors.errors import ContextOverflow, DeviceFailed, InvalidRequest
from kvactors.kvcache.base import CacheUsage, Engine, KvImage, SequenceCache, Tokens
from kvactors.options import Options
from kvactors.workers import placement
from kvactors.workers.worker import Worker

T = TypeVar("T")
_seq_ids = itertools.count()


class Router:
    """The workers, and the jobs that are on them."""

    def __init__(self, workers: list[Worker]) -> None:
        self.workers = workers
        self.in_flight: dict[Sequence, tuple[DeviceBinding, float]] = {}

    @property
    def context(self) -> int:
        """The longest log that some device can serve."""
        alive = [worker for worker in self.workers if worker.alive]
        return max(worker.capabilities.context for worker in alive or self.workers)

    def named(self, label: str) -> Worker:
        for worker in self.workers:
            if isinstance(label, str) and worker.label == label.upper():
                if not worker.alive:
                    raise DeviceFailed(f"{worker.label} was retired: {worker.failure}.")
                return worker
        raise InvalidRequest(
            f"Unknown device {label!r}. This runtime has: {', '.join(w.label for w in self.workers)}."
        )

    def settle(self, tokens: Tokens, options: Options, device: str | None) -> "DeviceBinding":
        """A place for a new conversation. Even with no device left it can be read and saved."""
        pin = None if device is None else self.named(device)
        need = placement.Need(tokens, options.max_tokens, options.workload_type == "Efficient")
        return DeviceBinding(self, placement.choose(self.workers, need, pin) or self.workers[0], pin)

    def rebalance(self) -> None:
        """Call back jobs that wait on one device while another is idle, if they would now go there."""
        idle = {worker: 0.0 for worker in self.workers if worker.alive and not worker.backlog}
        for job, (binding, load) in reversed(list(self.in_flight.items()) if idle else []):
            home = binding.worker
            if job.phase == "queued" or home.backlog > home.capabilities.rows:
                need = binding.need(job)._replace(load=load + sum(idle.values()))
                if (target := placement.choose(self.workers, need, binding.pin)) in idle:
                    # Counted twice, as home loses what the target gains.
                    idle[target] += load + placement.occupancy(target, need)
                    binding.bound_for = target
                    home.withdraw(job)


class DeviceBinding:
    __slots__ = ("_router", "bound_for", "job", "moves", "on_move", "pin", "seq_id", "worker")

    def __init__(self, router: Router, worker: Worker, pin: Worker | None) -> None:
        self._router, self.worker, self.pin = router, worker, pin
        self.seq_id = next(_seq_ids)
        self.job: Sequence | None = None
        self.bound_for: Worker | None = None
        self.moves = 0
        self.on_move: Callable[[], None] | None = None
        worker.residents.add(self.seq_id)

    def holding(self) -> CacheUsage:
        return self.worker.holding(self.seq_id)

    def need(self, job: Sequence) -> placement.Need:
        held = min(self.holding().length, len(job.tokens))
        return placement.Need(
            job.tokens, job.remaining, job.options.workload_type == "Efficient", self.worker, held
        )

    async def run(self, job: Sequence, envelope: Envelope, deadline: float = math.inf) -> None:
        """Returns when the job is done or the envelope is halted, however many devices that takes."""
        self.job = job
        try:
            while not job.done and not envelope.halted.done():
                await self._run_once(job, envelope, deadline)
        finally:
            self.job = self.bound_for = None

    def align(self, tokens: Tokens) -> None:
        """Let go of the KV that `tokens` do not need, without waiting for the device."""
        seq_id = self.seq_id
        self.worker.send(lambda queues: queues.engine.align(queues.slot(seq_id), tokens))

    async def use(self, action: Callable[[Engine[Any], SequenceCache], T]) -> T | None:
        seq_id = self.seq_id
        return await wait(self.worker.call(lambda queues: action(queues.engine, queues.slot(seq_id))))

    async def export(self) -> KvImage | None:
        return await self.use(lambda engine, slot: engine.export(slot))

    async def import_kv(self, tokens: Tokens, image: KvImage | None) -> None:
        """Take `image` if it suits this device, and in any case what the prefix cache has."""
        if image is not None and image.layout == self.worker.capabilities.layout:
            await self.use(lambda engine, slot: engine.import_kv(slot, tokens, image))
        else:
            self.align(tokens)

    def neighbour(self) -> "DeviceBinding":
        return DeviceBinding(self._router, self.worker, self.pin)

    async def fork(self, tokens: Tokens) -> "DeviceBinding":
        twin, seq_id = self.neighbour(), self.seq_id
        await wait(self.worker.call(lambda up: up.engine.fork(up.slot(seq_id), up.slot(twin.seq_id), tokens)))
        return twin

    async def move(self, target: Worker, tokens: Tokens) -> None:
        if target is self.worker:
            return
        image = (
            await self.export() if self.holding().length and placement.can_copy(self.worker, target) else None
        )
        self.vacate()
        self.worker = target
        target.residents.add(self.seq_id)
        await self.import_kv(tokens, image)
        self.moves += 1
        target.moves += 1
        if self.on_move is not None:
            self.on_move()

    def vacate(self) -> None:
        seq_id = self.seq_id
        self.worker.residents.discard(seq_id)
        self.worker.send(lambda queues: queues.vacate(seq_id))

    async def flush(self) -> None:
        """Wait until the device has obeyed all that it was sent."""
        await wait(self.worker.call(lambda _: None))

    async def _run_once(self, job: Sequence, envelope: Envelope, deadline: float) -> None:
        router, bound_for, self.bound_for = self._router, self.bound_for, None
        need = self.need(job)
        worker = placement.choose(router.workers, need, bound_for or self.pin)
        if worker is None:
            if any(each.alive for each in router.workers):
                raise ContextOverflow(
                    len(job.tokens), 0, router.context, "The device that had room has failed."
                )
            reasons = "; ".join(f"{each.label}: {each.failure}" for each in router.workers)
            raise DeviceFailed(f"No device is left ({reasons}). Conversations can still be read and saved.")
        load = placement.occupancy(worker, need)
        worker.load += load
        try:
            await self.move(worker, job.tokens[: job.wanted])
            left = worker.submit(job, self.seq_id)
            router.in_flight[job] = self, load
            envelope.halted.add_done_callback(lambda _: worker.withdraw(job))
            with anyio.CancelScope(deadline=deadline) as timer:
                await wait(left)
            if timer.cancelled_caught:
                resolve(envelope.halted, "timeout")
                await wait(left)
        finally:
            worker.load -= load
            router.in_flight.pop(job, None)
