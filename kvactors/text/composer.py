"""Adding messages to a transcript through the chat template, without re-encoding what is there."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from kvactors._validation import checked
from kvactors.errors import InvalidRequest
from kvactors.text.template import ChatMessage, Template, unescape
from kvactors.text.transcript import RAW, Entry, Transcript

_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
_EXCERPT = 8
"""An excerpt of a long log has at least this many entries from each of its ends."""


def clean_messages(messages: Any) -> list[dict[str, Any]]:
    """OpenAI-style messages with their content as one string each."""
    cleaned = checked(messages, list[dict[str, Any]], "messages")
    for index, message in enumerate(cleaned):
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not role.isidentifier() or role == RAW:
            raise InvalidRequest(f"Message {index} needs a role such as 'user' or 'assistant', not {role!r}.")
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if content is None and "tool_calls" in message:
            content = ""
        if not isinstance(content, str):
            raise InvalidRequest(f"The content of message {index} must be text, or a list of text parts.")
        message["content"] = content
    return cleaned


class Composer:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._tokenizer = template.tokenizer
        try:
            self.end_of_turn = template.closing(template.segments(_EXCHANGE, reply=False, args=None)[-1])
        except InvalidRequest:
            self.end_of_turn = ""

    def add(
        self,
        log: Transcript,
        messages: Sequence[ChatMessage],
        *,
        reply: bool,
        args: ChatMessage | None = None,
    ) -> Transcript:
        """`log` with `messages` added and, if `reply`, an empty assistant message opened."""
        if log.entries and log.entries[-1].role == RAW and log.entries[-1].body == len(log.tokens):
            log = log.before(len(log.entries) - 1)  # A rewind left half a header.
        if (added := self._add_by_excerpt(log, messages, reply, args)) is not None:
            return added
        everything = [*log.messages(), *messages]
        if not everything:
            return log
        try:
            segments = self._template.segments(everything, reply=reply, args=args)
        except InvalidRequest:
            if reply or log.tokens or any(message["role"] != "system" for message in everything):
                raise
            # Some templates take a system prompt only beside a user message; it enters the log with that.
            self._template.segments([*everything, _EXCHANGE[0]], reply=True, args=args)
            segments = [""] * (len(everything) + 1)
        log = self._agreeing(log, segments)
        known = sum(entry.role != RAW for entry in log.entries)
        log, present, lead = self._joint(log, segments[known])
        return self._lay_out(everything[known:], segments[known:], reply, present, lead, log)

    def drop_oldest(self, log: Transcript, turns: int, args: ChatMessage | None) -> Transcript:
        """Without its first `turns` exchanges. System messages stay, and later ids are kept as they are."""
        first = log.turns()[turns]
        anchor = log.entries[first]
        kept = [entry.message() for entry in log.entries[:first] if entry.role == "system"]
        if anchor.role == RAW:
            front = self.add(Transcript(), kept, reply=False, args=args)
            at, resume, rest = len(front.tokens), anchor.start, log.entries[first:]
            entries = front.entries
        else:
            # The first message is framed anew, as it may now carry the template's preamble.
            front = self.add(Transcript(), [*kept, anchor.message()], reply=False, args=args)
            at, resume, rest = front.entries[-1].stop, anchor.stop, log.entries[first + 1 :]
            entries = (*front.entries[:-1], replace(front.entries[-1], after=anchor.after, open=anchor.open))
        by = at - resume
        moved = (replace(e, start=e.start + by, body=e.body + by, stop=e.stop + by) for e in rest)
        return Transcript((*front.tokens[:at], *log.tokens[resume:]), (*entries, *moved))

    def _add_by_excerpt(
        self, log: Transcript, messages: Sequence[ChatMessage], reply: bool, args: ChatMessage | None
    ) -> Transcript | None:
        """As `add`, but it renders only the two ends of a long log, so that a turn's cost does not grow.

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
        excerpt = (*entries[:head], *entries[tail:])
        if any(entry.role == RAW for entry in excerpt):
            return None
        try:
            everything = [*(entry.message() for entry in excerpt), *messages]
            segments = self._template.segments(everything, reply=reply, args=args)
        except InvalidRequest:
            return None
        if not all(map(_agrees, excerpt, segments)):
            return None
        log, present, lead = self._joint(log, segments[len(excerpt)])
        return self._lay_out(messages, segments[len(excerpt) :], reply, present, lead, log)

    def _agreeing(self, log: Transcript, segments: list[str]) -> Transcript:
        """`log` up to the first message that the template now renders differently."""
        last_raw = max((i for i, entry in enumerate(log.entries) if entry.role == RAW), default=-1)
        indexed = ((i, entry) for i, entry in enumerate(log.entries) if entry.role != RAW)
        for (index, entry), segment in zip(indexed, segments, strict=False):
            if index > last_raw and not _agrees(entry, segment):
                return log.before(index)
        return log

    def _joint(self, log: Transcript, segment: str) -> tuple[Transcript, int, str]:
        """Where new text joins on: the log, how much of `segment` it holds, and text to put first."""
        if not log.entries:
            return log, 0, ""
        last = log.entries[-1]
        if last.role == RAW:
            ending = self._tokenizer.decode(log.tokens[-4:], opening=False)
            sizes = range(len(self.end_of_turn), -1, -1)
            held = next(size for size in sizes if ending.endswith(self.end_of_turn[:size]))
            follows_message = any(entry.role != RAW for entry in log.entries)
            return (
                log,
                len(self._template.closing(segment)) if follows_message else 0,
                self.end_of_turn[held:],
            )
        if segment.startswith(last.after):
            return log, len(last.after), ""
        # It ended some other way than the template ends it, such as with a second kind of EOS.
        last = replace(last, after="", logprobs=last.logprobs[: last.stop - last.body])
        return Transcript(log.tokens[: last.stop], (*log.entries[:-1], last)), 0, ""

    def _encode_after(self, log: Transcript, text: str) -> tuple[list[int], list[int]]:
        """At the start of a text, SentencePiece would add a space, and no marker could swallow one."""
        before = self._tokenizer.decode(log.tokens[-2:], opening=False)
        known, (tokens, ends) = self._tokenizer.encode(before), self._template.encode(before + text)
        if tokens[: len(known)] != known:
            return self._template.encode(text)
        return tokens[len(known) :], [end - len(before) for end in ends[len(known) :]]

    def _lay_out(
        self,
        messages: Sequence[ChatMessage],
        segments: list[str],
        reply: bool,
        present: int,
        lead: str,
        log: Transcript,
    ) -> Transcript:
        """Encode `segments` in one piece, as the model saw them in training, and find each message."""
        tokens, ends = self._encode_after(log, lead + "".join(segments)[present:])
        base = len(log.tokens)
        plain = [unescape(segment) for segment in segments]
        if reply:
            messages = [*messages, {"role": "assistant", "content": ""}]
            segments, plain = [*segments, ""], [*plain, ""]
        entries, offset, start = [], len(lead) - present, base
        for index, message in enumerate(messages):
            content, last = message["content"], index == len(messages) - 1
            shown = _shown(content, plain[index])
            offset += len(plain[index])
            following = segments[index + 1]
            if not last:
                upcoming = _shown(messages[index + 1]["content"], plain[index + 1])
                following = self._template.closing(following)[: len(plain[index + 1]) - len(upcoming)]
            body = max(start, base + bisect_right(ends, offset - len(shown)))
            stop = max(body, base + _covering(ends, offset))
            fields = {key: value for key, value in message.items() if key not in ("role", "content")}
            entries.append(
                Entry(
                    role=message["role"],
                    content=content,
                    fields=fields or None,
                    start=start,
                    body=body,
                    stop=stop,
                    head=plain[index].removesuffix(shown),
                    shown=None if shown == content else shown,
                    after=following,
                    open=reply and last,
                )
            )
            start = max(stop, base + _covering(ends, offset + len(unescape(following))))
        return Transcript((*log.tokens, *tokens), (*log.entries, *entries))


def _agrees(entry: Entry, segment: str) -> bool:
    """Whitespace does not count: a template that trims replies must not cost them their ids."""
    shown = entry.content if entry.shown is None or entry.written else entry.shown
    held, wanted = entry.head + shown, unescape(segment)
    return held == wanted or "".join(held.split()) == "".join(wanted.split())


def _shown(content: str, segment: str) -> str:
    """The end of `segment` that is `content`, or what the template left of it."""
    if segment.endswith(content):
        return content
    pairs = zip(reversed(content.rstrip()), reversed(segment), strict=False)
    return segment[len(segment) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]


def _covering(ends: list[int], offset: int) -> int:
    """How many tokens it takes to cover the text up to `offset`. Bytes of one character share an end."""
    index = bisect_left(ends, offset)
    return bisect_right(ends, ends[index]) if offset > 0 and index < len(ends) else index
