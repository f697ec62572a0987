"""What a runtime is wherever its devices are: named conversations, and the loop that serves them."""

import atexit
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import anyio

from kvactors._threads import loop_caller, off_loop, resolve, run_blocking, settle, start_thread, wait
from kvactors.actors.history import History
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.mailbox import Mailbox
from kvactors.errors import Closed, InvalidRequest, SnapshotError
from kvactors.events import ActorStats, DeviceStats, EventLog
from kvactors.kvcache.base import KvImage
from kvactors.options import Options
from kvactors.store import snapshot
from kvactors.text.transcript import Transcript


class Member(Protocol):
    """What a handle needs of its conversation. All of it is safe from any thread."""

    name: str
    mailbox: Mailbox
    history: History
    options: Options
    handles: dict[type, Any]

    @property
    def processor(self) -> InputProcessor: ...

    @property
    def engine(self) -> str: ...

    @property
    def log(self) -> Transcript: ...

    def stats(self) -> ActorStats: ...


M = TypeVar("M", bound=Member)


class Registry(ABC, Generic[M]):
    """The loop has a thread of its own, so that handles work from any loop, or from none."""

    processor: InputProcessor

    def __init__(self, events: EventLog) -> None:
        self.events = events
        self.actors: dict[str, M] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._closing: Future[None] = Future()
        self._ended: Future[None] = Future()

    @property
    @abstractmethod
    def context(self) -> int:
        """The longest log that some device can serve."""

    @abstractmethod
    def device_stats(self) -> list[DeviceStats]: ...

    @abstractmethod
    async def admit(
        self, name: str | None, log: Transcript, options: Options, device: str | None, image: KvImage | None
    ) -> M:
        """A new conversation, from parts that have been checked."""

    @abstractmethod
    async def _watch(self) -> None:
        """Looks after the devices until it is cancelled."""

    @abstractmethod
    def _stop(self) -> None:
        """Lets go of the devices."""

    async def spawn(
        self, messages: list[dict[str, Any]], name: str | None, device: str | None, changes: Any
    ) -> M:
        self.check_open()
        processor, empty = self.processor, Transcript()
        options = processor.merge(processor.defaults, changes)
        await processor.check_grammar(options)
        log = await processor.add(empty, messages, options, self.context, reply=False)
        log = processor.fit(empty, log, options, self.context, reply=False)
        return await self.admit(name, log, options, device, None)

    async def load(self, path: Path, name: str | None, device: str | None) -> M:
        self.check_open()
        processor, (header, image) = self.processor, await off_loop(partial(snapshot.read, path))
        if header.tokenizer_fingerprint != processor.tokenizer.fingerprint:
            raise SnapshotError(
                f"{path} was saved with another tokenizer, that of {header.model}. Load that model."
            )
        try:
            processor.check_tokens(header.transcript.tokens)
            options = processor.merge(header.options, {})
        except InvalidRequest as error:
            raise SnapshotError(f"{path} does not suit this model: {error}") from None
        if name is None and header.name not in self.actors:
            name = header.name
        return await self.admit(name, header.transcript, options, device, image)

    def register(self, name: str | None, make: Callable[[str], M]) -> M:
        """Add what `make` gives for `name`, or for a free name."""
        with self._lock:
            self.check_open()
            if name is None:
                name = next(free for n in self._numbers if (free := f"chat-{n}") not in self.actors)
            elif not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
                raise InvalidRequest(f"A name is 1 to 200 printable characters, not {name!r:.80}.")
            elif name in self.actors:
                raise InvalidRequest(f"There is already a conversation named {name!r}.")
            actor = self.actors[name] = make(name)
            return actor

    def release(self, actor: M) -> None:
        with self._lock:
            del self.actors[actor.name]

    def living(self) -> list[M]:
        with self._lock:
            return list(self.actors.values())

    async def close(self) -> None:
        self.begin_closing()
        await settle(self._ended)
        self._thread.join()
        atexit.unregister(self._close_at_exit)

    def begin_closing(self) -> None:
        with self._lock:
            resolve(self._closing, None)

    @property
    def closed(self) -> bool:
        return self._closing.done()

    def check_open(self) -> None:
        if self.closed:
            raise Closed("The runtime is closed.")

    def _start_loop(self) -> Callable[[Callable[[], Awaitable[None]]], None]:
        """Returns a function with which any thread can start a task there."""
        started: Future[Callable[[Callable[[], Awaitable[None]]], None]] = Future()
        self._thread = start_thread(partial(anyio.run, self._main, started), "kvactors-supervisor")
        atexit.register(self._close_at_exit)
        return started.result()

    def _close_at_exit(self) -> None:
        run_blocking(self.close())

    async def _main(self, started: Future[Any]) -> None:
        try:
            async with anyio.create_task_group() as group:
                started.set_result(partial(loop_caller(), group.start_soon))
                group.start_soon(self._watch)
                await wait(self._closing)
                for envelope in [actor.mailbox.close() for actor in self.living()]:
                    await wait(envelope.outcome)
                group.cancel_scope.cancel()
        finally:
            try:
                self._stop()
            finally:
                self._ended.set_result(None)
