"""A device's thread: it steps the engine, obeys commands between steps, and rebuilds after a fault."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Lock

from kvactors._base.fair_pool import FairPool
from kvactors._base.own_threads import start_thread
from kvactors._base.threads import Promise
from kvactors.backends.inference import CANCEL_GRACE
from kvactors.backends.runner import Fault, Stuck, gist
from kvactors.engine.engine import Engine
from kvactors.engine.jobs import Export, KvOp, Update
from kvactors.engine.sequence import Sequence, SequenceFactory
from kvactors.errors import DeviceFailed, KvActorsError, ModelError, as_error
from kvactors.events import DeviceChanged, DeviceState, DeviceStats, Event, EventLog, KvUse
from kvactors.kvcache.base import CacheKey, CacheUsage, Tokens
from kvactors.workers.base import Assignment, Call, Worker
from kvactors.workers.gil import QuickSwitching
from kvactors.workers.loading import BackendLoader
from kvactors.workers.metrics import Meter
from kvactors.workers.restarts import RestartBudget
from kvactors.workers.watchdog import Watchdog

logger = logging.getLogger("kvactors")


class LocalWorker(Worker):
    """Other threads queue *commands*, which are calls that the worker's own thread makes between steps."""

    engine: Engine
    """Other threads may use only the engine's read-only methods."""
    sequences: SequenceFactory
    """The worker's owner sets this, having made it while the device compiles."""

    def __init__(self, loader: BackendLoader, events: EventLog, grammar_pool: FairPool) -> None:
        """Starts the thread, which builds the engine and then sets `ready`."""
        super().__init__(loader.plan.label)
        self.ready: Promise[None] = Promise()
        self.plan = loader.plan
        self._events, self._grammar_pool = events, grammar_pool
        self._budget, self._restarts = RestartBudget(loader.settings.max_restarts), 0
        self._meter, self._watchdog = Meter(), Watchdog()
        # An inference first gets the time to cancel itself, which a restart can follow.
        self._step_limit = loader.settings.watchdog + CANCEL_GRACE + 1
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        """None only wakes the thread, so that it sees that it is to end."""
        self._added: dict[Sequence, Assignment] = {}
        self._exports: dict[int, Call] = {}
        """The calls that wait for an image, by the id of their Export."""
        self._applied: list[Call] = []
        """The calls of other operations, which have been done and are yet to be answered."""
        self._state_lock = Lock()
        self._loader = loader
        self._thread = start_thread(self._main, f"kvactors-{self.label}")

    def cache_usage(self, seq_id: int) -> CacheUsage:
        return self.engine.cache_usage(seq_id) if self.alive else CacheUsage()

    def kv_use(self) -> KvUse:
        return self.engine.kv_use() if self.alive else KvUse()

    def match_prefix(self, tokens: Tokens, key: CacheKey) -> int:
        return self.engine.match_prefix(tokens, key)

    def hold(self, released: Promise[None], seconds: float) -> None:
        """Takes no step until `released`, or for `seconds` at most."""
        self._commands.put(partial(released.block, seconds))

    def check_watchdog(self) -> None:
        """Abandons a thread that does not return. Call it several times a second."""
        if self.alive and self._watchdog.expired():
            self._end("retired", f"it did not answer for {self._watchdog.limit:.0f} s")

    def stop(self) -> None:
        self._end("closed", "the runtime is closed")

    def join(self) -> None:
        while self._thread.is_alive() and not self._watchdog.expired():
            self._thread.join(0.1)

    def _device_stats(self) -> DeviceStats:
        engine, capabilities, totals = self.engine, self.capabilities, self.engine.totals
        return DeviceStats(
            name=self.label,
            engine=capabilities.kind,
            kernels=capabilities.kernels,
            kernels_note=capabilities.kernels_note,
            state=self.state,
            max_context=capabilities.context,
            kv_budget=capabilities.budget,
            bytes_per_token=capabilities.bytes_per_token,
            state_bytes=capabilities.state_bytes,
            running=engine.running,
            steps=totals.steps,
            computed_tokens=totals.computed,
            cached_tokens=totals.cached,
            generated_tokens=totals.generated,
            drafted_tokens=totals.drafted,
            accepted_tokens=totals.accepted,
            tokens_per_second=self._meter.tokens_per_second(),
            busy_seconds=totals.seconds,
            prompt_seconds=totals.prompt_seconds,
            reply_seconds=totals.seconds - totals.prompt_seconds,
            restarts=self._restarts,
        )

    def _start(self, assignment: Assignment) -> None:
        assignment.ended.listen(partial(self._commands.put, partial(self._remove, assignment)))
        if assignment.job.options.constrained:
            self._grammar_pool.start(partial(self._build, assignment), assignment.job.options.cache_salt)
        else:
            self._build(assignment)

    def _build(self, assignment: Assignment) -> None:
        """Makes the job's sequence outside the worker's thread, as a grammar is slow to compile."""
        try:
            if not assignment.ended.done():
                assignment.sequence = self.sequences.build(assignment.job)
            self._commands.put(partial(self._add, assignment))
        except BaseException as error:  # A panic in a Rust library is no Exception.
            assignment.receive(Update(finished=True, error=as_error(error, "Preparing the request")))

    def _apply(self, op: KvOp, call: Call) -> None:
        self._commands.put(partial(self._apply_now, op, call))

    def _main(self) -> None:
        started = time.monotonic()
        try:
            self.engine = Engine(self.label, self._loader.settings, self._loader.load)
            self._emit(self.engine.step().events)  # A traced pool reports that it was created.
        except BaseException as error:
            self.state = "retired"
            unknown = ModelError(f"{self.label} cannot run the model: {gist(error)}")
            self.ready.fail(error if isinstance(error, KvActorsError) else unknown)
            return
        self._rebuild_limit = self._step_limit + 3 * (time.monotonic() - started)
        self._built()
        self.ready.set(None)
        try:
            while self.alive:
                try:
                    self._work()
                except Fault as fault:
                    self._recover(fault)
        except BaseException as error:
            logger.exception("The thread of %s failed", self.label)
            self._end("retired", gist(error))
        self._added.clear()
        self.engine.release()

    def _built(self) -> None:
        self.capabilities, self.cost_model = self.engine.capabilities, self.engine.cost_model

    def _emit(self, events: list[Event]) -> None:
        for event in events if self.alive else ():
            self._events.emit(event)

    def _work(self) -> None:
        """Obeys only the commands that are there now, so that a flood of them cannot stop the steps."""
        for _ in range(max(self._commands.qsize(), not self.engine.busy)):
            self._watchdog.allow(math.inf)
            if (command := self._commands.get()) is None or not self.alive:
                return
            self._watchdog.allow(self._step_limit)
            command()
        # With no job this step only reports block events, which a caller should find there on return.
        if not self._added and self.engine.busy:
            self._step()
        while self._applied:
            self._applied.pop(0).set(None)
        if self._added:
            with QuickSwitching():
                self._step()

    def _add(self, assignment: Assignment) -> None:
        if assignment.sequence is None or assignment.ended.done():
            assignment.end()  # Again, in case Ctrl-C stopped its canceller before the actor was woken.
        else:
            self._added[assignment.sequence] = assignment
            self.engine.add(assignment.seq_id, assignment.sequence)

    def _remove(self, assignment: Assignment) -> None:
        if assignment.sequence is not None and assignment.sequence in self._added:
            del self._added[assignment.sequence]
            self.engine.abort(assignment.seq_id)

    def _apply_now(self, op: KvOp, call: Call) -> None:
        if isinstance(op, Export):
            self._exports[id(op)] = call
        else:
            self._applied.append(call)
        self.engine.apply(op)

    def _step(self) -> None:
        self._watchdog.allow(self._step_limit)
        output = self.engine.step()
        self._meter.note_total(self.engine.totals.generated)
        if output.events:
            self._emit(output.events)
        for op, image in output.exported:
            if (call := self._exports.pop(id(op), None)) is not None:
                call.set(image)
        for sequence, update in output.updates.items():
            self._added[sequence].receive(update)

    def _recover(self, fault: Fault) -> None:
        """Rebuilds the engine, or retires the device. A job that is shown to cause the fault fails."""
        logger.debug("%s had a fault", self.label, exc_info=fault)
        reason, stuck, culprit = gist(fault), isinstance(fault, Stuck), self._budget.blame(fault.sequences)
        fault.__traceback__ = fault.__cause__ = fault.__context__ = None  # They hold the old engine's memory.
        self._become("restarting")
        self._watchdog.allow(self._rebuild_limit)
        self.engine.release()
        self._exports.clear()
        self._drop_calls()
        failed = self._added.get(culprit) if culprit else None
        if failed is not None:
            self._remove(failed)
        while self.alive and not stuck and not self._budget.spent and self.state == "restarting":
            self._watchdog.allow(self._rebuild_limit)
            try:
                self.engine.rebuild()
            except Exception as again:
                reason, stuck = gist(again), isinstance(again, Stuck)
                self._budget.blame([])
            else:
                self._restarts += 1
                self._built()
                if self._become("idle"):
                    logger.warning("%s was restarted: %s", self.label, reason)
                    self._events.emit(DeviceChanged(device=self.label, change="restarted", reason=reason))
        if failed is not None:
            error = DeviceFailed(f"This request keeps making {self.label} fail: {gist(fault)}.")
            failed.receive(Update(finished=True, error=error))
        if self.state == "restarting":
            self._end("retired", reason)

    def _become(self, state: DeviceState, failure: str = "") -> bool:
        """Returns False if the worker was retired or closed, which is final."""
        with self._state_lock:
            if alive := self.alive:
                self.failure, self.state = failure, state
        return alive

    def _end(self, state: DeviceState, reason: str) -> None:
        if self._become(state, reason):
            self._commands.put(None)
            if state == "retired":
                logger.error("%s was retired: %s", self.label, reason)
                self._events.emit(DeviceChanged(device=self.label, change="retired", reason=reason))
            self._drop_work()
