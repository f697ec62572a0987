"""Reads the parts of a body that several routes have: options, messages and tools."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from kvactors._base.chat_messages import clean_messages, clean_prompt
from kvactors._base.validation import checked
from kvactors.api.bodies.fields import Fields, InvalidField, Json
from kvactors.api.openai_options import from_openai
from kvactors.errors import InvalidRequest
from kvactors.schemas.simplify import simplified

Alternatives = Annotated[int, Meta(ge=0, le=20)]
"""How many of the likeliest tokens come with each log-probability."""
_SAMPLING = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "regex", "json_schema"),
)
_FOREIGN_CONSTRAINTS = (
    *("grammar", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
"""Other servers' ways to constrain a reply. A client that sends one counts on the reply's form."""
_FUNCTION_KEYS = ("name", "description", "parameters", "input_schema", "strict")
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
"""Claude Code starts its system prompt with this. It changes with each request, and defeats a cache."""


def read_options(fields: Fields, given: Mapping[str, Any]) -> Json:
    """Returns the runtime's options, from the body's sampling fields and `given`, in OpenAI's chat terms."""
    for name in _FOREIGN_CONSTRAINTS:
        fields.refuse(name, "", advice="Give a JSON schema as the reply's format, or a regex.")
    fields.refuse("moderation")
    given = fields.take_present(*_SAMPLING) | {key: each for key, each in given.items() if each is not None}
    if isinstance(stop := given.pop("stop", None), list):  # Forms leave empty strings, which stop nothing.
        stop = [each for each in stop if each not in ("", None)]
    if stop not in ("", None):
        given["stop"] = stop
    if arguments := fields.take("chat_template_kwargs", Json):
        given["template_args"] = given.get("template_args", {}) | arguments
    if (relaxed := _relaxed_schema(given.get("response_format"))) is not None:
        fields.left_out.append("schema keywords that cannot be enforced")
        given["response_format"] = {"type": "json_schema", "schema": relaxed}
    return from_openai(given | {"cache_salt": fields.take("cache_salt", str) or None})


def _relaxed_schema(form: Any) -> Json | None:
    """Returns the schema of a format that is not strict, if it has keywords to lose."""
    details = form.get("json_schema", form) if isinstance(form, dict) else None
    if not isinstance(details, dict) or details.get("strict") or not isinstance(details.get("schema"), dict):
        return None
    schema = checked(details["schema"], Json, "response_format")
    return relaxed if (relaxed := simplified(schema, relax=True)) != simplified(schema) else None


def read_history(given: list[Json], name: str, *, may_be_empty: bool = False) -> list[Json]:
    """Returns the clean form of the messages in the field `name`."""
    try:
        messages = clean_messages(given) if may_be_empty else clean_prompt(given)
    except InvalidRequest as error:
        raise InvalidField(name, str(error)) from None
    if messages and messages[0]["role"] == "system":
        messages[0]["content"], billed = _BILLING_LINE.subn("", messages[0]["content"])
        if billed and not messages[0]["content"] and messages[1:]:
            del messages[0]
    return messages


def chat_tool(tool: Json) -> Json:
    """Returns a function as a chat has it, from the flat form of /v1/responses or of /v1/messages.

    Templates show a tool as it is, so the keys that only steer a provider are left out.
    """
    function = {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) not in (None, False)}
    return {"type": "function", "function": function}


def tool_options(tools: list[Json], choice: str | Json) -> Json:
    """Returns the options `tools` and `tool_choice`. A choice of allowed tools leaves the others out."""
    # JavaScript writes the bounds of a 64-bit integer rounded, so that they no longer fit in one.
    tools = checked(tools, list[Json], "tools", float)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools", choice):  # A chat nests what a response has flat.
            case {"mode": str(mode), "tools": list(allowed)}:
                labels = set(map(_label, allowed))
                tools, choice = [tool for tool in tools if _label(tool) in labels], mode
    hosted = [tool["type"] for tool in tools if tool.get("type") not in (None, "function")]
    if hosted and choice == "required":  # Leaving it out would force a call to another tool in its place.
        raise InvalidField(
            "tools", f"a call is required, and a tool of the type {hosted[0]!r} cannot be called."
        )
    return {"tools": tools or None, "tool_choice": None if choice == "auto" else choice}


def _label(tool: Any) -> str:
    """Returns a function's name, or another tool's type."""
    match tool:
        case {"type": kind} if kind != "function":
            return str(kind)
        case {"function": {"name": name}} | {"name": name}:
            return str(name)
    return ""
