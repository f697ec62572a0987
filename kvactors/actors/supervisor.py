"""The supervisor owns a runtime's actors, the loop that serves them, and the workers that they use."""

import atexit
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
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
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.name_queue import NameQueue
from kvactors.actors.registry import Registry, variants
from kvactors.engine.sequence import SequenceFactory
from kvactors.errors import InvalidRequest, KvActorsError, SnapshotError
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
Admit = Callable[[Iterable[str], Record, str | None, KvImage | None], Awaitable[Actor]]
"""Makes a conversation of a record, under the first of some names that is free."""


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
    """The runtime closes when this is gone."""


class Supervisor:
    """The loop has a thread of its own, so that handles work from any loop, or from none."""

    def __init__(self, group: WorkerGroup, settings: Settings, events: EventLog) -> None:
        self._group, self._pid = group, os.getpid()
        self._lease: weakref.ref[_Lease] | None = None
        self._closing: Promise[None] = Promise()
        self._ended: Promise[None] = Promise()
        started: Promise[RuntimeContext] = Promise()
        main = partial(self._main, settings, events, started)
        self._thread = start_thread(partial(self._run, main, started), "kvactors-supervisor")
        try:
            atexit.register(self._close_at_exit)
            self.ctx = started.result()
        except BaseException:
            self.begin_closing()
            raise

    @classmethod
    def local(cls, source: Any, settings: Settings) -> "Supervisor":
        """On this machine's devices. Blocks until they are ready."""
        events = EventLog(settings.on_event)
        return cls(LocalWorkers(source, settings, events), settings, events)

    @property
    def closed(self) -> bool:
        return self._closing.done()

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
        stored: bool = True,
    ) -> Actor:
        """Without `stored`, it stays out of the store."""
        self.ctx.registry.check_open()
        processor = self.ctx.processor
        names = self.ctx.registry.numbered() if name is None else [name]
        options = processor.merge(processor.defaults, changes)
        await processor.check_grammar(options)
        compose = partial(processor.for_spawn, messages, options, self.ctx.router.context)
        history = await processor.run(compose, History(), (messages, options))
        async with self._admitting(stored) as admit:
            return await admit(names, Record("", history, options), device, None)

    async def load(self, path: Path, name: str | None, device: str | None) -> Actor:
        record, image = await self._read(path)
        async with self._admitting() as admit:
            return await admit(variants(record.name) if name is None else [name], record, device, image)

    async def restore(self, folder: Path, prefix: str) -> tuple[list[tuple[str, Actor]], dict[str, Any]]:
        """Each of a checkpoint's conversations with its saved name, or none of them; and its meta."""
        self.ctx.registry.check_open()
        index = await self.ctx.files.run(partial(archive.read_index, folder))
        restored: list[tuple[str, Actor]] = []
        async with self._admitting() as admit:
            for file in index.snapshots:
                record, image = await self._read(folder / file)
                restored.append(
                    (record.name, await admit(variants(prefix + record.name), record, None, image))
                )
            renamed = {saved: actor.name for saved, actor in restored}
            for _, actor in restored:
                if (parent := actor.lineage.parent) in renamed:
                    actor.lineage = replace(actor.lineage, parent=renamed[parent])
        return restored, index.meta

    @contextmanager
    def together(self) -> Iterator[None]:
        """The devices pause, for MAX_HOLD at most, until what the block submits has reached them."""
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
        """A forked child has nothing to close: the threads are its parent's."""
        if self._pid == os.getpid():
            self.ctx.registry.close()
            self.begin_closing()
            await wait_shielded(self._ended)
            self._thread.join()

    def _close_at_exit(self) -> None:
        """Unlike `close`, this also suits a supervisor whose start failed or was interrupted."""
        if self._pid == os.getpid():
            self.begin_closing()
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

    @asynccontextmanager
    async def _admitting(self, stored: bool = True) -> AsyncIterator[Admit]:
        """The conversations that the block admits are stored together at its end, or else none is left."""
        ctx, persistence, made = self.ctx, self.ctx.persistence if stored else None, list[Actor]()

        async def admit(
            names: Iterable[str], record: Record, device: str | None, image: KvImage | None
        ) -> Actor:
            tokens = record.history.log.tokens
            binding = DeviceBinding.place(ctx.router, tokens, record.options, device)

            def make(free: str) -> Actor:
                made.append(Actor(ctx, record._replace(name=free), binding, persistence=persistence))
                return made[-1]

            actor = ctx.registry.add(names, make)
            await binding.enter(tokens, image)
            actor.announce("spawned")
            return actor

        try:
            yield admit
            if persistence:
                await persistence.create(made)
        except BaseException as error:
            for actor in made:
                actor.discarded = True
            # After an error of ours nothing was stored. All are told first, in case of a second interrupt.
            ours = isinstance(error, KvActorsError)
            for gone in [
                actor.mailbox.close().outcome if ours else lifecycle.delete(actor) for actor in made
            ]:
                await wait_shielded(gone)
            raise

    def _run(self, main: Callable[[], Awaitable[None]], started: Promise[RuntimeContext]) -> None:
        try:
            anyio.run(main)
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
                atexit.unregister(self._close_at_exit)
                self._ended.set(None)

    async def _main(self, settings: Settings, events: EventLog, started: Promise[RuntimeContext]) -> None:
        group = self._group
        processor = InputProcessor(group.model, group.text, group.sequences)
        persistence, registry = None, Registry[Actor](_age)
        if settings.store is not None:
            from kvactors.actors.persistence import Persistence  # Only here, as it would slow every start.

            persistence = Persistence(settings.store, settings, processor.origin)
            registry = Registry(_age, persistence.database, persistence.database.first_number)
        async with anyio.create_task_group() as tasks:
            start_task = partial(loop_caller(), tasks.start_soon)
            ctx = RuntimeContext(
                settings=settings,
                processor=processor,
                router=Router(group.workers),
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
                if self._lease is not None and self._lease() is None:
                    self.begin_closing()
            ctx.registry.close()
            for closing in [actor.mailbox.close() for actor in ctx.registry.living()]:
                await until_done(closing.outcome)
            await ctx.names.close()
            tasks.cancel_scope.cancel()


def _age(actor: Actor) -> int:
    return actor.binding.seq_id
