"""Blocking until there is news, for any number of threads."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from datetime import timedelta

from kvactors._threads import Promise
from kvactors._validation import checked
from kvactors.errors import InvalidRequest

Timeout = float | timedelta | None


class Waiters:
    """Like a condition variable, but news on a topic wakes only those who wait for that topic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._topics: dict[Hashable, dict[Promise[None], None]] = {}

    def wait(self, topic: Hashable, ready: Callable[[], object], deadline: float) -> None:
        """Returns when `ready()` holds or the time is up."""
        while not ready() and (left := deadline - time.monotonic()) > 0:
            news: Promise[None] = Promise()
            try:
                with self._lock:
                    self._topics.setdefault(topic, {})[news] = None
                if not ready():
                    news.block(left)
            finally:
                with self._lock:
                    self._topics.get(topic, {}).pop(news, None)
                    if not self._topics.get(topic):
                        self._topics.pop(topic, None)

    def wake(self, topic: Hashable, *, everyone: bool = True) -> None:
        """Without `everyone`, only the one who has waited longest."""
        with self._lock:
            for news in self._topics.get(topic, ()):
                news.set(None)
                if not everyone:
                    break


def deadline_of(timeout: Timeout) -> float:
    if timeout is None:
        return math.inf
    seconds = (
        timeout.total_seconds() if isinstance(timeout, timedelta) else checked(timeout, float, "timeout")
    )
    if not seconds >= 0:
        raise InvalidRequest(f"timeout is seconds, 0 or more, not {seconds}. None waits without limit.")
    return time.monotonic() + seconds
