"""An actor's mailbox. Any thread may post to it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from kvactors._threads import resolve
from kvactors.actors.output_stream import OutputStream
from kvactors.errors import Closed, KvActorsError, Overloaded
from kvactors.messages import Close, Generate, Message
from kvactors.replies import FinishReason, Reply, Usage

logger = logging.getLogger("kvactors")


class Envelope:
    """A message with the slot for its one outcome."""

    def __init__(self, message: Message, *, streamed: bool = False, watched: bool = True) -> None:
        """Without `watched` nobody waits for the outcome, so a failure is logged."""
        self.message, self.watched = message, watched
        self.sent = time.monotonic()
        self.outcome: Future[Any] = Future()
        self.halted: Future[FinishReason] = Future()
        self.output = OutputStream(streamed)
        self.outcome.add_done_callback(self.output.end)

    def halt(self) -> None:
        self.output.abandon()
        resolve(self.halted, "cancelled")


class Mailbox:
    """Ordered, and bounded for senders who do not wait. One who waits for the outcome is a bound already."""

    __slots__ = ("_capacity", "_closing", "_envelopes", "_lock", "_name", "_served", "_wake", "current")

    def __init__(self, name: str, capacity: int, wake: Callable[[], None]) -> None:
        """`wake` is called when there is mail and `serve` is not running."""
        self._name, self._capacity, self._wake = name, capacity, wake
        self._envelopes: deque[Envelope] = deque()
        self._lock = threading.Lock()
        self._served = False
        self._closing: Envelope | None = None
        self.current: Envelope | None = None

    def __len__(self) -> int:
        return len(self._envelopes)

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def post(self, envelope: Envelope, *, waits: bool) -> None:
        with self._lock:
            if self._closing is not None:
                raise self._closed_error()
            if not waits and len(self._envelopes) >= self._capacity:
                raise Overloaded(
                    f"{self._name} has {len(self._envelopes)} messages waiting. Use ask, which waits."
                )
            self._add(envelope)

    async def serve(self, handle: Callable[[Envelope], Awaitable[Any]]) -> None:
        """Give each envelope its one outcome, until none is left."""
        while (envelope := self._next()) is not None:
            try:
                result = await handle(envelope)
            except Exception as error:
                if not envelope.watched or not isinstance(error, KvActorsError):
                    logger.warning("%s: %s failed: %r", self._name, type(envelope.message).__name__, error)
                envelope.outcome.set_exception(error)
            else:
                envelope.outcome.set_result(result)

    def _next(self) -> Envelope | None:
        with self._lock:
            self.current = self._envelopes.popleft() if self._envelopes else None
            self._served = self.current is not None
            return self.current

    def cancel(self, envelope: Envelope | None = None) -> Envelope | None:
        """Cancel `envelope`, or else the reply that is in progress or first in line. Returns which."""
        with self._lock:
            if envelope is None:
                live = (each for each in (self.current, *self._envelopes) if each and not each.outcome.done())
                envelope = next((each for each in live if isinstance(each.message, Generate)), None)
            queued = envelope in self._envelopes and envelope is not self._closing
            if envelope is not None and queued:
                self._envelopes.remove(envelope)
        if envelope is not None:
            envelope.halt()
            if queued:
                nothing = Reply(text="", tokens=[], finish_reason="cancelled", usage=Usage(0, 0, 0))
                envelope.outcome.set_result(nothing if isinstance(envelope.message, Generate) else None)
        return envelope

    def close(self) -> Envelope:
        """Cancel what is in progress and fail what is queued. Returns the Close that the actor gets last."""
        with self._lock:
            if self._closing is not None:
                return self._closing
            stranded, current = list(self._envelopes), self.current
            self._envelopes.clear()
            self._closing = Envelope(Close())
            self._add(self._closing)
        if current is not None:
            current.halt()
        for envelope in stranded:
            envelope.outcome.set_exception(self._closed_error())
        return self._closing

    def _add(self, envelope: Envelope) -> None:
        self._envelopes.append(envelope)
        if not self._served:
            self._served = True
            self._wake()

    def _closed_error(self) -> Closed:
        return Closed(f"The conversation {self._name} is closed.")
