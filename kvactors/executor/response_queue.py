"""Responses on their way from the runtime's threads to whoever awaits them. Each is handed out once."""

import threading
import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from kvactors._base.threads import News
from kvactors.executor.requests import Response


class ResponseQueue:
    """The untaken responses of each request. A request is forgotten when its last response is taken.

    Once it holds `capacity` responses, a stream's next tokens join its last untaken response.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock, self._any, self._drained = threading.Lock(), News(), News()
        self._unfinished: dict[int, News] = {}
        self._ready: dict[int, list[Response]] = {}
        self.last_id = self.untaken = 0
        self.closed = False

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def open(self, request_id: int) -> None:
        self.last_id = request_id
        self._unfinished[request_id] = News()

    def post(self, response: Response) -> None:
        """Adds a response, unless its request has had its final one."""
        request_id, final = response.request_id, response.result is None or response.result.is_final
        with self._lock:
            if (news := self._unfinished.get(request_id)) is None:
                return
            ready = self._ready.setdefault(request_id, [])
            if ready and not final and self.untaken >= self._capacity:
                ready[-1] = _joined(ready[-1], response)
            else:
                ready.append(response)
                self.untaken += 1
            if final:
                del self._unfinished[request_id]
        news.announce()
        self._any.announce(everyone=False)
        if not self._unfinished:
            self._drained.announce()

    def count(self, request_id: int | None) -> int:
        return self.untaken if request_id is None else len(self._ready.get(request_id, ()))

    def take_any(self, deadline: float) -> list[Response]:
        taken: list[Response] = []

        def take() -> bool:
            with self._lock:
                if not taken:
                    taken.extend(response for responses in self._ready.values() for response in responses)
                    self._ready, self.untaken = {}, 0
            return bool(taken) or self.closed

        try:
            self._any.block(take, deadline - time.monotonic())
        finally:
            if self._ready:  # This thread may have been the one that was woken for them.
                self._any.announce(everyone=False)
        return taken

    def take(self, ids: Sequence[int], deadline: float) -> list[list[Response]]:
        """Waits until each id has a response or can never have one, as when another thread took its last."""
        missing = ids
        while True:
            for request_id in missing:
                if news := self._unfinished.get(request_id):
                    news.block(partial(self._answered, request_id), deadline - time.monotonic())
            with self._lock:
                missing = [request_id for request_id in ids if not self._answered(request_id)]
                if not missing or time.monotonic() >= deadline:
                    return [self._take(request_id) for request_id in ids]

    def drain(self) -> None:
        """Waits for every request to finish."""
        self._drained.block(lambda: not self._unfinished)

    def close(self) -> None:
        """Those who are waiting still get the responses that are here."""
        self.closed = True
        self._any.announce()

    def _answered(self, request_id: int) -> bool:
        return request_id in self._ready or request_id not in self._unfinished

    def _take(self, request_id: int) -> list[Response]:
        if request_id in self._ready or request_id in self._unfinished:
            self.untaken -= len(taken := self._ready.pop(request_id, []))
            return taken
        if 0 < request_id <= self.last_id:
            error = f"Request {request_id} has finished, and its last response was already taken."
        else:
            error = f"The request id {request_id} is unknown. Use one that enqueue_request returned."
        return [Response(request_id, error=error)]


def _joined(first: Response, second: Response) -> Response:
    earlier, later = first.result, second.result
    assert earlier is not None and later is not None
    result = replace(
        earlier,
        output_token_ids=earlier.output_token_ids + later.output_token_ids,
        text=earlier.text if later.text is None else f"{earlier.text}{later.text}",
        logprobs=earlier.logprobs and earlier.logprobs + (later.logprobs or []),
    )
    return replace(first, result=result)
