"""The supervisor owns a runtime's actors, the loop that serves them, and the workers that they use."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import anyio
from msgspec.structs import replace

from kvactors._base.threads import (
    Promise,
    ThreadPool,
    loop_caller,
    start_thread,
    until_done,
    wait_shielded,
)
from kvactors.actors.actor import Actor
from kvactors.actors.admission import admitting
from kvactors.actors.context import RuntimeContext
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.name_queue import NameQueue
from kvactors.actors.registry import Registry, variants
from kvactors.actors.verbs import VERBS
from kvactors.engine.sequence import SequenceFactory
from kvactors.errors import Closed, InvalidRequest, SnapshotError
from kvactors.events import EventLog
from kvactors.history.tree import History
from kvactors.kvcache.base import KvImage
from kvactors.models import Model
from kvactors.settings import Settings
from kvactors.store import archive, snapshot
from kvactors.store.record import Record
from kvactors.templates.model_text import ModelText
from kvactors.workers.base import Worker
from kvactors.workers.local import LocalWorkers
from kvactors.workers.router import Router
from kvactors.workers.worker import LocalWorker

TICK = 0.1
MAX_HOLD = 0.5
MAX_CALLBACK_THREADS = 256
_store_owners: set["Supervisor"] = set()


class WorkerGroup(Protocol):
    """Workers that have started on one model: this machine's, or a cluster's."""

    model: Model
    text: ModelText
    sequences: SequenceFactory

    @property
    def workers(self) -> Sequence[Worker]: ...

    async def watch(self) -> None:
        """Looks after the workers until it is cancelled."""

    def stop(self) -> None: ...


class _Lease:
    """The runtime closes when nothing refers to its lease any more."""


class Supervisor:
    """Runs the actors' event loop on a thread of its own, so that handles work from any loop, or none."""

    def __init__(
        self, group: WorkerGroup, settings: Settings, events: EventLog, closing: Promise[None] | None = None
    ) -> None:
        """Setting `closing` closes the supervisor, even if Ctrl-C kept the caller from getting it."""
        self._group, self._pid = group, os.getpid()
        self._lease: weakref.ref[_Lease] | None = None
        self._closing: Promise[None] = closing or Promise()
        self._ended: Promise[None] = Promise()
        self._thread: threading.Thread | None = None
        started: Promise[RuntimeContext] = Promise()
        try:
            atexit.register(self.shut_down)
            start_thread(partial(self._run, settings, events, started), "kvactors-supervisor")
            self.ctx = started.result()
        except BaseException:
            self.shut_down()
            raise

    @classmethod
    def local(cls, source: Any, settings: Settings, closing: Promise[None] | None = None) -> "Supervisor":
        """Starts a supervisor on this machine's devices. Blocks until they are ready."""
        events, closing, group = EventLog(settings.on_event), closing or Promise(), None
        try:
            group = LocalWorkers(source, settings, events)
            return cls(group, settings, events, closing)
        except BaseException:
            closing.set(None)
            if group is not None:
                group.stop()
            raise

    @property
    def closed(self) -> bool:
        return self._closing.done()

    @property
    def _unused(self) -> bool:
        return self._lease is not None and self._lease() is None

    def lease(self) -> object:
        if self._lease is None or (lease := self._lease()) is None:
            self._lease = weakref.ref(lease := _Lease())
        return lease

    async def spawn(
        self,
        messages: list[dict[str, Any]],
        name: str | None,
        device: str | None,
        changes: Any,
        *,
        temporary: bool = False,
        meta: dict[str, Any] | None = None,
    ) -> Actor:
        self.ctx.registry.check_open()
        processor = self.ctx.processor
        names = self.ctx.registry.numbered(temporary) if name is None else [name]
        options = processor.merge(processor.defaults, changes)
        await processor.check_grammar(options)
        history = await processor.compose(
            lambda builder: builder.appended(messages), History(), options, messages
        )
        async with admitting(self.ctx) as admission:
            record = Record("", history, options, meta=meta or {})
            return await admission.place(names, record, device, temporary=temporary)

    async def load(self, path: Path, name: str | None, device: str | None) -> Actor:
        record, image = await self._read(path)
        names = variants(record.name) if name is None else [name]
        async with admitting(self.ctx) as admission:
            return await admission.place(names, record, device, image)

    async def restore(self, folder: Path, prefix: str) -> tuple[list[tuple[str, Actor]], dict[str, Any]]:
        """Returns a checkpoint's conversations, each with its saved name, and the checkpoint's meta."""
        self.ctx.registry.check_open()
        index = await self.ctx.files.run(partial(archive.read_index, folder))
        restored: list[tuple[str, Actor]] = []
        async with admitting(self.ctx) as admission:
            for file in index.snapshots:
                record, image = await self._read(folder / file)
                actor = await admission.place(variants(prefix + record.name), record, None, image)
                restored.append((record.name, actor))
            renamed = {saved: actor.name for saved, actor in restored}
            for saved, actor in restored:
                lineage, options = actor.lineage, actor.options
                lineage = replace(lineage, parent=renamed.get(lineage.parent or "", lineage.parent))
                if actor.name != saved:  # It stays the same agent: in a group, and in what it draws.
                    lineage = replace(lineage, member=lineage.member or saved)
                    if self.ctx.settings.seed is not None:
                        options = replace(options, seed_key=options.seed_key or saved)
                actor.committed = replace(actor.committed, lineage=lineage, options=options)
        return restored, index.meta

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

    def begin_closing(self) -> None:
        self._closing.set(None)

    async def close(self) -> None:
        """Waits until all is closed. In a forked child it does nothing, as the threads are the parent's."""
        if self._pid == os.getpid():
            try:
                self.begin_closing()
                self.ctx.registry.close()
                await wait_shielded(self._ended)
            except KeyboardInterrupt:  # A second one ends the wait, and the closing goes on by itself.
                self.shut_down()
                raise
            self.shut_down()

    def shut_down(self) -> None:
        """Closes, and blocks until that is done. It also suits a start that failed or was interrupted."""
        if self._pid != os.getpid():
            return
        self.begin_closing()
        if self._thread is None:  # If the thread still starts, it sees `_closing` and opens nothing.
            atexit.unregister(self.shut_down)
            self._group.stop()
        else:
            self._ended.block()
            self._thread.join()

    async def _read(self, path: Path) -> tuple[Record, KvImage | None]:
        self.ctx.registry.check_open()
        header, record, image = await self.ctx.files.run(partial(snapshot.read, path))
        if header.tokenizer_fingerprint != self.ctx.processor.tokenizer.fingerprint:
            raise SnapshotError(
                f"{path} was saved with another tokenizer, that of {header.model}. Load that model."
            )
        try:
            self.ctx.processor.check_record(record)
        except InvalidRequest as error:
            raise SnapshotError(f"{path} does not suit this model: {error}") from None
        return record, image

    def _run(self, settings: Settings, events: EventLog, started: Promise[RuntimeContext]) -> None:
        self._thread = threading.current_thread()
        try:
            if self.closed:
                raise Closed("The runtime's start was interrupted.")
            anyio.run(self._main, settings, events, started)
        except BaseException as error:
            if started.done():
                raise
            started.fail(error)
        finally:
            try:
                self._group.stop()
                if started.error() is None:
                    ctx = started.result()
                    for pool in (ctx.processor, ctx.files, ctx.callbacks, ctx.persistence):
                        if pool is not None:
                            pool.close()
            finally:
                atexit.unregister(self.shut_down)
                self._ended.set(None)

    async def _main(self, settings: Settings, events: EventLog, started: Promise[RuntimeContext]) -> None:
        group = self._group
        router = Router(group.workers)
        processor = InputProcessor(group.model, group.text, group.sequences, router)
        persistence, registry = None, Registry[Actor](_age)
        if settings.store is not None:
            from kvactors.actors.persistence import Persistence  # Only here, as it would slow every start.

            for earlier in _store_owners.copy():  # One that is on its way out may still hold this store.
                if earlier._pid == self._pid and (earlier.closed or earlier._unused):
                    earlier.begin_closing()
                    await until_done(earlier._ended)
            _store_owners.add(self)
            self._ended.listen(partial(_store_owners.discard, self))
            persistence = Persistence(settings.store, settings, processor.origin)
            registry = Registry(_age, persistence.database, persistence.database.first_number)
        async with anyio.create_task_group() as tasks:
            start_task = partial(loop_caller(), tasks.start_soon)
            ctx = RuntimeContext(
                settings=settings,
                processor=processor,
                verbs=VERBS,
                router=router,
                registry=registry,
                names=NameQueue(start_task),
                persistence=persistence,
                events=events,
                files=ThreadPool("files", 4),
                callbacks=ThreadPool("callbacks", 1),
                start_task=start_task,
                lease=self.lease,
            )
            started.set(ctx)
            tasks.start_soon(group.watch)
            while not await until_done(self._closing, TICK):
                ctx.router.rebalance()
                if persistence:
                    persistence.unload_idle()
                ctx.callbacks.grow_if_stuck(MAX_CALLBACK_THREADS)
                if self._unused:
                    self.begin_closing()
            ctx.registry.close()
            for last in [actor.mailbox.close() for actor in ctx.registry.living()]:
                await until_done(last.outcome)
            await ctx.names.close()
            tasks.cancel_scope.cancel()


def _age(actor: Actor) -> int:
    return actor.binding.seq_id
