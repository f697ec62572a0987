"""Splits a reply into reasoning, content and tool calls, as its tokens arrive.

The result depends on the text alone, and not on how it was cut: text is held back until what follows
has settled what it is. The parser is a generator that yields whenever it needs more.
"""

import codecs
import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, TypeVar

from kvactors.errors import InvalidRequest
from kvactors.parsers.call_forms import CallForm, Tools, WrittenCall, recipient
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.replies import Part, ToolCall
from kvactors.tokenizer.detokenizer import overlap

T = TypeVar("T")
Parsing = Generator[None, None, T]
Kind = Literal["reasoning", "content"]
MAX_QUOTED_MARKERS = 64
"""In one call's arguments. It keeps the cost linear when a model repeats an unclosed call for ever."""

# A control token counts as a marker, and the same characters from ordinary tokens do not. To tell them
# apart in one string, a control token's first character is swapped for a surrogate, which no text holds.
_FLAG = {ord("<"): 0xD800, ord("["): 0xD801}
_UNFLAG = {flag: character for character, flag in _FLAG.items()}
_HEADER = re.compile(r"<\|channel\|>[a-z]{0,10} ?(<\|constrain\|>)?[a-zA-Z]{0,10}")


class ReplyParser:
    def __init__(
        self,
        form: ReplyFormat,
        lead: Sequence[int],
        tools: Tools | None = None,
        identify: Callable[[WrittenCall], ToolCall | None] = lambda call: None,
    ) -> None:
        """`lead` is what the template wrote just before the content. Without `tools`, calls are content.

        `identify` gives a call its id, or None if the reply may have no more calls.
        """
        self._form, self._tools, self._identify = form, tools or {}, identify
        self._calls = form.calls if tools else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = False
        self._text = self._decode(lead)
        self._opening = form.tokenizer.chats
        self._parts: list[Part] = []
        self._final = self._ended = False
        self.thinking = False
        """Whether it is inside a reasoning block."""
        self.reasoned = self.answering = False
        """Whether a reasoning block has begun, and whether the content has."""
        openers = [each.opener for each in (form.reasoning, self._calls) if each]
        if form.reasoning is CHANNELS:
            openers.append("<|channel|>")
        starts = [at for opener in openers if (at := self._text.find(self._flagged(opener))) >= 0]
        self._at = min(starts, default=len(self._text))
        """All the text before it has been given as parts, or is markup."""
        self._parsing = self._channels() if form.reasoning is CHANNELS else self._tagged()
        next(self._parsing, None)

    @property
    def length(self) -> int:
        """In characters, as the parts' offsets are. It includes the lead."""
        return len(self._text)

    def feed(self, tokens: Sequence[int]) -> list[Part]:
        """The parts, or stretches of them, that `tokens` make certain."""
        self._text += self._decode(tokens)
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, ended: bool) -> list[Part]:
        """All that is still held. If the reply has `ended` by itself, its last call needs no closer."""
        self._final, self._ended = True, ended
        return self.feed(())

    def _tagged(self) -> Parsing[None]:
        """A reasoning block, and then content with calls in it."""
        if reasoning := self._form.reasoning:
            start, found = yield from self._peek(self._at, reasoning.opener)
            if found:
                self._at = start + len(found)
                yield from self._block("reasoning", reasoning.closer)
                yield from self._skip("\n")
        if (calls := self._calls) and calls.bare:
            start, found = yield from self._peek(self._at, "{")
            if found and (yield from self._peek(start + 1, '"name"', '"type"', '"parameters"'))[1]:
                yield from self._read_calls(calls, start, start)
        search = self._at
        while calls:
            start, found = yield from self._find(search, [calls.opener], "content")
            if not found:
                break
            self._give("content", self._before_space(start))
            called = yield from self._read_calls(calls, start, start + len(found))
            search = self._at if called else start + len(found)
        yield from self._find(self._at, [], "content")
        self._give("content", len(self._text))

    def _channels(self) -> Parsing[None]:
        """gpt-oss writes messages of its own within a reply, each with a header that says what it is."""
        while not (self._final and self._at == len(self._text)):
            start, found = yield from self._peek(self._at, CHANNELS.gap, "<|channel|>", "to=")
            if (
                not found
                and start < self.length
                and self._flagged(CHANNELS.gap).startswith(self._text[start:])
            ):
                return  # It was cut off between two messages.
            if not found:
                yield from self._block("content", CHANNELS.closer)
                continue
            if found == CHANNELS.gap:
                self._at = start + len(found)
                continue
            end, found = yield from self._find(start, ["<|message|>"])
            header = self._plain(start, end)
            if recipient(header):
                self._at = start
                end, found = yield from self._find(end, [CHANNELS.closer])
                calls = self._calls and self._parsed(self._calls, start, end)
                if not (calls and self._give_calls(calls, start)):
                    self._give("content", end)
                self._at = end + len(found)
            elif found and _HEADER.fullmatch(header):
                self._at = end + len(found)
                kind: Kind = "reasoning" if "analysis" in header else "content"
                self.answering |= kind == "content"
                yield from self._block(kind, CHANNELS.closer)
            elif _HEADER.fullmatch(header):
                self._at = end
            else:
                self._give("content", end)

    def _block(self, kind: Kind, closer: str) -> Parsing[None]:
        """Gives the text up to `closer`, and moves past that."""
        if kind == "reasoning":
            self.thinking = self.reasoned = True
            yield from self._skip(None)
        end, found = yield from self._find(self._at, [closer], kind)
        self._give(kind, self._before_space(end) if found else end)
        self._at, self.thinking = end + len(found), self.thinking and not found

    def _read_calls(self, form: CallForm, opener: int, start: int) -> Parsing[bool]:
        """Gives the calls whose text begins at `start`. If they are malformed it gives nothing."""
        search = start
        for _ in range(MAX_QUOTED_MARKERS):
            end, found = yield from self._find(search, [form.opener, form.closer])
            if calls := self._parsed(form, start, end):
                break
            if not found or not form.inside_value(self._plain(start, end)):
                return False
            search = end + len(found)
        else:
            return False
        if form.closer:
            if self._text[start + calls[-1].end : end].strip() or not (found or self._ended):
                return False
            calls[-1] = calls[-1]._replace(end=end - start + len(found) * (found == form.closer))
        calls[0] = calls[0]._replace(start=opener - start)
        if not self._give_calls(calls, start):
            return False
        # Space after a call stays only where it parts two stretches of content.
        following, _ = yield from self._peek(self._at)
        if not self.answering or following == len(self._text):
            self._at = following
        return True

    def _parsed(self, form: CallForm, start: int, end: int) -> list[WrittenCall]:
        try:
            return form.read(self._plain(start, end), self._tools)
        except (ValueError, RecursionError, InvalidRequest):
            return []

    def _find(self, start: int, markers: list[str], kind: Kind | None = None) -> Parsing[tuple[int, str]]:
        """The first of `markers` and its place, or the text's end. Meanwhile it gives text as `kind`."""
        flagged = {self._flagged(marker): marker for marker in markers if marker}
        while True:
            if found := [
                (at, flagged[each]) for each in flagged if (at := self._text.find(each, start)) >= 0
            ]:
                return min(found)
            if self._final:
                return len(self._text), ""
            unsure = max((overlap(self._text, each) for each in flagged), default=0)
            start = max(start, len(self._text) - unsure)
            if kind:
                self._give(kind, self._before_space(start) if flagged else start)
            yield

    def _peek(self, start: int, *markers: str) -> Parsing[tuple[int, str]]:
        """Where the text goes on after any space at `start`, and which of `markers` stands there."""
        flagged = {self._flagged(marker): marker for marker in markers}
        while True:
            while self._text[start : start + 1].isspace():
                start += 1
            for each, marker in flagged.items():
                if self._text.startswith(each, start):
                    return start, marker
            unsure = start == len(self._text) or any(
                each.startswith(self._text[start : start + len(each)]) for each in flagged
            )
            if self._final or not unsure:
                return start, ""
            yield

    def _skip(self, characters: str | None) -> Parsing[None]:
        while True:
            self._at = len(self._text) - len(self._text[self._at :].lstrip(characters))
            if self._final or self._at < len(self._text):
                return
            yield

    def _give(self, kind: Kind, end: int) -> None:
        if end > self._at:
            self._parts.append(Part(kind, self._plain(self._at, end), self._at))
            self._at, self.answering = end, self.answering or kind == "content"

    def _give_calls(self, calls: list[WrittenCall], offset: int) -> bool:
        given = False
        for written in calls:
            if (call := self._identify(written)) is None:
                break
            start, self._at, given = offset + written.start, offset + written.end, True
            self._parts.append(Part("tool_call", self._plain(start, self._at), start, call))
        return given

    def _before_space(self, end: int) -> int:
        return self._at + len(self._text[self._at : end].rstrip())

    def _plain(self, start: int, end: int) -> str:
        text = self._text[start:end]
        return text.translate(_UNFLAG) if self._form.markers else text

    def _flagged(self, markup: str) -> str:
        return "".join(
            part if isinstance(part, str) else self._marker(part) for part in self._form.split(markup)
        )

    def _marker(self, token: int) -> str:
        name: str = self._form.markers[token]
        return name[0].translate(_FLAG) + name[1:]

    def _decode(self, tokens: Sequence[int]) -> str:
        tokenizer, texts = self._form.tokenizer, []
        for token in tokens:
            if token in self._form.markers:
                texts += [self._utf8.decode(b"", final=True), self._marker(token)]
            elif token not in tokenizer.control_ids:
                piece = tokenizer.opening_piece(token) if self._opening else tokenizer.piece(token)
                texts.append(self._utf8.decode(piece))
                self._opening = False
        return "".join(texts)
