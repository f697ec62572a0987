"""A reply's deltas on their way from a device to whoever asked."""

import threading
from collections.abc import Callable, Sequence

from kvactors._base.threads import Promise
from kvactors.replies import Delta, FinishReason


class OutputStream:
    """The device adds deltas and never waits. With a reader, only those that it takes count as delivered."""

    def __init__(self, has_reader: bool) -> None:
        self.has_reader = has_reader
        self.deltas: list[Delta] = []
        self.delivered_tokens = 0
        """Of the first reply, if there are several."""
        self.unread_seconds = 0.0
        """How long the reader has left deltas waiting since it last took one."""
        self.on_put: Callable[[], object] | None = None
        self.released: Promise[FinishReason] = Promise()
        """Done when no more will be read. It holds the reason to report if some were left unread."""
        self._read = 0
        self.ended = self._abandoned = False
        self._lock = threading.Lock()
        self._news: Promise[None] | None = None

    @property
    def unread(self) -> int:
        return len(self.deltas) - self._read if self.has_reader else 0

    def delivered(self) -> list[Delta]:
        return self.deltas[: self._read if self.has_reader else None]

    def put(self, deltas: Sequence[Delta]) -> None:
        self.deltas += deltas
        if self.has_reader:
            self._wake_reader()
        else:
            self.delivered_tokens += sum(len(delta.tokens) for delta in deltas if not delta.index)
        if self.on_put is not None:
            self.on_put()

    def end(self) -> None:
        """No more will be put."""
        self.ended = True
        self._wake_reader()

    def take(self) -> Delta | Promise[None] | None:
        """The next delta, or a promise to wait for before asking again, or None at the end."""
        with self._lock:
            ended = self.ended or self._abandoned  # Read first, so that no last delta is missed.
            if self.unread and not self._abandoned:
                delta = self.deltas[self._read]
                self.delivered_tokens += 0 if delta.index else len(delta.tokens)
                self.unread_seconds, self._read = 0.0, self._read + 1
                return delta
            if not ended:
                if self._news is None or self._news.done():
                    self._news = Promise()
                return self._news
        self.released.set("cancelled")
        return None

    def abandon(self, reason: FinishReason) -> None:
        """The reader gets no more."""
        with self._lock:
            self._abandoned = True
        self.released.set(reason)
        self._wake_reader()

    def _wake_reader(self) -> None:
        with self._lock:
            news = self._news
        if news is not None:
            news.set(None)
