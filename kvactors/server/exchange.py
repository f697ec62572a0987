"""Carries one HTTP request from its checks to its last byte: limits, clients that leave, and errors."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvactors.api.bodies.fields import Json
from kvactors.server.admission import Lane, run_in_lane
from kvactors.server.errors import ApiError, as_api_error, logger
from kvactors.server.service import Service
from kvactors.server.writer import Writer, encode

T = TypeVar("T")
Answer = Response | Writer
CLIENT_LEFT = 499
"""The status that is counted, as in nginx, when there is nobody to send one to."""
HEARTBEAT = 10.0
"""Seconds of silence after which a stream gets an event that says nothing."""
_LARGE_BODY = 2**14
"""A larger body is prepared in a thread, where it holds up no other request."""
_SLICE = 2**18
"""An answer is sent in slices, so that the ASGI server's buffers hold no further copies of it."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def speaks_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]


def json_response(document: Json) -> Response:
    return Response(encode(document), media_type="application/json")


def error_response(request: Request, error: ApiError) -> Response:
    document = error.for_anthropic() if speaks_anthropic(request) else error.for_openai()
    return Response(encode(document), error.status, error.headers, "application/json")


class Exchange:
    """A request as its handler sees it, with the means to stream an answer."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service, self.request, self._send = service, request, send
        self.tenant, self.body = "", b""
        self.model, self.wants_stream, self.wants_usage = "", False, False
        self.field_names: Collection[str] = ()
        self.writer: Writer | None = None
        self._admitted, self._streaming, self._flushing = 0, False, anyio.Lock(fast_acquire=True)
        self._sent_at = time.monotonic()

    def admit(self, replies: int) -> None:
        """Makes this request count as that many replies against the admission limit."""
        self.service.admission.resize(self.tenant, self._admitted, replies)
        self._admitted = replies

    async def prepare(self, lane: Lane, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs work whose cost grows with the body, within the tenant's share of the server."""
        return await run_in_lane(self.tenant, lane, work, in_thread=len(self.body) > _LARGE_BODY)

    async def flush(self, *, last: bool = False) -> None:
        """Sends the writer's events. The first of them begin the stream, whose status is then 200."""
        assert self.writer is not None
        async with self._flushing:
            if events := self.writer.take_events():
                if not self._streaming:
                    self._streaming = True
                    await self._start(200, _STREAM_HEADERS)
                await self._send_body(events, last=last)

    async def read_body(self) -> None:
        limit, timeout, body = self.service.max_body, self.service.client_timeout, bytearray()
        too_large = ApiError(413, f"The body is over the limit of {limit:,} bytes.")
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > limit:
            raise too_large
        self.admit(1)  # So the admission limit also bounds the memory that bodies take.
        with anyio.move_on_after(timeout) as waiting:
            async for chunk in self.request.stream():
                if len(body) + len(chunk) > limit:
                    raise too_large
                body += chunk
        if waiting.cancelled_caught:
            raise ApiError(408, f"The body took over {timeout:g} s.", headers={"connection": "close"})
        self.body = bytes(body)

    async def watch_client(self, work: anyio.CancelScope) -> None:
        """Breaks a stream's silences until the client is gone, and then cancels `work`."""
        with contextlib.suppress(ClientDisconnect):
            while True:
                with anyio.move_on_after(max(HEARTBEAT / 10, self._sent_at + HEARTBEAT - time.monotonic())):
                    if (await self.request.receive())["type"] == "http.disconnect":
                        break
                if self.writer and self.writer.streams and time.monotonic() >= self._sent_at + HEARTBEAT:
                    self.writer.emit_heartbeat()
                    await self.flush()
        work.cancel()

    async def respond(self, outcome: Answer | ApiError) -> int:
        """Sends the answer, or the end of its stream. Returns the status to count."""
        if isinstance(outcome, ApiError) and self._streaming and self.writer:
            self.writer.emit_error(outcome)
            await self.flush(last=True)
            return outcome.status
        if isinstance(outcome, Writer) and outcome.streams:
            outcome.emit_end()
            await self.flush(last=True)
            return 200
        if isinstance(outcome, Writer):
            left = sum(map(len, outcome.encoded()))
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % left)]
            await self._start(200, headers)
            for part in outcome.encoded():
                left -= len(part)
                await self._send_body(part, last=not left)
            return 200
        response = error_response(self.request, outcome) if isinstance(outcome, ApiError) else outcome
        await self._start(response.status_code, response.raw_headers)
        await self._send_body(response.body, last=True)
        return response.status_code

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send_message({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def _send_body(self, data: bytes | memoryview, *, last: bool) -> None:
        for start in range(0, len(data), _SLICE):
            part, more = data[start : start + _SLICE], not last or start + _SLICE < len(data)
            await self._send_message({"type": "http.response.body", "body": part, "more_body": more})

    async def _send_message(self, message: Message) -> None:
        self._sent_at = time.monotonic()
        try:
            with anyio.fail_after(self.service.client_timeout):
                await self._send(message)
        except OSError:  # That is the timeout, or how some ASGI servers report a closed connection.
            raise ClientDisconnect from None


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app of one route. Only a `public` one answers without an API key."""

    service: Service
    route: str
    handler: Callable[[Exchange], Awaitable[Answer]]
    public: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, Request(scope, receive), send)
        started, status = time.monotonic(), CLIENT_LEFT
        try:
            if (outcome := await self._outcome(exchange)) is not None:
                with contextlib.suppress(ClientDisconnect):
                    status = await exchange.respond(outcome)
        finally:
            seconds = time.monotonic() - started
            self.service.metrics.note_request(self.route, status, seconds)
            logger.info("%s %s %d %.3f s", scope["method"], self.route, status, seconds)

    async def _outcome(self, exchange: Exchange) -> Answer | ApiError | None:
        """Runs the handler. Returns None if the client leaves or stalls first."""
        async with anyio.create_task_group() as tasks:
            try:
                if not self.public:
                    exchange.tenant = self.service.keys.tenant(exchange.request.headers)
                if exchange.request.method == "POST":
                    await exchange.read_body()
                    tasks.start_soon(exchange.watch_client, tasks.cancel_scope)
                return await self.handler(exchange)
            except ClientDisconnect:
                pass
            except Exception as error:
                return as_api_error(error, exchange.field_names)
            finally:
                exchange.admit(0)  # This comes before the last byte, so the client's next request finds room.
                tasks.cancel_scope.cancel()
        return None
