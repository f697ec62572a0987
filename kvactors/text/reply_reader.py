"""An assistant's message in a log, read into its parts: as deltas while it is written, or all at once."""

import hashlib
import math
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import msgspec
from msgspec.structs import replace

from kvactors.errors import InvalidRequest
from kvactors.options import Options
from kvactors.replies import Delta, Part, ToolCall
from kvactors.schemas.tools import check_tool_choice
from kvactors.text.call_forms import Tools, WrittenCall
from kvactors.text.dialect import calls_of
from kvactors.text.reply_format import ReplyFormat
from kvactors.text.reply_parser import ReplyParser
from kvactors.text.transcript import Entry, Transcript

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""Mistral's templates take no other ids, and every other template takes these."""


def offered_tools(options: Options) -> Tools:
    """Those in `template_args` are unchecked, and may have any shape."""
    given = options.tools or (options.template_args or {}).get("tools")
    tools = {}
    for tool in given if isinstance(given, list) else ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            schema = function.get("parameters")
            tools[function["name"]] = schema if isinstance(schema, dict) else {}
    return tools


def tools_are_template_args(options: Options) -> bool:
    """Those are only shown to the model, so they are taken whatever the form of its calls."""
    return "tools" in (options.template_args or {})


def check_tools(form: ReplyFormat, options: Options) -> None:
    """Raises if a reply in `form` could not honour `tools` and `tool_choice`."""
    tools, choice = offered_tools(options), options.tool_choice
    check_tool_choice(choice, [{"function": {"name": name}} for name in tools])
    needs_form = options.forces_call or (choice == "auto" and tools and not tools_are_template_args(options))
    if options.forces_call and not form.chat:
        raise InvalidRequest("A tool can be called only in a chat, and this reply follows bare token ids.")
    if needs_form and form.chat and form.calls is None:
        raise InvalidRequest(
            "This model writes tool calls in a form that kvactors cannot read, so none would be found. "
            "To show it tools anyway, give template_args={'tools': [...]} and read reply.text yourself."
        )


class ReplyReader:
    """Reads message `index` of `log` from its start. Calls that the message already has keep their ids."""

    def __init__(self, form: ReplyFormat, log: Transcript, options: Options | None, index: int = -1) -> None:
        """Without `options`, it finds no calls but those that the message has."""
        self._log, self._index, entry = log, index % len(log.entries), log.entries[index]
        self._known = list(tool_calls_of(entry))
        self.calls: list[ToolCall] = []
        tools = offered_tools(options) if options and options.tool_choice != "none" else {}
        self._most = 0 if not (options and tools) else math.inf if options.parallel_tool_calls else 1
        tools = {call.name: {} for call in self._known} | dict(tools)
        self.lead_start = entry.body - form.lead(log.tokens[entry.start : entry.body])
        self.parser = ReplyParser(form, log.tokens[self.lead_start : entry.body], tools, self._identify)
        self._history: tuple[bytes, set[str]] | None = None

    def read(self, tokens: Sequence[int], *, ended: bool) -> list[Part]:
        """The parts of the whole message, whose content is `tokens`."""
        parts: list[Part] = []
        for part in (*self.parser.feed(tokens), *self.parser.finish(ended=ended)):
            if parts and (last := parts[-1]).kind == part.kind != "tool_call" and last.end == part.start:
                parts[-1] = replace(last, text=last.text + part.text)
            else:
                parts.append(part)
        return parts

    def _identify(self, written: WrittenCall) -> ToolCall | None:
        number = len(self.calls)
        known = self._known[number] if number < len(self._known) else None
        if known and known.name == written.name:
            self.calls.append(known)
        elif number < self._most:
            self.calls.append(ToolCall(self._new_id(written), written.name, written.arguments))
        else:
            return None
        return self.calls[-1]

    def _new_id(self, written: WrittenCall) -> str:
        """The model's own, if it is fit for use. Otherwise a digest, so that a seeded run repeats its ids."""
        if self._history is None:
            earlier = self._log.entries[: self._index]
            digest = hashlib.blake2b(msgspec.msgpack.encode([entry.message() for entry in earlier]))
            self._history = digest.digest(), {call.id for entry in earlier for call in tool_calls_of(entry)}
        history, taken = self._history
        if (
            isinstance(written.id, str)
            and re.fullmatch(f"[{_ID_CHARACTERS}]{{{_ID_LENGTH}}}", written.id)
            and written.id not in taken | {call.id for call in self.calls}
        ):
            return written.id
        data = msgspec.msgpack.encode([history, len(self.calls), written.name, written.arguments])
        digest_bytes = hashlib.blake2b(data, digest_size=_ID_LENGTH).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest_bytes)


