"""One HTTP request from its checks to its last byte: limits, a client that leaves or stalls, and errors."""

import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

import anyio
import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvactors.server.errors import ApiError, as_api_error, logger
from kvactors.server.service import Service

Json = dict[str, Any]
Answer = Json | Response | bytes
"""A handler's result. Bytes are the last events of a stream."""
CLIENT_LEFT = 499
"""The status that is counted, as in nginx, when there is nobody to send one to."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
encode = msgspec.json.Encoder().encode


def data_events(documents: Iterable[Json]) -> bytes:
    """Server-sent events. JSON escapes line breaks, so no text can end an event."""
    return b"".join([b"data: %b\n\n" % encode(document) for document in documents])


def json_response(content: Json | ApiError) -> Response:
    if isinstance(content, ApiError):
        return Response(encode(content.document()), content.status, content.headers, "application/json")
    return Response(encode(content), media_type="application/json")


class Exchange:
    """What a handler knows of its request, and how it streams."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service, self.request, self._send = service, request, send
        self.tenant, self.body = "", b""
        self.streaming = False
        self.error_events: Callable[[ApiError], bytes] = lambda error: data_events([error.document()])
        """How to report an error once the stream has begun."""
        self.options: Collection[str] = ()
        """The parameters that the runtime is to check, so that its refusal can be traced to one."""
        self._admitted, self._sending_since = 0, math.inf

    def admit(self, replies: int) -> None:
        """Makes this request count as that many against the admission limit."""
        self.service.admission.resize(self._admitted, replies)
        self._admitted = replies

    async def write(self, events: bytes, *, last: bool = False) -> None:
        """The first write begins the stream, so any error before it has a status of its own."""
        if not self.streaming:
            self.streaming = True
            await self.send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        await self.send({"type": "http.response.body", "body": events, "more_body": not last})

    async def send(self, message: Message) -> None:
        self._sending_since = time.monotonic()
        try:
            await self._send(message)
        except OSError:  # How some ASGI servers report a closed connection.
            raise ClientDisconnect from None
        self._sending_since = math.inf

    async def until_client_is_gone(self) -> None:
        """Returns once it has disconnected or stalled. A timer for each write would cost a third of one."""
        timeout = self.service.client_timeout
        while (left := timeout - max(0, time.monotonic() - self._sending_since)) > 0:
            with anyio.move_on_after(left):
                if (await self.request.receive())["type"] == "http.disconnect":
                    return

    async def read_body(self) -> None:
        limit, timeout, body = self.service.max_body, self.service.client_timeout, bytearray()
        too_large = ApiError(413, f"The body is over the limit of {limit:,} bytes.", code="request_too_large")
        declared = self.request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > limit:
            raise too_large
        self.admit(1)  # So the limit also bounds the memory that bodies take.
        with anyio.move_on_after(timeout) as waiting:
            async for chunk in self.request.stream():
                if len(body) + len(chunk) > limit:
                    raise too_large
                body += chunk
        if waiting.cancelled_caught:
            raise ApiError(408, f"The body took over {timeout:g} s.", headers={"connection": "close"})
        self.body = bytes(body)


Handler = Callable[[Exchange], Awaitable[Answer]]


class Endpoint:
    """The ASGI app of one route. Only a `public` one answers without an API key."""

    def __init__(self, service: Service, route: str, handler: Handler, *, public: bool = False) -> None:
        self._service, self._route, self._handler, self._public = service, route, handler, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, Request(scope, receive), send)
        started, status = time.monotonic(), CLIENT_LEFT
        try:
            outcome = await self._outcome(exchange)
            with anyio.move_on_after(self._service.client_timeout):
                status = await self._respond(exchange, outcome)
        except ClientDisconnect:
            pass
        finally:
            seconds = time.monotonic() - started
            self._service.metrics.note_request(self._route, status, seconds)
            logger.info("%s %s %d %.3f s", scope["method"], self._route, status, seconds)

    async def _outcome(self, exchange: Exchange) -> Answer | ApiError:
        """It gives up its place before the last byte is sent, so a client's next request finds it free."""
        service, request = self._service, exchange.request
        try:
            service.sites.check(request.scope, request.headers)
            if not self._public:
                exchange.tenant = service.keys.tenant(request.headers)
            if request.method != "POST":
                return await self._handler(exchange)
            await exchange.read_body()
            return await self._handle_while_connected(exchange)
        except ClientDisconnect:
            raise
        except Exception as error:
            return as_api_error(error, exchange.options)
        finally:
            exchange.admit(0)

    async def _handle_while_connected(self, exchange: Exchange) -> Answer:
        async def watch() -> None:
            await exchange.until_client_is_gone()
            tasks.cancel_scope.cancel()

        outcome: Answer | Exception = ClientDisconnect()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                outcome = await self._handler(exchange)
            except Exception as error:  # Raised outside the task group, which would wrap it.
                outcome = error
            tasks.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _respond(self, exchange: Exchange, outcome: Answer | ApiError) -> int:
        if isinstance(outcome, ApiError) and exchange.streaming:
            await exchange.write(exchange.error_events(outcome), last=True)
            return outcome.status
        if isinstance(outcome, bytes):
            await exchange.write(outcome, last=True)
            return 200
        response = outcome if isinstance(outcome, Response) else json_response(outcome)
        await response(exchange.request.scope, exchange.request.receive, exchange.send)
        return response.status_code
