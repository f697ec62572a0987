"""Adds messages to a token log through the chat template, without encoding again what the log has."""

import hashlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import Entry, Transcript
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.templates.escaping import unescape
from kvactors.templates.message_adapter import MessageAdapter, TemplateContext
from kvactors.templates.segment_encoder import SegmentEncoder
from kvactors.templates.split_rendering import SplitRendering
from kvactors.templates.template import ChatMessage
from kvactors.tokenizer.tokenizer import Tokenizer, any_of

_NO_CONTEXT = TemplateContext()
_EXCERPT = 8
"""An excerpt of a long log has at least this many entries from each of its ends."""
_LONG = 8 * _EXCERPT


class LogWriter:
    """Writes logs with one chat template. It keeps no state, so any thread can use it."""

    def __init__(self, source: str, tokenizer: Tokenizer, eos_tokens: Iterable[int] = ()) -> None:
        self.adapter = MessageAdapter(source, ReplyFormat(tokenizer))
        self._encoder = SegmentEncoder(self.adapter.features, tokenizer)
        stops = [tokenizer.decode([token]) for token in eos_tokens if token in tokenizer.marker_ids]
        self._stops = any_of(filter(None, [*stops, self.adapter.features.end_of_turn.strip()]))

    def add(
        self,
        log: Transcript,
        messages: Sequence[ChatMessage],
        context: TemplateContext = _NO_CONTEXT,
        *,
        reply: bool,
        answer: str | None = None,
    ) -> Transcript:
        """Returns `log` with `messages` added and, if `reply`, an assistant's message opened.

        With an `answer`, even an empty one, that message begins with it, and not with reasoning.
        """
        added = [new_entry(message, context) for message in messages]
        log, pending, segments = self._plan(log.without_half_header(), added, context, reply)
        if reply:
            if answer is not None:
                segments[-1] = self.adapter.prefilled(segments[-1], answer, context)
            pending.append(new_entry({"role": "assistant", "content": answer or ""}, context))
            segments.append("")
        return self._append(log, pending, segments, context, last_open=reply)

    def restate(self, log: Transcript, context: TemplateContext) -> Transcript:
        """Returns `log` with the messages that the template now renders differently written anew."""
        last = log.entries[-1] if log.entries else None
        if last is None or not last.open:
            return self._append(*self._plan(log, [], context, False), context)
        if last.role != "assistant":
            return log
        earlier, pending, segments = self._plan(log.before(len(log.entries) - 1), [], context, True)
        # An open reply keeps its ids, and what follows its header, such as a closed reasoning block.
        if (header := self.adapter.features.reply_header) and header in last.head and header in segments[-1]:
            segments[-1] = segments[-1].rpartition(header)[0] + header + last.head.rpartition(header)[2]
        if not pending and unescape(segments[-1]).rstrip() == last.head.rstrip():
            return log
        blank = new_entry({"role": "assistant", "content": ""}, context)
        front = self._append(earlier, [*pending, blank], [*segments, ""], context, last_open=True)
        new = front.entries[-1]
        moved = replace(_moved(last, new.body - last.body), start=new.start, head=new.head)
        return Transcript(front.tokens + log.tokens[last.body :], (*front.entries[:-1], moved))

    def with_front(
        self, log: Transcript, kept: Sequence[Entry], first: int, context: TemplateContext
    ) -> Transcript:
        """Returns `log` with `kept` in place of the entries before `first`. Later ids stay where they fit."""
        rest = log.entries[first:]
        # Entry `first` is written anew too, as the text before it may now be the template's preamble.
        anchor = rest[0] if rest and rest[0].role != RAW else None
        written = [*kept, anchor] if anchor else list(kept)
        segments = self._segments(written, context, False, len(written)) if written else []
        front = self._append(Transcript(), written, segments, context)
        if not rest:
            return front
        entries, at, resume = front.entries, len(front.tokens), rest[0].start
        if anchor:
            entries = (*entries[:-1], replace(entries[-1], after=anchor.after, open=anchor.open))
            at, resume, rest = entries[-1].stop, anchor.stop, rest[1:]
        entries += tuple(_moved(entry, at - resume) for entry in rest)
        return self.restate(Transcript(front.tokens[:at] + log.tokens[resume:], entries), context)

    def _append(
        self,
        log: Transcript,
        pending: Sequence[Entry],
        segments: Sequence[str],
        context: TemplateContext,
        *,
        last_open: bool = False,
    ) -> Transcript:
        """Encodes `pending` onto `log`. In a long log, they note the template with which all of it agrees."""
        digest = self._digest(context) if len(log.entries) + len(pending) >= _LONG else None
        pending = [replace(entry, template=digest) for entry in pending]
        return self._encoder.append(log, pending, segments, last_open=last_open) if pending else log

    def _digest(self, context: TemplateContext) -> str:
        given = [self.adapter.template.source, context.args or None, bool(context.tools)]
        return hashlib.blake2b(msgspec.msgpack.encode(given), digest_size=6).hexdigest()

    def _plan(
        self, log: Transcript, added: list[Entry], context: TemplateContext, reply: bool
    ) -> tuple[Transcript, list[Entry], list[str]]:
        """Returns the start of `log` that can stay, the messages to write after it, and their segments."""
        if (segments := self._segments_by_excerpt(log, added, context, reply)) is not None:
            return log, added, segments
        said = [entry for entry in log.entries if entry.role != RAW]
        if not said and not added:
            return log, [], [""]
        segments = self._segments([*said, *added], context, reply, len(said))
        log = _agreeing(log, segments)
        known = sum(entry.role != RAW for entry in log.entries)
        return log, [*said[known:], *added], segments[known:]

    def _segments(
        self, entries: list[Entry], context: TemplateContext, reply: bool, first_new: int
    ) -> list[str]:
        """Renders `entries`, and raises if the template would lose one from `first_new` on."""
        try:
            rendering = SplitRendering(self.adapter, entries, context, reply=reply, stops=self._stops)
        except InvalidRequest:
            if reply or any(entry.role != "system" for entry in entries):
                raise
            # Some templates take a system prompt only beside a user message; it enters the log with that.
            self._segments([*entries, new_entry({"role": "user", "content": "a"}, context)], context, True, 0)
            return [""] * (len(entries) + 1)
        if first_new < len(entries):
            rendering.refuse_losses(first_new)
        return rendering.segments

    def _segments_by_excerpt(
        self, log: Transcript, added: list[Entry], context: TemplateContext, reply: bool
    ) -> list[str] | None:
        """Returns the segments of `added` from a long log's two ends alone, so that a turn's cost is fixed.

        Returns None if the log was written with another template or other arguments, or if the excerpt
        does not come out as the log has it: the template may number its turns, or rewrite earlier replies.
        """
        entries = log.entries
        if len(entries) < _LONG or entries[-1].template != self._digest(context):
            return None
        head = next((i for i in range(_EXCERPT, 4 * _EXCERPT) if entries[i].role == "user"), None)
        tail = next((i for i in range(-_EXCERPT, -4 * _EXCERPT, -1) if entries[i].role == "user"), None)
        if head is None or tail is None:
            return None
        excerpt = [*entries[:head], *entries[tail:]]
        if any(entry.role == RAW for entry in excerpt):
            return None
        try:
            segments = self._segments([*excerpt, *added], context, reply, len(excerpt))
        except InvalidRequest:
            return None
        return segments[len(excerpt) :] if all(map(_agrees, excerpt, segments)) else None


