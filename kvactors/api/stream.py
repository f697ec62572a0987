"""Replies in progress: a stream of deltas, or a result to collect later."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import anyio
from msgspec.structs import replace

from kvactors._base.misuse import warn_if_on_loop
from kvactors._base.option_keywords import Value
from kvactors._base.own_threads import in_runtime_thread
from kvactors._base.threads import News, Promise, run_blocking, until_done, wait, wait_shielded
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.callbacks import Callbacks
from kvactors.actors.mailbox import Envelope
from kvactors.actors.output_stream import Cursor
from kvactors.errors import InvalidRequest, KvActorsError, TimedOut
from kvactors.events import call_back
from kvactors.messages import Generate
from kvactors.replies import Delta, Reply

if TYPE_CHECKING:
    from kvactors.api.conversation import ConversationBase

T = TypeVar("T")
_open_streams: ContextVar[tuple["weakref.ref[Turn]", ...]] = ContextVar("open_streams", default=())


def refuse_inside_stream(actor: Actor) -> None:
    """Raises if the caller is reading a stream of `actor`, as it would wait for itself.

    A task that the reader started inherits its context, but may wait.
    """
    for reference in _open_streams.get():
        if (
            (turn := reference())
            and turn._actor is actor
            and turn._blocks_mail()
            and turn._reader == _current_task()
        ):
            raise InvalidRequest(
                "This conversation is busy with the stream block that you are in. "
                "Read the stream to its end or leave the block first."
            )


async def withdraw(actor: Actor, envelope: Envelope, cause: type[BaseException] | None) -> None:
    """Cancels a message, and waits until the log shows how it ended. A fork's twin is deleted again."""

    def delete_twin() -> Promise[None] | None:
        twin = None if envelope.outcome.error() else envelope.outcome.result()
        return lifecycle.delete(twin) if isinstance(twin, Actor) else None

    envelope.outcome.listen(delete_twin)  # The twin goes even if the wait below is broken off.
    actor.mailbox.cancel(envelope)
    if cause is not GeneratorExit:  # A coroutine that is being closed may not wait.
        await wait_shielded(envelope.outcome)
        if (gone := delete_twin()) is not None:
            await wait_shielded(gone)


class Turn(Generic[Value]):
    """An async context manager over a reply's deltas. Leaving it early cancels the reply."""

    def __init__(self, actor: Actor, envelope: Envelope) -> None:
        self._actor, self._envelope, self._lease = actor, envelope, actor.ctx.lease()
        self._entered = self._reported = False
        self._reader: object = None

    @property
    def reply(self) -> Reply[Value]:
        """The whole reply, once the stream has ended or the block has been left."""
        if not (replies := self.replies):
            raise InvalidRequest("There is no reply, as only an edit of a user's message is answered.")
        return replies[0]

    @property
    def replies(self) -> list[Reply[Value]]:
        """All the replies of a `Sample`, under the same conditions as `reply`."""
        if not self._envelope.outcome.done():
            raise InvalidRequest(
                "The reply is not finished. Read the stream to its end or leave the block first."
            )
        return _replies(self._envelope)

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InvalidRequest("A stream can be entered only once.")
        refuse_inside_stream(self._actor)
        still_open = (
            each for each in _open_streams.get() if (turn := each()) and not turn._envelope.outcome.done()
        )
        _open_streams.set((*still_open, weakref.ref(self)))
        self._reader = _current_task()
        try:
            self._actor.mailbox.post(self._envelope, waits=True)
        except BaseException:
            self._actor.mailbox.cancel(self._envelope)
            raise
        self._entered = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await withdraw(self._actor, self._envelope, kind)
        if kind is None and not self._reported:
            self._envelope.outcome.result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._entered:
            raise InvalidRequest("A stream is a context manager: use `with chat.stream(...) as turn`.")
        if (delta := await self._envelope.output.read()) is None:
            self._reported = True
            await wait(self._envelope.outcome)
            raise StopAsyncIteration
        return delta

    def _blocks_mail(self) -> bool:
        """Whether the stream holds its mailbox. One whose exit Ctrl-C skipped holds it no longer."""
        output, limit = self._envelope.output, self._actor.ctx.settings.stream_timeout
        return not output.released.done() and output.unread_seconds < limit


class Completion(Turn[Value]):
    """The stream of `Runtime.complete`, which closes its temporary conversation when it ends or is dropped.

    Like OpenAI's streams, it can also be read with no `with` block.
    """

    def __init__(self, chat: "ConversationBase") -> None:
        super().__init__(chat._actor, Envelope(Generate(), None, streamed=True))
        Pending(self._actor, self._envelope).then_close()
        close_when_dropped(self, chat)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await super().__aexit__(kind, error, traceback)
        finally:
            if kind is not GeneratorExit:  # A coroutine that is being closed may not wait.
                await wait_shielded(self._actor.mailbox.close().outcome)

    async def __anext__(self) -> Delta:
        if not self._entered:
            await self.__aenter__()
        try:
            return await super().__anext__()
        except Exception:  # The stream's end, or its error
            await wait_shielded(self._actor.mailbox.close().outcome)
            raise


