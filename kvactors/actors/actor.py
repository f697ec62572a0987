"""A conversation's actor. It takes one message at a time, and each happens whole or changes nothing.

A verb changes nothing itself: it returns an `Outcome`, which `Actor._commit` alone makes the new state.
"""

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from kvactors import messages
from kvactors._threads import Promise, until_done, wait
from kvactors._validation import checked_path
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.draft_hints import DraftHints
from kvactors.actors.mailbox import Capture, Envelope, Load, Mailbox, Unload
from kvactors.actors.registry import suffixed
from kvactors.actors.replying import Replying
from kvactors.actors.seeds import reply_seeds
from kvactors.engine.jobs import FeedJob, Job, ScoreJob, Update
from kvactors.errors import Closed, InvalidRequest, KvActorsError, TimedOut, as_error
from kvactors.events import ActorChanged, ActorState, ActorStats, Change, MessageFailed, Replied
from kvactors.kvcache.base import KvImage, common_prefix
from kvactors.options import Options
from kvactors.replies import Delta, Reply, Usage
from kvactors.store import snapshot
from kvactors.store.record import Lineage, Record
from kvactors.text.history import History
from kvactors.text.transcript import Transcript

if TYPE_CHECKING:
    from kvactors.actors.keeper import Keeper

logger = logging.getLogger("kvactors")
M = TypeVar("M")
T = TypeVar("T")
READER_TICK = 0.25
STALLED_SECONDS = 1.0
_COMPUTING = messages.Generating | messages.Feed | messages.Choose | messages.Score


class Outcome(NamedTuple):
    result: Any = None
    history: History | None = None
    options: Options | None = None
    lineage: Lineage | None = None
    change: Change | None = None
    """What to announce."""
    realign: bool = False
    """Whether the device may now hold KV that the log does not need, or lack KV that is cached."""
    replies: Sequence[Reply] = ()


