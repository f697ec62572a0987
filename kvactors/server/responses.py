"""/v1/responses: create, retrieve and delete. A response that continues another is a fork of it."""

import msgspec
from starlette.responses import Response

from kvactors.api.conversation import Conversation
from kvactors.messages import Generate
from kvactors.server import response_store
from kvactors.server.exchange import Answer, Exchange, Json
from kvactors.server.generation import Generation, generating
from kvactors.server.params import Params, unsupported
from kvactors.server.response_input import ResponseRequest
from kvactors.server.response_output import ResponseWriter

_PREVIOUS = "previous_response_id"
_MAX_APPENDS = 128
"""Each renders the template. A longer input is laid out anew in one step, and relies on the prefix cache."""


async def create(exchange: Exchange) -> Answer:
    service, params, name = exchange.service, Params(exchange), response_store.new_id()
    request = ResponseRequest(params, service.rt.max_context)
    options = service.rt.options(**request.options)
    fields = {"id": name, **request.echo, "temperature": options.temperature, "top_p": options.top_p}
    writer = ResponseWriter(fields, service.rt, streams=params.stream)
    exchange.error_events = writer.error_events
    async with generating(service) as generation:
        chat = await _conversation(exchange, generation, request)
        generation.pendings.append(chat.submit(Generate()))
        while deltas := await generation.next_deltas():
            for delta in deltas:
                writer.add(delta)
            if params.stream:
                await exchange.write(writer.take_events())
        writer.finish(*await generation.replies())
        if request.store:
            await service.responses.add(exchange.tenant, chat, writer.document, len(exchange.body))
    return writer.last_events() if params.stream else writer.document


async def retrieve(exchange: Exchange) -> Answer:
    if exchange.request.query_params.get("stream", "false") != "false":
        raise unsupported("stream", [False])
    kept = exchange.service.responses.get(exchange.tenant, exchange.request.path_params["id"])
    return Response(kept.document, media_type="application/json")


async def delete(exchange: Exchange) -> Answer:
    responses, name = exchange.service.responses, exchange.request.path_params["id"]
    responses.get(exchange.tenant, name)
    await responses.delete(name)
    return {"id": name, "object": "response", "deleted": True}


async def _conversation(exchange: Exchange, generation: Generation, request: ResponseRequest) -> Conversation:
    """Returns a temporary conversation that ends in the request's input."""
    rt, responses, earlier = exchange.service.rt, exchange.service.responses, list[Json]()
    if request.previous is not None:
        instructed = responses.get(exchange.tenant, request.previous, _PREVIOUS).instructions
        generation.chats.append(chat := await responses.fork(request.previous))
        earlier = chat.messages
        same_start = earlier[:instructed] == request.opening  # Instructions hold for one response.
        truncated = len(chat.history) > len(earlier)  # A fork would keep what was dropped, for ever.
        if same_start and not truncated and len(request.messages) <= _MAX_APPENDS:
            # Every option is set, as the parent's were for its own request.
            await chat.set_options(**msgspec.structs.asdict(rt.options(**request.options)))
            for message in request.messages:
                await chat.append(**message)
            return chat
        del earlier[:instructed]
    messages = [*request.opening, *earlier, *request.messages]
    generation.chats.append(chat := await rt.spawn(messages=messages, temporary=True, **request.options))
    return chat
