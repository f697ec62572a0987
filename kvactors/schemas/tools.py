"""What `tools=` and `tool_choice=` take, brought to one form: that of OpenAI's Chat Completions."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kvactors._base.notices import log_once
from kvactors.errors import InvalidRequest
from kvactors.schemas.functions import describe

MAX_TOOLS = 1024
MODES = ("auto", "none", "required")
_NAME = re.compile(r"[\w.:/-]{1,128}")
_PARAMETERS = ("parameters", "input_schema", "inputSchema")
"""OpenAI's word, Anthropic's and MCP's."""


def as_tools(given: Any) -> list[dict[str, Any]] | None:
    """Returns each tool as {"type": "function", "function": {"name": ..., "parameters": ...}}, or None.

    A provider's built-in tools, such as web search, are left out.
    """
    if given is None:
        return None
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequest(f"tools takes a list of functions or dicts, not a {type(given).__name__}.")
    tools: dict[str, dict[str, Any]] = {}
    for index, each in enumerate(given):
        if index == MAX_TOOLS:
            raise InvalidRequest(f"There are more than the limit of {MAX_TOOLS:,} tools.")
        if (function := _function(each, index)) is None:
            continue
        name = function.get("name")
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidRequest(
                f"Tool {index} needs a name of 1 to 128 letters, digits and `_.:/-`, not {name!r:.80}."
            )
        if name in tools:
            raise InvalidRequest(f"Two tools have the name {name!r}.")
        if not isinstance(function.get("description", ""), str):
            raise InvalidRequest(f"The description of the tool {name!r} must be text.")
        parameters = function["parameters"]
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise InvalidRequest(f"The parameters of the tool {name!r} must be the JSON schema of an object.")
        tools[name] = {"type": "function", "function": function}
    return list(tools.values()) or None


def as_tool_choice(given: Any) -> Any:
    """Returns a mode or a tool's name."""
    match given:
        case None:
            return "auto"
        case str():
            return given
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            pass
        case _ if callable(given):
            name = describe(given)["name"]
        case _:
            raise InvalidRequest(
                "tool_choice takes 'auto', 'none', 'required', a tool's name, or "
                f"{{'type': 'function', 'function': {{'name': ...}}}}, not {given!r:.80}."
            )
    if name in MODES:
        raise InvalidRequest(f"A tool called {name!r} cannot be chosen, as that is a mode of tool_choice.")
    return name


def _function(tool: Any, index: int) -> dict[str, Any] | None:
    """A tool's keys keep their order, since templates write them into the prompt as they come."""
    if callable(tool):
        return describe(tool)
    if hasattr(tool, "model_dump"):  # An SDK's object
        tool = tool.model_dump(exclude_none=True)
    if not isinstance(tool, Mapping):
        raise InvalidRequest(f"Tool {index} must be a function or a dict, not a {type(tool).__name__}.")
    if (kind := tool.get("type") or "function") != "function" and "input_schema" not in tool:
        log_once(f"Tools of the type {kind!r:.80} are left out, as kvactors offers only functions.")
        return None
    if not isinstance(given := tool.get("function", tool), Mapping):
        raise InvalidRequest(f"`function` in tool {index} must be a dict with its name and parameters.")
    function = {
        "parameters" if key in _PARAMETERS else key: value
        for key, value in given.items()
        if value is not None and key not in ("type", "cache_control")
    }
    if "parameters" not in function and (odd := [k for k, v in function.items() if isinstance(v, Mapping)]):
        raise InvalidRequest(f"Tool {index} has {odd[0]!r:.80}. Its schema belongs under 'parameters'.")
    if function.get("parameters", {}) == {}:
        function["parameters"] = {"type": "object", "properties": {}}
    return function
