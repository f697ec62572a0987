"""An actor's mailbox. Any thread may post to it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from kvactors._threads import resolve
from kvactors.actors.output_stream import Outlet
from kvactors.errors import Closed, KvActorsError, Overloaded
from kvactors.messages import Close, Generate, Message
from kvactors.replies import FinishReason, Reply, Usage

logger = logging.getLogger("kvactors")


class Letter:
    """A message with the slot for its one outcome."""

    def __init__(self, message: Message, *, streamed: bool = False, watched: bool = True) -> None:
        """Without `watched` nobody waits for the outcome, so a failure is logged."""
        self.message, self.watched = message, watched
        self.sent = time.monotonic()
        self.outcome: Future[Any] = Future()
        self.halted: Future[FinishReason] = Future()
        self.outlet = Outlet(streamed)
        self.outcome.add_done_callback(self.outlet.end)

    def halt(self) -> None:
        self.outlet.abandon()
        resolve(self.halted, "cancelled")


class Mailbox:
    """Ordered, and bounded for senders who do not wait. One who waits for the outcome is a bound already."""

    __slots__ = ("_capacity", "_closing", "_letters", "_lock", "_name", "_served", "_wake", "current")

    def __init__(self, name: str, capacity: int, wake: Callable[[], None]) -> None:
        """`wake` is called when there is mail and `serve` is not running."""
        self._name, self._capacity, self._wake = name, capacity, wake
        self._letters: deque[Letter] = deque()
        self._lock = threading.Lock()
        self._served = False
        self._closing: Letter | None = None
        self.current: Letter | None = None

    def __len__(self) -> int:
        return len(self._letters)

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def post(self, letter: Letter, *, waits: bool) -> None:
        with self._lock:
            if self._closing is not None:
                raise self._closed_error()
            if not waits and len(self._letters) >= self._capacity:
                raise Overloaded(
                    f"{self._name} has {len(self._letters)} messages waiting. Use ask, which waits."
                )
            self._add(letter)

    async def serve(self, handle: Callable[[Letter], Awaitable[Any]]) -> None:
        """Give each letter its one outcome, until none is left."""
        while (letter := self._next()) is not None:
            try:
                result = await handle(letter)
            except Exception as error:
                if not letter.watched or not isinstance(error, KvActorsError):
                    logger.warning("%s: %s failed: %r", self._name, type(letter.message).__name__, error)
                letter.outcome.set_exception(error)
            else:
                letter.outcome.set_result(result)

    def _next(self) -> Letter | None:
        with self._lock:
            self.current = self._letters.popleft() if self._letters else None
            self._served = self.current is not None
            return self.current

    def cancel(self, letter: Letter | None = None) -> Letter | None:
        """Cancel `letter`, or else the reply that is in progress or first in line. Returns which."""
        with self._lock:
            if letter is None:
                live = (each for each in (self.current, *self._letters) if each and not each.outcome.done())
                letter = next((each for each in live if isinstance(each.message, Generate)), None)
            queued = letter in self._letters and letter is not self._closing
            if letter is not None and queued:
                self._letters.remove(letter)
        if letter is not None:
            letter.halt()
            if queued:
                nothing = Reply(text="", tokens=[], finish_reason="cancelled", usage=Usage(0, 0, 0))
                letter.outcome.set_result(nothing if isinstance(letter.message, Generate) else None)
        return letter

    def close(self) -> Letter:
        """Cancel what is in progress and fail what is queued. Returns the Close that the actor gets last."""
        with self._lock:
            if self._closing is not None:
                return self._closing
            stranded, current = list(self._letters), self.current
            self._letters.clear()
            self._closing = Letter(Close())
            self._add(self._closing)
        if current is not None:
            current.halt()
        for letter in stranded:
            letter.outcome.set_exception(self._closed_error())
        return self._closing

    def _add(self, letter: Letter) -> None:
        self._letters.append(letter)
        if not self._served:
            self._served = True
            self._wake()

    def _closed_error(self) -> Closed:
        return Closed(f"The conversation {self._name} is closed.")
