"""What each message does. A verb returns an `Outcome`, which `commit` alone makes the new state."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from kvactors import messages
from kvactors._base.validation import checked_path
from kvactors.actors.actor import Actor, Outcome, commit
from kvactors.actors.admission import admitting
from kvactors.actors.mailbox import Capture, Envelope, Load, Unload
from kvactors.actors.registry import suffixed
from kvactors.actors.replying import Replying
from kvactors.actors.seeds import reply_seeds
from kvactors.engine.jobs import FeedJob, Job, ScoreJob, Update
from kvactors.errors import Closed, InvalidRequest, StoreError, TimedOut
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.kvcache.base import KvImage, common_prefix
from kvactors.options import Options
from kvactors.parsers.reply_entries import cut, parsed
from kvactors.replies import Delta, Reply, Usage
from kvactors.store import snapshot
from kvactors.store.record import Lineage, Record

M = TypeVar("M")
T = TypeVar("T")


async def _generate(actor: Actor, message: messages.Generate, envelope: Envelope) -> Outcome:
    prompt, options = await _prepare(actor, actor.ctx.processor.for_generate, message)
    return await _reply(actor, envelope, prompt, options)


async def _regenerate(actor: Actor, message: messages.Regenerate, envelope: Envelope) -> Outcome:
    prompt, options = await _prepare(actor, actor.ctx.processor.for_regenerate, message)
    return await _reply(actor, envelope, prompt, options, vary=message.seed is UNSET)


async def _edit(actor: Actor, message: messages.Edit, envelope: Envelope) -> Outcome:
    history, options = await _prepare(actor, actor.ctx.processor.for_edit, message)
    if options is None:
        return Outcome(history=history, realign=True)
    again = message.content == actor.history.message(message.index).entry.content
    return await _reply(actor, envelope, history, options, vary=again and message.seed is UNSET)


async def _sample(actor: Actor, message: messages.Sample, envelope: Envelope) -> Outcome:
    prompt, options = await _prepare(actor, actor.ctx.processor.for_sample, message)
    again = message.prompt is None and actor.history.log.ends_in_reply
    outcome = await _reply(actor, envelope, prompt, options, message.n, vary=again and message.seed is UNSET)
    return outcome._replace(result=list(outcome.replies), realign=True)


async def _reply(
    actor: Actor,
    envelope: Envelope,
    prompt: History,
    options: Options,
    count: int = 1,
    *,
    vary: bool = False,
) -> Outcome:
    """`vary` says that the conversation's own seed would only repeat a reply that it has."""
    seeds = reply_seeds(count, prompt, actor.name, options, actor.ctx.settings.seed, vary=vary)
    if prompt.tips is not actor.history.tips:  # A new version may well repeat much of the old.
        actor.hints.note(actor.history.log, common_prefix(actor.history.log.tokens, prompt.log.tokens))
    actor.begin_reply(replying := Replying(actor.ctx, envelope, prompt, options, seeds))
    output, hints = envelope.output, tuple(actor.hints.recent) if actor.ctx.settings.speculate else None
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
    whole = replies[0].finish_reason in ("eos", "tool_calls", "length") and replies[0].stop is None
    realign = not whole or history is None
    return Outcome(replies[0], history, realign=realign, replies=replies)


async def _feed(actor: Actor, message: messages.Feed, envelope: Envelope) -> Outcome:
    fed, wanted = await _prepare(actor, actor.ctx.processor.for_feed, message)
    job = FeedJob(**_job_fields(actor, fed.log), wanted=wanted)
    logits = np.asarray((await _run(actor, job, envelope)).result)
    result = None if message.logits is None else logits if message.logits == "all" else logits[0]
    return Outcome(result, fed if message.tokens else None)


async def _choose(actor: Actor, message: messages.Choose, envelope: Envelope) -> Outcome:
    processor, choices = actor.ctx.processor, message.choices
    asked, answers = await _prepare(actor, processor.for_choose, message)
    prompt = asked.log
    job = ScoreJob(**_job_fields(actor, prompt), continuations=answers)
    last = await _run(actor, job, envelope)
    totals, used, elapsed = np.asarray(last.result), len(prompt.tokens), time.monotonic() - envelope.sent
    best, shares = int(totals.argmax()), np.exp(totals - totals.max())
    reply = Reply(
        text=choices[best],
        content=choices[best],
        tokens=answers[best],
        finish_reason="eos",
        usage=Usage(used, min(used, last.cached), len(answers[best])),
        ttft=elapsed,
        duration=elapsed,
        probabilities=dict(zip(choices, (shares / shares.sum()).tolist(), strict=True)),
    )
    log = processor.answered(prompt, [Delta(reply.text, reply.tokens)])
    log = parsed(processor.reply_format, log, prompt, None)
    return Outcome(reply, asked.advanced(log), realign=True, replies=[reply])