class Actor:
    """It has a task only while it has mail. Its properties and `stats` are safe from any thread."""

    def __init__(
        self,
        ctx: RuntimeContext,
        record: Record,
        binding: DeviceBinding,
        hints: DraftHints | None = None,
        *,
        keeper: "Keeper | None",
    ) -> None:
        """With a `keeper`, it is in the store."""
        self.ctx, self.binding, self.keeper = ctx, binding, keeper
        self.unloaded = False
        """Whether its KV is in the store only. Then nothing but handles and mail keep it in memory."""
        self.discarded = False
        """Whether it is being deleted, so that its KV is not worth keeping."""
        self.deletion: Promise[None] | None = None
        self.name, self.history, self.options, self.lineage = record
        self.revision = 0
        self.handles: dict[type, weakref.ref[Any]] = {}
        """Weak, as handles keep the runtime open. A weak dictionary's callbacks could swallow a Ctrl-C."""
        me = weakref.proxy(self)  # With no cycle, an unloaded actor goes at once with its last handle.
        self.mailbox = Mailbox(self.name, ctx.settings.mailbox_size, lambda: ctx.start_task(me._serve))
        self._hints = hints or DraftHints()
        self._replying: Replying | None = None
        self._usage = Usage(0, 0, 0)
        self._ttft: float | None = None
        self._rate = 0.0
        binding.on_move = lambda: me.announce("moved")

    @property
    def log(self) -> Transcript:
        """With the reply in progress, as far as it has been delivered."""
        replying = self._replying
        return replying.log() if replying else self.history.log

    @property
    def committed(self) -> Record:
        return Record(self.name, self.history, self.options, self.lineage)

    @property
    def record(self) -> Record:
        """With the reply in progress, like `log`."""
        replying = self._replying
        return self.committed._replace(history=replying.history()) if replying else self.committed

    @property
    def length(self) -> int:
        replying = self._replying
        return replying.length if replying else len(self.history.log.tokens)

    def stats(self) -> ActorStats:
        binding, length, replying = self.binding, self.length, self._replying
        usage, assignment = binding.usage(), binding.assignment
        state: ActorState = "parked" if usage.parked else "idle"
        if replying and replying.envelope.output.unread_seconds >= STALLED_SECONDS:
            state = "stalled"
        elif assignment or (replying and replying.envelope.output.unread):
            state = assignment.phase if assignment else "decode"
        return ActorStats(
            name=self.name,
            state="closed" if self.mailbox.closed else state,
            device=binding.worker.label,
            queued=len(self.mailbox),
            tokens=length,
            kv_length=min(usage.length, length),
            shared_tokens=min(usage.shared, length),
            parked_tokens=min(usage.parked, length),
            kv=usage.use,
            max_context=self.ctx.router.context,
            prompt_tokens=self._usage.prompt_tokens,
            cached_tokens=self._usage.cached_tokens,
            generated_tokens=self._usage.completion_tokens,
            ttft=self._ttft,
            tokens_per_second=self._rate,
            moves=binding.moves,
        )

    def announce(self, change: Change) -> None:
        device = self.binding.worker.label
        self.ctx.events.emit(ActorChanged(device=device, actor=self.name, change=change, tokens=self.length))

    async def _serve(self) -> None:
        if self.keeper:
            self.keeper.note(self, idle=False)
        await self.mailbox.serve(self._handle)
        if self.keeper:
            self.keeper.note(self, idle=not self.mailbox.serving)

    async def _handle(self, envelope: Envelope) -> None:
        """Gives `envelope` its one outcome, whatever happens."""
        message, result, error = envelope.message, None, None
        timeout = self._timeout(message)
        timer = timeout and asyncio.get_running_loop().call_later(timeout, envelope.halted.set, "timeout")
        try:
            if self.keeper and self.unloaded and not isinstance(message, messages.Close | Unload | Capture):
                await self._load(self.keeper)
            outcome = await _VERBS[type(message)](self, message, envelope)
            # A cancelled reply keeps what was delivered. Any other cancelled verb leaves nothing.
            replied = outcome.replies and isinstance(message, messages.Generating)
            if envelope.withdrawn and not (replied or isinstance(message, messages.Fork)):
                outcome = Outcome(realign=True)
            await self._commit(outcome)
            result = outcome.result
        except BaseException as raised:  # A panic in a Rust library is no Exception.
            error = self._failed(envelope, raised)
        if timer:
            timer.cancel()
        if self._replying and self._replying.envelope is envelope:
            self._replying = None
            self.revision += 1
        envelope.finish(result, error)

    async def _commit(self, outcome: Outcome) -> None:
        """The one place where a conversation changes. Its sender has heard nothing yet."""
        if self.keeper and (outcome.history or outcome.options or outcome.lineage):
            changed = (
                outcome.history or self.history,
                outcome.options or self.options,
                outcome.lineage or self.lineage,
            )
            await wait(self.keeper.database.put(Record(self.name, *changed)))
        if outcome.history is not None:
            before, after = self.history.log, outcome.history.log
            if len(after.tokens) < len(before.tokens):
                self._hints.note(before, len(after.tokens))
            elif self._hints.shared:
                self._hints.note(after, len(before.tokens))
            self.history = outcome.history
            self.revision += 1
        if outcome.options is not None:
            self.options = outcome.options
        if outcome.lineage is not None:
            self.lineage = outcome.lineage
        if outcome.realign:
            self.binding.align(self.history.log.tokens)
        if outcome.change is not None:
            self.announce(outcome.change)
        for reply in outcome.replies:
            self._replied(reply)

    def _failed(self, envelope: Envelope, raised: BaseException) -> KvActorsError:
        kind, device = type(envelope.message).__name__, self.binding.worker.label
        error = as_error(raised, kind)
        if not envelope.watched or error is not raised:
            logger.warning("%s: %s failed: %r", self.name, kind, raised, exc_info=error is not raised)
        self.ctx.events.emit(MessageFailed(device=device, actor=self.name, message=kind, error=str(error)))
        if isinstance(envelope.message, _COMPUTING):
            self.binding.align(self.history.log.tokens)
        return error

    def _replied(self, reply: Reply) -> None:
        worker, self._ttft, self._rate = self.binding.worker, reply.ttft, reply.tokens_per_second
        self._usage += reply.usage
        if reply.ttft is not None:
            worker.note_ttft(reply.ttft)
        self.ctx.events.emit(
            Replied(
                device=worker.label,
                actor=self.name,
                finish_reason=reply.finish_reason,
                usage=reply.usage,
                ttft=reply.ttft,
                tokens_per_second=self._rate,
            )
        )

    def _timeout(self, message: object) -> float | None:
        if isinstance(message, messages.Generating) and isinstance(message.timeout, float | None):
            return message.timeout
        return self.options.timeout if isinstance(message, _COMPUTING) else None

    async def _generate(self, message: messages.Generate, envelope: Envelope) -> Outcome:
        prompt, options = await self._prepare(self.ctx.processor.for_generate, message)
        return await self._reply(envelope, prompt, options)

    async def _regenerate(self, message: messages.Regenerate, envelope: Envelope) -> Outcome:
        prompt, options = await self._prepare(self.ctx.processor.for_regenerate, message)
        return await self._reply(envelope, prompt, options, vary=message.seed is UNSET)

    async def _edit(self, message: messages.Edit, envelope: Envelope) -> Outcome:
        history, options = await self._prepare(self.ctx.processor.for_edit, message)
        if options is None:
            return Outcome(history=history, realign=True)
        return await self._reply(envelope, history, options)

    async def _sample(self, message: messages.Sample, envelope: Envelope) -> Outcome:
        prompt, options = await self._prepare(self.ctx.processor.for_sample, message)
        again = message.prompt is None and self.history.log.ends_in_reply
        outcome = await self._reply(
            envelope, prompt, options, message.n, vary=again and message.seed is UNSET
        )
        return outcome._replace(result=list(outcome.replies), realign=True)

    async def _reply(
        self, envelope: Envelope, prompt: History, options: Options, count: int = 1, *, vary: bool = False
    ) -> Outcome:
        """`vary` says that the conversation's own seed would only repeat a reply that it has."""
        seeds = reply_seeds(
            count, prompt, self.name, given=options.seed, runtime=self.ctx.settings.seed, vary=vary
        )
        if prompt.tips is not self.history.tips:  # A new version may well repeat much of the old.
            self._hints.note(self.history.log, common_prefix(self.history.log.tokens, prompt.log.tokens))
        replying = self._replying = Replying(self.ctx, envelope, prompt, options, seeds)
        self.revision += 1
        output, hints = envelope.output, tuple(self._hints.recent) if self.ctx.settings.speculate else None
        watching = asyncio.create_task(self._watch_reader(envelope)) if output.has_reader else None
        try:
            await replying.run(self.name, self.binding, hints)
        except BaseException:
            output.released.set("cancelled")
            raise
        finally:
            output.end()
            if watching is not None:
                await watching
        replies, history = replying.finish()
        realign = replies[0].finish_reason not in ("eos", "length") or history is None
        return Outcome(replies[0], history, realign=realign, replies=replies)

    async def _watch_reader(self, envelope: Envelope) -> None:
        """Until a stream has been read. A reader that lags holds up no save, and other mail only so long.

        Time is counted in ticks, so that none passes while the process is suspended.
        """
        output, lagging = envelope.output, 0.0
        while not await until_done(output.released, READER_TICK):
            if output.ended and not output.unread:  # The reader has it all, and may never ask for the end.
                output.released.set("cancelled")
            lagging = lagging + READER_TICK if output.unread else 0.0
            output.unread_seconds += READER_TICK if output.unread else 0.0
            while lagging >= STALLED_SECONDS and (save := self.mailbox.take_first(messages.Save | Capture)):
                await self._handle(save)
            if output.unread_seconds >= self.ctx.settings.stream_timeout and len(self.mailbox):
                logger.warning("%s: a stream was ended, as its reader had stalled and mail waits", self.name)
                envelope.halt("timeout")

    async def _feed(self, message: messages.Feed, envelope: Envelope) -> Outcome:
        fed, wanted = await self._prepare(self.ctx.processor.for_feed, message)
        job = FeedJob(name=self.name, tokens=fed.log.tokens, options=self.options, wanted=wanted)
        logits = np.asarray((await self._run(job, envelope)).result)
        result = None if message.logits is None else logits if message.logits == "all" else logits[0]
        return Outcome(result, fed if message.tokens else None)

    async def _choose(self, message: messages.Choose, envelope: Envelope) -> Outcome:
        processor, choices = self.ctx.processor, message.choices
        asked, answers = await self._prepare(processor.for_choose, message)
        prompt = asked.log
        job = ScoreJob(name=self.name, tokens=prompt.tokens, options=self.options, continuations=answers)
        last = await self._run(job, envelope)
        totals, used, elapsed = np.asarray(last.result), len(prompt.tokens), time.monotonic() - envelope.sent
        best, shares = int(totals.argmax()), np.exp(totals - totals.max())
        reply = Reply(
            text=choices[best],
            tokens=answers[best],
            finish_reason="eos",
            usage=Usage(used, min(used, last.cached), len(answers[best])),
            ttft=elapsed,
            duration=elapsed,
            probabilities=dict(zip(choices, (shares / shares.sum()).tolist(), strict=True)),
        )
        log = processor.answered(prompt, [Delta(reply.text, reply.tokens)])
        return Outcome(reply, asked.advanced(log), realign=True, replies=[reply])

    async def _score(self, message: messages.Score, envelope: Envelope) -> Outcome:
        prompt, tokens = await self._prepare(self.ctx.processor.for_score, message)
        if not tokens:
            return Outcome(0.0)
        job = ScoreJob(name=self.name, tokens=prompt.tokens, options=self.options, continuations=[tokens])
        return Outcome(float(np.sum((await self._run(job, envelope)).result or 0)), realign=True)

    async def _append(self, message: messages.Append, envelope: Envelope) -> Outcome:
        return Outcome(history=await self._prepare(self.ctx.processor.for_append, message), realign=True)

    async def _set_options(self, message: messages.SetOptions, envelope: Envelope) -> Outcome:
        processor = self.ctx.processor
        options = await self._prepare(processor.for_set_options, message)
        if message.json_schema or message.regex:
            await processor.check_grammar(options)
        return Outcome(options=options)

    async def _set_dynamic_options(self, message: messages.SetDynamicOptions, envelope: Envelope) -> Outcome:
        workload, keep = message.workload_type, message.keep
        options = self.options.merge({} if workload is None else {"workload_type": workload})
        if keep is None or keep >= self.length:
            return Outcome(options=options)
        return (await self._rewind(messages.Rewind(to=keep), envelope))._replace(options=options)

    async def _rewind(self, message: messages.Rewind, envelope: Envelope) -> Outcome:
        log = self.history.log
        if message.revision not in (None, self.revision):
            raise InvalidRequest(
                "The conversation has changed since that rewind was chosen, so nothing was rewound."
            )
        if message.to is None:
            starts, turns = log.turns(), 1 if message.turns is None else message.turns
            if not 0 <= turns <= len(starts):
                raise InvalidRequest(f"Cannot rewind {turns} turns: the conversation has {len(starts)}.")
            log = log.before(starts[-turns]) if turns else log
        elif message.turns is None:
            log = self._first(message.to)
        else:
            raise InvalidRequest("Give rewind turns= or to=, not both.")
        return Outcome(history=self.history.rewound(log, keep=message.keep), change="rewound", realign=True)

    async def _redo(self, message: messages.Redo, envelope: Envelope) -> Outcome:
        history = self.history.redone()
        await self.binding.recall(history.log.tokens)
        return Outcome(history=history, change="redone")

    async def _select(self, message: messages.Select, envelope: Envelope) -> Outcome:
        history = self.history.selected(message.index, message.n)
        await self.binding.recall(history.log.tokens)
        return Outcome(history=history, change="selected")

    async def _prune(self, message: messages.Prune, envelope: Envelope) -> Outcome:
        return Outcome(history=self.history.pruned(), change="pruned")

    async def _fork(self, message: messages.Fork, envelope: Envelope) -> Outcome:
        """A sender that has stopped waiting deletes the twin itself, as it may stop at any moment."""
        ctx, log, hints, binding = self.ctx, self._first(message.to), self._hints, self.binding.beside()
        record = Record("", self.history.forked(log), self.options, Lineage(self.name, len(log.tokens)))
        names: Iterable[str]
        if message.name is not None:
            names = [message.name]
        elif ctx.settings.seed is None:
            names = ctx.registry.numbered()
        else:
            # Its seeds derive from its name, which must not depend on who else is forking just now.
            await self._commit(Outcome(lineage=replace(self.lineage, forks=self.lineage.forks + 1)))
            names = suffixed(self.name, ".", self.lineage.forks)
        twin = ctx.registry.add(
            names, lambda name: Actor(ctx, record._replace(name=name), binding, hints, keeper=self.keeper)
        )
        hints.note(self.history.log, len(log.tokens))
        hints.shared = True
        await binding.enter_as_fork(self.binding, log.tokens)
        if self.keeper:
            try:
                await self.keeper.create([twin])
            except KvActorsError:
                twin.discarded = True
                await until_done(twin.mailbox.close().outcome)
                raise
        twin.announce("forked")
        return Outcome(twin)

    async def _capture(self, message: Capture, envelope: Envelope) -> Outcome:
        return Outcome(await self._captured(message.kv, envelope))

    async def _captured(self, kv: bool, envelope: Envelope) -> tuple[Record, KvImage | None]:
        """Beside a stream whose reader lags, it is what has been read, and no KV."""
        if kv and self.keeper and self.unloaded:
            return self.record, await self.keeper.read_kv(self.name)
        return self.record, await self.binding.export(envelope.halted) if kv and not self._replying else None

    async def _save(self, message: messages.Save, envelope: Envelope) -> Outcome:
        path = checked_path(message.path)
        record, image = await self._captured(message.kv, envelope)
        if not envelope.withdrawn:
            await self.ctx.files.run(partial(snapshot.write, path, self.ctx.processor.origin, record, image))
        return Outcome(change="saved")

    async def _park(self, message: messages.Park, envelope: Envelope) -> Outcome:
        await self.binding.park(envelope.halted)
        return Outcome(change="parked")

    async def _move(self, message: messages.Move, envelope: Envelope) -> Outcome:
        await self.binding.move(message.device, self.history.log.tokens, envelope.halted)
        return Outcome()

    async def _load(self, keeper: "Keeper") -> None:
        self.ctx.registry.set_loaded(self.name, self, True)
        self.unloaded = False
        await keeper.load_kv(self)
        self.announce("loaded")

    async def _loaded(self, message: Load, envelope: Envelope) -> Outcome:
        return Outcome()

    async def _unload(self, message: Unload, envelope: Envelope) -> Outcome:
        if self.unloaded or len(self.mailbox):
            return Outcome()
        await self._leave_device()
        self.unloaded = True
        self.ctx.registry.set_loaded(self.name, self, False)
        return Outcome(change="unloaded")

    async def _close(self, message: messages.Close, envelope: Envelope) -> Outcome:
        try:
            await self._leave_device()
        finally:
            self.ctx.registry.remove(self.name, self)
        return Outcome(change="closed")

    async def _leave_device(self) -> None:
        if self.keeper and not self.unloaded:
            await self.keeper.save_kv(self)
        if not self.ctx.registry.closed:  # Otherwise its worker is about to end.
            await self.binding.leave()

    async def _prepare(self, prepare: Callable[[History, Options, int, M], T], message: M) -> T:
        history, options = self.history, self.options
        work = partial(prepare, history, options, self.ctx.router.context, message)
        return await self.ctx.processor.run(work, history, (message, options))

    async def _run(self, job: Job, envelope: Envelope) -> Update:
        """For a job that is of use only whole."""
        if (last := await self.binding.run(lambda: job, envelope.halted, lambda _: None)) is not None:
            return last
        verb = type(envelope.message).__name__.lower()
        if envelope.halted.result() == "timeout":
            raise TimedOut(f"{verb} was not done after its timeout of {job.options.timeout:g} s.")
        raise Closed(f"{verb} was cancelled, or its conversation closed, before it was done.")

    def _first(self, count: int | None) -> Transcript:
        """The log's first `count` tokens, or all of it."""
        log = self.history.log
        if count is not None and not 0 <= count <= len(log.tokens):
            raise InvalidRequest(
                f"to={count} is out of range: the conversation has {len(log.tokens)} tokens."
            )
        return log if count is None else log.cut(count, self.ctx.processor.tokenizer)


_VERBS: dict[type, Callable[[Actor, Any, Envelope], Awaitable[Outcome]]] = {
    messages.Generate: Actor._generate,
    messages.Regenerate: Actor._regenerate,
    messages.Edit: Actor._edit,
    messages.Sample: Actor._sample,
    messages.Select: Actor._select,
    messages.Prune: Actor._prune,
    messages.Feed: Actor._feed,
    messages.Choose: Actor._choose,
    messages.Score: Actor._score,
    messages.Append: Actor._append,
    messages.SetOptions: Actor._set_options,
    messages.SetDynamicOptions: Actor._set_dynamic_options,
    messages.Rewind: Actor._rewind,
    messages.Redo: Actor._redo,
    messages.Fork: Actor._fork,
    messages.Save: Actor._save,
    Capture: Actor._capture,
    Load: Actor._loaded,
    Unload: Actor._unload,
    messages.Park: Actor._park,
    messages.Move: Actor._move,
    messages.Close: Actor._close,
}
