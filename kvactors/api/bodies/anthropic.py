"""The body of Anthropic's /v1/messages."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvactors.api.bodies.fields import REQUIRED, Fields, Json
from kvactors.api.bodies.request import Request, function_tool, read_history, read_options, tool_options
from kvactors.api.openai_options import final_message_as_prefill

_Messages = Annotated[list[Json], Meta(min_length=1)]


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


def read_messages(fields: Fields) -> Request:
    """As with Anthropic, the model thinks only if asked, and continues a last message of the assistant's."""
    system, given = fields.take("system", str | list[Json]), fields.take("messages", _Messages, REQUIRED)
    messages = read_history([{"role": "system", "content": system}, *given] if system else given, "messages")
    choice, tools = (
        fields.take("tool_choice", _ToolChoice, _ToolChoice()),
        fields.take("tools", list[Json], []),
    )
    offered = tool_options(list(map(_chat_tool, tools)), _chat_choice(choice))
    thinks = fields.take_object("thinking", type=str).get("type", "disabled") != "disabled"
    output = fields.take_object("output_config", format=Json, effort=str)
    form = fields.take("output_format", Json, output.get("format"))
    chat_fields = {
        "max_tokens": fields.take("max_tokens", int),
        "stop": fields.take("stop_sequences", list[str]),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": form and form | {"strict": True},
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
