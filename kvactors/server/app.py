"""Builds the ASGI app, and answers the routes that only report."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvactors._base.validation import checked
from kvactors.api.blocking import BlockingRuntime
from kvactors.api.bodies.fields import Json
from kvactors.api.runtime import Runtime
from kvactors.errors import InvalidRequest
from kvactors.server import chat_completions, completions, messages, metrics, responses
from kvactors.server.access import ApiKeys, Sites
from kvactors.server.admission import Admission
from kvactors.server.errors import ApiError
from kvactors.server.exchange import (
    Answer,
    Endpoint,
    Exchange,
    error_response,
    json_response,
    speaks_anthropic,
)
from kvactors.server.response_store import ResponseStore
from kvactors.server.service import Service
from kvactors.settings import Count, Size, parse_size

Seconds = Annotated[float, Meta(gt=0)]
Names = str | Iterable[str]


def create_app(
    rt: Runtime | BlockingRuntime,
    api_keys: Names | None = None,
    *,
    model_names: Names = (),
    allowed_hosts: Names | None = None,
    allowed_origins: Names = (),
    max_requests: int = 1024,
    max_body: Size = "4MiB",
    max_responses: int = 4096,
    client_timeout: float = 30.0,
) -> Starlette:
    """Returns an ASGI app with OpenAI's and Anthropic's APIs on `rt`. docs/server.md has the arguments.

    The caller closes `rt`. The app needs no lifespan events, so it can be mounted in another.
    """
    if not isinstance(rt, Runtime | BlockingRuntime):
        raise InvalidRequest(
            f"create_app takes a runtime, such as kv.start gives, not a {type(rt).__name__}."
        )
    hosts = None if allowed_hosts is None else _names(allowed_hosts, "allowed_hosts")
    sites = Sites(hosts, _names(allowed_origins, "allowed_origins"))
    keys = ApiKeys(None if api_keys is None else _names(api_keys, "api_keys"))
    admission = Admission(checked(max_requests, Count, "max_requests"), keys.tenant_count)
    kept = ResponseStore(rt.aio, checked(max_responses, Count, "max_responses"))
    service = Service(
        rt=rt.aio,
        model_names=list(dict.fromkeys([*_names(model_names, "model_names"), rt.model])),
        created=int(time.time()),
        keys=keys,
        admission=admission,
        max_body=parse_size(max_body, 0),
        client_timeout=checked(client_timeout, Seconds, "client_timeout"),
        metrics=metrics.Metrics(rt.aio, admission, kept),
        responses=kept,
    )
    routes = [
        Route(path, Endpoint(service, path, handler, public=handler is _health), methods=[method])
        for method, path, handler in (
            ("POST", "/v1/chat/completions", chat_completions.create),
            ("POST", "/v1/completions", completions.create),
            ("POST", "/v1/responses", responses.create),
            ("GET", "/v1/responses/{id}", responses.retrieve),
            ("DELETE", "/v1/responses/{id}", responses.delete),
            ("POST", "/v1/messages", messages.create),
            ("POST", "/v1/messages/count_tokens", messages.count_tokens),
            ("GET", "/v1/models", _models),
            ("GET", "/v1/models/{model:path}", _model),
            ("GET", "/health", _health),
            ("GET", "/metrics", _metrics),
        )
    ]
    middleware = [Middleware(_SiteGuard, sites)]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return app


class _SiteGuard:
    """Refuses foreign hosts and origins, preflights included. Every page that passes gets CORS headers."""

    def __init__(self, app: ASGIApp, sites: Sites) -> None:
        self._sites = sites
        self._app = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after", "x-should-retry"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._sites.check(scope, request.headers)
            except ApiError as error:
                app = error_response(request, error)
        await app(scope, receive, send)


def _names(given: Names, what: str) -> list[str]:
    many = isinstance(given, Iterable) and not isinstance(given, str)
    return checked(list(given) if many else [given], list[str], what)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
    return error_response(request, ApiError(error.status_code, message, headers=error.headers))


async def _models(exchange: Exchange) -> Answer:
    names = exchange.service.model_names
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return json_response({"object": "list", "data": [_describe(exchange, name) for name in names], **page})


async def _model(exchange: Exchange) -> Answer:
    name = exchange.service.served(exchange.request.path_params["model"])
    return json_response(_describe(exchange, name))


def _describe(exchange: Exchange, name: str) -> Json:
    created, context = exchange.service.created, exchange.service.rt.max_context
    if speaks_anthropic(exchange.request):
        model = {"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(created, UTC)}
        return {"id": name, **model, "lifecycle": "active", "max_input_tokens": context}
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "kvactors",
        "max_model_len": context,
    }


async def _health(exchange: Exchange) -> Answer:
    rt = exchange.service.rt
    if rt.closed or not any(metrics.is_healthy(device.state) for device in rt.stats(actors=False).devices):
        raise ApiError(503, "The runtime is closed." if rt.closed else "Every device has been retired.")
    return json_response({"status": "ok"})


async def _metrics(exchange: Exchange) -> Answer:
    return Response(exchange.service.metrics.render(), media_type=metrics.CONTENT_TYPE)