def new_entry(message: ChatMessage, context: TemplateContext) -> Entry:
    """Returns an entry that has no place in a log yet."""
    fields = {key: value for key, value in message.items() if key not in ("role", "content")}
    role, content, started = message["role"], message["content"], context.started
    return Entry(role=role, content=content, fields=fields or None, start=0, body=0, stop=0, started=started)


def _moved(entry: Entry, by: int) -> Entry:
    return replace(entry, start=entry.start + by, body=entry.body + by, stop=entry.stop + by)


def _agreeing(log: Transcript, segments: list[str]) -> Transcript:
    """Returns `log` up to the first message that the template now renders differently."""
    last_raw = max((i for i, entry in enumerate(log.entries) if entry.role == RAW), default=-1)
    indexed = ((i, entry) for i, entry in enumerate(log.entries) if entry.role != RAW)
    for (index, entry), segment in zip(indexed, segments, strict=False):
        if index > last_raw and not _agrees(entry, segment):
            return log.before(index)
    return log


def _agrees(entry: Entry, segment: str) -> bool:
    """Whether `entry` has the text of `segment`. A plain reply keeps spaces that the template would trim."""
    shown, wanted = entry.content if entry.shown is None else entry.shown, unescape(segment)
    if wanted == entry.head + shown:
        return True
    if entry.role != "assistant" or entry.fields or not wanted.startswith(entry.head):
        return False
    rest = wanted.removeprefix(entry.head)
    return rest in shown and rest.strip() == shown.strip()
