"""/v1/responses: create, retrieve and delete. A response that continues another is a fork of it."""

from collections.abc import Callable
from functools import partial

import msgspec
from starlette.responses import Response

from kvactors.api.bodies.fields import InvalidField, Json
from kvactors.api.bodies.responses import ResponseRequest, read_response
from kvactors.api.conversation import Conversation
from kvactors.messages import Generate
from kvactors.server import response_store
from kvactors.server.body import read_request
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Answer, Exchange, json_response
from kvactors.server.generation import Generation
from kvactors.server.response_output import ResponseWriter

_MAX_APPENDS = 128
"""Each append renders the template. A longer input is laid out at once, and relies on the prefix cache."""


async def create(exchange: Exchange) -> Answer:
    service = exchange.service
    request = await read_request(exchange, partial(read_response, stored_item=_item_finder(exchange)))
    defaults = service.rt.defaults
    sampling = {name: request.options.get(name, getattr(defaults, name)) for name in ("temperature", "top_p")}
    fields = {"id": response_store.new_id(), "model": exchange.model, **request.repeated, **sampling}
    writer = ResponseWriter(service.rt, fields, request.namespaced, streams=exchange.wants_stream)
    async with Generation(exchange, request, writer) as generation:
        chat = await generation.prepare(partial(_conversation, exchange, generation, request))
        generation.submit(chat, Generate())
        await generation.run()
        if request.repeated["store"]:
            await service.responses.add(exchange.tenant, chat, writer.document, len(exchange.body))
    return writer


async def retrieve(exchange: Exchange) -> Answer:
    if exchange.request.query_params.get("stream", "false") != "false":
        raise InvalidField("stream", "a kept response is only given whole.", "unsupported_parameter")
    kept = exchange.service.responses.get(exchange.tenant, exchange.request.path_params["id"])
    return Response(kept.document, media_type="application/json")


async def delete(exchange: Exchange) -> Answer:
    responses, name = exchange.service.responses, exchange.request.path_params["id"]
    responses.get(exchange.tenant, name)
    await responses.delete(name)
    return json_response({"id": name, "object": "response", "deleted": True})


def _item_finder(exchange: Exchange) -> Callable[[str], Json]:
    """Returns a function from an item's id to the item. The items count towards the limit on the body."""
    room = exchange.service.max_body - len(exchange.body)

    def find(item_id: str) -> Json:
        nonlocal room
        item = exchange.service.responses.item(exchange.tenant, item_id)
        if (room := room - len(item)) < 0:
            raise ApiError(413, "With the items that it refers to, the body is over its limit.")
        return msgspec.json.decode(item, type=Json)

    return find


async def _conversation(exchange: Exchange, generation: Generation, request: ResponseRequest) -> Conversation:
    """Returns a temporary conversation that ends in the request's input."""
    rt, responses = exchange.service.rt, exchange.service.responses
    if (previous := request.repeated["previous_response_id"]) is None:
        return generation.own(await request.spawn(rt))
    instructed = responses.get(exchange.tenant, previous, "previous_response_id").instructions
    chat = generation.own(await responses.fork(previous))
    opening = request.messages[: bool(request.repeated["instructions"])]
    earlier, added = chat.messages, request.messages[len(opening) :]
    same_start = earlier[:instructed] == opening  # Instructions hold for one response.
    truncated = len(chat.history) > len(earlier)  # A fork would keep what was dropped, for ever.
    would_resume = not added and chat.spans[-1].open  # A fork would go on with a reply that was cut off.
    if not same_start or truncated or would_resume or len(added) > _MAX_APPENDS:
        request.messages = [*opening, *earlier[instructed:], *added]
        return generation.own(await request.spawn(rt))
    # Every option is set, as the parent's were for its own request.
    await chat.set_options(**msgspec.structs.asdict(rt.options(**request.options)))
    for message in added:
        await chat.append(**message)
    return chat
