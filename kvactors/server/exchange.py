"""Carries one HTTP request from its checks to its last byte: limits, clients that leave, and errors."""

import math
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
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
        self._watched = True
        """Whether `until_client_is_gone` will notice a write that stalls."""
        self._sent_at, self._sending_since = time.monotonic(), math.inf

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
        too_large = ApiError(413, f"The body is over the limit of {limit:,} bytes.", code="request_too_large")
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

    async def until_client_is_gone(self) -> None:
        """Returns once the client has disconnected or stalled. A timer for each write would slow a stream."""
        timeout = self.service.client_timeout
        while (left := timeout - max(0, time.monotonic() - self._sending_since)) > 0:
            with anyio.move_on_after(left):
                if (await self.request.receive())["type"] == "http.disconnect":
                    return

    async def send_heartbeats(self) -> None:
        """Breaks a stream's silences until the client is gone."""
        try:
            while True:
                await anyio.sleep(max(HEARTBEAT / 10, self._sent_at + HEARTBEAT - time.monotonic()))
                if self.writer and self.writer.streams and time.monotonic() >= self._sent_at + HEARTBEAT:
                    self.writer.emit_heartbeat()
                    await self.flush()
        except ClientDisconnect:
            return

    async def respond(self, outcome: Answer | ApiError) -> int:
        """Sends the answer, or the end of its stream. Returns the status to count."""
        self._watched = False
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
            await self._start(
                200, [(b"content-type", b"application/json"), (b"content-length", b"%d" % left)]
            )
            for part in outcome.encoded():
                await self._send_body(part, last=not (left := left - len(part)))
            return 200
        response = error_response(self.request, outcome) if isinstance(outcome, ApiError) else outcome
        await self._start(response.status_code, response.raw_headers)
        await self._send_body(response.body, last=True)
        return response.status_code

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send_message({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def _send_body(self, data: bytes | memoryview, *, last: bool) -> None:
        for start in range(0, len(data), _SLICE):
            more = not last or start + _SLICE < len(data)
            message = {"type": "http.response.body", "body": data[start : start + _SLICE], "more_body": more}
            if self._watched:
                await self._send_message(message)
                continue
            with anyio.move_on_after(self.service.client_timeout) as sending:
                await self._send_message(message)
            if sending.cancelled_caught:
                raise ClientDisconnect

    async def _send_message(self, message: Message) -> None:
        self._sent_at = self._sending_since = time.monotonic()
        try:
            await self._send(message)
        except OSError:  # Some ASGI servers report a closed connection in this way.
            raise ClientDisconnect from None
        self._sending_since = math.inf


Handler = Callable[[Exchange], Awaitable[Answer]]


class Endpoint:
    """The ASGI app of one route. Only a `public` one answers without an API key."""

    def __init__(self, service: Service, route: str, handler: Handler, *, public: bool = False) -> None:
        self._service, self._route, self._handler, self._public = service, route, handler, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, Request(scope, receive), send)
        started, status = time.monotonic(), CLIENT_LEFT
        try:
            status = await exchange.respond(await self._outcome(exchange))
        except ClientDisconnect:
            pass
        finally:
            seconds = time.monotonic() - started
            self._service.metrics.note_request(self._route, status, seconds)
            logger.info("%s %s %d %.3f s", scope["method"], self._route, status, seconds)

    async def _outcome(self, exchange: Exchange) -> Answer | ApiError:
        """A request gives up its admission before its last byte, so the client's next one finds room."""
        try:
            if not self._public:
                exchange.tenant = self._service.keys.tenant(exchange.request.headers)
            if exchange.request.method != "POST":
                return await self._handler(exchange)
            await exchange.read_body()
            return await self._handle_while_connected(exchange)
        except ClientDisconnect:
            raise
        except Exception as error:
            return as_api_error(error, exchange.field_names)
        finally:
            exchange.admit(0)

    async def _handle_while_connected(self, exchange: Exchange) -> Answer:
        async def cancel_after(watch: Callable[[], Awaitable[None]]) -> None:
            await watch()
            tasks.cancel_scope.cancel()

        outcome: Answer | Exception = ClientDisconnect()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_after, exchange.until_client_is_gone)
            tasks.start_soon(cancel_after, exchange.send_heartbeats)
            try:
                outcome = await self._handler(exchange)
            except Exception as error:  # It is raised outside the task group, which would wrap it.
                outcome = error
            tasks.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