async def _score(actor: Actor, message: messages.Score, envelope: Envelope) -> Outcome:
    prompt, tokens = await _prepare(actor, actor.ctx.processor.for_score, message)
    if not tokens:
        return Outcome(0.0)
    job = ScoreJob(**_job_fields(actor, prompt), continuations=[tokens])
    return Outcome(float(np.sum((await _run(actor, job, envelope)).result or 0)), realign=True)


async def _append(actor: Actor, message: messages.Append, envelope: Envelope) -> Outcome:
    return Outcome(history=await _prepare(actor, actor.ctx.processor.for_append, message), realign=True)


async def _set_options(actor: Actor, message: messages.SetOptions, envelope: Envelope) -> Outcome:
    processor = actor.ctx.processor
    options = await _prepare(actor, processor.for_set_options, message)
    if message.json_schema or message.regex:
        await processor.check_grammar(options)
    return Outcome(options=options)


async def _set_dynamic_options(
    actor: Actor, message: messages.SetDynamicOptions, envelope: Envelope
) -> Outcome:
    workload, keep = message.workload_type, message.keep
    options = actor.options.merge({} if workload is None else {"workload_type": workload})
    if keep is None or keep >= actor.length:
        return Outcome(options=options)
    return (await _rewind(actor, messages.Rewind(to=keep), envelope))._replace(options=options)


async def _rewind(actor: Actor, message: messages.Rewind, envelope: Envelope) -> Outcome:
    log = actor.history.log
    if message.revision not in (None, actor.revision):
        raise InvalidRequest(
            "The conversation has changed since that rewind was chosen, so nothing was rewound."
        )
    if message.to is None:
        starts, turns = log.turns(), 1 if message.turns is None else message.turns
        if not 0 <= turns <= len(starts):
            raise InvalidRequest(f"Cannot rewind {turns} turns: the conversation has {len(starts)}.")
        log = log.before(starts[-turns]) if turns else log
    elif message.turns is None:
        log = _first(actor, message.to)
    else:
        raise InvalidRequest("Give rewind turns= or to=, not both.")
    return Outcome(history=actor.history.rewound(log, keep=message.keep), change="rewound", realign=True)


async def _redo(actor: Actor, message: messages.Redo, envelope: Envelope) -> Outcome:
    history = actor.history.redone()
    await actor.binding.recall(history.log.tokens)
    return Outcome(history=history, change="redone")


async def _select(actor: Actor, message: messages.Select, envelope: Envelope) -> Outcome:
    history = actor.history.selected(message.index, message.n)
    await actor.binding.recall(history.log.tokens)
    return Outcome(history=history, change="selected")


async def _prune(actor: Actor, message: messages.Prune, envelope: Envelope) -> Outcome:
    return Outcome(history=actor.history.pruned(), change="pruned")


async def _fork(actor: Actor, message: messages.Fork, envelope: Envelope) -> Outcome:
    """A sender that has stopped waiting deletes the twin itself, as it may stop at any moment."""
    ctx, log, key = actor.ctx, _first(actor, message.to), message.seed_key
    temporary = actor.temporary if message.temporary is None else message.temporary
    names: Iterable[str]
    if message.name is not None:
        names = [message.name]
    elif ctx.settings.seed is None and actor.options.seed_key is None:
        names = ctx.registry.numbered(temporary)
    else:
        # The twin's seeds derive from its name or key, which must not depend on who else is forking now.
        number = actor.lineage.forks + 1
        await commit([(actor, Outcome(lineage=replace(actor.lineage, forks=number)))])
        names = suffixed(actor.name, ".", number)
        if key is None and actor.options.seed_key is not None:
            key = next(suffixed(actor.options.seed_key, ".", number))
    lineage = Lineage(actor.name, len(log.tokens))
    if actor.temporary and not temporary:  # A stored conversation names no parent that is never stored.
        lineage = Lineage(actor.lineage.parent, actor.lineage.forked_at)
    meta = actor.committed.meta if message.meta is None else message.meta
    record = Record("", actor.history.forked(log), actor.options.merge({"seed_key": key}), lineage, meta)
    async with admitting(ctx, "forked", temporary=temporary) as admission:
        return Outcome(await admission.fork(names, record, actor))


async def _set_meta(actor: Actor, message: messages.SetMeta, envelope: Envelope) -> Outcome:
    removed = {key for key, value in message.changes.items() if value is None}
    merged = actor.committed.meta | message.changes
    return Outcome(meta={key: value for key, value in merged.items() if key not in removed})


