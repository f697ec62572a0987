"""Calling a reply's callbacks on a thread of the pool, where one that blocks holds up no other reply."""

import threading
import time
from collections import deque
from collections.abc import Callable

from kvactors._base.threads import Promise, ThreadPool
from kvactors.actors.mailbox import Envelope
from kvactors.actors.output_stream import Cursor
from kvactors.events import call_back
from kvactors.replies import Delta

DONE_PATIENCE = 0.5
"""Seconds that those who wait for a reply also wait for one of its done callbacks."""


class Callbacks:
    """One message's callbacks. They run one at a time: every delta in order, then the done callbacks."""

    def __init__(self, envelope: Envelope, pool: ThreadPool, patience: float) -> None:
        """Those who wait for the reply also wait up to `patience` seconds for each delta callback."""
        self._envelope, self._pool, self._patience = envelope, pool, patience
        self._readers: list[Callable[[], None]] = []
        self._on_done: deque[Callable[[], object]] = deque()
        self._running, self._due, self._overdue_at = threading.Lock(), False, 0.0
        self.finished: Promise[None] = Promise()
        if envelope.outcome.done():
            self.finished.set(None)
        else:
            envelope.output.listeners.append(self._schedule)
            envelope.outcome.listen(self._schedule)

    @property
    def holding_back(self) -> bool:
        """Whether `result` should keep waiting, so that the callbacks have run when it returns."""
        blocked = self._running.locked() and time.monotonic() > self._overdue_at > 0
        return not self.finished.done() and not blocked

    def on_delta(self, callback: Callable[[Delta], object]) -> None:
        """Adds a delta callback. The caller's own thread passes it the deltas that are already here."""
        cursor, lock = Cursor(self._envelope.output.deltas), threading.RLock()

        def catch_up() -> None:
            with lock:
                while taken := cursor.take(1):
                    self._overdue_at = time.monotonic() + self._patience
                    call_back(callback, taken[0], "A delta callback")

        catch_up()
        self._readers.append(catch_up)
        catch_up() if self._envelope.outcome.done() else self._schedule()

    def on_done(self, callback: Callable[[], object]) -> None:
        if self.finished.done():
            callback()
        else:
            self._on_done.append(callback)
            self._schedule()

    def _schedule(self) -> None:
        self._due = True
        if not self._running.locked() and (self._readers or self._envelope.outcome.done()):
            self._pool.start(self._run)

    def _run(self) -> None:
        while self._due and self._running.acquire(blocking=False):
            self._due, over = False, self._envelope.outcome.done()
            for catch_up in self._readers[:]:
                catch_up()
            if over:
                while self._on_done:
                    self._overdue_at = time.monotonic() + DONE_PATIENCE
                    self._on_done.popleft()()
                self._envelope.output.listeners.clear()
                self.finished.set(None)
            self._overdue_at = 0.0
            self._running.release()
