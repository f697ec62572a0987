"""Replies in progress: a stream of deltas, or a result to collect later."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import anyio

from kvactors._base.misuse import warn_if_on_loop
from kvactors._base.option_keywords import Value
from kvactors._base.threads import Promise, in_runtime_thread, run_blocking, until_done, wait, wait_shielded
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.callbacks import Callbacks
from kvactors.actors.mailbox import Envelope
from kvactors.errors import InvalidRequest, KvActorsError, TimedOut
from kvactors.events import call_back
from kvactors.replies import Delta, Reply

T = TypeVar("T")
_open_streams: ContextVar[tuple["weakref.ref[Turn]", ...]] = ContextVar("open_streams", default=())


def refuse_inside_stream(actor: Actor) -> None:
    """A stream's reader would wait for itself. A task that it started inherits the context, but may wait."""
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
    """Cancel a message, and wait until the log shows how it ended. A fork's twin is deleted again."""

    def delete_twin() -> Promise[None] | None:
        twin = None if envelope.outcome.error() else envelope.outcome.result()
        return lifecycle.delete(twin) if isinstance(twin, Actor) else None

    envelope.outcome.listen(delete_twin)  # It holds even if the wait below is broken off.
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
        """As `reply`, for all those of a `Sample`."""
        if not self._envelope.outcome.done():
            raise InvalidRequest(
                "The reply is not finished. Read the stream to its end or leave the block first."
            )
        result = self._envelope.outcome.result()
        return [result] if isinstance(result, Reply) else list(result or ())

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
        while isinstance(item := self._envelope.output.take(), Promise):
            await wait(item)
        if item is None:
            self._reported = True
            await wait(self._envelope.outcome)
            raise StopAsyncIteration
        return item

    def _blocks_mail(self) -> bool:
        """Not once its reader has stalled for good, as when Ctrl-C skipped the block's exit."""
        output, limit = self._envelope.output, self._actor.ctx.settings.stream_timeout
        return not output.released.done() and output.unread_seconds < limit


class Pending(Generic[T]):
    """A message that has been sent. Await it, or call `result`."""

    def __init__(self, actor: Actor, envelope: Envelope) -> None:
        self._actor, self._envelope = actor, envelope
        self._callbacks: Callbacks | None = None
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._envelope.outcome.done() and self._callbacks_to_await() is None

    def cancel(self) -> None:
        """The result is then a reply with what had been generated."""
        self._actor.mailbox.cancel(self._envelope)

    def deltas(self) -> list[Delta]:
        """What has been generated so far."""
        return self._envelope.output.delivered()

    def result(self, timeout: float | None = None) -> T:
        """Blocks. After `timeout` seconds it raises TimedOut, a TimeoutError, and the reply goes on."""
        if timeout != 0 and not self.done():
            warn_if_on_loop()
        if timeout is None and not self.done():
            return run_blocking(self._wait())
        if timeout is not None and not self.done():
            if timeout > 0:
                run_blocking(self._until_done(timeout))
            if not self.done():
                raise TimedOut(f"The reply was not finished after {timeout:g} s.")
        result: T = self._envelope.outcome.result()
        return result

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """It is called in one of the runtime's threads, where it may `tell` and `submit` but not wait."""
        self._own_callbacks().on_done(lambda: call_back(callback, self, "A done callback"))

    def add_delta_callback(self, callback: Callable[[Delta], object]) -> None:
        """It gets every delta in order, earlier ones included, under the rules of `add_done_callback`."""
        self._own_callbacks().on_delta(callback)

    def future(self) -> Future[T]:
        """For `concurrent.futures.wait` and `as_completed`. Cancelling the future cancels the reply."""
        future: Future[T] = Future()

        def pass_on_cancel(_: object) -> None:
            if future.cancelled():
                self.cancel()
                future.set_running_or_notify_cancel()

        def resolve(_: object) -> None:
            outcome = self._envelope.outcome
            with contextlib.suppress(InvalidStateError):  # It was cancelled.
                future.set_exception(error) if (error := outcome.error()) else future.set_result(
                    outcome.result()
                )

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
        result: T = self._envelope.outcome.result()
        return result

    async def _until_done(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if not self._envelope.outcome.done():
            refuse_inside_stream(self._actor)
        await until_done(self._envelope.outcome, timeout)
        while (finished := self._callbacks_to_await()) and (left := deadline - time.monotonic()) > 0:
            await until_done(finished, min(left, 0.1))

    def _callbacks_to_await(self) -> Promise[None] | None:
        callbacks = self._callbacks
        return (
            callbacks.finished if callbacks and callbacks.holding_back and not in_runtime_thread() else None
        )

    def _own_callbacks(self) -> Callbacks:
        with self._lock:
            if self._callbacks is None:
                ctx = self._actor.ctx
                self._callbacks = Callbacks(self._envelope, ctx.callbacks, ctx.settings.stream_timeout)
            return self._callbacks


class Sent:
    """What `tell` returns. The message is already in the mailbox, so awaiting this is optional."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def _current_task() -> object:
    try:
        return anyio.get_current_task().id
    except RuntimeError:  # No event loop runs here.
        return threading.current_thread()
