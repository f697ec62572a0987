"""The body of Anthropic's /v1/messages."""

from typing import Annotated, Literal

from msgspec import Meta

from kvactors.api.bodies.common import chat_tool, read_history, read_options, tool_options
from kvactors.api.bodies.fields import REQUIRED, Fields, Json
from kvactors.api.bodies.request import Request
from kvactors.api.openai_options import final_message_as_prefill

_Messages = Annotated[list[Json], Meta(min_length=1)]
_Mode = Literal["auto", "any", "none", "tool"]


def read_messages(fields: Fields) -> Request:
    """As with Anthropic, the model thinks only if asked, and continues a last message of the assistant's."""
    system, given = fields.take("system", str | list[Json]), fields.take("messages", _Messages, REQUIRED)
    messages = read_history([{"role": "system", "content": system}, *given] if system else given, "messages")
    thinks = fields.take_object("thinking", type=str).get("type", "disabled") != "disabled"
    output = fields.take_object("output_config", format=Json, effort=str)
    form = fields.take("output_format", Json, output.get("format"))
    chat_fields = {
        "max_tokens": fields.take("max_tokens", int),
        "stop": fields.take("stop_sequences", list[str]),
        "response_format": form and form | {"strict": True},
        "reasoning_effort": output.get("effort"),
        "template_args": {"enable_thinking": thinks},
    }
    options = read_options(fields, chat_fields | _read_tools(fields))
    if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        messages, options = final_message_as_prefill(messages, options)
    continued = options.get("prefill", "")
    return Request(messages=messages, options=options, continued=continued, ignored=fields.ignored())


def _read_tools(fields: Fields) -> Json:
    given = fields.take("tools", list[Json], [])
    tools = [chat_tool(tool) if tool.get("type") in (None, "custom") else tool for tool in given]
    choice = fields.take_object("tool_choice", type=_Mode, name=str, disable_parallel_tool_use=bool)
    modes: Json = {"any": "required", "tool": {"type": "function", "name": choice.get("name", "")}}
    mode: str = choice.get("type", "auto")
    offered = tool_options(tools, modes.get(mode, mode))
    return offered | {"parallel_tool_calls": not choice.get("disable_parallel_tool_use")}
