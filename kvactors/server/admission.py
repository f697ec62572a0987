"""The limit on how many replies the server has in hand, running or queued."""

import threading

from kvactors.server.errors import ApiError


class Admission:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._lock = threading.Lock()  # One app may be served by several event loops.

    def resize(self, held: int, wanted: int) -> None:
        """Changes one request's share. It refuses at once, as a second queue would only hide the load."""
        if wanted > self.limit:
            message = f"The request asks for {wanted} replies, and the server takes {self.limit} at a time."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"x-should-retry": "false"})
        with self._lock:
            if self.used - held + wanted > self.limit:
                message = f"The server is at its limit of {self.limit} replies at a time. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", headers={"retry-after": "1"})
            self.used += wanted - held
