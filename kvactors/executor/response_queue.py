"""Responses on their way from the runtime's threads to whoever awaits them. Each is handed out once."""

import threading
from collections.abc import Sequence

from kvactors.executor.requests import Response
from kvactors.executor.waiting import Timeout, wait_until


class ResponseQueue:
    """It forgets a request when its last response is taken, so it never grows with finished work."""

    def __init__(self) -> None:
        self._news = threading.Condition()
        self._unfinished: set[int] = set()
        self._ready: dict[int, list[Response]] = {}
        self._last_id = 0
        self.closed = False

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def open(self) -> int:
        """A new request's id."""
        with self._news:
            self._last_id += 1
            self._unfinished.add(self._last_id)
            return self._last_id

    def post(self, response: Response) -> None:
        with self._news:
            self._ready.setdefault(response.request_id, []).append(response)
            if response.result is None or response.result.is_final:
                self._unfinished.remove(response.request_id)
            self._news.notify_all()

    def count(self, request_id: int | None) -> int:
        with self._news:
            if request_id is None:
                return sum(map(len, self._ready.values()))
            return len(self._ready.get(request_id, ()))

    def take_any(self, timeout: Timeout) -> list[Response]:
        with self._news:
            wait_until(self._news, lambda: self._ready or self.closed, timeout)
            ready, self._ready = self._ready, {}
        return [response for responses in ready.values() for response in responses]

    def take(self, ids: Sequence[int], timeout: Timeout) -> list[list[Response]]:
        """Waits until each id has a response or can never have one, as when another thread took its last."""
        with self._news:
            wait_until(
                self._news, lambda: all(i in self._ready or i not in self._unfinished for i in ids), timeout
            )
            return [self._take(request_id) for request_id in ids]

    def close(self) -> None:
        """Waits for every request to finish. Those who are waiting still get what they wait for."""
        with self._news:
            wait_until(self._news, lambda: not self._unfinished, None)
            self.closed = True
            self._news.notify_all()

    def _take(self, request_id: int) -> list[Response]:
        if request_id in self._ready or request_id in self._unfinished:
            return self._ready.pop(request_id, [])
        if 0 < request_id <= self._last_id:
            error = f"Request {request_id} has finished, and its last response was already taken."
        else:
            error = f"The request id {request_id} is unknown. Use one that enqueue_request returned."
        return [Response(request_id, error=error)]
