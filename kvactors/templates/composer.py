"""Adding messages to a transcript through the chat template, without re-encoding what is there."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import Entry, Transcript
from kvactors.templates.escaping import unescape
from kvactors.templates.layout import Layout
from kvactors.templates.message_adapter import MessageAdapter, TemplateContext
from kvactors.templates.rendering import Rendering
from kvactors.templates.template import ChatMessage
from kvactors.tokenizer.tokenizer import Tokenizer, any_of

_NO_CONTEXT = TemplateContext()
_EXCERPT = 8
"""An excerpt of a long log has at least this many entries from each of its ends."""


class Composer:
    """For one chat template."""

    def __init__(self, source: str, tokenizer: Tokenizer, eos_tokens: Iterable[int] = ()) -> None:
        self.adapter, self._tokenizer = MessageAdapter(source, tokenizer), tokenizer
        self.end_of_turn = self.adapter.features.end_of_turn
        self._layout = Layout(self.adapter.features, tokenizer)
        stops = [tokenizer.decode([token]) for token in eos_tokens if token in tokenizer.marker_ids]
        self._stops = any_of(filter(None, [*stops, self.end_of_turn.strip()]))

    def add(
        self,
        log: Transcript,
        messages: Sequence[ChatMessage],
        context: TemplateContext = _NO_CONTEXT,
        *,
        reply: bool,
        answer: str | None = None,
    ) -> Transcript:
        """`log` with `messages` added and, if `reply`, an assistant's message opened.

        With an `answer`, even an empty one, that message begins with it, and not with reasoning.
        """
        added = [_entry(message, context) for message in messages]
        log = log.without_half_header()
        if reply and not added and log.entries and log.entries[-1].role in ("system", "assistant"):
            self._check_unasked_reply(log, context)
        log, pending, segments = self._plan(log, added, context, reply)
        if reply:
            segments[-1], text = self._opening(segments[-1], answer, context)
            pending.append(_entry({"role": "assistant", "content": unescape(text)}, context))
            segments.append("")
        return self._layout.append(log, pending, segments, last_open=reply) if pending else log

    def restate(self, log: Transcript, context: TemplateContext) -> Transcript:
        """`log` with the messages that the template now renders differently written anew."""
        last = log.entries[-1] if log.entries else None
        if last is None or not last.open:
            log, pending, segments = self._plan(log, [], context, False)
            return self._layout.append(log, pending, segments, last_open=False) if pending else log
        if last.role != "assistant":
            return log
        earlier, pending, segments = self._plan(log.before(len(log.entries) - 1), [], context, True)
        # An open reply keeps its ids, and what follows its header, such as a closed reasoning block.
        if (header := self.adapter.features.reply_header) and header in last.head and header in segments[-1]:
            segments[-1] = segments[-1].rpartition(header)[0] + header + last.head.rpartition(header)[2]
        if not pending and unescape(segments[-1]).rstrip() == last.head.rstrip():
            return log
        blank = _entry({"role": "assistant", "content": ""}, context)
        front = self._layout.append(earlier, [*pending, blank], [*segments, ""], last_open=True)
        new = front.entries[-1]
        last = replace(
            last, start=new.start, body=new.body, stop=new.body + last.stop - last.body, head=new.head
        )
        return Transcript((*front.tokens, *log.tokens[log.entries[-1].body :]), (*front.entries[:-1], last))

    def drop_oldest(self, log: Transcript, turns: int, context: TemplateContext) -> Transcript:
        """Without its first `turns` exchanges. System messages stay, and later ids where they still fit."""
        first = log.turns()[turns]
        anchor = log.entries[first]
        kept = [entry for entry in log.entries[:first] if entry.role == "system"]
        # The first message is framed anew, as it may now carry the template's preamble.
        framed = kept if anchor.role == RAW else [*kept, anchor]
        front = Transcript()
        if framed:
            segments = self._segments(framed, context, False, len(framed))
            front = self._layout.append(front, framed, segments, last_open=False)
        if anchor.role == RAW:
            at, resume, rest = len(front.tokens), anchor.start, log.entries[first:]
            entries = front.entries
        else:
            at, resume, rest = front.entries[-1].stop, anchor.stop, log.entries[first + 1 :]
            entries = (*front.entries[:-1], replace(front.entries[-1], after=anchor.after, open=anchor.open))
        by = at - resume
        moved = (replace(e, start=e.start + by, body=e.body + by, stop=e.stop + by) for e in rest)
        joined = Transcript((*front.tokens[:at], *log.tokens[resume:]), (*entries, *moved))
        return self.restate(joined, context)

    def _check_unasked_reply(self, log: Transcript, context: TemplateContext) -> None:
        """A template that wants roles to alternate would otherwise refuse the conversation from then on."""
        said = [entry for entry in log.entries if entry.role != RAW]
        reply = _entry({"role": "assistant", "content": "a"}, context)
        try:
            self._segments([*said, reply], context, False, len(said) if said[-1].role == "assistant" else 0)
        except InvalidRequest as error:
            raise InvalidRequest(
                f"A reply cannot follow the {said[-1].role}'s message, so give a prompt. {error}"
            ) from None

    def _plan(
        self, log: Transcript, added: list[Entry], context: TemplateContext, reply: bool
    ) -> tuple[Transcript, list[Entry], list[str]]:
        """The start of `log` that can stay, the messages to write after it, and their segments."""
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
        try:
            rendering = Rendering(self.adapter, entries, context, reply=reply, stops=self._stops)
        except InvalidRequest:
            if reply or any(entry.role != "system" for entry in entries):
                raise
            # Some templates take a system prompt only beside a user message; it enters the log with that.
            self._segments([*entries, _entry({"role": "user", "content": "a"}, context)], context, True, 0)
            return [""] * (len(entries) + 1)
        if first_new < len(entries):
            rendering.refuse_losses(first_new)
        return rendering.segments

    def _segments_by_excerpt(
        self, log: Transcript, added: list[Entry], context: TemplateContext, reply: bool
    ) -> list[str] | None:
        """Those of `added`, from rendering only the two ends of a long log, so that a turn's cost is fixed.

        None unless the excerpt comes out as the log has it. A template that numbers its turns,
        gathers system messages or rewrites earlier replies fails that test, and gets the whole log.
        """
        entries = log.entries
        if len(entries) < 8 * _EXCERPT:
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

    def _opening(self, head: str, answer: str | None, context: TemplateContext) -> tuple[str, str]:
        """The segment that opens a reply after the template's `head`, and the reply's own part of it."""
        if answer is None:
            return head, ""
        text, (opening, closing, *_) = self.adapter.reply_text(answer), self.adapter.features.thinking
        if text.lstrip().startswith(opening):
            # It takes the place of any reasoning block that the template opened.
            before, opened, inside = head.rpartition(opening)
            return (before if opened and inside.strip() in ("", closing) else head) + text, text
        if closing in text and head.rstrip().endswith(opening):
            return head + text, text
        return self.adapter.answer_head(head, context, spaced=bool(text)) + text, text


def _entry(message: ChatMessage, context: TemplateContext) -> Entry:
    """One that is not yet in a log."""
    fields = {key: value for key, value in message.items() if key not in ("role", "content")}
    role, content, started = message["role"], message["content"], context.started
    return Entry(role=role, content=content, fields=fields or None, start=0, body=0, stop=0, started=started)


def _agreeing(log: Transcript, segments: list[str]) -> Transcript:
    """`log` up to the first message that the template now renders differently."""
    last_raw = max((i for i, entry in enumerate(log.entries) if entry.role == RAW), default=-1)
    indexed = ((i, entry) for i, entry in enumerate(log.entries) if entry.role != RAW)
    for (index, entry), segment in zip(indexed, segments, strict=False):
        if index > last_raw and not _agrees(entry, segment):
            return log.before(index)
    return log


def _agrees(entry: Entry, segment: str) -> bool:
    """A template that trims a plain reply must not cost it its ids, so there spaces at its ends may stay."""
    shown, wanted = entry.content if entry.shown is None else entry.shown, unescape(segment)
    if wanted == entry.head + shown:
        return True
    if entry.role != "assistant" or entry.fields or not wanted.startswith(entry.head):
        return False
    rest = wanted.removeprefix(entry.head)
    return rest in shown and rest.strip() == shown.strip()
