"""Splits a reply into reasoning, content and tool calls, as its tokens arrive.

Text is held back until what follows has settled what it is.
"""

import codecs
import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from kvactors.parsers.call_forms import CallForm, Tools
from kvactors.parsers.call_reader import FUNCTION, CallReader, WrittenCall
from kvactors.parsers.cursor import Cursor, Malformed, Parsing, flagged
from kvactors.parsers.reply_format import CHANNELS, ReplyFormat
from kvactors.replies import CallPiece, Part, ToolCall

Kind = Literal["reasoning", "content"]
Identify = Callable[[WrittenCall, Sequence[ToolCall]], str | None]
"""Gives the id of a call that follows those others, or None if the reply may have no more calls."""
_HEADER = re.compile(r"<\|channel\|>[a-z]{0,10} ?(<\|constrain\|>)?[a-zA-Z]{0,10}")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class ReplyParser:
    def __init__(
        self,
        form: ReplyFormat,
        lead: Sequence[int],
        tools: Tools | None = None,
        identify: Identify = lambda call, earlier: "",
    ) -> None:
        """`lead` is what the template wrote just before the content. Without `tools`, calls are content."""
        self._form, self._tools, self._identify = form, tools or {}, identify
        self._call_form = form.calls if tools else None
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = False
        self._cursor = Cursor(self._decode(lead), form.flagged)
        self._opening = form.tokenizer.chats
        self._parts: list[Part] = []
        self._calls: list[ToolCall] = []
        self._pieces: list[CallPiece] = []
        self._reader: CallReader | None = None
        """The reader of the calls that are being written."""
        self._holding = False
        """Whether the reader's calls are held back, as they count only if they end the reply."""
        self.thinking = False
        """Whether the text so far ends inside a reasoning block."""
        self.before_answer = False
        """As `thinking`, but it stays true through the markers and line breaks that follow the block."""
        self.reasoned = self.answering = False
        """Whether a reasoning block has begun, and whether the content has."""
        openers = [each.opener for each in (form.reasoning, self._call_form) if each]
        if form.reasoning is CHANNELS:
            openers.append("<|channel|>")
        starts = [at for opener in openers if (at := self._cursor.text.find(form.flagged(opener))) >= 0]
        self._at = min(starts, default=self.length)
        """The offset up to which the text has been given as parts, or is markup."""
        self._parsing = self._channels() if form.reasoning is CHANNELS else self._tagged()
        next(self._parsing, None)

    @property
    def length(self) -> int:
        """The characters so far, with those of the lead. The parts' offsets count the same way."""
        return len(self._cursor.text)

    @property
    def open_call(self) -> tuple[str, str] | None:
        """The name of the call that is being written, and the text of its arguments so far."""
        if self._reader is None or not self._reader.calls:
            return None
        call = self._reader.calls[-1]
        return call.name, self._cursor.plain(call.body, self.length).lstrip()

    def feed(self, tokens: Sequence[int]) -> list[Part]:
        """Returns the parts, or stretches of them, that `tokens` make certain."""
        self._cursor.text += self._decode(tokens)
        next(self._parsing, None)
        if self._reader and not self._holding:
            self._give_calls(self._reader)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, *, ended: bool) -> list[Part]:
        """Returns all that is still held. A reply that has `ended` by itself needs no last closer."""
        self._cursor.final, self._cursor.ended = True, ended
        return self.feed(())

    def take_pieces(self) -> list[CallPiece]:
        """Returns what has been written of calls' arguments since it was last asked."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def _tagged(self) -> Parsing[None]:
        """Parses a reasoning block, and then content with calls in it."""
        cursor, form = self._cursor, self._call_form
        if reasoning := self._form.reasoning:
            start, found = yield from cursor.peek(self._at, reasoning.opener)
            if found:
                self._at = start + len(found)
                yield from self._block("reasoning", reasoning.closer, form)
                yield from self._skip("\r\n")
                self.before_answer = False
        if form:
            start, found = yield from cursor.peek(self._at, form.opener, FUNCTION)
            if not found and form.bare:
                yield from self._read_calls(form, start)
            elif not found:
                yield from self._read_last_calls(form, start)
        search = self._at
        while form:
            # Qwen3-Coder often leaves its opener out.
            openers = [form.opener, FUNCTION * (form.syntax == "xml")]
            start, found = yield from self._find(search, openers, "content")
            if not found:
                break
            self._give("content", self._before_space(start))
            yield from self._read_calls(form, start)
            # Only JSON escapes its strings. In other forms, a later opener may be quoted in an argument.
            failed_at = cursor.at if form.syntax != "json" else 0
            search = max(self._at, failed_at, start + len(found))
        yield from self._find(self._at, [], "content")
        self._give("content", self.length)

    def _channels(self) -> Parsing[None]:
        """gpt-oss writes messages of its own within a reply, each with a header that says what it is."""
        cursor = self._cursor
        while not (cursor.final and self._at == self.length):
            start, found = yield from cursor.peek(self._at, CHANNELS.gap, "<|channel|>", "to=")
            if not found:
                if start < self.length and self._form.flagged(CHANNELS.gap).startswith(cursor.text[start:]):
                    return  # It was cut off between two messages.
                self.before_answer = False
                yield from self._block("content", CHANNELS.closer)
                continue
            if found == CHANNELS.gap:
                self._at = start + len(found)
                continue
            end, found = yield from cursor.find(start, ["<|message|>"])
            header = cursor.plain(start, end)
            if recipient := _RECIPIENT.search(header):
                self._at, self.before_answer = start, False
                if self._call_form and found:
                    reader = CallReader(cursor, self._call_form, self._tools, start)
                    reading = reader.read_addressed(recipient[1], end + len(found), CHANNELS.closer)
                    yield from self._give_while(reader, reading)
                end, found = yield from cursor.find(max(end, self._at), [CHANNELS.closer])
                if self._at == start:
                    self._give("content", end)
                self._at = end + len(found)
            elif found and _HEADER.fullmatch(header):
                self._at, self.before_answer = end + len(found), False
                kind: Kind = "reasoning" if "analysis" in header else "content"
                self.answering |= kind == "content"
                yield from self._block(kind, CHANNELS.closer)
            elif _HEADER.fullmatch(header):
                self._at = end
            else:
                self._give("content", end)

    def _block(self, kind: Kind, closer: str, form: CallForm | None = None) -> Parsing[None]:
        """Gives the text up to `closer`, and moves past that. Calls in `form` count if they end the reply."""
        if kind == "reasoning":
            self.thinking = self.reasoned = self.before_answer = True
            yield from self._skip(None)
        search = self._at
        while True:
            end, found = yield from self._find(search, [closer, form.opener if form else ""], kind)
            self._give(kind, self._before_space(end) if found else end)
            if not form or found != form.opener:
                break
            if (yield from self._read_last_calls(form, end, closer)):
                return
            # The block's closer may lie within what was read, if that was a call that broke off.
            inner = self._cursor.text.find(self._form.flagged(closer), end, self._cursor.at)
            search = inner if inner >= 0 else max(self._cursor.at, end + len(found))
        self._at, self.thinking = end + len(found), self.thinking and not found

    def _read_calls(self, form: CallForm, start: int) -> Parsing[None]:
        """Gives the calls that begin at `start`, as far as they are well formed."""
        reader, given = CallReader(self._cursor, form, self._tools, start), len(self._calls)
        yield from self._give_while(reader, reader.read())
        if len(self._calls) > given:
            # Space after a call stays only where it parts two stretches of content.
            following, _ = yield from self._cursor.peek(self._at)
            if not self.answering or following == self.length:
                self._at = following

    def _read_last_calls(self, form: CallForm, start: int, closer: str = "") -> Parsing[bool]:
        """Gives the calls at `start` only if the reply ends with them, or with them and `closer`.

        That is what tells a call from a quoted example, where it has no markers or stands in the reasoning.
        """
        cursor, given = self._cursor, len(self._calls)
        reader = self._reader = CallReader(cursor, form, self._tools, start)
        self._holding = True
        with contextlib.suppress(Malformed):
            yield from reader.read()
            while (yield from cursor.sees(form.opener, "```json")):
                yield from reader.read()
            yield from cursor.take(closer)
            if (yield from cursor.comes()):
                self._give_calls(reader)
        self._reader, self._holding = None, False
        if called := len(self._calls) > given:
            self._at = self._at if reader.calls else self.length
        return called

    def _give_while(self, reader: CallReader, reading: Parsing[None]) -> Parsing[None]:
        """Runs `reading`, and has `feed` give the reader's calls while they are written."""
        self._reader = reader
        with contextlib.suppress(Malformed):
            yield from reading
        self._give_calls(reader)
        self._reader = None

    def _give_calls(self, reader: CallReader) -> None:
        """Gives what is new of the arguments of the reader's calls, and each call that is whole."""
        while reader.calls:
            written = reader.calls[0]
            written.id = written.id or self._identify(written, self._calls)
            if written.id is None:
                return
            if text := "".join(written.pieces[written.given :]):
                self._pieces.append(CallPiece(written.id, written.name, text))
            written.given = len(written.pieces)
            if written.arguments is None:
                return
            self._calls.append(call := ToolCall(written.id, written.name, written.arguments))
            text, self._at = self._cursor.plain(written.start, written.end), written.end
            self._parts.append(Part("tool_call", text, written.start, call))
            reader.calls.popleft()

    def _find(self, start: int, markers: list[str], kind: Kind) -> Parsing[tuple[int, str]]:
        """As the cursor's `find`. Meanwhile it gives the text as `kind`, but for space before a marker."""
        give = partial(self._give, kind)
        passed = (lambda end: give(self._before_space(end))) if markers else give
        return self._cursor.find(start, markers, passed)

    def _skip(self, characters: str | None) -> Parsing[None]:
        while True:
            self._at = self.length - len(self._cursor.text[self._at :].lstrip(characters))
            if self._cursor.final or self._at < self.length:
                return
            yield

    def _give(self, kind: Kind, end: int) -> None:
        if end > self._at:
            self._parts.append(Part(kind, self._cursor.plain(self._at, end), self._at))
            self._at, self.answering = end, self.answering or kind == "content"

    def _before_space(self, end: int) -> int:
        return self._at + len(self._cursor.text[self._at : end].rstrip())

    def _decode(self, tokens: Sequence[int]) -> str:
        tokenizer, texts = self._form.tokenizer, []
        for token in tokens:
            if token in self._form.markers:
                texts += [self._utf8.decode(b"", final=True), flagged(self._form.markers[token])]
            elif token not in tokenizer.control_ids:
                piece = tokenizer.opening_piece(token) if self._opening else tokenizer.piece(token)
                texts.append(self._utf8.decode(piece))
                self._opening = False
        return "".join(texts)
