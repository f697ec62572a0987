"""The body of Anthropic's /v1/messages."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from kvactors.api.bodies.fields import REQUIRED, Fields, InvalidField, Json
from kvactors.api.bodies.request import Request, function_tool, offer_tools, read_history, read_options
from kvactors.api.openai_options import final_message_as_prefill


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


def read_messages(fields: Fields, calls_tools: bool) -> Request:
    """As with Anthropic, the model thinks only if asked, and continues a last message of the assistant's."""
    system = fields.take("system", str | list[Json])
    given = ([_Message("system", system)] if system else []) + fields.take(
        "messages", list[_Message], REQUIRED
    )
    messages = read_history([each for message in given for each in _chat_messages(message)], "messages")
    choice, tools = (
        fields.take("tool_choice", _ToolChoice, _ToolChoice()),
        fields.take("tools", list[Json], []),
    )
    offered = offer_tools(fields, list(map(_chat_tool, tools)), _chat_choice(choice), calls_tools)
    thinks = fields.take_object("thinking", type=str).get("type", "disabled") != "disabled"
    output = fields.take_object("output_config", format=Json, effort=str)
    chat_fields = {
        "max_tokens": fields.take("max_tokens", int),
        "stop": fields.take("stop_sequences", list[str]),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": fields.take("output_format", Json, output.get("format")),
        "reasoning_effort": output.get("effort"),
        "template_args": {"enable_thinking": thinks},
    }
    options = read_options(fields, chat_fields | offered)
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        messages, options = final_message_as_prefill(messages, options)
    continued = options.get("prefill", "")
    return Request(messages=messages, options=options, continued=continued, ignored=fields.ignored())


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool
    return function_tool(*map(tool.get, ("name", "description", "input_schema", "strict")))


def _chat_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "name": choice.name}
    return "required" if choice.type == "any" else choice.type


def _chat_messages(message: _Message) -> Iterator[Json]:
    """Yields a message in OpenAI's chat form, where each tool's result is a message of its own."""
    if isinstance(message.content, str):
        yield {"role": message.role, "content": message.content}
        return
    parts, calls, has_results = [], [], False
    for block in message.content:
        match block:
            case {"type": "tool_use"}:
                calls.append({"id": block.get("id"), "name": block.get("name"), "args": block.get("input")})
            case {"type": "tool_result"}:
                has_results = True
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": _result(block)}
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(_part(block))
    if parts or not has_results:
        yield {"role": message.role, "content": parts or "", "tool_calls": calls}


def _result(block: Json) -> Any:
    content = block.get("content") or ""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise InvalidField("messages", "a tool_result's content is text, or a list of blocks.")
    return [{"type": "text", "text": "Error:"}] * bool(block.get("is_error")) + list(map(_part, content))


def _part(block: Any) -> Any:
    """Returns a block that is text in all but name as a text part. Images stay, to be refused by name."""
    match block:
        case (
            {"type": "text", "text": text}
            | {"type": "document", "source": {"type": "text", "data": text}}
            | {"type": "tool_reference", "tool_name": text}
        ):
            return {"type": "text", "text": text}
    return block
