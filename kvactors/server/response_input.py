"""A request to /v1/responses, put into the chat terms that the runtime takes."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvactors._base.chat_messages import clean_prompt
from kvactors.errors import InvalidRequest
from kvactors.server.exchange import Json
from kvactors.server.logprobs import MAX_TOP
from kvactors.server.params import REQUIRED, Metadata, Params, invalid

_LOGPROBS = "message.output_text.logprobs"
_Include = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]
"""Reasoning is given in the clear, which serves a client that asks for it in order to send it back."""


class _Tool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _NamedTool(Struct):
    type: Literal["function"]
    name: str


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _Thinking(Struct, forbid_unknown_fields=True):
    effort: str | None = None
    summary: Literal["auto"] | None = None


class ResponseRequest:
    def __init__(self, params: Params, max_context: int) -> None:
        self.messages = _messages(params.take("input", str | list[Json], REQUIRED))
        self.instructions: str | None = params.take("instructions", str)
        self.previous: str | None = params.take("previous_response_id", str)
        self.store: bool = params.take("store", bool, True)
        params.allow_only("background", False)
        params.take("max_tool_calls", int)  # It limits built-in tools, and there are none.
        tools = params.take("tools", list[_Tool], [])
        choice = params.take("tool_choice", Literal["auto", "none", "required"] | _NamedTool, "auto")
        parallel = params.take("parallel_tool_calls", bool, True)
        form = params.take("text", _Text, _Text()).format or _Format("text")
        effort = params.take("reasoning", _Thinking, _Thinking()).effort
        limit = params.take("max_output_tokens", Annotated[int, Meta(ge=1)])
        top = params.take("top_logprobs", Annotated[int, Meta(ge=0, le=MAX_TOP)], 0)
        logprobs = _LOGPROBS in params.take("include", list[_Include], []) or top > 0
        truncation = params.take("truncation", Literal["auto", "disabled"], "disabled")
        if form.type == "json_schema" and (form.schema is None or not form.name):
            raise invalid("text", "a format of type json_schema needs a name and a schema.")
        self.echo: Json = {
            "model": params.model,
            "instructions": self.instructions,
            "previous_response_id": self.previous,
            "store": self.store,
            "background": False,
            "metadata": params.take("metadata", Metadata, {}),
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": parallel,
            "text": {"format": form},
            "reasoning": {"effort": effort, "summary": None},
            "max_output_tokens": limit,
            "top_logprobs": top,
            "truncation": truncation,
        }
        """What a response repeats of its request."""
        given = {
            "max_tokens": limit or max_context,
            "tools": [_chat_tool(tool) for tool in tools],
            # A conversation would otherwise go on offering the tools of its earlier calls.
            "tool_choice": "none" if choice == "auto" and not tools else msgspec.to_builtins(choice),
            "parallel_tool_calls": parallel,
            "response_format": _chat_format(form),
            "reasoning_effort": effort,
            "logprobs": logprobs,
            "top_logprobs": top or None,
            "on_overflow": "drop_oldest" if truncation == "auto" else "error",
        }
        self.options = params.options(given)

    @property
    def opening(self) -> list[Json]:
        return [{"role": "system", "content": self.instructions}] if self.instructions else []


def _chat_tool(tool: _Tool) -> Json:
    fields = msgspec.structs.asdict(tool).items()
    return {"type": "function", "function": {k: v for k, v in fields if v is not None and k != "type"}}


def _chat_format(form: _Format) -> Json:
    details = msgspec.to_builtins(form)
    return {"type": details.pop("type")} | ({"json_schema": details} if form.type == "json_schema" else {})


def _messages(given: str | list[Json]) -> list[Json]:
    try:
        return clean_prompt(given)
    except InvalidRequest as error:
        raise invalid("input", str(error)) from None
