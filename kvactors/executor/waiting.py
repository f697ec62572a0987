"""Blocking until there is news, for any number of threads."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from datetime import timedelta

from kvactors._base.threads import Promise
from kvactors._base.validation import checked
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


def deadline_of(timeout: Timeout, timeout_ms: float | None = None) -> float:
    if timeout_ms is not None:
        if timeout is not None:
            raise InvalidRequest("Give timeout, in seconds, or timeout_ms, and not both.")
        return time.monotonic() + _duration(timeout_ms, "timeout_ms", "milliseconds") / 1000
    if timeout is None:
        return math.inf
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return time.monotonic() + _duration(seconds, "timeout", "seconds")


def _duration(value: float, name: str, unit: str) -> float:
    if not (number := checked(value, float, name)) >= 0:
        raise InvalidRequest(f"{name} is {unit}, 0 or more, not {number}. None waits without limit.")
    return number
