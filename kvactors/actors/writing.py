"""The verbs that have the model write: generate, regenerate, edit, sample and compact."""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

from msgspec import UNSET
from msgspec.structs import replace

from kvactors import messages
from kvactors._base.chat_messages import RAW
from kvactors._base.sequences import common_prefix
from kvactors.actors.actor import Actor, Outcome
from kvactors.actors.input_processor import replying_to
from kvactors.actors.mailbox import Envelope
from kvactors.actors.replying import Replying
from kvactors.actors.seeds import Seeds, reply_seeds
from kvactors.errors import InvalidRequest, TimedOut
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.options import Options
from kvactors.replies import Reply, Usage
from kvactors.templates.prompt_builder import PromptBuilder

logger = logging.getLogger("kvactors")
MAX_SUMMARY_TOKENS = 256
SUMMARY_REQUEST = "Summarize our conversation so far in a few sentences. Keep names, facts and decisions."
SUMMARY_HEADING = "Summary of the conversation so far:\n"
Asking = Callable[[PromptBuilder], History]
"""Composes a prompt: a history that ends in an open reply."""


async def generate(actor: Actor, message: messages.Generate, envelope: Envelope) -> Outcome:
    def ask(builder: PromptBuilder) -> History:
        if not message.tokens:
            return replying_to(builder, message.prompt)
        if message.prompt is not None:
            raise InvalidRequest("Give a prompt or tokens, not both.")
        actor.ctx.processor.check_tokens(message.tokens)
        return builder.with_tokens(message.tokens, reply=True)

    return await _reply(actor, message, envelope, ask)


async def regenerate(actor: Actor, message: messages.Regenerate, envelope: Envelope) -> Outcome:
    return await _reply(actor, message, envelope, partial(_ask_again, actor.history), again=True)


async def sample(actor: Actor, message: messages.Sample, envelope: Envelope) -> Outcome:
    again = message.prompt is None and actor.history.log.ends_in_reply
    ask = partial(_ask_again, actor.history) if again else partial(replying_to, prompt=message.prompt)
    outcome = await _reply(actor, message, envelope, ask, message.n, again=again)
    return outcome._replace(result=list(outcome.replies), realign=True)


def _ask_again(history: History, builder: PromptBuilder) -> History:
    last = history.head
    if last is not None and last.entry.role == RAW and last.entry.body == last.entry.stop:
        last = last.parent  # A rewind left half a header.
    if last is None or last.entry.role != "assistant":
        raise InvalidRequest(
            "The conversation does not end in a reply, so there is none to regenerate. Use generate."
        )
    builder.take_back(last)
    return builder.asked([])


async def edit(actor: Actor, message: messages.Edit, envelope: Envelope) -> Outcome:
    node = actor.history.message(message.index)
    role, edited = node.entry.role, node.entry.message() | {"content": message.content}
    if message.tool_calls is not None:
        if role != "assistant":
            raise InvalidRequest(f"Message {message.index} is no reply, so it cannot have tool calls.")
        edited.pop("tool_calls", None)
        edited |= {"tool_calls": message.tool_calls} if message.tool_calls else {}

    def add(builder: PromptBuilder) -> History:
        builder.take_back(node)
        return builder.asked([edited]) if role == "user" else builder.appended([edited])

    if role == "user":
        return await _reply(actor, message, envelope, add, again=message.content == node.entry.content)
    return Outcome(history=await actor.compose(message, add), realign=True)


async def compact(actor: Actor, message: messages.Compact, envelope: Envelope) -> Outcome:
    before, summary, keep_turns = actor.history, message.summary, message.keep_turns
    reply = Reply(text="", tokens=[], finish_reason="eos", usage=Usage(0, 0, 0))
    if len(before.log.turns()) <= keep_turns:
        return Outcome(reply)
    if summary is None:
        reply = await _summarize(actor, keep_turns, envelope)
        if reply.finish_reason == "timeout":
            raise TimedOut(f"compact was not done after its timeout of {actor.options.timeout:g} s.")
        if reply.finish_reason == "cancelled":
            return Outcome(reply, realign=True, replies=[reply])
        summary = reply.content.strip()
    step = partial(PromptBuilder.compacted, summary=SUMMARY_HEADING + summary, keep_turns=keep_turns)
    history = await actor.ctx.processor.compose(step, before, actor.options, summary)
    usage = replace(reply.usage, dropped_messages=history.lost_since(before))
    reply = replace(reply, text=reply.text or summary, content=summary, usage=usage, seed=None)
    written = [reply] if message.summary is None else []
    return Outcome(reply, history, change="compacted", realign=True, replies=written)


