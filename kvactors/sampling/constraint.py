"""Which tokens a constrained reply may take next. Its reasoning is free; grammars hold what follows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Tokens
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_parser import ReplyParser

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.bool_]
MAX_RESERVE = 1024
"""Reasoning is closed by force when this many tokens are left, or half of those that the reply had."""


class Rules(NamedTuple):
    """What a reply's options ask of it."""

    answer: "LLMatcher | None" = None
    calls: "LLMatcher | None" = None
    may_reason: bool = False
    """Whether the model may open a reasoning block by itself."""
    whole: bool = False
    """Whether `answer` covers the reasoning too."""
    trigger: int | None = None
    """If given, the reply is free until it writes this token, with which `calls` begins."""
    forbidden: int | None = None


class Opened(NamedTuple):
    """A reply as it stands before a call's first token."""

    lead: Tokens = ()
    """What the template wrote just before it, which may open a reasoning block."""
    written: Tokens = ()
    room: int = 0
    """The most tokens that may yet be added."""


class _Path:
    """One way in which the reply can go on: some fixed tokens, and then a grammar, if any."""

    def __init__(self, fixed: Sequence[int], matcher: "LLMatcher | None" = None) -> None:
        self.fixed, self.matcher = list(fixed), matcher and matcher.deep_copy()

    def allow(self, allowed: Mask) -> None:
        if self.fixed:
            allowed[self.fixed[0]] = True
        elif self.matcher:
            words = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
            if self.matcher.is_error():
                problem = self.matcher.get_error()[:500]
                raise InvalidRequest(f"The schema or regex cannot be followed: {problem}")
            allowed |= np.unpackbits(words, count=len(allowed), bitorder="little").view(np.bool_)

    def follow(self, tokens: Tokens) -> bool:
        """Takes `tokens`, if they fit."""
        fixed, rest = list(tokens[: len(self.fixed)]), list(tokens[len(self.fixed) :])
        if fixed != self.fixed[: len(fixed)]:
            return False
        del self.fixed[: len(fixed)]
        return not rest or bool(self.matcher and self.matcher.try_consume_tokens(rest) == len(rest))


class Constraint:
    """Follows one reply. It sees accepted tokens only, so a rejected draft needs no undoing."""

    def __init__(
        self, rules: Rules, form: ReplyFormat, eos: Sequence[int], vocab_size: int, opened: Opened
    ) -> None:
        """It picks up after what is written, if that fits the rules; else it starts afresh."""
        lead, written, room = opened
        form = ReplyFormat(form.tokenizer, chat=False) if rules.whole else form
        self._rules, self._form, self._eos, self._room = rules, form, list(eos), room
        self._vocab_size = vocab_size
        self._reserve = min(room // 2, MAX_RESERVE)
        self._parser, self._paths = ReplyParser(form, lead), list[_Path]()
        self._answer_is_open = self._parser.answering
        self._waiting = rules.trigger is not None
        self._strict = bool(rules.answer or rules.calls) and not self._waiting
        start = 0
        for index, token in enumerate(written):
            start = index + 1 if self._closes_reasoning(token) else start
        self.resumed = False
        """Whether it continues an answer that an earlier call began."""
        if not self._parser.thinking:
            self._resume(list(written[start:]), after_reasoning=start > 0)

    def banned(self) -> Mask | None:
        reasoning, forbidden = self._form.reasoning, self._rules.forbidden
        thinking = self._strict and self._parser.thinking
        if reasoning and thinking and not self._paths and self._room <= self._reserve:
            self._paths = [_Path(self._form.encode(reasoning.closer))]
        if not self._paths and not thinking and forbidden is None:
            return None
        allowed = np.full(self._vocab_size, not self._paths)
        for path in self._paths:
            path.allow(allowed)
        if thinking:
            allowed[self._eos] = False
        if forbidden is not None and not self._paths:
            allowed[forbidden] = False
        return ~allowed

    def accept(self, token: int) -> None:
        self._room -= 1
        thinking = self._parser.thinking
        if self._closes_reasoning(token):
            self._paths = self._fresh(after_reasoning=True) if self._strict else []
        elif self._parser.thinking and not thinking:
            self._paths = []
        elif self._waiting and not thinking:
            self._resume([token], after_reasoning=False)
        elif len(self._paths) == 1 and (only := self._paths[0]).matcher and not only.fixed:
            only.matcher.consume_token(token)  # The usual case, in which the mask has checked it already.
        else:
            self._paths = [path for path in self._paths if path.follow([token])]

    def _closes_reasoning(self, token: int) -> bool:
        if self._form.plain:
            return False
        thinking = self._parser.thinking
        self._parser.feed([token])
        return thinking and not self._parser.thinking

    def _resume(self, written: list[int], *, after_reasoning: bool) -> None:
        """`written` is what follows any reasoning."""
        rules, form, parser = self._rules, self._form, self._parser
        if not self._strict:
            if rules.trigger is not None and rules.trigger in written:
                call, self._waiting = _Path([], rules.calls), False
                self._paths = [call] * call.follow(written[written.index(rules.trigger) :])
            return
        paths = self._fresh(after_reasoning=after_reasoning)
        if form.reasoning and rules.may_reason and not (parser.reasoned or parser.answering):
            paths.append(_Path(form.encode(form.reasoning.opener)))
        self._paths = [path for path in paths if path.follow(written)]
        self.resumed = bool(written and self._paths)
        if not self._paths:
            self._answer_is_open = parser.answering
            self._paths = self._fresh(after_reasoning=False)

    def _fresh(self, *, after_reasoning: bool) -> list[_Path]:
        form, rules, paths = self._form, self._rules, []
        gap = form.reasoning.gap if form.reasoning and after_reasoning else ""
        if rules.answer:
            header = form.reasoning.answer if form.reasoning and not self._answer_is_open else ""
            paths.append(_Path(form.encode(gap + header), rules.answer))
        if rules.calls and form.calls:
            ending = form.calls.after_content if self._answer_is_open else ""
            paths.append(_Path(form.encode(gap + ending), rules.calls))
        return paths
