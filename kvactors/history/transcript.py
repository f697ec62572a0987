"""A token log and where its messages lie in it. Immutable, so a fork or an undo is a reference."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import msgspec
from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.replies import FinishReason, Span, TokenLogprob
from kvactors.tokenizer.tokenizer import Tokenizer

REPLY_PARTS = ("reasoning_content", "tool_calls")
"""The fields of an assistant's message that hold what it says besides its content."""
_top_decoder = msgspec.msgpack.Decoder(list[tuple[int, float]])


class PackedLogprob(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A TokenLogprob whose alternatives stay in MessagePack, where they take a tenth of the memory."""

    token: int
    logprob: float
    top: msgspec.Raw
    entropy: float = 0.0

    @classmethod
    def of(cls, given: TokenLogprob) -> "PackedLogprob":
        return cls(given.token, given.logprob, msgspec.Raw(msgspec.msgpack.encode(given.top)), given.entropy)

    def unpacked(self) -> TokenLogprob:
        return TokenLogprob(self.token, self.logprob, _top_decoder.decode(self.top), self.entropy)


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One message. Its tokens run from `start` to the next entry's; `body:stop` are its content."""

    role: str
    content: str = ""
    fields: dict[str, Any] | None = None
    start: int
    body: int
    stop: int
    head: str = ""
    """The template's text between the previous content and this one."""
    shown: str | None = None
    """The text of `body:stop`, markers and all, if it is not `content`."""
    after: str = ""
    """The template's text that follows the content within this entry's tokens."""
    open: bool = False
    """Whether the message was cut off, so that further tokens continue it."""
    logprobs: tuple[PackedLogprob, ...] = ()
    written: tuple[str, ...] = ()
    """For a reply with markers: stretches of its text, alternating with the markers written as tokens."""
    tools: list[dict[str, Any]] | None = None
    """For a reply: the tools that were given for it, in place of the conversation's own."""
    template_args: dict[str, Any] | None = None
    """For a reply: the template's arguments that were given for it, in place of the conversation's own."""
    started: str | None = None
    """When the conversation began, in ISO form, if the template prints the date."""
    finish_reason: FinishReason | None = None
    """Why a reply is open, if it was broken off while it was written."""
    stop_string: str | None = None
    template: str | None = None
    """In a long log: a digest of the chat template and its arguments when this entry was written."""
    given: int = 0
    """For bare ids: how many the caller gave before the model wrote any. A reply's noise starts there."""
    summary: int = 0
    """For a summary, which has no node: the path's length when it was made, to tell equal texts apart."""
    seeds: tuple[int, int] | None = None
    """For a reply that was not drawn with the usual seed: that and its own, which a continuation takes."""

    @property
    def is_own_reply(self) -> bool:
        """An assistant's message that has a name is another speaker's."""
        if self.role == RAW:
            return self.stop - self.body > self.given
        return self.role == "assistant" and "name" not in (self.fields or ())

    def message(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **(deepcopy(self.fields) if self.fields else {})}

    def saying(self, tokens: Sequence[int], tokenizer: Tokenizer) -> "Entry":
        """Returns the entry with `tokens` as its body, taken as plain text."""
        stop = self.body + len(tokens)
        if self.role == RAW:
            return replace(self, stop=stop, given=min(self.given, len(tokens)))
        content, written = tokenizer.content(tokens), tokenizer.split_at_markers(tokens)
        shown = "".join(written)
        fields = {key: value for key, value in (self.fields or {}).items() if key not in REPLY_PARTS}
        return replace(
            self,
            content=content,
            fields=fields or None,
            stop=stop,
            shown=None if shown == content else shown,
            written=written if len(written) > 1 else (),
            finish_reason=None,
            stop_string=None,
        )


def turn_starts(entries: Sequence[Entry]) -> list[int]:
    starts = [i for i, entry in enumerate(entries) if entry.role in ("user", RAW)]
    first = next((i for i, entry in enumerate(entries) if entry.role != "system"), None)
    return starts if first is None or first in starts else [first, *starts]


class Transcript(msgspec.Struct, frozen=True):
    tokens: tuple[int, ...] = ()
    entries: tuple[Entry, ...] = ()

    def messages(self) -> list[dict[str, Any]]:
        return [entry.message() for entry in self.entries if entry.role != RAW]

    def spans(self) -> list[Span]:
        ends = [*(entry.start for entry in self.entries[1:]), len(self.tokens)]
        pairs = zip(self.entries, ends, strict=False)
        return [
            Span(
                e.role, e.content, e.start, e.body, end, tuple(each.unpacked() for each in e.logprobs), e.open
            )
            for e, end in pairs
        ]

    def starts(self) -> list[int]:
        return [entry.start for entry in self.entries]

    def turns(self) -> list[int]:
        """Returns the index of the entry that starts each turn."""
        return turn_starts(self.entries)

    @property
    def can_continue(self) -> bool:
        """Whether the log ends within a message or in bare ids. Half a reply's header does not count."""
        whole = self.without_half_header().entries
        if len(whole) < len(self.entries):
            return not whole or whole[-1].role not in ("user", "tool")
        return bool(whole) and whole[-1].open

    @property
    def ends_in_reply(self) -> bool:
        """Whether the log ends in a whole message from the assistant."""
        return bool(self.entries) and not self.entries[-1].open and self.entries[-1].role == "assistant"

    @property
    def reply_start(self) -> int:
        """Where the reply that further tokens would continue began."""
        last = self.entries[-1] if self.entries else None
        return last.body if last and last.open and last.role == "assistant" else len(self.tokens)

    def before(self, index: int) -> "Transcript":
        """Returns the log as it was before entry `index` was added."""
        if index >= len(self.entries):
            return self
        return Transcript(self.tokens[: self.entries[index].start], self.entries[:index])

    def with_last(self, **changes: Any) -> "Transcript":
        """Returns the log with some fields of its last entry changed."""
        return Transcript(self.tokens, (*self.entries[:-1], replace(self.entries[-1], **changes)))

    def without_half_header(self) -> "Transcript":
        """Returns the log without the piece of a header that a rewind left at its end, if there is one."""
        half = self.entries and self.entries[-1].role == RAW and self.entries[-1].body == len(self.tokens)
        return self.before(len(self.entries) - 1) if half else self

    def cut(self, length: int, tokenizer: Tokenizer) -> "Transcript":
        """Returns the log's first `length` tokens."""
        if length >= len(self.tokens):
            return self
        kept = self.before(sum(entry.start < length for entry in self.entries))
        if len(kept.tokens) == length:
            return kept
        tokens, (*entries, last) = self.tokens[:length], kept.entries
        if length < last.body:  # Only a piece of template is left of this message.
            last = Entry(role=RAW, start=last.start, body=length, stop=length, open=True)
        elif length < last.stop:
            logprobs = last.logprobs[: length - last.body]
            last = replace(
                last.saying(tokens[last.body :], tokenizer), after="", open=True, logprobs=logprobs
            )
        else:
            after = tokenizer.decode(tokens[last.stop :], opening=False)
            still_closed = not tokenizer.control_ids.isdisjoint(tokens[last.stop :])
            logprobs = last.logprobs[: length - last.body]
            last = replace(last, after=after, open=not still_closed, logprobs=logprobs)
        return Transcript(tokens, (*entries, last))

    def with_raw(self, tokens: Sequence[int], tokenizer: Tokenizer, *, new_turn: bool) -> "Transcript":
        """Adds ids from the caller. They continue a reply that is open, or else stand outside any message."""
        last = self.entries[-1] if self.entries else None
        log, at = self, len(self.tokens)
        if not (last and ((last.role == RAW and not new_turn) or (last.role == "assistant" and last.open))):
            last = Entry(role=RAW, start=at, body=at, stop=at, open=True)
            log = Transcript(self.tokens, (*self.entries, last))
        log = log.extended(tokens, tokenizer)
        if last.role != RAW or last.body + last.given < at:  # The model has written in this entry.
            return log
        return log.with_last(given=last.given + len(tokens))

    def extended(
        self,
        tokens: Sequence[int],
        tokenizer: Tokenizer,
        *,
        ended: bool = False,
        logprobs: Sequence[TokenLogprob] = (),
    ) -> "Transcript":
        """Continues the last entry. `ended` says that the last of `tokens` is an end of turn."""
        if not tokens:
            return self
        log, (*entries, last) = (*self.tokens, *tokens), self.entries
        stop = len(log) - ended
        aligned = len(last.logprobs) == len(self.tokens) - last.body
        last = replace(
            last.saying(log[last.body : stop], tokenizer),
            after=tokenizer.decode(log[stop:], opening=False),
            open=not ended or last.role == RAW,
            logprobs=(*last.logprobs, *map(PackedLogprob.of, logprobs)) if aligned else last.logprobs,
        )
        return Transcript(log, (*entries, last))

    def parsed(self, content: str, reasoning: str, tool_calls: list[dict[str, Any]]) -> "Transcript":
        """Splits the last entry, a reply that was taken as plain text, into these parts."""
        last = self.entries[-1]
        parts = {key: part for key, part in zip(REPLY_PARTS, (reasoning, tool_calls), strict=True) if part}
        if not parts and content == last.content:
            return self
        shown = last.content if last.shown is None else last.shown
        return self.with_last(
            content=content,
            fields={**(last.fields or {}), **deepcopy(parts)} or None,
            shown=None if shown == content else shown,
            # Without parts, the markers only framed the content, as the template will.
            written=(last.written or (shown,)) if parts else (),
        )
