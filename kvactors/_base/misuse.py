"""Errors and warnings for someone who mixes up the async and the blocking API."""

import asyncio
import sys
import warnings
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, NoReturn, TypeVar

from kvactors.errors import InvalidRequest

T = TypeVar("T")
_warned = False


class WrongKind(InvalidRequest, TypeError):
    """An async handle was used as a blocking one, or the reverse."""


class AsyncOnly(Generic[T]):
    """An async context manager that gives `advice` when it is used in any other way."""

    def __init__(self, manager: AbstractAsyncContextManager[T], advice: str) -> None:
        self._manager, self._advice = manager, advice

    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._manager.__aexit__(kind, error, traceback)

    def _refuse(self, *arguments: object) -> NoReturn:
        raise WrongKind(self._advice)

    __enter__ = __exit__ = __await__ = _refuse


def warn_if_on_loop() -> None:
    """Warns, once, of a blocking call on an event loop. The warning points at the verb's caller."""
    global _warned
    if not _warned and _loop_runs() and not _in_notebook():
        _warned = True
        warnings.warn(
            "A blocking kvactors call stops this thread's event loop, and every task on it, until it "
            "returns. Await the handle's async twin, as in `await chat.aio.generate(...)`, or start with "
            "`async with kv.open_runtime(...)`.",
            RuntimeWarning,
            stacklevel=3,
        )


def _loop_runs() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        if (trio := sys.modules.get("trio.lowlevel")) is None:
            return False
        try:
            trio.current_task()
        except RuntimeError:
            return False
    return True


def _in_notebook() -> bool:
    """A notebook's cells always run on a loop, and the blocking API is meant for them."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is not None
