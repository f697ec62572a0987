"""The timeouts that the executor's methods take."""

import math
import time
from datetime import timedelta

from kvactors._base.validation import checked
from kvactors.errors import InvalidRequest

Timeout = float | timedelta | None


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
