"""Waiting for another thread, from any event loop or from none.

Every verb is written once, as a coroutine that waits through this module alone. `run_blocking`
then runs the same coroutine in a plain thread, where each wait simply blocks.
"""

import concurrent.futures
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")
_thread = threading.local()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    if getattr(_thread, "internal", False):
        coroutine.close()
        raise RuntimeError(
            "A blocking kvactors call from one of its own callbacks would deadlock. Use tell or submit."
        )
    outer, _thread.blocking = _blocking(), True
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        _thread.blocking = outer
    raise AssertionError("a verb waited other than through the bridge")


async def wait(future: Future[T]) -> T:
    await _until_done(future)
    return future.result()


async def settle(future: Future[Any]) -> None:
    """Wait for `future` to end in any way, even though the caller is being cancelled."""
    with contextlib.nullcontext() if _blocking() else anyio.CancelScope(shield=True):
        await _until_done(future)


async def off_loop(function: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Run `function` in a thread that ends with it. If the caller is cancelled, `undo` gets the result."""
    if _blocking():
        return function()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="kvactors-task", daemon=True)
    thread.start()
    try:
        await _until_done(future)
    except BaseException:
        if undo is not None:
            future.add_done_callback(lambda _: future.exception() or undo(future.result()))
        raise
    thread.join()
    return future.result()


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """One of the runtime's own threads, in which nothing may block on the runtime."""

    def run() -> None:
        _thread.internal = True
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def loop_caller() -> Callable[..., None]:
    """A function with which any thread can schedule a call on the current event loop, without waiting."""
    native: Any = anyio.lowlevel.current_token().native_token
    schedule = getattr(native, "call_soon_threadsafe", None) or native.run_sync_soon  # asyncio, or trio
    context = contextvars.copy_context()  # The loop's own, which tells anyio what kind of loop it is.

    def call(function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended, and whoever waited with it.
            schedule(context.copy().run, function, *arguments)

    return call


def resolve(future: Future[T], value: T) -> None:
    """Set a result unless there is one."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(value)


def _blocking() -> bool:
    return getattr(_thread, "blocking", False)


async def _until_done(future: Future[Any]) -> None:
    if _blocking():
        # In slices, because Ctrl-C does not interrupt a lock on Windows.
        while not future.done():
            concurrent.futures.wait([future], 0.1)
    elif not future.done():
        event, call = anyio.Event(), loop_caller()
        future.add_done_callback(lambda _: call(event.set))
        # ipykernel acts on an interrupt only when its loop next wakes, which may be the end of a long reply.
        in_cell = "ipykernel" in sys.modules and threading.current_thread() is threading.main_thread()
        while in_cell and not event.is_set():
            with anyio.move_on_after(0.5):
                await event.wait()
        await event.wait()
