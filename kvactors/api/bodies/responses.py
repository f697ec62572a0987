"""The body of /v1/responses."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NoReturn

from msgspec import Meta, Struct

from kvactors.api.bodies.fields import REQUIRED, Fields, InvalidField, Json, converted
from kvactors.api.bodies.request import (
    Alternatives,
    Request,
    function_tool,
    read_history,
    read_options,
    tool_options,
)

_LOGPROBS = "message.output_text.logprobs"
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ResponseRequest(Request, kw_only=True):
    instructed: bool
    """Whether the first of `messages` is the `instructions`."""
    previous: str | None
    store: bool
    namespaced: dict[str, Json]
    """The `name` and `namespace` of each tool in a namespace, by the one name that the model sees."""
    repeated: Json
    """What a response repeats of its request."""


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


def _no_stored_item(item_id: str) -> NoReturn:
    raise InvalidField("input", f"only a server keeps the item {item_id!r:.80}.")


def read_response(fields: Fields, stored_item: Callable[[str], Json] = _no_stored_item) -> ResponseRequest:
    """`stored_item` returns the output item that an `item_reference` names."""
    fields.refuse("background", False)
    fields.refuse("conversation", advice="Give previous_response_id.")
    fields.refuse("prompt", advice="Give instructions and input.")
    instructions, previous = fields.take("instructions", str), fields.take("previous_response_id", str)
    has_context = bool(instructions) or previous is not None
    items = fields.take("input", str | list[Json], [] if has_context else REQUIRED)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    messages = read_history(
        [_resolved(item, stored_item) for item in items], "input", may_be_empty=has_context
    )
    opening = (
        read_history([{"role": "system", "content": instructions}], "instructions") if instructions else []
    )
    tools, choice = fields.take("tools", list[Json], []), fields.take("tool_choice", str | Json, "auto")
    namespaced: dict[str, Json] = {}
    offered = tool_options(list(_chat_tools(tools, namespaced)), _flat_choice(choice))
    if not offered["tools"] and not offered["tool_choice"]:
        offered["tool_choice"] = "none"  # A conversation would go on offering the tools of its earlier calls.
    parallel, store = fields.take("parallel_tool_calls", bool, True), fields.take("store", bool, True)
    form = fields.take_object("text", format=Json).get("format", {"type": "text"})
    if form.get("type") == "json_schema" and "schema" not in form:
        raise InvalidField("text", "a format of type json_schema needs a schema.")
    effort = fields.take_object("reasoning", effort=str).get("effort")
    limit = fields.take("max_output_tokens", int)
    if limit is not None and limit < 1 and limit != -1:
        raise InvalidField("max_output_tokens", "give 1 or more, or -1 for no limit.")
    top, included = fields.take("top_logprobs", Alternatives, 0), fields.take("include", list[str], [])
    for name in sorted(set(included) - {_LOGPROBS}):
        fields.ignore(f"include {name}")
    truncation = fields.take("truncation", Literal["auto", "disabled"], "disabled")
    repeated = {
        "instructions": instructions,
        "previous_response_id": previous,
        "store": store,
        "background": False,
        "metadata": fields.take("metadata", _Metadata, {}),
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": parallel,
        "text": {"format": form},
        "reasoning": {"effort": effort, "summary": None},
        "max_output_tokens": None if limit == -1 else limit,
        "top_logprobs": top,
        "truncation": truncation,
    }
    given = {
        "max_tokens": limit,
        "parallel_tool_calls": parallel,
        "response_format": form,
        "reasoning_effort": effort,
        "logprobs": top if top or _LOGPROBS in included else None,
        "on_overflow": "drop_oldest" if truncation == "auto" else None,
    }
    return ResponseRequest(
        messages=opening + messages,
        options=read_options(fields, given | offered),
        ignored=fields.ignored(),
        instructed=bool(opening),
        previous=previous,
        store=store,
        namespaced=namespaced,
        repeated=repeated,
    )


def _chat_tools(tools: list[Json], namespaced: dict[str, Json]) -> Iterator[Json]:
    """Yields the tools in chat form, with each namespace's members in its place. Fills `namespaced`."""
    for tool in tools:
        if tool.get("type") != "namespace":
            yield _chat_tool(tool)
            continue
        group = converted(tool, _Namespace, "tools")
        for index, member in enumerate(group.tools):
            named = {"name": member.get("name"), "namespace": group.name}
            namespaced[name := _flat_name(named)] = named
            # The namespace's own description can be long, so it is shown once.
            texts = (None if index else group.description, member.get("description"))
            yield _chat_tool(
                member | {"name": name, "description": "\n\n".join(map(str, filter(None, texts)))}
            )


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    return function_tool(*map(tool.get, ("name", "description", "parameters", "strict")))


def _flat_choice(choice: str | Json) -> str | Json:
    return choice | {"name": _flat_name(choice)} if isinstance(choice, dict) and "name" in choice else choice


def _flat_name(named: Json) -> str:
    return ".".join(str(named[key]) for key in ("namespace", "name") if named.get(key))


def _resolved(item: Json, stored_item: Callable[[str], Json]) -> Json:
    """Returns the item that a reference stands for. A call gets the name that the model knows its tool by."""
    if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
        item = stored_item(converted(item.get("id"), str, "input"))
    return item | {"name": _flat_name(item)} if item.get("type") == "function_call" else item
