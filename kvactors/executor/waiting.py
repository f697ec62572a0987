"""Timeouts, for the calls that block."""

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from kvactors._validation import checked
from kvactors.errors import InvalidRequest

Timeout = float | timedelta | None


def wait_until(news: threading.Condition, ready: Callable[[], object], timeout: Timeout) -> None:
    """Returns when `ready()` holds or the time is up. The caller holds `news`."""
    deadline = time.monotonic() + _seconds(timeout)
    # In slices, because Ctrl-C does not interrupt a lock on Windows.
    while not ready() and (left := deadline - time.monotonic()) > 0:
        news.wait(min(left, 0.1))


def _seconds(timeout: Timeout) -> float:
    if timeout is None:
        return math.inf
    seconds = (
        timeout.total_seconds() if isinstance(timeout, timedelta) else checked(timeout, float, "timeout")
    )
    if not seconds >= 0:
        raise InvalidRequest(f"timeout is seconds, 0 or more, not {seconds}. None waits without limit.")
    return seconds
