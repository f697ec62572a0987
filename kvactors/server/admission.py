"""Shares the server between API keys: its room for replies, and the time of its event loop."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from kvactors._base.threads import run_blocking
from kvactors.server.errors import ApiError

T = TypeVar("T")
Lane = Literal["body", "prompt", "grammar"]
"""Kinds of preparation. They queue apart, so that a slow grammar holds up no plain request."""
_LANE_WIDTH = 2
_lanes: RunVar[defaultdict[tuple[str, Lane], anyio.CapacityLimiter]] = RunVar("lanes")


class Admission:
    """Limits the replies that are running or queued.

    A tenant may take all the free room. It gets its equal share even when others have taken everything,
    so the total stays below twice the limit.
    """

    def __init__(self, limit: int, tenants: int) -> None:
        self.limit, self._share = limit, max(1, limit // tenants)
        self.used, self.used_by = 0, Counter[str]()
        self._lock = threading.Lock()  # One app may be served by several event loops.

    def resize(self, tenant: str, held: int, wanted: int) -> None:
        """Changes one request's count. It refuses at once, as a second queue would only hide the load."""
        if wanted > self.limit:
            message = f"The request asks for {wanted} replies, and the server takes {self.limit} at a time."
            raise ApiError(429, message, headers={"x-should-retry": "false"})
        with self._lock:
            more = wanted - held
            if more > 0 and self.used + more > self.limit and self.used_by[tenant] + more > self._share:
                message = f"The server is at its limit of {self.limit} replies at a time. Try again shortly."
                raise ApiError(429, message, headers={"retry-after": "1"})
            self.used += more
            self.used_by[tenant] += more


async def run_in_lane(
    tenant: str, lane: Lane, work: Callable[[], Coroutine[Any, Any, T]], *, in_thread: bool
) -> T:
    """Runs `work` once the tenant's earlier work in that lane has made room.

    However many requests a tenant sends, it adds little to one pass of the event loop, and to the runtime's
    queues. Work that still waits here is dropped with its request. `work` may await only the runtime.
    """
    if (lanes := _lanes.get(None)) is None:
        _lanes.set(lanes := defaultdict(lambda: anyio.CapacityLimiter(_LANE_WIDTH)))
    if in_thread:
        return await anyio.to_thread.run_sync(lambda: run_blocking(work()), limiter=lanes[tenant, lane])
    async with lanes[tenant, lane]:
        return await work()
