"""How a model marks its reasoning and its tool calls. Its chat template tells which way that is."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from kvactors.parsers import call_forms
from kvactors.parsers.cursor import flagged
from kvactors.tokenizer.tokenizer import Tokenizer, any_of

Form = TypeVar("Form")


class ReasoningForm(NamedTuple):
    opener: str
    closer: str
    gap: str = ""
    """What follows the closer, whether an answer or a call comes next."""
    answer: str = ""
    """What comes before an answer."""


THINK = ReasoningForm("<think>", "</think>", "\n\n")
MISTRAL_THINK = ReasoningForm("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningForm("<|channel>thought", "<channel|>")
CHANNELS = ReasoningForm(
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
)

_CALL_FORMS = (
    ((r"<\|channel\|>", r"<\|message\|>"), call_forms.HARMONY),
    ((r"\[TOOL_CALLS\]", r"\[CALL_ID\]"), call_forms.MISTRAL_WITH_IDS),
    ((r"\[TOOL_CALLS\]", r"\[ARGS\]"), call_forms.MISTRAL),
    ((r"\[TOOL_CALLS\]",), call_forms.MISTRAL_LIST),
    (("<tool_call>", "<function=", "<parameter="), call_forms.QWEN_XML),
    (("<tool_call>", "<arg_key>"), call_forms.GLM),
    ((r"<\|tool_call>", "call:"), call_forms.GEMMA_4),
    ((r"<\|tool_(call|list)_start\|>|List of tools: \[",), call_forms.LFM2),
    (("<tool_call>", r'"arguments\\?"'), call_forms.HERMES),
    ((r"<\|tool_call\|>", "JSON list"), call_forms.GRANITE_3),
    ((r"<\|start_header_id\|>", r'"parameters\\?": '), call_forms.LLAMA_3),
)
_REASONING_FORMS = (
    ((r"<\|channel\|>", r"<\|message\|>"), CHANNELS),
    ((r"<\|channel>thought",), GEMMA_THOUGHT),
    (("</?think>",), THINK),
    ((r"\[THINK\]",), MISTRAL_THINK),
)
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]")


class ReplyFormat:
    def __init__(self, tokenizer: Tokenizer, *, chat: bool = True) -> None:
        """Outside a `chat`, as after bare token ids, a reply is all content."""
        self.tokenizer, template = tokenizer, "\n".join(tokenizer.templates.values()) if chat else ""
        self.chat = chat
        self.calls = _first_match(_CALL_FORMS, template)
        self.reasoning = _first_match(_REASONING_FORMS, template)
        texts = [*(self.reasoning or ()), "<|constrain|>" * (self.reasoning is CHANNELS)]
        if self.calls:
            texts += self.calls.markup
        names = {name for text in texts for name in _MARKER.findall(text)}
        self.markers = {tokenizer.controls[name]: name for name in names if name in tokenizer.controls}
        """The control tokens that belong to a reply's text, where all others add nothing to it."""
        self._pattern = re.compile(f"({any_of(self.markers.values()).pattern})")
        self.flagged = functools.lru_cache(256)(functools.partial(self._pattern.sub, lambda m: flagged(m[0])))
        """Gives some of a form's own text as it stands in a `Cursor`."""

    @property
    def plain(self) -> bool:
        return self.calls is None and self.reasoning is None

    def split(self, markup: str) -> list[str | int]:
        """Returns some of a form's own text, with the id of each control token in place of its name."""
        parts = enumerate(self._pattern.split(markup))
        return [self.tokenizer.controls[part] if index % 2 else part for index, part in parts if part]

    def encode(self, markup: str) -> list[int]:
        """Returns the ids with which the model would write some of a form's own text."""
        tokenizer, tokens = self.tokenizer, list[int]()
        for index, part in enumerate(re.split(f"({tokenizer.marker_pattern.pattern})", markup)):
            tokens += [tokenizer.markers[part]] if index % 2 else tokenizer.spell(part.encode())
        return tokens

    def lead(self, head: Sequence[int]) -> int:
        """Returns how many of the last tokens of a reply's header belong to the reply, as `<think>` does."""
        foreign = (n for n, token in enumerate(reversed(head)) if self.ends_turn(token))
        return 0 if self.plain else next(foreign, len(head))

    def ends_turn(self, token: int) -> bool:
        """Whether `token` is a control token that has no place within a reply."""
        return token in self.tokenizer.control_ids and token not in self.markers


def _first_match(table: Sequence[tuple[Sequence[str], Form]], template: str) -> Form | None:
    """Returns the form of the first row whose patterns are all found in `template`."""
    return next((form for patterns, form in table if all(re.search(p, template) for p in patterns)), None)
