"""The supervisor owns this machine's device workers, and the actors that use them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from msgspec.structs import replace

from kvactors._threads import run_blocking, wait
from kvactors.actors.actor import Actor
from kvactors.actors.binding import DeviceBinding, Router
from kvactors.actors.context import RuntimeContext
from kvactors.actors.history import History
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.registry import Registry
from kvactors.backends.devices import DevicePlan, plan_devices
from kvactors.engine.factory import EngineFactory
from kvactors.errors import KvActorsError
from kvactors.events import BlockChanged, DeviceStats, EventLog
from kvactors.kvcache.base import KvImage
from kvactors.models import Model, load_model
from kvactors.options import Options
from kvactors.settings import Settings
from kvactors.text.transcript import Transcript
from kvactors.workers.worker import Worker

logger = logging.getLogger("kvactors")
TICK = 0.1
MAX_HOLD = 0.5


class Supervisor(Registry[Actor]):
    def __init__(self, source: Any, settings: Settings) -> None:
        """Blocks until the devices are ready."""
        plans = plan_devices(settings)
        model = model_for(source, settings)
        super().__init__(EventLog(settings.on_event))
        workers = [_start_worker(model, plan, settings, self.events) for plan in plans]
        try:
            self.processor = InputProcessor(model)  # While the workers compile.
            _ = self.processor.tokenizer.fingerprint
            self._router = Router(run_blocking(_working(workers, plans)))
        except BaseException:
            for worker in workers:
                worker.stop()
            for worker in workers:
                worker.join()  # A program that exits while one compiles would crash.
            raise
        self.ctx = RuntimeContext(settings, self.processor, self._router, self.events, self._start_loop())

    @property
    def context(self) -> int:
        return self._router.context

    def device_stats(self) -> list[DeviceStats]:
        return [worker.stats() for worker in self._router.workers]

    async def admit(
        self, name: str | None, log: Transcript, options: Options, device: str | None, image: KvImage | None
    ) -> Actor:
        actor = self.enrol(name, History(log), options, self._router.settle(log.tokens, options, device))
        if log.tokens:
            fits = len(log.tokens) <= actor.binding.worker.capabilities.context
            await actor.binding.import_kv(log.tokens, image if fits else None)
        actor.announce("spawned")
        return actor

    @contextmanager
    def together(self) -> Iterator[None]:
        """The devices pause, for MAX_HOLD at most, until what the block submits has reached them."""
        arrived = threading.Event()

        async def release() -> None:
            arrived.set()

        for worker in self._router.workers:
            worker.send(lambda _: arrived.wait(MAX_HOLD))
        try:
            yield
        finally:
            self.ctx.start_task(release)  # Behind the tasks of the actors that got mail.

    def enrol(self, name: str | None, history: History, options: Options, binding: DeviceBinding) -> Actor:
        try:
            return self.register(name, lambda free: Actor(self.ctx, self, free, history, options, binding))
        except KvActorsError:
            binding.vacate()
            raise

    async def _watch(self) -> None:
        router = self._router
        while True:
            await anyio.sleep(TICK)
            for worker in router.workers:
                worker.check_pulse()
            if len(router.workers) > 1:
                router.rebalance()

    def _stop(self) -> None:
        for worker in self._router.workers:
            worker.stop()
        for worker in self._router.workers:
            worker.join()


def model_for(source: Any, settings: Settings, **more: Any) -> Model:
    """`source` as a Model, unless it is one. `more` goes to `load_model`."""
    if isinstance(source, Model):
        return source
    return load_model(
        source,
        weights=settings.weights,
        max_context=settings.max_context,
        tokenizer=settings.tokenizer,
        **more,
    )


def _start_worker(model: Model, plan: DevicePlan, settings: Settings, events: EventLog) -> Worker:
    def report(event: BlockChanged) -> None:
        events.emit(replace(event, device=plan.label))

    return Worker(
        EngineFactory(model, plan, settings, report if "blocks" in settings.trace else None), events
    )


async def _working(workers: list[Worker], plans: list[DevicePlan]) -> list[Worker]:
    errors = []
    for worker, plan in zip(workers, plans, strict=True):
        try:
            await wait(worker.ready)
        except KvActorsError as error:
            errors.append(error)
            if plan.required or len(errors) == len(workers):
                raise errors[0] from None
            logger.warning("Skipping %s: %s", plan.label, error)
    return [worker for worker in workers if worker.ready.exception() is None]
