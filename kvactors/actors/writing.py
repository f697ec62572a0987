"""The verbs that have the model write: generate, regenerate, edit, sample and compact."""

import asyncio
import logging
from bisect import bisect_right

from msgspec import UNSET
from msgspec.structs import replace

from kvactors import messages
from kvactors._base.sequences import common_prefix
from kvactors.actors.actor import Actor, Outcome
from kvactors.actors.mailbox import Envelope
from kvactors.actors.replying import Replying
from kvactors.actors.seeds import Seeds, reply_seeds
from kvactors.errors import TimedOut
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.options import Options
from kvactors.replies import Reply, Usage

logger = logging.getLogger("kvactors")


async def generate(actor: Actor, message: messages.Generate, envelope: Envelope) -> Outcome:
    prompt, options = await actor.prepare(actor.ctx.processor.for_generate, message)
    return await _reply(actor, envelope, prompt, options)


async def regenerate(actor: Actor, message: messages.Regenerate, envelope: Envelope) -> Outcome:
    prompt, options = await actor.prepare(actor.ctx.processor.for_regenerate, message)
    return await _reply(actor, envelope, prompt, options, vary=message.seed is UNSET)


async def edit(actor: Actor, message: messages.Edit, envelope: Envelope) -> Outcome:
    history, options = await actor.prepare(actor.ctx.processor.for_edit, message)
    if options is None:
        return Outcome(history=history, realign=True)
    again = message.content == actor.history.message(message.index).entry.content
    return await _reply(actor, envelope, history, options, vary=again and message.seed is UNSET)


async def sample(actor: Actor, message: messages.Sample, envelope: Envelope) -> Outcome:
    prompt, options = await actor.prepare(actor.ctx.processor.for_sample, message)
    again = message.prompt is None and actor.history.log.ends_in_reply
    outcome = await _reply(actor, envelope, prompt, options, message.n, vary=again and message.seed is UNSET)
    return outcome._replace(result=list(outcome.replies), realign=True)


async def compact(actor: Actor, message: messages.Compact, envelope: Envelope) -> Outcome:
    processor, before, summary = actor.ctx.processor, actor.history, message.summary
    reply = Reply(text="", tokens=[], finish_reason="eos", usage=Usage(0, 0, 0))
    if len(before.log.turns()) <= message.keep_turns:
        return Outcome(reply)
    if summary is None:
        prompt, options = await actor.prepare(processor.for_summary, message)
        replying = Replying(actor.ctx, envelope, prompt, options, [Seeds(0, 0)], dropped=0)
        await replying.run(actor.name, actor.binding, None)
        [reply], _ = replying.finish()
        if reply.finish_reason == "timeout":
            raise TimedOut(f"compact was not done after its timeout of {actor.options.timeout:g} s.")
        if reply.finish_reason == "cancelled":
            return Outcome(reply, realign=True, replies=[reply])
        summary = reply.content.strip()
    history = await actor.prepare(processor.for_compact, replace(message, summary=summary))
    usage = replace(reply.usage, dropped_messages=history.lost_since(before))
    reply = replace(reply, text=reply.text or summary, content=summary, usage=usage, seed=None)
    written = [reply] if message.summary is None else []
    return Outcome(reply, history, change="compacted", realign=True, replies=written)


async def _reply(
    actor: Actor, envelope: Envelope, prompt: History, options: Options, count: int = 1, *, vary: bool = False
) -> Outcome:
    """`vary` says that the conversation's own seed would only repeat a reply that it has."""
    before, ctx, output = actor.history, actor.ctx, envelope.output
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
