"""The tools that a reply may call, from its options."""

from kvactors.errors import InvalidRequest
from kvactors.options import Options
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.schemas.tools import check_tool_choice


def offered_tools(options: Options) -> Tools:
    """Those in `template_args` are unchecked, and may have any shape."""
    given = options.tools or (options.template_args or {}).get("tools")
    tools = {}
    for tool in given if isinstance(given, list) else ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            schema = function.get("parameters")
            tools[function["name"]] = schema if isinstance(schema, dict) else {}
    return tools


def tools_are_template_args(options: Options) -> bool:
    """Those are only shown to the model, so they are taken whatever the form of its calls."""
    return "tools" in (options.template_args or {})


def check_tools(form: ReplyFormat, options: Options) -> None:
    """Raises if a reply in `form` could not honour `tools` and `tool_choice`."""
    tools, choice = offered_tools(options), options.tool_choice
    check_tool_choice(choice, tools)
    needs_form = options.forces_call or (choice == "auto" and tools and not tools_are_template_args(options))
    if options.forces_call and not form.chat:
        raise InvalidRequest("Only a reply can call a tool, not bare token ids or another message.")
    if needs_form and form.chat and form.calls is None:
        raise InvalidRequest(
            "This model writes tool calls in a form that kvactors cannot read, so none would be found. "
            "To show it tools anyway, give template_args={'tools': [...]} and read reply.text yourself."
        )
