"""A reply's deltas on their way from a device to whoever asked."""

import threading
from collections.abc import Callable, Sequence

from kvactors._base.threads import News, Promise
from kvactors.replies import Delta, FinishReason


class Cursor:
    """One reader's place in a growing list of deltas."""

    def __init__(self, deltas: list[Delta]) -> None:
        self._deltas, self.position = deltas, 0

    @property
    def unread(self) -> int:
        return len(self._deltas) - self.position

    def take(self, most: int | None = None) -> list[Delta]:
        """Returns the deltas that have come since the last call, or the first `most` of them."""
        fresh = self._deltas[self.position : None if most is None else self.position + most]
        self.position += len(fresh)
        return fresh


class OutputStream:
    """The device adds deltas and never waits. If they are streamed, only those read count as delivered."""

    def __init__(self, streamed: bool) -> None:
        self.deltas: list[Delta] = []
        self.reader = Cursor(self.deltas) if streamed else None
        self.delivered_tokens = 0
        """The tokens delivered so far. If there are several replies, those of the first."""
        self.unread_seconds = 0.0
        """How long the reader has left deltas waiting since it last took one."""
        self.listeners: list[Callable[[], object]] = []
        """Each listener is called after a `put`, in the device's thread."""
        self.released: Promise[FinishReason] = Promise()
        """Done when no more will be read. It holds the reason to report if some were left unread."""
        self.ended = self._abandoned = False
        self._lock, self._news = threading.Lock(), News()

    @property
    def unread(self) -> int:
        return self.reader.unread if self.reader else 0

    def delivered(self) -> list[Delta]:
        return self.deltas[: self.reader.position if self.reader else None]

    def put(self, deltas: Sequence[Delta]) -> None:
        self.deltas += deltas
        if self.reader:
            self._news.announce()
        else:
            self._count(deltas)
        for listener in self.listeners:
            listener()

    def end(self) -> None:
        """Tells the reader that no more deltas will come."""
        self.ended = True
        self._news.announce()

    async def read(self) -> Delta | None:
        """Waits for the reader's next delta. Returns None at the end."""
        await self._news.until(lambda: self.ended or self._abandoned or self.unread)
        with self._lock:
            if self.reader and not self._abandoned and (taken := self.reader.take(1)):
                self._count(taken)
                self.unread_seconds = 0.0
                return taken[0]
        self.released.set("cancelled")
        return None

    def abandon(self, reason: FinishReason) -> None:
        """Ends the stream for its reader, even if deltas are unread."""
        with self._lock:
            self._abandoned = True
        self.released.set(reason)
        self._news.announce()

    def _count(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self.delivered_tokens += 0 if delta.index else len(delta.tokens)
