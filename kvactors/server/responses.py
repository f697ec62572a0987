"""/v1/responses: create, retrieve and delete. A response that continues another is a fork of it."""

import contextlib

import msgspec
from starlette.responses import Response

from kvactors.api.conversation import Conversation
from kvactors.errors import Closed
from kvactors.messages import Generate
from kvactors.server import response_store
from kvactors.server.exchange import Answer, Exchange, Json
from kvactors.server.generation import generating
from kvactors.server.params import Params, unsupported
from kvactors.server.response_input import ResponseRequest
from kvactors.server.response_output import ResponseWriter

_PREVIOUS = "previous_response_id"
_MAX_APPENDS = 128
"""Each waits for the disk. A longer input is laid out anew in one step, and relies on the prefix cache."""


async def create(exchange: Exchange) -> Answer:
    service, params, name = exchange.service, Params(exchange), response_store.new_id()
    request, processor = ResponseRequest(params, service.rt.max_context), service.rt._ctx.processor
    options = processor.defaults.merge(request.options)
    fields = {"id": name, **request.echo, "temperature": options.temperature, "top_p": options.top_p}
    writer = ResponseWriter(fields, processor.tokenizer, streams=params.stream)
    exchange.error_events = writer.error_events
    chat, kept = await _conversation(exchange, request, name), False
    try:
        async with generating(service) as generation:
            generation.submit(chat, Generate())
            if not params.stream:
                await generation.ended()
            while deltas := await generation.next_deltas():
                for delta in deltas:
                    writer.add(delta)
                if params.stream:
                    await exchange.write(writer.take_events())
            (reply,) = await generation.replies()
            writer.finish(reply)
        if request.store:
            await service.responses.add(exchange.tenant, chat, writer.document, len(exchange.body))
            kept = True
    finally:
        if not kept:
            await _discard(chat)
    return writer.last_events() if params.stream else writer.document


async def retrieve(exchange: Exchange) -> Answer:
    if exchange.request.query_params.get("stream", "false") != "false":
        raise unsupported("stream", [False])
    kept = exchange.service.responses.get(exchange.tenant, exchange.request.path_params["id"])
    return Response(bytes(kept.document), media_type="application/json")


async def delete(exchange: Exchange) -> Answer:
    responses, name = exchange.service.responses, exchange.request.path_params["id"]
    responses.get(exchange.tenant, name)
    await responses.delete(name)
    return {"id": name, "object": "response", "deleted": True}


async def _conversation(exchange: Exchange, request: ResponseRequest, name: str) -> Conversation:
    """A new one that ends in the request's input."""
    rt, responses, earlier = exchange.service.rt, exchange.service.responses, list[Json]()
    if request.previous is not None:
        instructed = responses.get(exchange.tenant, request.previous, _PREVIOUS).instructions
        parent = await responses.conversation(request.previous, _PREVIOUS)
        earlier = parent.messages
        same_start = earlier[:instructed] == request.opening  # Instructions hold for one response.
        truncated = parent._actor.history.dropped  # A fork would keep what was dropped, for ever.
        if same_start and not truncated and len(request.messages) <= _MAX_APPENDS:
            return await _fork(parent, request, name)
        del earlier[:instructed]
    messages = [*request.opening, *earlier, *request.messages]
    if request.store:
        return await rt.spawn(messages=messages, name=name, **request.options)
    return await rt._temporary(messages, name, request.options)


async def _fork(parent: Conversation, request: ResponseRequest, name: str) -> Conversation:
    try:
        chat = await parent.fork(name=name)
    except Closed:
        if parent._actor.discarded:
            response_store.not_found(parent.name, _PREVIOUS)
        raise
    try:
        # All of them, as the parent's were for its own request.
        options = chat._actor.ctx.processor.defaults.merge(request.options)
        await chat.set_options(**msgspec.structs.asdict(options))
        for message in request.messages:
            await chat.append(**message)
    except BaseException:
        await _discard(chat)
        raise
    return chat


async def _discard(chat: Conversation) -> None:
    """If the runtime closed first, the next start erases it."""
    with contextlib.suppress(Closed):
        await chat.delete()
