"""The supervisor owns a runtime's actors, the loop that serves them, and the workers that they use."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, Protocol, Self

import anyio

from kvactors._base.own_threads import start_thread, stop_if_closed
from kvactors._base.threads import Promise, ThreadPool, loop_caller, until_done, wait_shielded
from kvactors.actors.context import RuntimeContext
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.name_queue import NameQueue
from kvactors.actors.registry import Registry
from kvactors.actors.verbs import VERBS
from kvactors.engine.sequence import SequenceFactory
from kvactors.events import EventLog
from kvactors.models import Model
from kvactors.settings import Settings
from kvactors.templates.model_text import ModelText
from kvactors.workers.base import Worker
from kvactors.workers.router import Router
from kvactors.workers.worker import LocalWorker

TICK = 0.1
MAX_HOLD = 0.5
MAX_CALLBACK_THREADS = 256
_store_owners: set["Supervisor"] = set()


class WorkerGroup(Protocol):
    """The workers of one model: this machine's, or a cluster's."""

    model: Model
    text: ModelText
    sequences: SequenceFactory

    @property
    def workers(self) -> Sequence[Worker]: ...

    def start(self) -> None:
        """Blocks until the workers are ready. `stop` follows, even if this fails or is never called."""

    async def watch(self) -> None:
        """Looks after the workers until it is cancelled."""

    def stop(self) -> None: ...


MakeWorkers = Callable[[Settings, EventLog], WorkerGroup]


class _Lease:
    """The runtime closes when nothing refers to its lease any more."""


class Supervisor:
    """Runs the actors' event loop on a thread of its own, so that handles work from any loop, or none.

    That thread also starts and stops all the others, as Ctrl-C never lands in it.
    """

    group: WorkerGroup
    ctx: RuntimeContext

    def __init__(self, settings: Settings) -> None:
        self.closed = False
        """Setting it closes the runtime within a tick.

        Clean-up code sets it before calling `close` or `shut_down`, as a second Ctrl-C can skip a call.
        """
        self.blocks: list[weakref.ref[Any]] = []
        """For each `with` block around the runtime, an object that lives until the block ends."""
        self._settings, self._events, self._pid = settings, EventLog(settings.on_event), os.getpid()
        self._lease: weakref.ref[_Lease] | None = None
        self._thread: threading.Thread | None = None
        self._started, self._woken, self._ended = Promise[None](), Promise[None](), Promise[None]()

    def start(self, make_workers: MakeWorkers) -> Self:
        """Blocks until the devices are ready. The model loads in this thread, so Ctrl-C stops a download."""
        self.group = make_workers(self._settings, self._events)
        atexit.register(self.shut_down)
        start_thread(self._run, "kvactors-supervisor", lambda: self.closed)
        self._started.result()
        return self

    def lease(self) -> object:
        if self._lease is None or (lease := self._lease()) is None:
            self._lease = weakref.ref(lease := _Lease())
        return lease

    @contextmanager
    def together(self) -> Iterator[None]:
        """Pauses the devices, for MAX_HOLD at most, until what the block submits has reached them."""
        arrived: Promise[None] = Promise()

        async def release() -> None:
            arrived.set(None)

        for worker in self.ctx.router.workers:
            if isinstance(worker, LocalWorker):
                worker.hold(arrived, MAX_HOLD)
        try:
            yield
        finally:
            self.ctx.start_task(release)  # Behind the tasks of the actors that got mail.

    async def close(self) -> None:
        """Waits until a runtime that has started is closed. A forked child leaves its parent's alone."""
        self.closed = True
        if self._started.done() and self._pid == os.getpid():
            try:
                self._woken.set(None)
                await wait_shielded(self._ended)
            except KeyboardInterrupt:  # A second one ends the wait, and the closing goes on by itself.
                self.shut_down()
                raise
            finally:
                if self._ended.done():  # This joins the thread, also for a task that was cancelled meanwhile.
                    self.shut_down()

    def shut_down(self) -> None:
        """Closes, and blocks until that is done. It also suits a start that failed or was interrupted."""
        self.closed = True
        if self._thread is None:  # If the thread still starts, it sees `closed` and opens nothing.
            atexit.unregister(self.shut_down)
        elif self._pid == os.getpid():
            self._woken.set(None)
            self._ended.block()
            self._thread.join()

    @property
    def _unwanted(self) -> bool:
        return self.closed or any(held() is None for held in filter(None, [self._lease, *self.blocks]))

    def _run(self) -> None:
        self._thread = threading.current_thread()
        try:
            with ExitStack() as resources:
                try:
                    stop_if_closed()
                    self.group.start()
                    stop_if_closed()
                    anyio.run(self._main, resources)
                finally:
                    self.group.stop()
        except BaseException as error:
            if self._started.done():
                raise
            self._started.fail(error)
        finally:
            atexit.unregister(self.shut_down)
            self._ended.set(None)

    async def _main(self, resources: ExitStack) -> None:
        group, settings, router = self.group, self._settings, Router(self.group.workers)
        processor = InputProcessor(group.model, group.text, group.sequences, router)
        persistence, registry = None, Registry()
        if settings.store is not None:
            from kvactors.actors.persistence import Persistence  # Only here, as it would slow every start.

            for earlier in _store_owners.copy():  # One that is on its way out may still hold this store.
                if earlier._pid == self._pid and earlier._unwanted:
                    earlier._woken.set(None)
                    await until_done(earlier._ended)
            _store_owners.add(self)
            resources.callback(_store_owners.discard, self)
            persistence = resources.enter_context(
                closing(Persistence(settings.store, settings, processor.origin))
            )
            registry = Registry(persistence.database, persistence.database.first_number)
        async with anyio.create_task_group() as tasks:
            start_task = partial(loop_caller(), tasks.start_soon)
            self.ctx = ctx = RuntimeContext(
                settings=settings,
                processor=resources.enter_context(closing(processor)),
                verbs=VERBS,
                router=router,
                registry=registry,
                names=NameQueue(start_task),
                persistence=persistence,
                events=self._events,
                files=resources.enter_context(closing(ThreadPool("files", 4))),
                callbacks=resources.enter_context(closing(ThreadPool("callbacks", 1))),
                start_task=start_task,
                lease=self.lease,
            )
            self._started.set(None)
            tasks.start_soon(group.watch)
            while not await until_done(self._woken, TICK) and not self._unwanted:
                router.rebalance()
                if persistence:
                    persistence.unload_idle()
                ctx.callbacks.grow_if_stuck(MAX_CALLBACK_THREADS)
            self.closed = True
            registry.close()
            for last in [actor.mailbox.close() for actor in registry.living()]:
                await until_done(last.outcome)
            await ctx.names.close()
            tasks.cancel_scope.cancel()
