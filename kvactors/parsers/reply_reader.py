"""An assistant's message in a log, read into its parts: as deltas while it is written, or all at once."""

import functools
import hashlib
import math
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import msgspec
from msgspec.structs import replace

from kvactors._base.chat_messages import calls_of
from kvactors.history.transcript import Entry, Transcript
from kvactors.options import Options
from kvactors.parsers.call_reader import WrittenCall
from kvactors.parsers.offered_tools import offered_tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_parser import ReplyParser
from kvactors.replies import Delta, Part, ToolCall

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""Mistral's templates take no other ids, and every other template takes these."""
_ID = re.compile(f"[{_ID_CHARACTERS}]{{{_ID_LENGTH}}}")


class ReplyReader:
    """Reads message `index` of `log` from its start. Calls that the message already has keep their ids."""

    def __init__(self, form: ReplyFormat, log: Transcript, options: Options | None, index: int = -1) -> None:
        """Without `options`, it finds no calls but those that the message has."""
        self._log, self._index, entry = log, index % len(log.entries), log.entries[index]
        self._known = list(tool_calls_of(entry))
        tools = offered_tools(options) if options and options.tool_choice != "none" else {}
        self._most = 0 if not (options and tools) else math.inf if options.parallel_tool_calls else 1
        tools = {call.name: {} for call in self._known} | dict(tools)
        self.lead_start = entry.body - form.lead(log.tokens[entry.start : entry.body])
        self.parser = ReplyParser(form, log.tokens[self.lead_start : entry.body], tools, self._identify)

    def read(self, tokens: Sequence[int], *, ended: bool) -> list[Part]:
        """Returns the parts of the whole message, whose content is `tokens`."""
        parts: list[Part] = []
        known = iter(self._known)
        for part in (*self.parser.feed(tokens), *self.parser.finish(ended=ended)):
            # A known call keeps its arguments, whose types may have come from a schema that is gone.
            if part.call and (call := next(known, None)) and call.name == part.call.name:
                parts.append(replace(part, call=call))
            elif parts and (last := parts[-1]).kind == part.kind != "tool_call" and last.end == part.start:
                parts[-1] = replace(last, text=last.text + part.text)
            else:
                parts.append(part)
        return parts

    def _identify(self, written: WrittenCall, before: Sequence[ToolCall]) -> str | None:
        number = len(before)
        if number < len(self._known) and self._known[number].name == written.name:
            return self._known[number].id
        return self._new_id(written, before) if number < self._most else None

    def _new_id(self, written: WrittenCall, before: Sequence[ToolCall]) -> str:
        """Returns the model's own id, if it is fit for use. Otherwise a digest, so that a seeded run repeats.

        The digest leaves out the arguments, as a stream needs the id before they are written.
        """
        history, taken = self._earlier
        own = written.written_id
        if isinstance(own, str) and _ID.fullmatch(own) and own not in taken | {call.id for call in before}:
            return own
        data = msgspec.msgpack.encode([history, written.start, written.name])
        digest_bytes = hashlib.blake2b(data, digest_size=_ID_LENGTH).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest_bytes)

    @functools.cached_property
    def _earlier(self) -> tuple[bytes, set[str]]:
        """A digest of the messages before this one, and the ids of their calls."""
        entries = self._log.entries[: self._index]
        messages = msgspec.msgpack.encode([(entry.role, entry.content, entry.fields) for entry in entries])
        ids = {str(call.get("id")) for entry in entries for call in calls_of(entry.fields)}
        return hashlib.blake2b(messages).digest(), ids


class DeltaReader:
    """Adds content, reasoning and calls to the deltas that continue the reply that is open in `prompt`."""

    def __init__(self, form: ReplyFormat, prompt: Transcript, options: Options) -> None:
        reader = ReplyReader(form, prompt, options)
        self.lead_start = reader.lead_start if form.chat else None
        self.reasoning_tokens = 0
        self._parser, self._plain, self._prefill = reader.parser, form.plain, options.prefill or ""
        self._waiting = [] if form.plain else self._parser.feed(prompt.tokens[prompt.reply_start :])
        self._start = self._parser.length - len(self._prefill)
        """Where new text begins. An earlier `generate`'s calls come again, as none has a result yet."""
        self._finished = False

    def read(self, delta: Delta) -> Delta:
        text, self._prefill = self._prefill + delta.text, ""
        if self._plain:
            return replace(delta, text=text, content=text)
        thinking = self._parser.thinking
        parts = self._parser.feed(delta.tokens)
        self.reasoning_tokens += len(delta.tokens) * (thinking or self._parser.thinking)
        return self._with(Delta(text, delta.tokens, delta.logprobs), parts)

    def finish(self, last: list[Delta], *, ended: bool) -> list[Delta]:
        """Returns `last`, the last deltas that were read, with all that the parser still held back."""
        if self._finished:
            return last
        self._finished, nothing = True, Delta("", [])
        *others, final = last or [self.read(nothing)]
        final = self._with(final, self._parser.finish(ended=ended))
        return others if final == nothing else [*others, final]

    def again(self, deltas: list[Delta]) -> list[Delta]:
        """Reads the first of another reader's deltas anew, as a reply that was cut off after them."""
        self._prefill = ""
        return self.finish([self.read(delta) for delta in deltas], ended=False) if deltas else []

    def _with(self, delta: Delta, parts: list[Part]) -> Delta:
        parts, self._waiting = [*self._waiting, *parts], []
        return replace(
            delta,
            content=delta.content + joined(parts, "content", self._start),
            reasoning=delta.reasoning + joined(parts, "reasoning", self._start),
            tool_calls=[*delta.tool_calls, *(part.call for part in parts if part.call)],
            call_pieces=[*delta.call_pieces, *self._parser.take_pieces()],
        )


def joined(parts: Iterable[Part], kind: str, start: int = 0) -> str:
    """Returns the text of the parts of one kind, from offset `start` on."""
    return "".join(part.text[max(0, start - part.start) :] for part in parts if part.kind == kind)


def tool_calls_of(entry: Entry) -> Iterator[ToolCall]:
    for call in calls_of(entry.fields):
        yield ToolCall(call.get("id", ""), call["function"]["name"], deepcopy(call["function"]["arguments"]))
