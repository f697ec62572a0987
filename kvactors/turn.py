"""Replies in progress: a stream of deltas, or a result to collect later."""

import concurrent.futures
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from kvactors._threads import run_blocking, settle, wait
from kvactors.actors.mailbox import Envelope, Mailbox
from kvactors.errors import InvalidRequest
from kvactors.replies import Delta, Reply

T = TypeVar("T")
_open_streams: ContextVar[tuple[tuple[Mailbox, Envelope], ...]] = ContextVar("open_streams", default=())


def refuse_inside_stream(mailbox: Mailbox) -> None:
    """Waiting for a mailbox from inside the stream block that holds it could never end."""
    if any(held is mailbox and not envelope.output.released.done() for held, envelope in _open_streams.get()):
        raise InvalidRequest(
            "This conversation is busy with the stream block that you are in. "
            "Read the stream to its end or leave the block first."
        )


async def outcome_of(mailbox: Mailbox, envelope: Envelope) -> Any:
    """If the caller is cancelled or interrupted, so is the message, and the log has settled on return."""
    try:
        return await wait(envelope.outcome)
    except BaseException as error:
        if not envelope.outcome.done():
            mailbox.cancel(envelope)
            if not isinstance(error, GeneratorExit):
                await settle(envelope.outcome)
        raise


class Turn:
    """An async context manager over a reply's deltas. Leaving it early cancels the reply."""

    def __init__(self, mailbox: Mailbox, envelope: Envelope) -> None:
        self._mailbox, self._envelope = mailbox, envelope
        self._entered = self._reported = False

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has ended or the block has been left."""
        if not self._envelope.outcome.done():
            raise InvalidRequest(
                "The reply is not finished. Read the stream to its end or leave the block first."
            )
        reply: Reply = self._envelope.outcome.result()
        return reply

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InvalidRequest("A stream can be entered only once.")
        refuse_inside_stream(self._mailbox)
        self._mailbox.post(self._envelope, waits=True)
        self._entered = True
        _open_streams.set((*_open_streams.get(), (self._mailbox, self._envelope)))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _open_streams.set(tuple(pair for pair in _open_streams.get() if pair[1] is not self._envelope))
        self._mailbox.cancel(self._envelope)
        if kind is not GeneratorExit:
            await settle(self._envelope.outcome)
        if kind is None and not self._reported:
            self._envelope.outcome.result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._entered:
            raise InvalidRequest("A stream is a context manager: use `with chat.stream(...) as turn`.")
        while isinstance(item := self._envelope.output.take(), Future):
            await wait(item)
        if item is None:
            self._reported = True
            await wait(self._envelope.outcome)
            raise StopAsyncIteration
        return item


class Pending(Generic[T]):
    """A message that has been sent. Await it, or call `result`."""

    def __init__(self, mailbox: Mailbox, envelope: Envelope) -> None:
        self._mailbox, self._envelope = mailbox, envelope

    def done(self) -> bool:
        return self._envelope.outcome.done()

    def cancel(self) -> None:
        """The result is then a reply with what had been generated."""
        self._mailbox.cancel(self._envelope)

    def deltas(self) -> list[Delta]:
        """What has been generated so far."""
        return self._envelope.output.delivered()

    def result(self, timeout: float | None = None) -> T:
        """Blocks. After `timeout` seconds it raises TimeoutError, and the reply goes on."""
        if timeout is not None and not self.done():
            refuse_inside_stream(self._mailbox)
            if not concurrent.futures.wait([self._envelope.outcome], timeout).done:
                raise TimeoutError(f"The reply was not finished after {timeout:g} s.")
        return self._envelope.outcome.result() if self.done() else run_blocking(self._wait())

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """It is called in one of the runtime's threads, so it must be quick and must not block."""
        self._envelope.outcome.add_done_callback(lambda _: callback(self))

    def add_delta_callback(self, callback: Callable[[Delta], object]) -> None:
        """It gets every delta in order, earlier ones included, under the rules of `add_done_callback`."""
        self._envelope.output.watch(callback)

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    async def _wait(self) -> T:
        if not self.done():
            refuse_inside_stream(self._mailbox)
        result: T = await outcome_of(self._mailbox, self._envelope)
        return result


class Sent:
    """What `tell` returns. The message is already in the mailbox, so awaiting this is optional."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()
