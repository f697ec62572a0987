"""An actor's mailbox. Any thread may post to it.

Ctrl-C can stop a sender between any two lines here. So senders only add work, in an order that is safe
to break off, and the serving loop finishes whatever they left half done.
"""

import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from types import UnionType
from typing import Any

from msgspec import Struct

from kvactors._base.threads import Promise, check_process
from kvactors.actors.output_stream import OutputStream
from kvactors.errors import Closed, Overloaded
from kvactors.messages import Close, Message, Sample, Writing
from kvactors.replies import FinishReason, Reply, Usage


class Capture(Struct, frozen=True):
    """The runtime's own message. It asks for a conversation's record and, with `kv`, its KV."""

    kv: bool


class Load(Struct, frozen=True):
    """The runtime's own message. Like any other, it has a stored conversation fetch its KV."""


class Unload(Struct, frozen=True):
    """The runtime's own message. It has a stored conversation put its KV away, and leave memory if it can."""


class Hold(Struct, frozen=True):
    """The runtime's own message. The actor calls `arrive`, and takes no more mail until `released`."""

    arrive: Callable[[], None]
    released: Promise[None]


class Envelope:
    """A message with the promise of its one outcome."""

    def __init__(
        self,
        message: Message | Capture | Load | Unload | Hold,
        lease: object = None,
        *,
        streamed: bool = False,
        watched: bool = True,
    ) -> None:
        """`lease` keeps the runtime open until the outcome. If nobody has `watched`, a failure is logged."""
        self.message, self.watched, self._lease = message, watched, lease
        self.sent = time.monotonic()
        self.outcome: Promise[Any] = Promise()
        self.halted: Promise[FinishReason] = Promise()
        """Done when the message's work on a device must stop."""
        self.withdrawn = False
        """Whether the message was cancelled, as opposed to timed out or overtaken by a Close."""
        self.output = OutputStream(streamed)

    def halt(self, reason: FinishReason = "cancelled") -> None:
        self.halted.set(reason)
        self.output.abandon(reason)

    def finish(self, result: Any = None, error: Exception | None = None) -> None:
        self._lease = None
        self.outcome.set(result) if error is None else self.outcome.fail(error)
        self.output.end()

    def skip(self) -> None:
        """Gives the outcome of a message that was cancelled while it was queued."""
        nothing = Reply(text="", tokens=[], finish_reason="cancelled", usage=Usage(0, 0, 0))
        if isinstance(self.message, Sample):
            self.finish([nothing] * self.message.n)
        else:
            self.finish(nothing if isinstance(self.message, Writing) else None)


class Mailbox:
    __slots__ = ("_capacity", "_closing", "_current", "_lock", "_name", "_pid", "_queue", "_wake", "serving")

    def __init__(self, name: str, capacity: int, wake: Callable[[], None]) -> None:
        """`wake` must start `serve` on the loop."""
        self._name, self._capacity, self._wake = name, capacity, wake
        self._queue: OrderedDict[Envelope, None] = OrderedDict()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self.serving = False
        self._current: Envelope | None = None
        self._closing: Envelope | None = None

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def waiting(self) -> list[Envelope]:
        """Returns the envelopes that are queued, in order."""
        with self._lock:
            return list(self._queue)

    def post(self, envelope: Envelope, *, waits: bool) -> None:
        """A sender that `waits` for the outcome skips the size limit: it cannot flood the mailbox."""
        check_process(self._pid)
        with self._lock:
            if self.closed:
                raise self._closed_error()
            if not waits and len(self) >= self._capacity:
                raise Overloaded(f"{self._name} has {len(self)} messages waiting. Use ask, which waits.")
            if not self.serving:
                self._wake()
            self._queue[envelope] = None

    def cancel(self, envelope: Envelope | None = None) -> Promise[Any] | None:
        """Cancels `envelope`, or else the reply that is in progress or first in line. Returns its outcome."""
        check_process(self._pid)
        with self._lock:
            if envelope is None:
                in_line = filter(None, itertools.chain([self._current], self._queue))
                replies = (e for e in in_line if isinstance(e.message, Writing) and not e.outcome.done())
                if (envelope := next(replies, None)) is None:
                    return None
            envelope.withdrawn = True
            begun = envelope is self._current
        envelope.halt()
        if not begun:
            envelope.skip()
            with self._lock:
                self._queue.pop(envelope, None)
        return envelope.outcome

    def close(self) -> Envelope:
        """Halts what is in progress and fails what is queued. Returns the Close that the actor gets last."""
        check_process(self._pid)
        with self._lock:
            if self._closing is None:
                self._wake()
                self._closing = Envelope(Close())
            current = self._current
        if current is not None and current is not self._closing:
            current.halt()
        return self._closing

    def take_first(self, kind: type | UnionType) -> Envelope | None:
        """Removes and returns the next message if it is a `kind`, to be served beside the current one."""
        with self._lock:
            first = next(iter(self._queue), None)
            if first is None or not isinstance(first.message, kind):
                return None
            del self._queue[first]
            return first

    async def serve(self, handle: Callable[[Envelope], Awaitable[None]]) -> None:
        """Has `handle` finish each envelope in order, until none is left."""
        if self.serving:
            return
        while (envelope := self._next()) is not None:
            if envelope.withdrawn:
                envelope.skip()
            elif self.closed and envelope is not self._closing:
                envelope.finish(error=self._closed_error())
            else:
                await handle(envelope)

    def _next(self) -> Envelope | None:
        with self._lock:
            last = None if self._closing is None or self._closing.outcome.done() else self._closing
            self._current = self._queue.popitem(last=False)[0] if self._queue else last
            self.serving = self._current is not None
            return self._current

    def _closed_error(self) -> Closed:
        return Closed(f"The conversation {self._name} is closed.")
