"""The table of verbs, and those that do not run the model.

A verb returns an `Outcome`, which `commit` alone makes the new state.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvactors import messages
from kvactors._base.threads import until_done
from kvactors._base.validation import checked_path
from kvactors.actors import measuring, writing
from kvactors.actors.actor import Actor, Outcome, commit
from kvactors.actors.admission import admitting
from kvactors.actors.mailbox import Capture, Envelope, Hold, Load, Unload
from kvactors.actors.registry import suffixed
from kvactors.errors import InvalidRequest, StoreError
from kvactors.history.marks import find_mark
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.kvcache.base import KvImage
from kvactors.parsers.reply_entries import cut
from kvactors.store import snapshot
from kvactors.store.record import Lineage, Record


async def _append(actor: Actor, message: messages.Append, envelope: Envelope) -> Outcome:
    added = message.fields | {"role": message.role, "content": message.content}
    history = await actor.compose(message, lambda builder: builder.appended([added]))
    return Outcome(history=history, realign=True)


async def _set_options(actor: Actor, message: messages.SetOptions, envelope: Envelope) -> Outcome:
    options = await actor.compose(message, lambda builder: builder.options)
    if message.json_schema or message.regex:
        await actor.ctx.processor.check_grammar(options)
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
    if message.revision not in (None, actor.revision):
        raise InvalidRequest(
            "The conversation has changed since that rewind was chosen, so nothing was rewound."
        )
    history = (await rewound(actor, message)).undoing(actor.history)
    return Outcome(history=history, change="rewound", realign=True)


async def rewound(actor: Actor, message: messages.Rewind) -> History:
    """Returns the history that `message` would leave."""
    history, keep = actor.history, message.keep
    if sum(each is not None for each in (message.turns, message.to, message.mark)) > 1:
        raise InvalidRequest("Give rewind turns= or to= or a mark, not both.")
    if message.to is not None:
        return history.cut(_first(actor, message.to), keep=keep)
    if message.mark is not None:
        history, length = find_mark(history, message.mark)
        history = history.cut(cut(actor.ctx.processor.reply_format, history.log, length), keep=True)
    elif message.turns is None and history.just_compacted:
        history = history.uncompacted(keep=keep)
    else:
        history = history.without_turns(1 if message.turns is None else message.turns, keep=keep)
    return await _fitted(actor, history)


async def _redo(actor: Actor, message: messages.Redo, envelope: Envelope) -> Outcome:
    history = actor.history.redone()
    await actor.binding.recall(history.log.tokens)
    return Outcome(history=history, change="redone")


async def _select(actor: Actor, message: messages.Select, envelope: Envelope) -> Outcome:
    history = await _fitted(actor, actor.history.selected(message.index, message.n))
    await actor.binding.recall(history.log.tokens)
    return Outcome(history=history, change="selected")


async def _prune(actor: Actor, message: messages.Prune, envelope: Envelope) -> Outcome:
    return Outcome(history=actor.history.pruned(), change="pruned")


async def _fork(actor: Actor, message: messages.Fork, envelope: Envelope) -> Outcome:
    """Starts a twin. A sender that stops waiting deletes it again, as the sender may stop at any moment."""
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
    async with admitting(ctx, "forked") as admission:
        return Outcome(await admission.fork(names, record, actor, temporary))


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


async def _hold(actor: Actor, message: Hold, envelope: Envelope) -> Outcome:
    message.arrive()
    await until_done(message.released)
    return Outcome()


async def _loaded(actor: Actor, message: Load, envelope: Envelope) -> Outcome:
    return Outcome()


async def _unload(actor: Actor, message: Unload, envelope: Envelope) -> Outcome:
    if actor.unloaded or len(actor.mailbox):
        return Outcome()
    await _leave_device(actor)
    actor.ctx.registry.set_loaded(actor, False)
    return Outcome(change="unloaded")


async def _close(actor: Actor, message: messages.Close, envelope: Envelope) -> Outcome:
    try:
        await _leave_device(actor)
    finally:
        actor.ctx.registry.remove(actor)
    return Outcome(change="closed")


async def _leave_device(actor: Actor) -> None:
    if actor.persistence and not actor.unloaded:
        if actor.revision != actor.committed.revision and not actor.discarded:
            with contextlib.suppress(StoreError):  # Only the revision would be lost, and no text.
                await commit([(actor, Outcome(lineage=actor.lineage))])
        await actor.persistence.save_kv(actor)
    if not actor.ctx.registry.closed:  # Otherwise the worker is about to end.
        await actor.binding.leave()


async def _fitted(actor: Actor, history: History) -> History:
    """Drops old messages again if need be: a node keeps its log as it was before it overflowed."""
    if len(history.log.tokens) <= actor.ctx.router.context:
        return history
    dropping = replace(actor.options, on_overflow="drop_oldest")
    return await actor.ctx.processor.compose(lambda builder: builder.appended([]), history, dropping)


def _first(actor: Actor, count: int | None) -> Transcript:
    """Returns the log's first `count` tokens, or all of it."""
    log = actor.history.log
    if count is not None and not 0 <= count <= len(log.tokens):
        raise InvalidRequest(f"to={count} is out of range: the conversation has {len(log.tokens)} tokens.")
    return log if count is None else cut(actor.ctx.processor.reply_format, log, count)


VERBS: dict[type, Callable[[Actor, Any, Envelope], Awaitable[Outcome]]] = {
    messages.Generate: writing.generate,
    messages.Regenerate: writing.regenerate,
    messages.Edit: writing.edit,
    messages.Sample: writing.sample,
    messages.Compact: writing.compact,
    messages.Select: _select,
    messages.Prune: _prune,
    messages.Feed: measuring.feed,
    messages.Choose: measuring.choose,
    messages.RunProbe: measuring.probe,
    messages.Score: measuring.score,
    messages.ScoreTokens: measuring.score_tokens,
    messages.Append: _append,
    messages.SetOptions: _set_options,
    messages.SetDynamicOptions: _set_dynamic_options,
    messages.SetMeta: _set_meta,
    messages.Rewind: _rewind,
    messages.Redo: _redo,
    messages.Fork: _fork,
    messages.Save: _save,
    Capture: _capture,
    Hold: _hold,
    Load: _loaded,
    Unload: _unload,
    messages.Park: _park,
    messages.Move: _move,
    messages.Close: _close,
}
