"""A read-only view of a runtime's store. It loads no conversation until `open_stored` is called."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from kvactors._base.threads import Promise
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.errors import InvalidRequest, KvActorsError

T = TypeVar("T")
_QUICK_SECONDS = 0.05
_REST_FACTOR = 10


class StoreQuery(Generic[T]):
    """Keeps a query's result up to date. A large store is slow to search, so that runs in another thread."""

    def __init__(self, ctx: RuntimeContext, query: Callable[..., T]) -> None:
        """`query` takes the store's database, and then the arguments of `latest`."""
        self._ctx, self._query = ctx, query
        self._result: T | None = None
        self._running: Promise[None] | None = None
        self._arguments: object = None
        self._commits, self._rests_until = -1, -math.inf

    def latest(self, *arguments: object) -> T | None:
        """Returns the newest result, which may be for earlier arguments. None if there is none yet."""
        if (persistence := self._ctx.persistence) is None:
            return None
        database = persistence.database
        changed = database.commits != self._commits and time.monotonic() >= self._rests_until
        if (changed or arguments != self._arguments) and (self._running is None or self._running.done()):
            self._arguments, self._commits, self._running = arguments, database.commits, Promise()
            self._ctx.files.start(partial(self._run, self._running, database, *arguments))
            self._running.block(_QUICK_SECONDS)
        return self._result

    def _run(self, ended: Promise[None], *arguments: Any) -> None:
        began = time.thread_time()
        with contextlib.suppress(KvActorsError):  # A closed or unreadable store keeps its last result.
            self._result = self._query(*arguments)
        self._rests_until = time.monotonic() + _REST_FACTOR * (time.thread_time() - began)
        ended.set(None)


def is_stored(ctx: RuntimeContext, name: str) -> bool:
    return ctx.persistence is not None and not ctx.registry.closed and name in ctx.persistence.database


async def open_stored(ctx: RuntimeContext, name: str) -> Actor:
    """Returns the open or stored conversation of that name. Unlike `Runtime.open`, it never makes one."""

    async def missing() -> NoReturn:
        raise InvalidRequest(f"No conversation named {name!r} is open or stored.")

    return await lifecycle.open_named(ctx, name, None, missing)
