"""From rendered text to ids at the end of a log, with the place of each message among them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.history.transcript import REPLY_PARTS, Entry, Transcript
from kvactors.templates.escaping import encode_escaped, unescape
from kvactors.templates.features import TemplateFeatures
from kvactors.tokenizer.tokenizer import Tokenizer


class Layout:
    def __init__(self, features: TemplateFeatures, tokenizer: Tokenizer) -> None:
        self._features, self._tokenizer = features, tokenizer

    def append(
        self, log: Transcript, pending: Sequence[Entry], segments: Sequence[str], *, last_open: bool
    ) -> Transcript:
        """`segments` are the text of each of `pending`, and what follows the last.

        They are encoded in one piece, as the model saw them in training.
        """
        log, present, lead = self._joint(log, segments[0])
        tokens, ends = self._encode_after(log, lead + "".join(segments)[present:])
        base = len(log.tokens)
        plain = [unescape(segment) for segment in segments]
        bodies = [self._body(entry, text) for entry, text in zip(pending, plain, strict=False)]
        entries, offset, start = [], len(lead) - present, base
        for index, (entry, shown) in enumerate(zip(pending, bodies, strict=True)):
            last = index == len(pending) - 1
            offset += len(plain[index])
            following = plain[index + 1]
            if not last:
                closing = unescape(self._features.closing(segments[index + 1]))
                following = closing[: len(following) - len(bodies[index + 1])]
            body = max(start, base + bisect_right(ends, offset - len(shown)))
            stop = max(body, base + _covering(ends, offset))
            entries.append(
                replace(
                    entry,
                    start=start,
                    body=body,
                    stop=stop,
                    head=plain[index].removesuffix(shown),
                    shown=None if shown == entry.content else shown,
                    after=following,
                    open=last_open and last,
                    logprobs=(),
                )
            )
            start = max(stop, base + _covering(ends, offset + len(following)))
        return Transcript((*log.tokens, *tokens), (*log.entries, *entries))

    def _body(self, entry: Entry, segment: str) -> str:
        """The end of `segment` that the message says. For a reply, that includes its reasoning and calls."""
        if entry.role != "assistant" or not (entry.written or (entry.fields or {}).keys() & REPLY_PARTS):
            return _shown(entry.content, segment)
        if (header := self._features.reply_header).strip() and header in segment:
            return segment.partition(header)[2]
        closing = self._features.closing(segment)
        return segment.removeprefix(closing) if len(closing) + len(entry.content) <= len(segment) else segment

    def _joint(self, log: Transcript, segment: str) -> tuple[Transcript, int, str]:
        """Where new text joins on: the log, how much of `segment` it holds, and text to put first."""
        if not log.entries:
            return log, 0, ""
        last = log.entries[-1]
        if last.role == RAW:
            ending = self._tokenizer.decode(log.tokens[-4:], opening=False)
            sizes = range(len(self._features.end_of_turn), -1, -1)
            held = next(size for size in sizes if ending.endswith(self._features.end_of_turn[:size]))
            follows_message = any(entry.role != RAW for entry in log.entries)
            return (
                log,
                len(self._features.closing(segment)) if follows_message else 0,
                self._features.end_of_turn[held:],
            )
        if segment.startswith(last.after):
            return log, len(last.after), ""
        # It ended some other way than the template ends it, such as with a second kind of EOS.
        last = replace(last, after="", logprobs=last.logprobs[: last.stop - last.body])
        return Transcript(log.tokens[: last.stop], (*log.entries[:-1], last)), 0, ""

    def _encode_after(self, log: Transcript, text: str) -> tuple[list[int], list[int]]:
        """At the start of a text, SentencePiece would add a space, and no marker could swallow one."""
        before = self._tokenizer.decode(log.tokens[-2:], opening=False)
        known, (tokens, ends) = self._tokenizer.encode(before), encode_escaped(before + text, self._tokenizer)
        if tokens[: len(known)] != known:
            return encode_escaped(text, self._tokenizer)
        return tokens[len(known) :], [end - len(before) for end in ends[len(known) :]]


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
