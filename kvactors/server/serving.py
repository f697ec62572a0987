"""Runs an app under uvicorn: binds its socket, drops connections that stall, and drains on a signal."""

import asyncio
import contextlib
import math
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvactors.api.runtime import Runtime
from kvactors.errors import InvalidRequest

_BACKLOG = 2048
KEEP_ALIVE = 120
"""Seconds for which an idle connection stays open. A pool that reuses one for longer, as Go's and Rust's do
for 90 s, would lose requests that it sends just as the connection closes."""
_ERROR_SECONDS = 3
"""The time after draining, in which clients are told that their replies were cut off."""


def bind(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a port in use is found before the model loads, and no client waits."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found)  # This picks IPv4, if the name has both.
        with contextlib.ExitStack() as stack:
            bound = stack.enter_context(socket.socket(family, kind, protocol))
            if sys.platform != "win32":  # On Windows this would allow sharing a port that is in use.
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            stack.pop_all()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"Cannot listen on {host}, port {port}: {error}") from None
    return bound


def listen(bound: socket.socket) -> str:
    """Starts to listen, and returns the server's URL."""
    host, port = bound.getsockname()[:2]
    try:
        bound.listen(_BACKLOG)
    except OSError as error:
        raise InvalidRequest(f"Cannot listen on {host}, port {port}: {error}") from None
    if sys.platform != "win32":
        import resource

        # The usual soft limit on open files, 1,024 or 256, is below the admission limit.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Stops listening on SIGTERM or Ctrl-C, and gives replies `drain_timeout` seconds to finish."""

    def __init__(self, app: ASGIApp, rt: Runtime, *, client_timeout: float, drain_timeout: float) -> None:
        config = uvicorn.Config(
            app,
            http=_impatient_protocol(client_timeout),
            backlog=_BACKLOG,
            ws="none",
            proxy_headers=False,
            lifespan="off",
            log_config=None,
            access_log=False,  # That log has query strings, where a client may have put its key.
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            headers=[("keep-alive", f"timeout={KEEP_ALIVE}")],
            timeout_graceful_shutdown=math.ceil(drain_timeout) + _ERROR_SECONDS,
        )
        super().__init__(config)
        self._rt, self._drain_timeout = rt, drain_timeout

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain_timeout)
        if self.server_state.tasks:
            await self._rt.close()  # Each unfinished request then ends with an error of its own.
        await draining

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        """uvicorn raises its signal again at the end, which would kill us before the store is closed."""
        before = {each: signal.signal(each, self.handle_exit) for each in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)


def _impatient_protocol(timeout: float) -> type[asyncio.Protocol]:
    class Connection(H11Protocol):
        """uvicorn waits for ever on a client that never ends its headers, or never reads its answer."""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._abort_if_stalled(None)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def _abort_if_stalled(self, before: object) -> None:
            idle = self.timeout_keep_alive_task is not None
            awaits_headers = not idle and (self.cycle is None or self.cycle.response_complete)
            unsent = self.transport.get_write_buffer_size()
            now = (self.cycle, awaits_headers, unsent)
            if (awaits_headers or unsent) and now == before:
                self.transport.abort()
            self._timer = self.loop.call_later(timeout, self._abort_if_stalled, now)

    return Connection
