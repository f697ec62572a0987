"""A thread pool that tenants share equally."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from kvactors._base.threads import Promise, ThreadPool, fulfil, wait


class FairPool:
    """Each tenant has at most one call in the pool's queue or threads, so tenants are served in rotation.

    A tenant is a cache salt up to its first "/". Calls without a salt go straight into the queue.
    """

    def __init__(self, name: str, size: int) -> None:
        self._pool, self._lock = ThreadPool(name, size), threading.Lock()
        self._waiting: dict[str, deque[Callable[[], object]]] = {}
        """For each tenant that has a call in the pool: that call, and those behind it."""

    def start(self, function: Callable[[], object], salt: str | None) -> None:
        """Queues `function`, which must not raise, for the tenant of `salt`."""
        if salt is None:
            self._pool.start(function)
            return
        tenant = salt.partition("/")[0]
        with self._lock:
            calls = self._waiting.setdefault(tenant, deque())
            calls.append(function)
            first = len(calls) == 1
        if first:
            self._pool.start(partial(self._serve, tenant))

    async def run(self, function: Callable[[], object], salt: str | None) -> None:
        """Waits for `function`, and raises what it raises. It is skipped if the caller has left by then."""
        outcome: Promise[object] = Promise()
        self.start(lambda: None if outcome.done() else fulfil(outcome, function), salt)
        try:
            await wait(outcome)
        finally:
            outcome.set(None)

    def close(self) -> None:
        """Finishes every call, also those that still wait behind another of their tenant's."""
        with self._lock:
            behind = [calls.pop() for calls in self._waiting.values() for _ in range(len(calls) - 1)]
        for function in behind:
            self._pool.start(function)
        self._pool.close()

    def _serve(self, tenant: str) -> None:
        calls = self._waiting[tenant]
        calls[0]()
        with self._lock:
            calls.popleft()
            if not calls:
                del self._waiting[tenant]
                return
        self._pool.start(partial(self._serve, tenant))
