"""The tools that a reply may call, from its options."""

from kvactors.errors import InvalidRequest
from kvactors.options import Options
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.schemas.tools import MODES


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


def check_tools(form: ReplyFormat, options: Options) -> None:
    """Raises if a reply in `form` could not honour `tool_choice`."""
    if not options.forces_call:
        return
    choice, choices = options.tool_choice, [*MODES, *offered_tools(options)]
    if not options.tools:
        raise InvalidRequest(f"tool_choice={choice!r:.80} needs tools. Give some, or tool_choice='auto'.")
    if choice not in choices:
        raise InvalidRequest(
            f"tool_choice={choice!r:.80} names no tool. Choose from: {', '.join(choices):.500}."
        )
    if not form.chat:
        raise InvalidRequest("Only a reply can call a tool, not bare token ids or another message.")
