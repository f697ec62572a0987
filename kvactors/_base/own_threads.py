"""A runtime's own threads: starting one, and what code that runs in one can ask about it."""

import threading
from collections.abc import Callable

from kvactors.errors import Closed

_thread = threading.local()


def start_thread(
    target: Callable[[], object], name: str, closed: Callable[[], bool] | None = None
) -> threading.Thread:
    """Starts one of the runtime's own threads, in which nothing may block on the runtime.

    `closed` tells whether the runtime is closed. The threads that this one starts inherit it.
    """
    closed = closed or getattr(_thread, "closed", None)

    def run() -> None:
        _thread.internal, _thread.closed = True, closed
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def stop_if_closed() -> None:
    """Raises in a thread of a closed runtime. A start's long work calls it, so that Ctrl-C need not wait."""
    if (closed := getattr(_thread, "closed", None)) and closed():
        raise Closed("The runtime's start was interrupted.")


def in_runtime_thread() -> bool:
    return getattr(_thread, "internal", False)
