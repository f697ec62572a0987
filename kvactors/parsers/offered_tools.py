"""The tools that a reply may call, from its options."""

from kvactors.errors import InvalidRequest
from kvactors.options import Options
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.schemas.tools import check_tool_choice


def offered_tools(options: Options) -> Tools:
    """Returns each tool's schema. Tools in `template_args` are unchecked, and may have any shape."""
    given = options.tools or (options.template_args or {}).get("tools")
    tools = {}
    for tool in given if isinstance(given, list) else ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            schema = function.get("parameters")
            tools[function["name"]] = schema if isinstance(schema, dict) else {}
    return tools


def strict_tools(options: Options) -> list[str]:
    """Returns the names of the tools whose calls must fit their schemas even under "auto"."""
    return [tool["function"]["name"] for tool in options.tools or () if tool["function"].get("strict")]


def tools_are_template_args(options: Options) -> bool:
    """Tools in `template_args` are only shown to the model, so no grammar offers it a call to one."""
    return "tools" in (options.template_args or {})


def check_tools(form: ReplyFormat, options: Options) -> None:
    """Raises if a reply in `form` could not honour `tool_choice`."""
    check_tool_choice(options.tool_choice, offered_tools(options))
    if options.forces_call and not form.chat:
        raise InvalidRequest("Only a reply can call a tool, not bare token ids or another message.")
    if options.forces_call and form.calls is None:
        raise InvalidRequest("A call is required, and kvactors cannot read the form of this model's calls.")
