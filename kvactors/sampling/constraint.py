"""Which tokens a constrained reply may take next. Its reasoning is free; grammars hold what follows."""

import functools
import os
from array import array
from collections.abc import Sequence
from string import Template
from typing import TYPE_CHECKING, NamedTuple

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Tokens
from kvactors.parsers.call_forms import Tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_parser import ReplyParser
from kvactors.sampling.sampler import TokenMask

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MAX_RESERVE = 1024
"""Reasoning is closed by force when this many tokens are left, or half of those that the reply had."""


class Rules(NamedTuple):
    """What a reply's options ask of it."""

    answer: "LLMatcher | None" = None
    calls: "LLMatcher | None" = None
    """Given both, the reply is either the answer or calls."""
    may_reason: bool = False
    """Whether the model may open a reasoning block by itself."""
    whole: bool = False
    """Whether `answer` covers the reasoning too."""
    lazy: bool = False
    """Whether the reply is free until a call begins. From there on, `calls` holds it."""
    trigger: int | None = None
    """The token with which a call begins, if the form has one."""
    watched: Tools | None = None
    """The tools whose calls are also noticed without the trigger, where their arguments begin."""
    forbidden: int | None = None
    """A token that the reply must not have."""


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
        self.prepared: bytes | None = None
        """The grammar's mask for the next token, if `prepare_masks` has computed it."""

    def allowed(self) -> int:
        """Returns a bit for each token that may come next. Unlike an array, an int keeps the GIL."""
        if self.fixed or not self.matcher:
            return 1 << self.fixed[0] if self.fixed else 0
        mask = self.prepared or self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise InvalidRequest(f"The schema or regex cannot be followed: {self.matcher.get_error()[:500]}")
        return int.from_bytes(mask, "little")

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
        """Picks up after what the reply has written, if that fits the rules, and else starts afresh."""
        lead, written, room = opened
        form = ReplyFormat(form.tokenizer, chat=False) if rules.whole else form
        self._rules, self._form, self._eos, self._room = rules, form, list(eos), room
        self._vocab_size = vocab_size
        self._reserve = min(room // 2, MAX_RESERVE)
        self._parser, self._paths = ReplyParser(form, lead, rules.watched), list[_Path]()
        self._answer_is_open = self._parser.answering
        self._awaits_call = rules.lazy
        self._holds_answer = bool(rules.answer or rules.calls) and not rules.lazy
        start = 0
        for index, token in enumerate(written):
            start = index + 1 if self._closes_reasoning(token) else start
        self.resumed = False
        """Whether it continues an answer that an earlier call began."""
        if not self._parser.thinking:
            self._resume(list(written[start:]), after_reasoning=start > 0)

    def banned(self) -> TokenMask | None:
        """Returns the mask for the next token, or None if any may come."""
        reasoning, forbidden = self._form.reasoning, self._rules.forbidden
        thinking = self._holds_answer and self._parser.thinking
        if reasoning and thinking and not self._paths and self._room <= self._reserve:
            self._paths = [_Path(self._form.encode(reasoning.closer))]
        if not self._paths and not thinking and forbidden is None:
            return None
        everything, allowed = (1 << self._vocab_size) - 1, 0
        for path in self._paths:
            allowed |= path.allowed()
        if not self._paths:
            allowed = everything if forbidden is None else everything & ~(1 << forbidden)
        for token in self._eos if thinking else ():
            allowed &= ~(1 << token)
        return TokenMask((allowed & everything).to_bytes((self._vocab_size + 7) // 8, "little"))

    def accept(self, token: int) -> None:
        self._room -= 1
        for path in self._paths:
            path.prepared = None
        thinking = self._parser.thinking
        if self._closes_reasoning(token):
            self._paths = self._fresh(after_reasoning=True) if self._holds_answer else []
        elif self._parser.thinking and not thinking:
            self._paths = []
        elif self._awaits_call and not thinking:
            self._resume([token], after_reasoning=False)
        elif len(self._paths) == 1 and (only := self._paths[0]).matcher and not only.fixed:
            only.matcher.consume_token(token)  # The usual case, in which the mask has checked it already.
        else:
            self._paths = [path for path in self._paths if path.follow([token])]

    def _closes_reasoning(self, token: int) -> bool:
        """Feeds `token` to the parser, and returns whether it ends a reasoning block."""
        if self._form.plain:
            return False
        thinking = self._parser.thinking
        self._parser.feed([token])
        return thinking and not self._parser.thinking

    def _resume(self, written: list[int], *, after_reasoning: bool) -> None:
        """Finds the paths that fit `written`, the tokens that follow any reasoning."""
        rules, form, parser = self._rules, self._form, self._parser
        if not self._holds_answer:
            if self._awaits_call and (begun := self._begun_call(written)):
                call, self._awaits_call = _Path([], rules.calls), False
                self._paths = [call] * call.follow(begun)
            return
        paths = self._fresh(after_reasoning=after_reasoning)
        if form.reasoning and rules.may_reason and not (parser.reasoned or parser.answering):
            paths.append(_Path(form.encode(form.reasoning.opener)))
        self._paths = [path for path in paths if path.follow(written)]
        self.resumed = bool(written and self._paths)
        if not self._paths:
            self._answer_is_open = parser.answering
            self._paths = self._fresh(after_reasoning=False)

    def _begun_call(self, written: list[int]) -> list[int]:
        """Returns the start of a call that has begun in `written`, in tokens that the grammar knows."""
        form, trigger = self._form, self._rules.trigger
        if trigger is not None and trigger in written:
            return written[written.index(trigger) :]
        name, arguments = self._parser.open_call or ("", "")
        if not (form.calls and arguments and name in (self._rules.watched or ())):
            return []
        head = Template(form.calls.layout.partition("$arguments")[0]).substitute(name=name, id="0" * 9)
        return form.encode(form.calls.brackets[0] + head) + form.tokenizer.spell(arguments.encode())

    def _fresh(self, *, after_reasoning: bool) -> list[_Path]:
        """Returns the paths to an answer and to calls, each with the markup that must lead to it."""
        form, rules, paths = self._form, self._rules, []
        gap = form.reasoning.gap if form.reasoning and after_reasoning else ""
        if rules.answer:
            header = form.reasoning.answer if form.reasoning and not self._answer_is_open else ""
            paths.append(_Path(form.encode(gap + header), rules.answer))
        if rules.calls and form.calls:
            ending = form.calls.after_content if self._answer_is_open else ""
            paths.append(_Path(form.encode(gap + ending), rules.calls))
        return paths


def prepare_masks(constraints: Sequence[Constraint]) -> None:
    """Computes the next masks of one model's constraints together, which lets go of the GIL only once."""
    paths = [path for each in constraints for path in each._paths]
    paths = [path for path in paths if path.matcher and not path.fixed and not path.prepared]
    if len(paths) < 2:
        return
    size = 4 * -(-constraints[0]._vocab_size // 32)  # compute_bitmask may give a word more.
    matchers = [(path.matcher, n) for n, path in enumerate(paths) if path.matcher]
    masks = array("I", bytes(size * len(paths)))
    _executor(os.getpid()).unsafe_compute_mask_ptr(matchers, masks.buffer_info()[0], size, len(paths))
    packed = masks.tobytes()
    for number, path in enumerate(paths):
        path.prepared = packed[number * size : (number + 1) * size]


@functools.cache
def _executor(pid: int) -> "LLExecutor":
    """Each process has its own, as an executor's thread does not survive a fork."""
    from llguidance import LLExecutor

    return LLExecutor(num_threads=1)