async def _summarize(actor: Actor, keep_turns: int, envelope: Envelope) -> Reply:
    """Asks for a summary right after the turns that are to leave, whose KV is therefore reused."""
    ctx, log, starts = actor.ctx, actor.history.log, actor.history.log.turns()
    older = log.before(starts[-keep_turns]) if keep_turns else log
    leaving = len(older.tokens) - log.entries[starts[0]].start
    most = min(MAX_SUMMARY_TOKENS, ctx.router.context // 4, max(32, leaving // 2))
    # The summary is plain, greedy text. Only what frames or schedules a prompt is the conversation's.
    kept = ("template_args", "tools", "cache_salt", "encoder_tokens", "priority", "workload_type")
    plain = Options(**{name: getattr(actor.options, name) for name in kept}, on_overflow="drop_oldest")
    prompt, options = await ctx.processor.compose(
        lambda builder: (replying_to(builder, SUMMARY_REQUEST, answer=True), builder.options),
        actor.history.forked(older),
        # Only a quarter of the summary's room is made, as more would drop turns that it should tell of.
        replace(plain, tool_choice="none", max_tokens=max(1, most // 4)),
    )
    replying = Replying(ctx, envelope, prompt, replace(options, max_tokens=most), [Seeds(0, 0)], dropped=0)
    await replying.run(actor.name, actor.binding, None)
    [reply], _ = replying.finish()
    return reply


async def _reply(
    actor: Actor,
    message: messages.Generating,
    envelope: Envelope,
    ask: Asking,
    count: int = 1,
    *,
    again: bool = False,
) -> Outcome:
    """`again` says that this was asked before, so that the conversation's own seed would repeat a reply."""
    before, ctx, output = actor.history, actor.ctx, envelope.output
    prompt, options = await actor.compose(message, lambda builder: (ask(builder), builder.options))
    vary = again and message.seed is UNSET
    seeds = reply_seeds(count, prompt, actor.name, options, ctx.settings.seed, vary=vary)
    if prompt.tips is not before.tips:  # A new version may well repeat much of the old.
        actor.hints.note(before.log, common_prefix(before.log.tokens, prompt.log.tokens))
    actor.begin_reply(replying := Replying(ctx, envelope, prompt, options, seeds, prompt.lost_since(before)))
    hints = tuple(actor.hints.recent) if ctx.settings.speculate else None
    watching = asyncio.create_task(actor.watch_reader(envelope)) if output.reader else None
    try:
        await replying.run(actor.name, actor.binding, hints)
    except BaseException:
        output.released.set("cancelled")
        raise
    finally:
        output.end()
        if watching is not None:
            await watching
    replies, history = replying.finish()
    first = replies[0]
    if first.ttft is not None and logger.isEnabledFor(logging.DEBUG):
        _log_unused_prefix(actor.name, prompt.log, first.usage.cached_tokens)
    whole = first.finish_reason in ("eos", "tool_calls", "length") and first.stop is None
    return Outcome(first, history, realign=not whole or history is None, replies=replies)


def _log_unused_prefix(name: str, prompt: Transcript, cached: int) -> None:
    """Names the message at which reuse ended, unless that is the newest, which is new by nature."""
    # A reply's last token has no KV until the next call, so that one token is no miss.
    index = bisect_right(prompt.starts(), cached + 1) - 1
    if index < len(prompt.entries) - 2:
        logger.debug(
            "%s: the prefix was not reused past token %d of %d. The first message that differed from "
            "the cache is messages[%d] (%s), at its token %d.",
            *(name, cached, len(prompt.tokens)),
            *(index, prompt.entries[index].role, max(0, cached - prompt.entries[index].body)),
        )
