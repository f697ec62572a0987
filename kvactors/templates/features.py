"""What a chat template can show and what it demands, found by rendering small conversations."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from kvactors.errors import InvalidRequest
from kvactors.parsers.reply_format import CHANNELS, THINK, ReplyFormat
from kvactors.templates.escaping import sentinel
from kvactors.templates.template import ChatMessage, Template
from kvactors.tokenizer.tokenizer import Tokenizer

_SOUGHT, _QUESTION = sentinel(), sentinel()
_USER = {"role": "user", "content": _QUESTION}
_ANSWER = {"role": "assistant", "content": "b"}
_RESULT = {"role": "tool", "content": "c"}


def _calling(*names: str, call_id: str = "abcdefghi", arguments: Any = None, **fields: Any) -> ChatMessage:
    functions = ({"name": name, "arguments": arguments or {"a": 1}} for name in names)
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


class TemplateFeatures:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        form = ReplyFormat(tokenizer)
        self.call_form = form.calls
        self.thinking = form.reasoning if form.reasoning and form.reasoning is not CHANNELS else THINK
        """How reasoning is marked within a reply's text."""
        self.no_tools: list[Any] | None = None
        """What `tools` is when there are none. A template that loops over it untested needs a list."""
        if not self._text([_USER]) and self._text([_USER], tools=[]):
            self.no_tools = []
        self.end_of_turn = self.closing(self._text([_USER, _ANSWER | {"content": _SOUGHT}], after=_SOUGHT))

    def closing(self, text: str) -> str:
        """The start of `text` that ends the message before it: up to a control marker, with its spaces."""
        marker = self._tokenizer.control_pattern.search(text)
        return text[: len(text) - len(text[marker.end() :].lstrip())] if marker else ""

    def heads(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        """What follows a user's content: before a reply to be written, and before a given one's content."""
        given = self._text([_USER, _ANSWER | {"content": _SOUGHT}], variables=variables, after=_QUESTION)
        return self._text([_USER], reply=True, variables=variables, after=_QUESTION), given.split(_SOUGHT)[0]

    @cached_property
    def reply_header(self) -> str:
        """The text that opens every assistant's message, before its reasoning."""
        shared = commonprefix(self.heads({})).partition(self.thinking.opener)[0]  # noqa: RUF071 (not paths)
        header = shared.removeprefix(self.closing(shared))
        return header if header.strip() else shared

    @cached_property
    def opens_thinking(self) -> bool:
        return self.heads({})[0].rstrip().endswith(self.thinking.opener)

    @cached_property
    def call_shape(self) -> tuple[str | None, bool] | None:
        """The content of a message that only calls, and whether arguments are JSON text. None if no shape
        makes it show a call."""
        for content, as_text in (("", False), ("", True), (None, False), (None, True)):
            if self._shows([_USER, _calling(_SOUGHT, arguments=as_text and '{"a": 1}', content=content)]):
                return content, as_text
        return None

    @cached_property
    def shows_several_calls(self) -> bool:
        content, as_text = self.call_shape or ("", False)
        return self._shows([_USER, _calling("f", _SOUGHT, arguments=as_text and "{}", content=content)])

    @cached_property
    def needs_short_ids(self) -> bool:
        """Mistral's templates take only ids of nine letters and digits."""
        long = _calling(_SOUGHT, call_id="call_0123456789")
        return self._shows([_USER, _calling(_SOUGHT)]) and not self._shows([_USER, long])

    @cached_property
    def tells_results_apart(self) -> bool:
        """Whether it shows which call a result answers, other than by its place."""
        calls = [*_calling("f")["tool_calls"], *_calling("g", call_id="jklmnopqr")["tool_calls"]]
        asked = [_USER, _calling(tool_calls=calls)]
        first, second = (self._text([*asked, _RESULT | {"tool_call_id": call["id"]}]) for call in calls)
        return first != second

    @cached_property
    def needs_descriptions(self) -> bool:
        bare = {"name": "f", "parameters": {"type": "object", "properties": {}}}
        return not self._text([_USER], tools=[{"type": "function", "function": bare}])

    @cached_property
    def reasoning_field(self) -> str | None:
        for key in ("reasoning_content", "thinking", "reasoning"):
            if any(self._shows([_USER, {**reply, key: _SOUGHT}]) for reply in (_ANSWER, _calling("f"))):
                return key
        return None

    @cached_property
    def takes_reasoning_beside_text_and_calls(self) -> bool:
        return bool(self._text([_USER, _calling("f", content="b", **{self.reasoning_field or "_": "c"})]))

    @cached_property
    def keeps_inline_reasoning(self) -> tuple[bool, bool]:
        """Whether reasoning in a reply's content is shown: in an earlier message, and in the last."""
        reply = _ANSWER | {"content": f"{self.thinking.opener}{_SOUGHT}{self.thinking.closer}b"}
        return self._shows([_USER, reply, _USER, _ANSWER]), self._shows([_USER, reply])

    @cached_property
    def named_roles(self) -> frozenset[str]:
        """Those whose `name` it shows."""
        system = {"role": "system", "content": "s", "name": _SOUGHT}
        probes = {
            "system": [system, _USER],
            "user": [_USER | {"name": _SOUGHT}],
            "assistant": [_USER, _ANSWER | {"name": _SOUGHT}],
            "tool": [_USER, _ANSWER, _RESULT | {"name": _SOUGHT}],
        }
        return frozenset(role for role, messages in probes.items() if self._shows(messages))

    def _shows(self, messages: Sequence[ChatMessage]) -> bool:
        return _SOUGHT in self._text(messages)

    def _text(
        self,
        messages: Sequence[ChatMessage],
        *,
        reply: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: list[Any] | None = None,
        after: str | None = None,
    ) -> str:
        """Empty if the template refuses."""
        variables = {"tools": self.no_tools if tools is None else tools, **(variables or {})}
        try:
            text = self._template.render(messages, reply, variables)
        except InvalidRequest:
            return ""
        return text if after is None else text.partition(after)[2]