async def _capture(actor: Actor, message: Capture, envelope: Envelope) -> Outcome:
    return Outcome(await _captured(actor, message.kv, envelope))


async def _captured(actor: Actor, kv: bool, envelope: Envelope) -> tuple[Record, KvImage | None]:
    """Returns the record and its KV. Beside a stream whose reader lags, that is what was read, and no KV."""
    if kv and actor.persistence and actor.unloaded:
        return actor.record, await actor.persistence.read_kv(actor.name)
    return actor.record, await actor.binding.export(envelope.halted) if kv and not actor.replying else None


async def _save(actor: Actor, message: messages.Save, envelope: Envelope) -> Outcome:
    path = checked_path(message.path)
    record, image = await _captured(actor, message.kv, envelope)
    if not envelope.withdrawn:
        await actor.ctx.files.run(partial(snapshot.write, path, actor.ctx.processor.origin, record, image))
    return Outcome(change="saved")


async def _park(actor: Actor, message: messages.Park, envelope: Envelope) -> Outcome:
    await actor.binding.park(envelope.halted)
    return Outcome(change="parked")


async def _move(actor: Actor, message: messages.Move, envelope: Envelope) -> Outcome:
    await actor.binding.move(message.device, actor.history.log.tokens, envelope.halted)
    return Outcome()


async def _loaded(actor: Actor, message: Load, envelope: Envelope) -> Outcome:
    return Outcome()


async def _unload(actor: Actor, message: Unload, envelope: Envelope) -> Outcome:
    if actor.unloaded or len(actor.mailbox):
        return Outcome()
    await _leave_device(actor)
    actor.unloaded = True
    actor.ctx.registry.set_loaded(actor.name, actor, False)
    return Outcome(change="unloaded")


async def _close(actor: Actor, message: messages.Close, envelope: Envelope) -> Outcome:
    try:
        await _leave_device(actor)
    finally:
        actor.ctx.registry.remove(actor.name, actor)
    return Outcome(change="closed")


async def _leave_device(actor: Actor) -> None:
    if actor.persistence and not actor.unloaded:
        if actor.revision != actor.committed.revision and not actor.discarded:
            with contextlib.suppress(StoreError):  # Only a failed reply raised it, so no text is at stake.
                await commit([(actor, Outcome(lineage=actor.lineage))])
        await actor.persistence.save_kv(actor)
    if not actor.ctx.registry.closed:  # Otherwise its worker is about to end.
        await actor.binding.leave()


async def _prepare(actor: Actor, prepare: Callable[[History, Options, int, M], T], message: M) -> T:
    history, options = actor.history, actor.options
    work = partial(prepare, history, options, actor.ctx.router.context, message)
    return await actor.ctx.processor.run(work, history, (message, options))


def _job_fields(actor: Actor, log: Transcript) -> dict[str, Any]:
    return {"name": actor.name, "tokens": log.tokens, "starts": log.starts(), "options": actor.options}


async def _run(actor: Actor, job: Job, envelope: Envelope) -> Update:
    """Runs a job whose result is of use only whole, and raises if it is stopped."""
    if (last := await actor.binding.run(lambda: job, envelope.halted, lambda _: None)) is not None:
        return last
    verb = type(envelope.message).__name__.lower()
    if envelope.halted.result() == "timeout":
        raise TimedOut(f"{verb} was not done after its timeout of {job.options.timeout:g} s.")
    raise Closed(f"{verb} was cancelled, or its conversation closed, before it was done.")


def _first(actor: Actor, count: int | None) -> Transcript:
    """Returns the log's first `count` tokens, or all of it."""
    log = actor.history.log
    if count is not None and not 0 <= count <= len(log.tokens):
        raise InvalidRequest(f"to={count} is out of range: the conversation has {len(log.tokens)} tokens.")
    return log if count is None else cut(actor.ctx.processor.reply_format, log, count)


VERBS: dict[type, Callable[[Actor, Any, Envelope], Awaitable[Outcome]]] = {
    messages.Generate: _generate,
    messages.Regenerate: _regenerate,
    messages.Edit: _edit,
    messages.Sample: _sample,
    messages.Select: _select,
    messages.Prune: _prune,
    messages.Feed: _feed,
    messages.Choose: _choose,
    messages.Score: _score,
    messages.Append: _append,
    messages.SetOptions: _set_options,
    messages.SetDynamicOptions: _set_dynamic_options,
    messages.SetMeta: _set_meta,
    messages.Rewind: _rewind,
    messages.Redo: _redo,
    messages.Fork: _fork,
    messages.Save: _save,
    Capture: _capture,
    Load: _loaded,
    Unload: _unload,
    messages.Park: _park,
    messages.Move: _move,
    messages.Close: _close,
}
