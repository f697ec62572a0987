"""The ways in which models write tool calls. `call_reader` reads them, and `call_grammar` enforces them."""

from collections.abc import Mapping, Sequence
from string import Template
from typing import Any, Literal, NamedTuple

from kvactors.parsers.literals import GEMMA_QUOTE, as_json
from kvactors.schemas.queries import Schema

Tools = Mapping[str, Schema]
"""The schema of each tool's arguments, by its name."""


class Elements(NamedTuple):
    """The markers of a form in which each argument is an element, with a string written as plain text."""

    key_opener: str
    key_closer: str
    value_opener: str
    value_closer: str
    padding: str
    """The text on both sides of a value, which is no part of it."""


PARAMETERS = Elements("<parameter=", ">", "", "</parameter>", "\n")
ARG_TAGS = Elements("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "")


class CallForm(NamedTuple):
    opener: str
    layout: str
    """One call as the template writes it, with $name, $arguments and perhaps $id."""
    syntax: Literal["json", "mistral", "xml", "glm", "gemma", "python"] = "json"
    closer: str = ""
    separator: str | None = None
    """The text between calls. None if the template takes one call for each message."""
    brackets: tuple[str, str] = ("", "")
    """The texts around all of a message's calls."""
    bare: bool = False
    """Whether the model is trained to start a call without the opener."""
    after_content: str = ""
    """What a call needs before it, once the reply has content."""
    handover: str = ""
    """The marker after a reply's calls, where it is not the end of a turn. The reply must end there."""

    @property
    def elements(self) -> Elements | None:
        return {"xml": PARAMETERS, "glm": ARG_TAGS}.get(self.syntax)

    @property
    def markup(self) -> list[str]:
        """All the texts in which the form's markers stand."""
        quotes = [GEMMA_QUOTE] * (self.syntax == "gemma")
        return [self.opener, self.layout, self.closer, *(self.elements or ()), *quotes]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Returns a message's `tool_calls` as text, for a template that does not render them."""

        def arguments(given: Mapping[str, Any]) -> str:
            if self.syntax != "python":
                return as_json(given)
            written = (repr(v) if isinstance(v, bool | None) else as_json(v) for v in given.values())
            return ", ".join(map("{}={}".format, given, written))

        if self.syntax in ("xml", "glm", "gemma"):
            return PLAIN.write(calls)
        written = (
            Template(self.layout).substitute(
                id=call.get("id"),
                name=call["function"]["name"],
                arguments=arguments(call["function"]["arguments"]),
            )
            for call in calls
        )
        return ("\n" if self.separator is None else self.separator).join(written).join(self.brackets)


_OBJECT = '{"name": "$name", "arguments": $arguments}'

PLAIN = CallForm("", _OBJECT)
"""How earlier calls are shown to a model that has no form of its own."""
HERMES = CallForm("<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>", "json", "</tool_call>", "\n")
QWEN_XML = HERMES._replace(
    layout="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>", syntax="xml"
)
GLM = HERMES._replace(
    layout="<tool_call>$name\n$arguments</tool_call>", syntax="glm", handover="<|observation|>"
)
GEMMA_4 = CallForm(
    "<|tool_call>",
    "<|tool_call>call:$name{$arguments}<tool_call|>",
    "gemma",
    "<tool_call|>",
    "",
    handover="<|tool_response>",
)
LFM2 = CallForm(
    "<|tool_call_start|>",
    "$name($arguments)",
    "python",
    "<|tool_call_end|>",
    ", ",
    ("<|tool_call_start|>[", "]<|tool_call_end|>"),
)
GRANITE_3 = CallForm("<|tool_call|>", _OBJECT, separator=", ", brackets=("<|tool_call|>[", "]"))
LLAMA_3 = CallForm(
    "<|python_tag|>", '{"name": "$name", "parameters": $arguments}', bare=True, after_content="<|python_tag|>"
)
MISTRAL_LIST = CallForm(
    "[TOOL_CALLS]",
    '{"name": "$name", "arguments": $arguments, "id": "$id"}',
    separator=", ",
    brackets=("[TOOL_CALLS][", "]"),
)
MISTRAL = CallForm("[TOOL_CALLS]", "[TOOL_CALLS]$name[ARGS]$arguments", "mistral", separator="")
MISTRAL_WITH_IDS = MISTRAL._replace(layout="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments")
HARMONY = CallForm(
    "to=",
    " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    after_content="<|end|><|start|>assistant",
)
