"""Keeps the parts of a log's replies true to their tokens, as those are added and cut."""

from msgspec.structs import replace

from kvactors.history.transcript import Transcript
from kvactors.options import Options
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_reader import ReplyReader, joined
from kvactors.replies import Part


def parsed(form: ReplyFormat, log: Transcript, before: Transcript, options: Options | None) -> Transcript:
    """Returns `log` with its last message read into parts, if that is a reply and differs from `before`'s."""
    index = len(log.entries) - 1
    if form.plain or index < 0 or (last := log.entries[index]).role != "assistant":
        return log
    if last is before.entries[index]:
        return log
    reader, ended = ReplyReader(form, before, options, index), not last.open or last.finish_reason == "stop"
    parts = reader.read(log.tokens[last.body : last.stop], ended=ended)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in filter(None, (part.call for part in parts))
    ]
    return log.parsed(joined(parts, "content"), joined(parts, "reasoning"), calls)


def past_reasoning(form: ReplyFormat, log: Transcript) -> Transcript:
    """Returns `log` with the reasoning of its open reply closed, if it was cut off while reasoning."""
    if form.reasoning is None or log.entries[-1].role != "assistant":
        return log
    parser, (_, closer, gap, answer) = ReplyReader(form, log, None).parser, form.reasoning
    parser.feed(log.tokens[log.reply_start :])
    if not parser.thinking:
        return log
    return parsed(form, log.extended(form.encode(closer + gap + answer), form.tokenizer), log, None)


def cut(form: ReplyFormat, log: Transcript, length: int) -> Transcript:
    """Returns the first `length` tokens of `log`. A reply that is cut is read into its parts again."""
    kept = log.cut(length, form.tokenizer)
    if not kept.entries or not (last := kept.entries[-1]).open or last is log.entries[len(kept.entries) - 1]:
        return kept
    if last.role == "assistant" and "tool_calls" in (last.fields or {}):
        # A template writes calls after the content, so the cut may have gone through one.
        last = replace(last.saying(kept.tokens[last.body :], form.tokenizer), after="")
        kept = Transcript(kept.tokens, (*kept.entries[:-1], last))
    return parsed(form, kept, log, None)


def message_parts(form: ReplyFormat, log: Transcript, index: int) -> list[Part]:
    """Returns the parts of entry `index`, with offsets in the decoded text of all its tokens."""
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