class Pending(Generic[T]):
    """A message that has been sent. Await it, or call `result`."""

    def __init__(
        self, actor: Actor, envelope: Envelope, handle: Callable[[Actor], Any] | None = None
    ) -> None:
        """`handle` turns the actor that a fork results in into a conversation."""
        self._actor, self._envelope, self._handle = actor, envelope, handle
        self.outcome = envelope.outcome
        self._callbacks: Callbacks | None = None
        self._lock = threading.Lock()

    def then_close(self) -> Self:
        """Has the conversation close as soon as this message ends, which frees its KV."""
        self.outcome.listen(self._actor.mailbox.close)
        return self

    def done(self) -> bool:
        return self.outcome.done() and self._callbacks_to_await() is None

    def cancel(self) -> None:
        """Stops the message. A reply's result is then what had been generated."""
        self._actor.mailbox.cancel(self._envelope)

    def deltas(self) -> list[Delta]:
        """Returns what has been generated so far."""
        return self._envelope.output.delivered()

    def result(self, timeout: float | None = None) -> T:
        """Blocks. After `timeout` seconds it raises TimedOut, a TimeoutError, and the reply goes on."""
        if not self.done():
            if timeout is None or timeout > 0:
                warn_if_on_loop()
                run_blocking(self._wait() if timeout is None else self._until_done(timeout))
            if timeout is not None and not self.done():
                raise TimedOut(f"The reply was not finished after {timeout:g} s.")
        return self._result()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """`callback` runs in one of the runtime's threads, where it may `tell` and `submit` but not wait."""
        self._own_callbacks().on_done(lambda: call_back(callback, self, "A done callback"))

    def add_delta_callback(self, callback: Callable[[Delta], object]) -> None:
        """`callback` gets every delta in order, earlier ones too, under `add_done_callback`'s rules."""
        self._own_callbacks().on_delta(callback)

    def future(self) -> Future[T]:
        """Returns a future for `concurrent.futures.wait` and `as_completed`. Its `cancel` is passed on."""
        future: Future[T] = Future()

        def pass_on_cancel(_: object) -> None:
            if future.cancelled():
                self.cancel()
                future.set_running_or_notify_cancel()

        def resolve(_: object) -> None:
            error = self.outcome.error()
            with contextlib.suppress(InvalidStateError):  # The future was cancelled.
                future.set_exception(error) if error else future.set_result(self._result())

        future.add_done_callback(pass_on_cancel)
        self.add_done_callback(resolve)
        return future

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    async def _wait(self) -> T:
        try:
            await self._until_done(math.inf)
        except BaseException as error:
            if not isinstance(error, KvActorsError):  # The waiter was cancelled or interrupted.
                await withdraw(self._actor, self._envelope, type(error))
            raise
        return self._result()

    def _result(self) -> T:
        result: T = self.outcome.result()
        return self._handle(result) if self._handle and isinstance(result, Actor) else result

    async def _until_done(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if not self.outcome.done():
            refuse_inside_stream(self._actor)
        await until_done(self.outcome, timeout)
        while (finished := self._callbacks_to_await()) and (left := deadline - time.monotonic()) > 0:
            await until_done(finished, min(left, 0.1))

    def _callbacks_to_await(self) -> Promise[None] | None:
        own = self._callbacks
        return own.finished if own and own.holding_back and not in_runtime_thread() else None

    def _own_callbacks(self) -> Callbacks:
        with self._lock:
            if self._callbacks is None:
                ctx = self._actor.ctx
                self._callbacks = Callbacks(self._envelope, ctx.callbacks, ctx.settings.stream_timeout)
            return self._callbacks


class DeltaCursor:
    """Reads the deltas of pending replies in batches. With several, `Delta.index` numbers them."""

    def __init__(self, *pending: Pending[Any]) -> None:
        self._envelopes = [each._envelope for each in pending]
        self._cursors = [Cursor(envelope.output.deltas) for envelope in self._envelopes]
        self._news, self._unfinished = News(), set(self._envelopes)
        self.ended: Promise[None] = Promise()
        """Done when every message has its outcome, or one has failed."""
        self.ended.listen(self._news.announce)
        for envelope in self._envelopes:
            envelope.output.listeners.append(self._news.announce)
            envelope.outcome.listen(partial(self._note_outcome, envelope))

    @property
    def exhausted(self) -> bool:
        return self.ended.done() and not self._has_unread()

    def take(self) -> list[Delta]:
        """Returns the deltas that have come since the last call."""
        return [
            replace(delta, index=number) if number else delta
            for number, cursor in enumerate(self._cursors)
            for delta in cursor.take()
        ]

    async def read(self, timeout: float = math.inf) -> list[Delta]:
        """Waits for new deltas. Returns none at the end or after `timeout`, and raises if a reply failed."""
        await self._news.until(lambda: self.ended.done() or self._has_unread(), timeout)
        if self.ended.done():
            self.replies()
        return self.take()

    def replies(self) -> list[Reply]:
        """Returns the replies that are finished, in order, or raises the error of one that failed."""
        return [reply for each in self._envelopes if each.outcome.done() for reply in _replies(each)]

    def _has_unread(self) -> bool:
        return any(cursor.unread for cursor in self._cursors)

    def _note_outcome(self, envelope: Envelope) -> None:
        self._unfinished.discard(envelope)
        if not self._unfinished or envelope.outcome.error():
            self.ended.set(None)


class Sent:
    """What `tell` returns. The message is already in the mailbox, so awaiting this is optional."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def _replies(envelope: Envelope) -> list[Reply]:
    result = envelope.outcome.result()
    return [result] if isinstance(result, Reply) else list(result or ())


def close_when_dropped(owner: object, chat: "ConversationBase") -> None:
    """Has `chat` close when nothing refers to `owner` any more."""
    weakref.finalize(owner, _close_soon, chat._actor).atexit = False


def _close_soon(actor: Actor) -> None:
    """Closes on the runtime's loop, as the garbage collector may run in a thread that holds the mailbox."""

    async def close() -> None:
        actor.mailbox.close()

    if not actor.mailbox.closed:
        actor.ctx.start_task(close)


def _current_task() -> object:
    try:
        return anyio.get_current_task().id
    except RuntimeError:  # No event loop runs here.
        return threading.current_thread()
