"""What a chat template can show and what it demands, found by rendering small conversations."""

import functools
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from kvactors.errors import InvalidRequest
from kvactors.parsers.reply_format import CHANNELS, THINK, ReplyFormat
from kvactors.templates.escaping import sentinel
from kvactors.templates.template import ChatMessage, Template

_SOUGHT, _QUESTION = sentinel(), sentinel()
_ID = "abcdefghi"
_USER = {"role": "user", "content": _QUESTION}
_ANSWER = {"role": "assistant", "content": "b"}
_RESULT = {"role": "tool", "content": "c", "tool_call_id": _ID}
_TOOL = {"name": "f", "parameters": {"type": "object", "properties": {}}}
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


class TemplateFeatures:
    """The results of probing one template. It "shows" a text if that reaches the rendered prompt."""

    def __init__(self, template: Template, form: ReplyFormat) -> None:
        self._template, self._tokenizer, self.call_form = template, form.tokenizer, form.calls
        self._shows_all = functools.cache(self._probe_history)
        self.no_tools: list[Any] | None = None
        """What `tools` is when there are none. A template that loops over it untested needs a list."""
        if not self._text([_USER]) and self._text([_USER], tools=[]):
            self.no_tools = []
        self.thinking = form.reasoning if form.reasoning and form.reasoning is not CHANNELS else THINK
        """How reasoning is marked within a reply's text."""
        self._probe_calls()
        self._probe_reasoning()
        self._probe_turns()

    def closing(self, text: str) -> str:
        """Returns the start of `text` that ends the last message: up to a control marker and its spaces."""
        marker = self._tokenizer.control_pattern.search(text)
        return text[: len(text) - len(text[marker.end() :].lstrip())] if marker else ""

    def heads(self, variables: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the text from a question up to a new reply, and that up to a given reply's content."""
        new = self._text([_USER], True, **variables)
        given = self._text([_USER, _ANSWER | {"content": _SOUGHT}], **variables)
        return new.partition(_QUESTION)[2], given.partition(_QUESTION)[2].partition(_SOUGHT)[0]

    def allows(self, before: str, kind: str, has_tools: bool) -> bool:
        """Whether a message of `kind` may follow one of the kind `before`, with both of them shown."""
        if before not in _LEADS_TO or kind not in _FOLLOWS:  # A role of the caller's own is left as it is.
            return True
        kinds = (*_LEADS_TO[before], kind, *_FOLLOWS[kind])
        return before == kind == "tool" or self._shows_all(kinds, has_tools)

    def _probe_calls(self) -> None:
        self.call_content: str | None = ""
        """The content that a message needs if it only calls."""
        self.arguments_as_text = self.shows_calls = False
        for content, as_text in (("", False), ("", True), (None, False), (None, True)):
            if self._shows(_USER, _calling(_SOUGHT, content=content, as_text=as_text)):
                self.call_content, self.arguments_as_text, self.shows_calls = content, as_text, True
                break
        self.shows_several_calls = self._shows(_USER, self._calling("f", _SOUGHT))
        long_id = _calling(_SOUGHT, call_id="call_0123456789")
        self.needs_short_ids = self._shows(_USER, _calling(_SOUGHT)) and not self._shows(_USER, long_id)
        """Mistral's templates take only ids of nine letters and digits."""
        calls = [*_calling("f")["tool_calls"], *_calling("g", call_id="jklmnopqr")["tool_calls"]]
        asked = [_USER, _calling(tool_calls=calls)]
        first, second = (self._text([*asked, _RESULT | {"tool_call_id": call["id"]}]) for call in calls)
        self.tells_results_apart = first != second
        """Whether the template shows which call a result answers, other than by its place."""
        text = self._text([_USER, _calling("f", content=_SOUGHT), _RESULT | {"content": f"{_SOUGHT}r"}])
        self.moves_text_behind_results = _SOUGHT in text.partition(f"{_SOUGHT}r")[2]
        """Gemma 4's template does, and then ends the turn before the model has answered."""
        self.needs_descriptions = not self._text([_USER], tools=[{"type": "function", "function": _TOOL}])

    def _probe_reasoning(self) -> None:
        shown_keys = (
            key
            for key in ("reasoning_content", "thinking", "reasoning")
            if any(self._shows(_USER, {**reply, key: _SOUGHT}) for reply in (_ANSWER, _calling("f")))
        )
        self.reasoning_field = next(shown_keys, None)
        crowded = {**_calling("f", content="b"), self.reasoning_field or "_": "c"}
        self.takes_reasoning_beside_text_and_calls = bool(self._text([_USER, crowded]))
        inline = _ANSWER | {"content": f"{self.thinking.opener}{_SOUGHT}{self.thinking.closer}b"}
        self.keeps_inline_reasoning = self._shows(_USER, inline, _USER, _ANSWER), self._shows(_USER, inline)
        """Whether reasoning in a reply's content is shown: in an earlier message, and in the last."""
        self.opens_thinking = self.heads({})[0].rstrip().endswith(self.thinking.opener)

    def _probe_turns(self) -> None:
        answered = self._text([_USER, _ANSWER | {"content": _SOUGHT}])
        self.end_of_turn = self.closing(answered.partition(_SOUGHT)[2])
        shared = commonprefix(self.heads({})).partition(self.thinking.opener)[0]  # noqa: RUF071 (not paths)
        header = shared.removeprefix(self.closing(shared))
        self.reply_header = header if header.strip() else shared
        """The text that opens every assistant's message, before its reasoning."""
        self.takes_later_system = all(
            self._shows_all(("system", *_LEADS_TO[before], "system", *after), False)
            for before in ("user", "assistant")
            for after in (["user"], ["assistant", "user"])
        )
        """Whether a system message may stand anywhere, without pushing out the first."""
        self.needs_question = not self._shows_all(("system",), False) or not self._text([_ANSWER])
        """Whether the template refuses a history with no user's message, or shows no system prompt in one."""
        self.takes_empty_reply = bool(self._text([_USER, _ANSWER | {"content": ""}, _USER]))
        named = {
            "system": [{"role": "system", "content": "s", "name": _SOUGHT}, _USER],
            "user": [_USER | {"name": _SOUGHT}],
            "assistant": [_USER, _ANSWER | {"name": _SOUGHT}],
            "tool": [_USER, _ANSWER, {"role": "tool", "content": "c", "name": _SOUGHT}],
        }
        self.named_roles = {role for role, messages in named.items() if self._shows(*messages)}
        """The roles in which the template shows a message's `name`."""

    def _probe_history(self, kinds: tuple[str, ...], has_tools: bool) -> bool:
        """Whether the prompt for a history of these kinds shows every message, and the first reply as one."""
        texts, messages = [f"{_SOUGHT}{index}." for index in range(len(kinds))], list[ChatMessage]()
        for kind, text in zip(kinds, texts, strict=True):
            if kind == "call":  # A template that shows no calls gets them as text.
                messages.append(self._calling(text) if self.shows_calls else _ANSWER | {"content": text})
            else:
                messages.append((_RESULT if kind == "tool" else {"role": kind}) | {"content": text})
        tools = [{"type": "function", "function": _TOOL | {"description": "d"}}]
        prompt = self._text(messages, True, tools=tools if has_tools else self.no_tools)
        # Llama 3 puts its tools into the first message, which it takes for the user's whatever its role.
        kind, text = next((pair for pair in zip(kinds, texts, strict=True) if pair[0] != "system"), ("", ""))
        greets = has_tools and kind in ("assistant", "call")
        if greets and self.reply_header.strip() not in prompt.partition(text)[0]:
            return False
        return all(text in prompt for text in texts)

    def _calling(self, *names: str) -> ChatMessage:
        return _calling(*names, content=self.call_content, as_text=self.arguments_as_text)

    def _shows(self, *messages: ChatMessage) -> bool:
        return _SOUGHT in self._text(messages)

    def _text(self, messages: Sequence[ChatMessage], reply: bool = False, /, **variables: Any) -> str:
        """Returns the rendering, which is empty if the template refuses."""
        try:
            return self._template.render(messages, reply, {"tools": self.no_tools} | variables)
        except InvalidRequest:
            return ""


def _calling(*names: str, call_id: str = _ID, as_text: bool = False, **fields: Any) -> ChatMessage:
    """Returns a reply that calls each of `names`. With `as_text`, the arguments are JSON text."""
    functions = ({"name": name, "arguments": '{"a": 1}' if as_text else {"a": 1}} for name in names)
    calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}
