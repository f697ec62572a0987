"""Tokenizes rendered segments onto the end of a log, and records where each message lies among the ids."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.history.transcript import REPLY_PARTS, Entry, Transcript
from kvactors.templates.escaping import encode_escaped, unescape
from kvactors.templates.features import TemplateFeatures
from kvactors.tokenizer.tokenizer import Tokenizer


class SegmentEncoder:
    def __init__(self, features: TemplateFeatures, tokenizer: Tokenizer) -> None:
        self._features, self._tokenizer = features, tokenizer

    def append(
        self, log: Transcript, pending: Sequence[Entry], segments: Sequence[str], *, last_open: bool
    ) -> Transcript:
        """Returns `log` with `pending` added. `segments` has the text of each, and what follows the last.

        The segments are encoded as one text, as the model saw them in training.
        """
        log, present, lead = self._joint(log, segments[0])
        tokens, ends, origin = self._encode_after(log, lead + "".join(segments)[present:])
        texts = [unescape(segment) for segment in segments]
        bodies = [self._body(entry, text) for entry, text in zip(pending, texts, strict=False)]
        entries, offset = list(log.entries), origin + len(lead) - present
        start = base = len(log.tokens)
        for index, (entry, shown) in enumerate(zip(pending, bodies, strict=True)):
            offset += len(texts[index])
            is_last, after = index == len(pending) - 1, texts[index + 1]
            if not is_last:  # The next segment begins with the text that closes this message.
                closing = unescape(self._features.closing(segments[index + 1]))
                after = closing[: len(after) - len(bodies[index + 1])]
            body = max(start, base + bisect_right(ends, offset - len(shown)))
            stop = max(body, base + _covering(ends, offset, origin))
            entry = replace(entry, start=start, body=body, stop=stop, open=last_open and is_last, logprobs=())
            head, differing = texts[index].removesuffix(shown), None if shown == entry.content else shown
            entries.append(replace(entry, head=head, shown=differing, after=after))
            start = max(stop, base + _covering(ends, offset + len(after), origin))
        # For a long history, memory peaks here. Equal ids share one object, so a token takes 8 bytes, not 40.
        del ends
        shared = tuple(map(dict[int, int]().setdefault, tokens, tokens))
        return Transcript(log.tokens + shared, tuple(entries))

    def _body(self, entry: Entry, segment: str) -> str:
        """Returns the end of `segment` that the message says, with a reply's reasoning and calls."""
        if entry.role != "assistant" or not (entry.written or (entry.fields or {}).keys() & REPLY_PARTS):
            return _shown(entry.content, segment)
        if (header := self._features.reply_header).strip() and header in segment:
            return segment.partition(header)[2]
        # Gemma 4 goes on after a result without a header.
        openers = [each.opener for each in (self._features.thinking, self._features.call_form) if each]
        starts = [at for opener in openers if (at := segment.find(opener)) >= 0]
        if starts and not entry.content:
            return segment[min(starts) :]
        closing = self._features.closing(segment)
        return segment.removeprefix(closing) if len(closing) + len(entry.content) <= len(segment) else segment

    def _joint(self, log: Transcript, segment: str) -> tuple[Transcript, int, str]:
        """Returns the log to extend, how many characters of `segment` it has, and text to put first."""
        if not log.entries:
            return log, 0, ""
        last = log.entries[-1]
        if last.role == RAW:
            # Bare ids are a turn of their own, and get whatever they lack of an end of turn.
            end, tail = self._features.end_of_turn, self._tokenizer.decode(log.tokens[-4:], opening=False)
            held = next(size for size in range(len(end), -1, -1) if tail.endswith(end[:size]))
            follows_message = any(entry.role != RAW for entry in log.entries)
            return log, len(self._features.closing(segment)) if follows_message else 0, end[held:]
        if segment.startswith(last.after):
            return log, len(last.after), ""
        # The reply ended some other way than the template ends it, such as with a second kind of EOS.
        last = replace(last, after="", logprobs=last.logprobs[: last.stop - last.body])
        return Transcript(log.tokens[: last.stop], (*log.entries[:-1], last)), 0, ""

    def _encode_after(self, log: Transcript, text: str) -> tuple[Sequence[int], Sequence[int], int]:
        """Returns the ids of `text`, their ends, and the offset at which `text` begins among those ends.

        The text is encoded after the log's last tokens. At the start of a text, SentencePiece would add
        a space, and no marker could swallow one.
        """
        before = self._tokenizer.decode(log.tokens[-2:], opening=False)
        known, (tokens, ends) = self._tokenizer.encode(before), encode_escaped(before + text, self._tokenizer)
        if tokens[: len(known)].tolist() != known:
            return *encode_escaped(text, self._tokenizer), 0
        del tokens[: len(known)], ends[: len(known)]
        return tokens, ends, len(before)


def _shown(content: str, segment: str) -> str:
    """Returns the end of `segment` that is `content`, or what the template left of it."""
    if segment.endswith(content):
        return content
    pairs = zip(reversed(content.rstrip()), reversed(segment), strict=False)
    return segment[len(segment) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]


def _covering(ends: Sequence[int], offset: int, origin: int) -> int:
    """Returns how many tokens cover the text up to `offset`. Bytes of one character share an end."""
    index = bisect_left(ends, offset)
    return bisect_right(ends, ends[index]) if offset > origin and index < len(ends) else index
