"""The body of /v1/responses."""

from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NoReturn

from msgspec import Meta, Struct

from kvactors.api.bodies.common import Alternatives, chat_tool, read_history, read_options, tool_options
from kvactors.api.bodies.fields import REQUIRED, Fields, InvalidField, Json, converted
from kvactors.api.bodies.request import Request

_LOGPROBS = "message.output_text.logprobs"
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ResponseRequest(Request, kw_only=True):
    """If there are instructions, they are the first of `messages`."""

    namespaced: dict[str, Json]
    """The `name` and `namespace` of each tool in a namespace, by the one name that the model sees."""
    repeated: Json
    """The fields that a response repeats, with their defaults filled in."""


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
    asked = _read_repeated(fields)
    instructions = [{"role": "system", "content": asked["instructions"]}] if asked["instructions"] else []
    has_context = bool(instructions) or asked["previous_response_id"] is not None
    items = fields.take("input", str | list[Json], [] if has_context else REQUIRED)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    items = [_resolved(item, stored_item) for item in items]
    messages = read_history(instructions, "instructions", may_be_empty=True)
    messages += read_history(items, "input", may_be_empty=has_context)

    namespaced: dict[str, Json] = {}
    flat = _flattened(asked["tools"], namespaced)
    tools = [chat_tool(tool) if tool.get("type") == "function" else tool for tool in flat]
    offered = tool_options(tools, _flat_choice(asked["tool_choice"]))
    included = fields.take("include", list[str], [])
    fields.left_out += [f"include {name}" for name in included if name != _LOGPROBS]
    given = {
        "max_tokens": asked["max_output_tokens"],
        "parallel_tool_calls": asked["parallel_tool_calls"],
        "response_format": asked["text"]["format"],
        "reasoning_effort": asked["reasoning"]["effort"],
        "logprobs": asked["top_logprobs"] or (0 if _LOGPROBS in included else None),
        "on_overflow": "drop_oldest" if asked["truncation"] == "auto" else None,
    }
    options = read_options(fields, given | offered)
    if asked["max_output_tokens"] == -1:
        asked["max_output_tokens"] = None
    return ResponseRequest(
        messages=messages, options=options, ignored=fields.ignored(), namespaced=namespaced, repeated=asked
    )


def _read_repeated(fields: Fields) -> Json:
    form = fields.take_object("text", format=Json).get("format", {"type": "text"})
    if form.get("type") == "json_schema" and "schema" not in form:
        raise InvalidField("text", "a format of type json_schema needs a schema.")
    limit = fields.take("max_output_tokens", int)
    if limit is not None and limit < 1 and limit != -1:
        raise InvalidField("max_output_tokens", "give 1 or more, or -1 for no limit.")
    return {
        "instructions": fields.take("instructions", str),
        "previous_response_id": fields.take("previous_response_id", str),
        "store": fields.take("store", bool, True),
        "background": False,
        "metadata": fields.take("metadata", _Metadata, {}),
        "tools": fields.take("tools", list[Json], []),
        "tool_choice": fields.take("tool_choice", str | Json, "auto"),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool, True),
        "text": {"format": form},
        "reasoning": {"effort": fields.take_object("reasoning", effort=str).get("effort"), "summary": None},
        "max_output_tokens": limit,
        "top_logprobs": fields.take("top_logprobs", Alternatives, 0),
        "truncation": fields.take("truncation", Literal["auto", "disabled"], "disabled"),
    }


def _flattened(tools: list[Json], namespaced: dict[str, Json]) -> Iterator[Json]:
    """Yields the tools, with each namespace's members in its place. Fills `namespaced`."""
    for tool in tools:
        if tool.get("type") != "namespace":
            yield tool
            continue
        group = converted(tool, _Namespace, "tools")
        for index, member in enumerate(group.tools):
            named = {"name": member.get("name"), "namespace": group.name}
            namespaced[name := _flat_name(named)] = named
            # The namespace's own description can be long, so it is shown once.
            texts = (None if index else group.description, member.get("description"))
            yield member | {"name": name, "description": "\n\n".join(map(str, filter(None, texts)))}


def _flat_choice(choice: str | Json) -> str | Json:
    return choice | {"name": _flat_name(choice)} if isinstance(choice, dict) and "name" in choice else choice


def _flat_name(named: Json) -> str:
    return ".".join(str(named[key]) for key in ("namespace", "name") if named.get(key))


def _resolved(item: Json, stored_item: Callable[[str], Json]) -> Json:
    """Returns the item that a reference stands for. A call gets the name that the model knows its tool by."""
    if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
        item = stored_item(converted(item.get("id"), str, "input"))
    return item | {"name": _flat_name(item)} if item.get("type") == "function_call" else item
