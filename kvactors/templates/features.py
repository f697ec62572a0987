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
_LEADS_TO = {
    "start": (),
    "system": ("system",),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "call": ("user", "call"),
    "tool": ("user", "call", "tool"),
}
"""The shortest usual history that ends in each kind of message."""
_FOLLOWS = {
    "system": ("user",),
    "user": (),
    "assistant": ("user",),
    "call": ("tool", "assistant", "user"),
    "tool": ("assistant", "user"),
}
"""What usually follows each kind, up to the next question."""
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}


def _calling(*names: str, call_id: str = "abcdefghi", arguments: Any = None, **fields: Any) -> ChatMessage:
    functions = ({"name": name, "arguments": arguments or {"a": 1}} for name in names)
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


class TemplateFeatures:
    """Each probe runs when it is first needed. "Shows" means that a text reaches the rendered prompt."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self._allowed: dict[tuple[str, str, bool], bool] = {}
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
        """Returns the start of `text` that ends the last message: up to a control marker and its spaces."""
        marker = self._tokenizer.control_pattern.search(text)
        return text[: len(text) - len(text[marker.end() :].lstrip())] if marker else ""

    def heads(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the text from a question up to a new reply, and that up to a given reply's content."""
        given = self._text([_USER, _ANSWER | {"content": _SOUGHT}], variables=variables, after=_QUESTION)
        return self._text([_USER], reply=True, variables=variables, after=_QUESTION), given.split(_SOUGHT)[0]

    def allows(self, before: str, kind: str, has_tools: bool) -> bool:
        """Whether a message of `kind` may follow one of the kind `before`, with both of them shown."""
        if before not in _LEADS_TO or kind not in _FOLLOWS:  # A role of the caller's own is left as it is.
            return True
        if (key := (before, kind, has_tools)) not in self._allowed:
            kinds = [*_LEADS_TO[before], kind, *_FOLLOWS[kind]]
            self._allowed[key] = before == kind == "tool" or self._shows_all(kinds, has_tools)
        return self._allowed[key]

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether a system message may stand anywhere, without pushing out the first."""
        return all(
            self._shows_all(["system", *_LEADS_TO[before], "system", *after], False)
            for before in ("user", "assistant")
            for after in (["user"], ["assistant", "user"])
        )

    @cached_property
    def needs_question(self) -> bool:
        """Whether it refuses a history that has no user's message, or shows no system prompt in one."""
        return not self._shows_all(["system"], False) or not self._text([_ANSWER])

    @cached_property
    def takes_empty_reply(self) -> bool:
        return bool(self._text([_USER, _ANSWER | {"content": ""}, _USER]))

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
        """The content that a message needs if it only calls, and whether arguments must be JSON text.

        None if the template shows no call in any shape.
        """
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
        """Whether the template shows which call a result answers, other than by its place."""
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
    def moves_text_behind_results(self) -> bool:
        """Gemma 4's template does, and then ends the turn before the model has answered."""
        result = _RESULT | {"content": f"{_SOUGHT}r", "tool_call_id": "abcdefghi"}
        return _SOUGHT in self._text([_USER, _calling("f", content=_SOUGHT), result], after=f"{_SOUGHT}r")

    @cached_property
    def keeps_inline_reasoning(self) -> tuple[bool, bool]:
        """Whether reasoning in a reply's content is shown: in an earlier message, and in the last."""
        reply = _ANSWER | {"content": f"{self.thinking.opener}{_SOUGHT}{self.thinking.closer}b"}
        return self._shows([_USER, reply, _USER, _ANSWER]), self._shows([_USER, reply])

    @cached_property
    def named_roles(self) -> frozenset[str]:
        """The roles in which the template shows a message's `name`."""
        system = {"role": "system", "content": "s", "name": _SOUGHT}
        probes = {
            "system": [system, _USER],
            "user": [_USER | {"name": _SOUGHT}],
            "assistant": [_USER, _ANSWER | {"name": _SOUGHT}],
            "tool": [_USER, _ANSWER, _RESULT | {"name": _SOUGHT}],
        }
        return frozenset(role for role, messages in probes.items() if self._shows(messages))

    def _shows_all(self, kinds: Sequence[str], has_tools: bool) -> bool:
        """Whether the prompt for a history of these kinds shows every message, and the first reply as one."""
        if self.call_shape is None:  # Calls are then given as text.
            kinds = ["assistant" if kind == "call" else kind for kind in kinds]
        content, as_text = self.call_shape or ("", False)
        texts, messages = [f"{_SOUGHT}{index}." for index in range(len(kinds))], list[ChatMessage]()
        for kind, text in zip(kinds, texts, strict=True):
            call_id = {"tool_call_id": "abcdefghi"} if kind == "tool" else {}
            calling = _calling(text, arguments=as_text and "{}", content=content)
            messages.append(calling if kind == "call" else {"role": kind, "content": text, **call_id})
        tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        prompt = self._text(messages, reply=True, tools=tools)
        # Llama 3 puts its tools into the first message, which it takes for the user's whatever its role.
        kind, text = next((pair for pair in zip(kinds, texts, strict=True) if pair[0] != "system"), ("", ""))
        if (
            has_tools
            and kind in ("assistant", "call")
            and self.reply_header.strip() not in prompt.split(text)[0]
        ):
            return False
        return all(text in prompt for text in texts)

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
        """Returns the rendering, or its part past `after`. It is empty if the template refuses."""
        variables = {"tools": self.no_tools if tools is None else tools, **(variables or {})}
        try:
            text = self._template.render(messages, reply, variables)
        except InvalidRequest:
            return ""
        return text if after is None else text.partition(after)[2]