class DeltaReader:
    """Gives deltas their parts. They continue the reply that is open in `prompt`, from its prefill on."""

    def __init__(self, form: ReplyFormat, prompt: Transcript, options: Options) -> None:
        reader = ReplyReader(form, prompt, options)
        self.lead_start = reader.lead_start if form.chat else None
        self.reasoning_tokens = 0
        self._parser = None if form.plain else reader.parser
        self._prefill = options.prefill or ""
        self._waiting = [] if form.plain else reader.parser.feed(prompt.tokens[prompt.reply_start :])
        self._start = reader.parser.length - len(self._prefill)
        """Text before it was given by an earlier call. Calls are given again, as none has a result yet."""
        self._finished = False

    def read(self, delta: Delta) -> Delta:
        text, self._prefill = self._prefill + delta.text, ""
        if self._parser is None:
            return replace(delta, text=text, content=text)
        thinking = self._parser.thinking
        parts = self._parser.feed(delta.tokens)
        self.reasoning_tokens += len(delta.tokens) * (thinking or self._parser.thinking)
        return self._with(Delta(text, delta.tokens, delta.logprobs), parts)

    def finish(self, last: list[Delta], *, ended: bool) -> list[Delta]:
        """`last`, the last deltas that were read, with all that was still held back."""
        if self._finished:
            return last
        self._finished, nothing = True, Delta("", [])
        *others, final = last or [self.read(nothing)]
        if self._parser is not None:
            final = self._with(final, self._parser.finish(ended=ended))
        return others if final == nothing else [*others, final]

    def again(self, deltas: list[Delta]) -> list[Delta]:
        """The start of what another reader has read, as a reply that was cut off there."""
        self._prefill = ""
        return self.finish([self.read(delta) for delta in deltas], ended=False) if deltas else []

    def _with(self, delta: Delta, parts: list[Part]) -> Delta:
        parts, self._waiting = [*self._waiting, *parts], []
        return replace(
            delta,
            content=delta.content + joined(parts, "content", self._start),
            reasoning=delta.reasoning + joined(parts, "reasoning", self._start),
            tool_calls=[*delta.tool_calls, *(part.call for part in parts if part.call)],
        )


def parsed(form: ReplyFormat, log: Transcript, before: Transcript, options: Options | None) -> Transcript:
    """`log` with its last message read into parts, if that is a reply which `before` had otherwise."""
    index = len(log.entries) - 1
    if form.plain or index < 0 or (last := log.entries[index]).role != "assistant":
        return log
    if last is before.entries[index]:
        return log
    reader, ended = ReplyReader(form, before, options, index), not last.open or last.finish_reason == "stop"
    parts = reader.read(log.tokens[last.body : last.stop], ended=ended)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reader.calls
    ]
    return log.parsed(joined(parts, "content"), joined(parts, "reasoning"), calls)


def past_reasoning(form: ReplyFormat, log: Transcript) -> Transcript:
    """`log`, whose open reply is ready for its answer even if it was cut off while reasoning."""
    if form.reasoning is None or log.entries[-1].role != "assistant":
        return log
    parser, (_, closer, gap, answer) = ReplyReader(form, log, None).parser, form.reasoning
    parser.feed(log.tokens[log.reply_start :])
    if not parser.thinking:
        return log
    return parsed(form, log.extended(form.encode(closer + gap + answer), form.tokenizer), log, None)


def cut(form: ReplyFormat, log: Transcript, length: int) -> Transcript:
    """The first `length` tokens of `log`. A reply that they leave open has the parts that are left of it."""
    kept = log.cut(length, form.tokenizer)
    if not kept.entries or not (last := kept.entries[-1]).open or last is log.entries[len(kept.entries) - 1]:
        return kept
    if last.role == "assistant" and "tool_calls" in (last.fields or {}):
        # A template writes calls after the content, so the cut may have gone through one.
        last = replace(last.saying(kept.tokens[last.body :], form.tokenizer), after="")
        kept = Transcript(kept.tokens, (*kept.entries[:-1], last))
    return parsed(form, kept, log, None)


def message_parts(form: ReplyFormat, log: Transcript, index: int) -> list[Part]:
    """The parts of entry `index`, with offsets in the decoded text of all its tokens."""
    entry, tokens, decode = log.entries[index], log.tokens, form.tokenizer.decode
    if form.plain or entry.role != "assistant":
        text = decode(tokens[entry.start : entry.stop])
        start = len(decode(tokens[entry.start : entry.body]))
        return [Part("content", text[start:], start)] * bool(text[start:])
    reader, stop = ReplyReader(form, log, None, index), entry.stop
    if "tool_calls" in (entry.fields or {}):  # A template writes them after the content.
        end = log.entries[index + 1].start if 0 <= index < len(log.entries) - 1 else len(tokens)
        stop = next((at for at in range(stop, end) if form.ends_turn(tokens[at])), end)
    # The parser's offsets are a lower bound: it skips control tokens that have no place in a reply.
    text, placed = decode(tokens[entry.start : stop]), []
    shift = len(decode(tokens[entry.start : reader.lead_start]))
    for part in reader.read(tokens[entry.body : stop], ended=True):
        shift = max(shift, text.find(part.text, shift + part.start) - part.start)
        placed.append(replace(part, start=shift + part.start))
    return placed


def joined(parts: Iterable[Part], kind: str, start: int = 0) -> str:
    """The text of those of one kind, from offset `start` on."""
    return "".join(part.text[max(0, start - part.start) :] for part in parts if part.kind == kind)


def tool_calls_of(entry: Entry) -> Iterator[ToolCall]:
    for call in calls_of(entry.fields):
        arguments = deepcopy(call["function"].get("arguments"))
        yield ToolCall(
            str(call.get("id", "")),
            call["function"]["name"],
            arguments if isinstance(arguments, dict) else {},
        )
