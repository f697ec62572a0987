"""A device's thread: it runs step after step, and takes commands in between."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvactors._threads import resolve, start_thread
from kvactors.backends.inference import CANCEL_GRACE
from kvactors.engine.cost_model import StepCostModel
from kvactors.engine.factory import EngineFactory, gist
from kvactors.engine.queues import Queues
from kvactors.engine.scheduler import BadLogits, Planned, Scheduler
from kvactors.engine.self_check import warm_up
from kvactors.engine.sequence import Sequence
from kvactors.errors import DeviceFailed, KvActorsError, ModelError
from kvactors.events import DeviceChanged, DeviceState, DeviceStats, EventLog, KvUse
from kvactors.kvcache.base import CacheUsage, Capabilities, Engine, Stuck
from kvactors.workers.metrics import Meter
from kvactors.workers.restarts import RestartBudget
from kvactors.workers.tracing import describe_step

logger = logging.getLogger("kvactors")
T = TypeVar("T")
Command = tuple[Callable[[Queues], Any], Future[Any] | None]


class Worker:
    """Its public methods are safe from any thread, and none of them waits for the device."""

    capabilities: Capabilities
    cost_model: StepCostModel

    def __init__(self, factory: EngineFactory, events: EventLog) -> None:
        self.label = factory.plan.label
        self.ready: Future[None] = Future()
        self.meter = Meter()
        self.load = 0.0
        """An estimate of the seconds of work that it has been given."""
        self.failure = ""
        self.residents: set[int] = set()
        self.moves = self.restarts = 0
        self._factory, self._settings, self._events = factory, factory.settings, events
        self._budget = RestartBudget(factory.settings.max_restarts)
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._jobs: dict[Sequence, Future[None]] = {}
        self._calls: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._recording = threading.Lock()
        """Held while jobs are changed, so that none is handed on with half a step in it."""
        self._state: DeviceState = "idle"
        self._busy_since: float | None = None
        self._abandoned = False
        self._thread = start_thread(self._main, f"kvactors-{self.label}")

    @property
    def alive(self) -> bool:
        return self._state not in ("retired", "closed")

    @property
    def engine(self) -> Engine[Any] | None:
        """For its read-only methods."""
        return getattr(self._scheduler.queues, "engine", None) if self._state == "idle" else None

    @property
    def backlog(self) -> int:
        return len(self._jobs)

    def holding(self, seq_id: int) -> CacheUsage:
        engine, slot = self.engine, self._scheduler.queues.slots.get(seq_id)
        return engine.holding(slot) if engine and slot else CacheUsage()

    def submit(self, job: Sequence, seq_id: int) -> Future[None]:
        """The future ends when the job leaves this device, done or not."""
        future: Future[None] = Future()
        with self._lock:
            if self.alive:
                self._jobs[job] = future
                self._commands.put((lambda queues: queues.add(job, seq_id), None))
            else:
                future.set_result(None)
        return future

    def withdraw(self, job: Sequence) -> None:
        def remove(queues: Queues) -> None:
            if job in queues.running or job in queues.waiting:
                self._scheduler.finish(job)

        self.send(remove)

    def send(self, command: Callable[[Queues], object]) -> None:
        if self.alive:
            self._commands.put((command, None))

    def call(self, command: Callable[[Queues], T]) -> Future[T | None]:
        """The result is None if the device fails first. Commands only move KV, which can be recomputed."""
        future: Future[T | None] = Future()
        with self._lock:
            if self.alive:
                self._calls.add(future)
                self._commands.put((command, future))
            else:
                future.set_result(None)
        return future

    def check_pulse(self) -> None:
        """Give up on a thread that has outstayed the watchdog and its own attempt to cancel."""
        since, limit = self._busy_since, self._settings.watchdog + CANCEL_GRACE + 1
        if self.alive and since is not None and time.monotonic() - since > limit:
            self._abandoned = True
            self._end("retired", f"it did not answer for {limit:g} s")

    def stop(self) -> None:
        self._end("closed", "the runtime is closed")

    def join(self) -> None:
        if not self._abandoned:
            self._thread.join(self._settings.watchdog)

    def stats(self) -> DeviceStats:
        engine, totals, running = self.engine, self._scheduler.totals, len(self._scheduler.queues.running)
        running = min(running, self.backlog)
        return DeviceStats(
            name=self.label,
            engine=self.capabilities.kind,
            state="busy" if self._state == "idle" and self._jobs else self._state,
            max_context=self.capabilities.context,
            kv_budget=self.capabilities.budget,
            bytes_per_token=self.capabilities.bytes_per_token,
            kv=engine.use() if engine else KvUse(),
            conversations=len(self.residents),
            running=running,
            queued=self.backlog - running,
            steps=totals.steps,
            computed_tokens=totals.computed,
            cached_tokens=totals.cached,
            generated_tokens=totals.generated,
            drafted_tokens=totals.drafted,
            accepted_tokens=totals.accepted,
            tokens_per_second=self.meter.tokens_per_second(),
            ttft=self.meter.ttft,
            busy_seconds=totals.seconds,
            restarts=self.restarts,
            moves=self.moves,
        )

    def _main(self) -> None:
        try:
            self._scheduler = Scheduler(
                Queues(self._build(), self._settings.capacity_policy), self.cost_model
            )
        except Exception as error:
            self._state = "retired"
            known = isinstance(error, KvActorsError)
            self.ready.set_exception(
                error if known else ModelError(f"{self.label} cannot run the model: {gist(error)}")
            )
            return
        self.ready.set_result(None)
        while self.alive:
            self._turn()
        self._scheduler.queues.clear()

    def _build(self) -> Engine[Any]:
        engine = self._factory.build()
        self.cost_model = warm_up(engine, self._factory.model.vocab_size)
        self.capabilities = engine.capabilities
        return engine

    def _turn(self) -> None:
        scheduler, plan = self._scheduler, []
        try:
            self._obey(block=not (scheduler.queues.running or scheduler.queues.waiting))
            self._busy_since = time.monotonic()
            if self.alive and (plan := scheduler.plan()):
                self._step(plan)
        except Exception as error:
            self._busy_since = None
            self._recover(error, error.jobs if isinstance(error, BadLogits) else [p.ticket.job for p in plan])
        self._busy_since = None
        self._hand_back()

    def _obey(self, block: bool) -> None:
        """Only the commands that are there now, so that a flood of them cannot stop the steps."""
        for _ in range(max(self._commands.qsize(), block)):
            command, future = self._commands.get()
            self._busy_since, result = time.monotonic(), None
            try:
                result = command(self._scheduler.queues) if self.alive else None
            finally:
                if future is not None:
                    self._calls.discard(future)
                    resolve(future, result)
        self._hand_back()

    def _step(self, plan: list[Planned]) -> None:
        scheduler, trace = self._scheduler, self._settings.trace
        logits = scheduler.run(plan)
        with self._recording:
            if not self.alive:
                return
            scheduler.record(plan, logits)
        self.meter.note_total(scheduler.totals.generated)
        if trace & {"steps", "tensors"}:
            self._events.emit(
                describe_step(self.label, scheduler, plan, logits if "tensors" in trace else None)
            )

    def _hand_back(self) -> None:
        while self._scheduler.finished:
            job, error = self._scheduler.finished.pop(0)
            with self._lock:
                future = self._jobs.pop(job, None)
            if future is not None and error is not None:
                future.set_exception(error)
            elif future is not None:
                future.set_result(None)

    def _recover(self, error: Exception, present: list[Sequence]) -> None:
        scheduler = self._scheduler
        with self._recording:
            if not self.alive:
                return
            self._state = "restarting"
        logger.debug("%s had a fault", self.label, exc_info=error)
        scheduler.queues.clear()
        if (culprit := self._budget.blame(present)) is not None:
            scheduler.finish(
                culprit, DeviceFailed(f"This request keeps making {self.label} fail: {gist(error)}.")
            )
        while self.alive and not self._budget.spent and not isinstance(error, Stuck):
            error.__traceback__ = None  # It holds the old engine's memory.
            try:
                scheduler.queues.engine = self._build()
                scheduler.cost_model = self.cost_model
            except Exception as again:
                error = again
                self._budget.blame([])
                continue
            with self._lock:
                self._state = "idle" if self.alive else self._state
            self.restarts += 1
            logger.warning("%s was restarted: %s", self.label, gist(error))
            self._events.emit(DeviceChanged(device=self.label, change="restarted", reason=gist(error)))
            return
        self._hand_back()
        self._end("retired", gist(error))

    def _end(self, state: DeviceState, reason: str) -> None:
        with self._recording, self._lock:
            if not self.alive:
                return
            self._state, self.failure = state, reason
            jobs, self._jobs = self._jobs, {}
            calls = list(self._calls)
        self._commands.put((lambda _: None, None))
        if state == "retired":
            logger.error("%s was retired: %s", self.label, reason)
            self._events.emit(DeviceChanged(device=self.label, change="retired", reason=reason))
        for job in jobs:
            job.strikes = 0
        for future in (*jobs.values(), *calls):
            resolve(future, None)
