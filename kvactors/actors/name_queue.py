"""Work of several steps, such as opening or deleting by name. That on one name runs in order."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio

from kvactors._base.threads import Promise, until_done
from kvactors.errors import Closed, as_error

T = TypeVar("T")


class NameQueue:
    """The work runs on the supervisor's loop, so a caller that is cancelled leaves none of it half done."""

    def __init__(self, start_task: Callable[[Callable[[], Awaitable[None]]], None]) -> None:
        self._start_task, self._closed = start_task, False
        self._latest: dict[str, Promise[Any]] = {}
        self._unfinished: set[Promise[Any]] = set()

    def run(self, name: str, work: Callable[[], Awaitable[T]]) -> Promise[T]:
        """Runs `work` after all earlier work on `name`. Safe from any thread."""
        result: Promise[T] = Promise()
        self._unfinished.add(result)
        if self._closed:
            result.fail(Closed("The runtime is closed."))
        else:
            self._start_task(partial(self._in_order, name, work, result))
        return result

    async def close(self) -> None:
        """Finishes the work that has begun, and fails the rest."""
        self._closed = True
        await anyio.sleep(0)
        while self._latest:
            await until_done(next(iter(self._latest.values())))
        for result in list(self._unfinished):
            result.fail(Closed("The runtime is closed."))

    async def _in_order(self, name: str, work: Callable[[], Awaitable[T]], result: Promise[T]) -> None:
        if result.done():
            return
        earlier, self._latest[name] = self._latest.get(name), result
        try:
            if earlier is not None:
                await until_done(earlier)
            result.set(await work())
        except Exception as error:
            result.fail(as_error(error, f"The work on {name!r}"))
        finally:
            self._unfinished.discard(result)
            if self._latest[name] is result:
                del self._latest[name]
