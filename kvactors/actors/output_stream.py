"""A reply's deltas on their way from a device to whoever asked."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvactors._threads import resolve
from kvactors.replies import Delta

logger = logging.getLogger("kvactors")
Watcher = Callable[[Delta], object]


class OutputStream:
    """The device adds deltas and never waits. Only those that a stream's reader takes count as delivered."""

    def __init__(self, streamed: bool) -> None:
        self._streamed = streamed
        self._deltas: list[Delta] = []
        self._watchers: tuple[Watcher, ...] = ()
        self._taken = 0
        self._ended = self._abandoned = False
        self._lock = threading.RLock()  # A watcher may cancel the reply.
        self._news: Future[None] | None = None
        self.released: Future[None] = Future()
        """Done when no reader will take more."""
        if not streamed:
            self.released.set_result(None)

    @property
    def complete(self) -> bool:
        """Whether every delta was delivered."""
        return not self._streamed or self._taken == len(self._deltas)

    def delivered(self) -> list[Delta]:
        return self._deltas[: self._taken if self._streamed else None]

    def put(self, delta: Delta) -> None:
        with self._lock:
            self._deltas.append(delta)
            watchers = self._watchers
        for watcher in watchers:
            _tell(watcher, delta)
        self._announce()

    def watch(self, watcher: Watcher) -> None:
        """`watcher` gets every delta once and in order, starting with those that are already here."""
        with self._lock:
            for delta in self._deltas:
                _tell(watcher, delta)
            self._watchers += (watcher,)

    def end(self, _: object = None) -> None:
        self._ended = True
        self._announce()

    def take(self) -> Delta | Future[None] | None:
        """The next delta, or a future to wait for before asking again, or None at the end."""
        with self._lock:
            ended = self._ended or self._abandoned
            if self._taken < len(self._deltas) and not self._abandoned:
                self._taken += 1
                return self._deltas[self._taken - 1]
            if not ended:
                self._news = self._news or Future()
                return self._news
        resolve(self.released, None)
        return None

    def abandon(self) -> None:
        with self._lock:
            self._abandoned = True
        resolve(self.released, None)
        self._announce()

    def _announce(self) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news is not None:
            news.set_result(None)


def _tell(watcher: Watcher, delta: Delta) -> None:
    try:
        watcher(delta)
    except Exception:  # It would otherwise pass for a fault of the device.
        logger.exception("A delta callback failed")
