"""Waiting for another thread, from any event loop or from none.

Every verb is written once, as a coroutine that waits through this module alone. `run_blocking`
then runs the same coroutine in a plain thread, where each wait simply blocks.
"""

import asyncio
import contextlib
import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from kvactors._base.own_threads import in_runtime_thread, start_thread
from kvactors.errors import Closed, InvalidRequest

T = TypeVar("T")
_thread = threading.local()


class WouldDeadlock(InvalidRequest, RuntimeError):
    """A blocking call was made in one of the runtime's own threads."""


class Promise(Generic[T]):
    """A result that comes once. The first `set` or `fail` counts, and later ones are ignored.

    Unlike a concurrent.futures.Future it has no lock, which Ctrl-C could leave held. The price is that a
    listener may be called more than once, so listeners only wake someone up.
    """

    __slots__ = ("_listeners", "_outcomes", "_pid")

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        self._listeners: list[Callable[[], object]] = []
        self._pid = os.getpid()

    def done(self) -> bool:
        return bool(self._outcomes)

    def set(self, value: T) -> None:
        self._finish(value, None)

    def fail(self, error: BaseException) -> None:
        self._finish(None, error)

    def listen(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)
        if self._outcomes:
            self._notify()

    def unlisten(self, listener: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            self._listeners.remove(listener)

    def block(self, timeout: float = math.inf) -> bool:
        """Waits for `timeout` seconds at most, and returns whether the promise is done."""
        if not self._outcomes:
            check_process(self._pid)
            deadline = time.monotonic() + timeout
            # Only the main thread gets Ctrl-C, and on Windows only between waits.
            longest = 0.1 if threading.current_thread() is threading.main_thread() else 3600
            woken: SimpleQueue[None] = SimpleQueue()
            self.listen(wake := lambda: woken.put(None))
            while not self._outcomes and (left := deadline - time.monotonic()) > 0:
                with contextlib.suppress(Empty):
                    woken.get(timeout=min(left, longest))
            self.unlisten(wake)
        return bool(self._outcomes)

    def error(self) -> BaseException | None:
        self.block()
        return self._outcomes[0][1]

    def result(self) -> T:
        if (error := self.error()) is not None:
            raise error
        return self._outcomes[0][0]  # type: ignore[no-any-return]

    def _finish(self, value: Any, error: BaseException | None) -> None:
        if not self._outcomes:
            self._outcomes.append((value, error))
        self._notify()

    def _notify(self) -> None:
        # Each listener is removed after its call, so the next `set` calls one that Ctrl-C skipped.
        for listener in self._listeners[:]:
            listener()
            self.unlisten(listener)


class News:
    """Wakes those who wait for some state to change. It is a condition variable that takes no lock."""

    __slots__ = ("_waiting",)

    def __init__(self) -> None:
        self._waiting: dict[Promise[None], None] = {}

    def announce(self, *, everyone: bool = True) -> None:
        """Wakes the waiters after a change, or without `everyone` only the one who has waited longest."""
        for waiter in list(self._waiting)[: None if everyone else 1]:
            waiter.set(None)

    async def until(self, ready: Callable[[], object], timeout: float = math.inf) -> bool:
        """Waits until `ready()` is true, for `timeout` seconds at most. Returns whether it came true."""
        deadline = time.monotonic() + timeout
        while not ready():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            woken: Promise[None] = Promise()
            try:
                self._waiting[woken] = None
                if ready():  # The change may have come just before the line above.
                    break
                await until_done(woken, left)
            finally:
                self._waiting.pop(woken, None)
        return True

    def block(self, ready: Callable[[], object], timeout: float = math.inf) -> bool:
        """Does what `until` does, in a plain thread."""
        return _run_here(self.until(ready, timeout))


class ThreadPool:
    """A pool whose threads start with the first call. Unlike ThreadPoolExecutor, it still works at exit."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = f"kvactors-{name}", size
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = self._stuck = False

    def start(self, function: Callable[[], object]) -> None:
        """Runs `function`, which must not raise, in the pool. In a closed pool the caller runs it."""
        with self._lock:
            if not self._closed:
                self._fill()
                self._calls.put(function)
                return
        function()

    async def run(self, function: Callable[[], T]) -> T:
        """Keeps `function` off the event loop. A caller that is a plain thread runs it itself."""
        if _blocking():
            return function()
        promise: Promise[T] = Promise()
        self.start(lambda: fulfil(promise, function))
        return await wait(promise)

    def grow_if_stuck(self, most: int) -> None:
        """Doubles the threads if calls were waiting at the last look, and none has begun since."""
        with self._lock:
            stuck, self._stuck = self._stuck, not self._calls.empty()
            if stuck and self._stuck and not self._closed:
                self._size, self._stuck = min(2 * self._size, most), False
                self._fill()

    def close(self, timeout: float = 5.0) -> None:
        """Finishes the queued calls, but waits no longer than `timeout` for them."""
        with self._lock:
            self._closed = True
        self._calls.put(None)
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _fill(self) -> None:
        while len(self._threads) < self._size:
            self._threads.append(start_thread(self._work, self._name))

    def _work(self) -> None:
        while (function := self._calls.get()) is not None:
            self._stuck = False
            function()
            del function  # An idle thread must not keep its last caller's objects alive.
        self._calls.put(None)  # This ends the next thread too, even one that Ctrl-C left unrecorded.


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a verb in this thread, with no event loop."""
    if in_runtime_thread():
        coroutine.close()
        raise WouldDeadlock(
            "A blocking kvactors call from one of its own callbacks would deadlock. Use tell or submit."
        )
    return _run_here(coroutine)


def _run_here(coroutine: Coroutine[Any, Any, T]) -> T:
    outer = _blocking()
    try:
        _thread.blocking = True
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        _thread.blocking = outer
    raise AssertionError("a verb waited other than through kvactors._base.threads")


async def wait(promise: Promise[T]) -> T:
    await until_done(promise)
    return promise.result()


async def wait_shielded(promise: Promise[Any]) -> None:
    """Waits for `promise` to end in any way, even though the caller is being cancelled."""
    if not promise.done():
        with contextlib.nullcontext() if _blocking() else anyio.CancelScope(shield=True):
            try:
                await until_done(promise)
            except asyncio.CancelledError:
                # A task's own `cancel` passes anyio's shield. A second one ends the wait.
                await until_done(promise)
                raise


async def until_done(promise: Promise[Any], timeout: float = math.inf) -> bool:
    """Waits for `timeout` seconds at most, and returns whether the promise is done."""
    if promise.done() or _blocking():
        return promise.block(timeout)
    check_process(promise._pid)
    event, call = anyio.Event(), loop_caller()
    promise.listen(wake := lambda: call(event.set))
    try:
        if timeout < math.inf:
            with anyio.move_on_after(timeout):
                await event.wait()
            return promise.done()
        # ipykernel acts on an interrupt only when its loop next wakes, which may be the end of a long reply.
        in_cell = "ipykernel" in sys.modules and threading.current_thread() is threading.main_thread()
        while in_cell and not event.is_set():
            with anyio.move_on_after(0.5):
                await event.wait()
        await event.wait()
        return True
    finally:
        promise.unlisten(wake)


async def in_new_thread(function: Callable[[], T]) -> T:
    """Runs `function` in a thread that ends with it, even if the caller is cancelled first."""
    promise: Promise[T] = Promise()
    # The thread is no daemon, because a program that exits while OpenVINO compiles would crash.
    thread = threading.Thread(target=fulfil, args=(promise, function), name="kvactors-task", daemon=False)
    thread.start()
    await until_done(promise)
    thread.join()
    return promise.result()


def loop_caller() -> Callable[..., None]:
    """Returns a function with which any thread can schedule a call on the current event loop."""
    native: Any = anyio.lowlevel.current_token().native_token
    schedule = getattr(native, "call_soon_threadsafe", None) or native.run_sync_soon  # asyncio, or trio
    context = contextvars.copy_context()  # The loop's context tells anyio what kind of loop it is.

    def call(function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended, and whoever waited with it.
            schedule(context.copy().run, function, *arguments)

    return call


def check_process(pid: int) -> None:
    """Raises in a child of the process `pid`: a fork copies objects, but not the threads that serve them."""
    if pid != os.getpid():
        raise Closed(
            f"This runtime belongs to process {pid}, and its threads do not survive a fork. Start the "
            "runtime after forking, or use multiprocessing's 'spawn' method."
        )


def fulfil(promise: Promise[T], function: Callable[[], T]) -> None:
    """Gives `promise` what `function` returns or raises."""
    try:
        promise.set(function())
    except BaseException as error:
        promise.fail(error)


def _blocking() -> bool:
    return getattr(_thread, "blocking", False)
