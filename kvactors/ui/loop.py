"""The thread on which all views poll and obey clicks. It exists only while it has work.

The kernel's own loop would not do: it stands still while a cell runs, and a view must not.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any

Job = Callable[[], Coroutine[Any, Any, None]]


class UiLoop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs = 0
        self._loop: asyncio.AbstractEventLoop
        self._thread: threading.Thread | None = None
        self._owners: dict[asyncio.Task[None], object] = {}

    def start(self, owner: object, job: Job) -> Future[threading.Thread | None]:
        """Jobs begin in the order of these calls. The future holds the thread if that ends with the job."""
        ended: Future[threading.Thread | None] = Future()
        with self._lock:
            if not self._jobs:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=_run, args=[self._loop, self._thread], name="kvactors-ui", daemon=True
                )
                self._thread.start()
            self._jobs += 1
            self._loop.call_soon_threadsafe(self._begin, owner, job, ended)
        return ended

    def cancel(self, owner: object) -> None:
        """End the jobs of `owner`. If they were the last, the thread is gone on return."""
        # At exit, when the collector closes every widget, no other thread runs or can be started.
        if self._thread is None or not self._thread.is_alive() or sys.is_finalizing():
            return
        ended = self.start(None, partial(self._cancel, owner))
        if threading.current_thread() is not self._thread and (thread := ended.result()) is not None:
            thread.join()

    async def _cancel(self, owner: object) -> None:
        tasks = [task for task, whose in self._owners.items() if whose is owner]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _begin(self, owner: object, job: Job, ended: Future[threading.Thread | None]) -> None:
        task = self._loop.create_task(job())
        self._owners[task] = owner
        task.add_done_callback(partial(self._end, ended))

    def _end(self, ended: Future[threading.Thread | None], task: asyncio.Task[None]) -> None:
        del self._owners[task]
        with self._lock:
            self._jobs -= 1
            if not self._jobs:
                self._loop.stop()
            ended.set_result(None if self._jobs else self._thread)


def _run(loop: asyncio.AbstractEventLoop, previous: threading.Thread | None) -> None:
    if previous is not None:
        previous.join()  # The previous thread has no jobs, but may not have ended yet.
    try:
        loop.run_forever()
    finally:
        loop.close()
