"""Where a conversation's KV lives, and how its jobs get done wherever that turns out to be."""

import itertools
from collections.abc import Callable
from functools import partial

from kvactors._base.threads import Promise, until_done, wait
from kvactors.engine.jobs import Align, Export, Fork, Free, GenerateJob, Import, Job, KvOp, Park, Update
from kvactors.errors import ContextOverflow, DeviceFailed
from kvactors.kvcache.base import CacheKey, CacheUsage, KvImage, Tokens
from kvactors.options import Options
from kvactors.replies import FinishReason
from kvactors.workers.base import Assignment, Worker
from kvactors.workers.placement import Need, can_copy
from kvactors.workers.router import Pin, Router

MAX_LOSSES = 3
"""A job that sees this many worker processes die may be what kills them."""
PATIENCE = 2.0
"""Seconds to wait for a device that has no jobs, in case it is hung in the step of one that was cancelled."""
_seq_ids = itertools.count()


class DeviceBinding:
    """A conversation's tie to the worker that has its KV, under the id `seq_id`."""

    __slots__ = ("_router", "assignment", "key", "moves", "on_move", "pin", "seq_id", "worker")

    def __init__(self, router: Router, worker: Worker, pin: Pin, key: CacheKey) -> None:
        """The conversation takes no room on `worker` until `enter` is called."""
        self._router, self.worker, self.pin = router, worker, pin
        self.key = key
        """The key that the conversation's KV is kept under."""
        self.seq_id = next(_seq_ids)
        self.assignment: Assignment | None = None
        self.moves = 0
        self.on_move: Callable[[], None] | None = None

    @classmethod
    def place(cls, router: Router, tokens: Tokens, options: Options, device: str | None) -> "DeviceBinding":
        """Binds a new conversation. With no device left it still succeeds, so that logs can be read."""
        pin = () if device is None else router.named(device)
        key = CacheKey.of(options)
        need = Need(tokens, options.max_tokens, options.workload_type == "Efficient", len(tokens), key=key)
        return cls(router, router.choose(need, pin) or router.workers[0], pin, key)

    def beside(self) -> "DeviceBinding":
        """Returns a binding for another conversation, with the same worker, pin and key."""
        return DeviceBinding(self._router, self.worker, self.pin, self.key)

    def usage(self) -> CacheUsage:
        return self.worker.cache_usage(self.seq_id)

    async def run(
        self, remainder: Callable[[], Job], halted: Promise[FinishReason], deliver: Callable[[Update], None]
    ) -> Update | None:
        """Returns a job's last update, or None if it was halted. Each worker in turn gets its `remainder`."""
        pin, context, losses = self.pin, 0, 0
        while not halted.done():
            assignment = Assignment(self.seq_id, remainder(), deliver)
            with self._router.route(assignment, self._need(assignment.job, context), pin) as route:
                self.assignment = assignment
                halted.listen(stop := partial(assignment.ended.set, None))
                try:
                    await self._move(route.worker, assignment.job.tokens, halted)
                    route.worker.submit(assignment)
                    await wait(assignment.ended)
                finally:
                    assignment.end()
                    halted.unlisten(stop)
                    self.assignment = None
            last = assignment.last
            if last.error is not None:
                raise last.error
            if last.finished and not last.outgrown:
                return last
            if (losses := losses + assignment.lost) == MAX_LOSSES:
                raise DeviceFailed(
                    f"{MAX_LOSSES} workers died while serving this message, so it was given up. "
                    "The conversation is as it was before."
                )
            pin, context = [route.redirect] if route.redirect else self.pin, max(context, last.outgrown)
        return None

    async def enter(self, tokens: Tokens, image: KvImage | None) -> None:
        """Takes `image` if it suits the device, and otherwise what the prefix cache has of `tokens`."""
        self.worker.residents.add(self.seq_id)
        if image and image.layout == self.worker.capabilities.layout and image.cache_key == self.key:
            await wait(self.worker.call(Import(self.seq_id, image)))
        elif tokens:
            self.align(tokens)

    async def enter_as_fork(self, parent: "DeviceBinding", tokens: Tokens) -> None:
        self.worker.residents.add(self.seq_id)
        await self._apply_soon(Fork(parent.seq_id, self.seq_id, tokens))

    async def leave(self) -> None:
        self.worker.residents.discard(self.seq_id)
        await self._apply_soon(Free(self.seq_id))

    def align(self, tokens: Tokens) -> None:
        """Lets go of the KV that `tokens` do not need, without waiting for the device."""
        self.worker.call(Align(self.seq_id, tokens, self.key))

    async def recall(self, tokens: Tokens) -> None:
        """Takes back what is still cached of `tokens`."""
        await self._apply_soon(Align(self.seq_id, tokens, self.key))

    async def park(self, halted: Promise[FinishReason]) -> None:
        await self._apply(Park(self.seq_id), halted)

    async def export(self, halted: Promise[FinishReason]) -> KvImage | None:
        return await self._apply(Export(self.seq_id), halted)

    async def move(self, device: str, tokens: Tokens, halted: Promise[FinishReason]) -> None:
        """Moves the conversation to `device`, and pins it there."""
        pin = self._router.named(device)
        target = self._router.choose(Need(tokens, 0, False, len(tokens), self.worker, key=self.key), pin)
        if target is None or target not in pin:
            limit = max(worker.capabilities.context for worker in pin)
            raise ContextOverflow(len(tokens), 0, limit, f"It does not fit {device.upper()}.")
        await self._move(target, tokens, halted)
        if self.worker is target:
            self.pin = pin

    async def _move(self, target: Worker, tokens: Tokens, halted: Promise[FinishReason]) -> None:
        source = self.worker
        if target is source:
            return
        image = await self.export(halted) if self.usage().length and can_copy(source, target) else None
        if halted.done():
            return
        source.residents.discard(self.seq_id)
        source.call(Free(self.seq_id))
        self.worker = target
        target.residents.add(self.seq_id)
        if image is not None:
            await self._apply(Import(self.seq_id, image), halted)
        self.align(tokens)
        self.moves += 1
        target.moves += 1
        if self.on_move is not None:
            self.on_move()

    async def _apply(self, op: KvOp, halted: Promise[FinishReason]) -> KvImage | None:
        call = self.worker.call(op)
        halted.listen(give_up := partial(call.set, None))
        try:
            return await wait(call)
        finally:
            halted.unlisten(give_up)

    async def _apply_soon(self, op: KvOp) -> None:
        """Waits for an idle device, so that the statistics show the change, but never for others' steps."""
        call = self.worker.call(op)
        if not self.worker.backlog:
            await until_done(call, PATIENCE)

    def _need(self, job: Job, context: int) -> Need:
        tokens, left = job.tokens, 0
        if isinstance(job, GenerateJob):
            tokens, left = (*tokens, *job.generated), job.options.max_tokens - len(job.generated)
        held = min(self.usage().length, len(tokens)) if len(self._router.workers) > 1 else 0
        efficient = job.options.workload_type == "Efficient"
        return Need(tokens, left, efficient, max(context, len(tokens)), self.worker, held, key=job.cache_key)
