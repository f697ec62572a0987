"""A conversation's actor. It takes one message at a time, and each happens whole or changes nothing."""

import asyncio
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import replace

from kvactors import messages
from kvactors._base.threads import Promise, until_done
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.draft_hints import DraftHints
from kvactors.actors.mailbox import Capture, Envelope, Mailbox, Unload
from kvactors.actors.replying import Replying
from kvactors.errors import KvActorsError, as_error
from kvactors.events import ActorChanged, ActorState, ActorStats, Change, MessageFailed, Replied
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.kvcache.base import CacheKey
from kvactors.options import OptionPatch, Options
from kvactors.replies import Reply, Usage
from kvactors.store.record import Lineage, Record
from kvactors.templates.prompt_builder import PromptBuilder

if TYPE_CHECKING:
    from kvactors.actors.persistence import Persistence

logger = logging.getLogger("kvactors")
READER_TICK = 0.25
STALLED_SECONDS = 1.0
T = TypeVar("T")
_latest_revision = 0


class Outcome(NamedTuple):
    """What a verb returns: its sender's result, and the parts of the conversation's record that change."""

    result: Any = None
    history: History | None = None
    options: Options | None = None
    lineage: Lineage | None = None
    meta: dict[str, Any] | None = None
    change: Change | None = None
    """The event to announce."""
    realign: bool = False
    """Whether the device may now hold KV that the log does not need, or lack KV that is cached."""
    replies: Sequence[Reply] = ()


class Actor:
    """An actor has a task only while it has mail. Its properties and `stats` are safe from any thread."""

    def __init__(
        self,
        ctx: RuntimeContext,
        record: Record,
        binding: DeviceBinding,
        hints: DraftHints | None = None,
        *,
        persistence: "Persistence | None",
        temporary: bool = False,
    ) -> None:
        """An actor with a `persistence` is in the store. A `temporary` one is not, nor in checkpoints."""
        self.ctx, self.binding, self.persistence, self.temporary = ctx, binding, persistence, temporary
        self.unloaded = False
        """Whether the KV is in the store only. Then only handles and mail keep the actor in memory."""
        self.discarded = False
        """Whether the conversation is being deleted, so that its KV is not worth keeping."""
        self.deletion: Promise[None] | None = None
        self.name, self.revision = record.name, record.revision or _next_revision(0)
        self.committed = replace(record, revision=self.revision)
        """The conversation as of its last commit."""
        self.handles: dict[type, weakref.ref[Any]] = {}
        """Handles are held weakly, as they keep the runtime open. WeakValueDictionary can swallow Ctrl-C."""
        me = weakref.proxy(self)  # With no cycle, an unloaded actor goes at once with its last handle.
        self.mailbox = Mailbox(self.name, ctx.settings.mailbox_size, lambda: ctx.start_task(me._serve))
        self.hints = hints or DraftHints()
        self.replying: Replying | None = None
        self._usage = Usage(0, 0, 0)
        self._ttft: float | None = None
        self._rate = 0.0
        binding.on_move = lambda: me.announce("moved")

    @property
    def history(self) -> History:
        return self.committed.history

    @property
    def options(self) -> Options:
        return self.committed.options

    @property
    def lineage(self) -> Lineage:
        return self.committed.lineage

    @property
    def log(self) -> Transcript:
        """The log, with the reply in progress as far as it has been delivered."""
        replying = self.replying
        return replying.log() if replying else self.history.log

    @property
    def record(self) -> Record:
        """The record, with the reply in progress as far as it has been delivered."""
        if (replying := self.replying) is None:
            return self.committed
        return replace(self.committed, history=replying.history())

    @property
    def length(self) -> int:
        replying = self.replying
        return replying.length if replying else len(self.history.log.tokens)

    def stats(self) -> ActorStats:
        binding, length, replying = self.binding, self.length, self.replying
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

    async def compose(self, message: object, step: Callable[[PromptBuilder], T]) -> T:
        """Runs `step` with a builder for the history, under any options that `message` has."""
        changes = message.changes() if isinstance(message, OptionPatch) else {}
        return await self.ctx.processor.compose(step, self.history, self.options, message, changes)

    def begin_reply(self, replying: Replying) -> None:
        """From now until its message ends, the conversation shows what `replying` has delivered."""
        self.replying, self.revision = replying, _next_revision(self.revision)

    async def _serve(self) -> None:
        if self.persistence:
            self.persistence.note(self, idle=False)
        await self.mailbox.serve(self._handle)
        if self.persistence:
            self.persistence.note(self, idle=not self.mailbox.serving)

    async def _handle(self, envelope: Envelope) -> None:
        """Gives `envelope` its one outcome, whatever happens."""
        message, result, error = envelope.message, None, None
        timeout = self._timeout(message)
        timer = timeout and asyncio.get_running_loop().call_later(timeout, envelope.halted.set, "timeout")
        try:
            if (
                self.persistence
                and self.unloaded
                and not isinstance(message, messages.Close | Unload | Capture)
            ):
                await self._load(self.persistence)
            if isinstance(message, messages.Computing):
                own = message.changes() if isinstance(message, messages.Generating) else {}
                self._use_cache_key(replace(self.options, **own))
            outcome = await self.ctx.verbs[type(message)](self, message, envelope)
            # A cancelled reply keeps what was delivered. Any other cancelled verb leaves nothing.
            replied = outcome.replies and isinstance(message, messages.Writing)
            if envelope.withdrawn and not (replied or isinstance(message, messages.Fork)):
                outcome = Outcome(realign=True)
            await commit([(self, outcome)])
            result = outcome.result
        except BaseException as raised:  # A panic in a Rust library is no Exception.
            error = self._failed(envelope, raised)
        if timer:
            timer.cancel()
        if self.replying and self.replying.envelope is envelope:
            self.replying = None
            if self.revision != self.committed.revision:  # The reply ended with nothing to commit.
                self.revision = _next_revision(self.revision)
        envelope.finish(result, error)

    def _changed_record(self, outcome: Outcome) -> Record | None:
        parts = {name: getattr(outcome, name) for name in ("history", "options", "lineage", "meta")}
        if not (changes := {name: part for name, part in parts.items() if part is not None}):
            return None
        revision = self.revision if outcome.history is None else _next_revision(self.revision)
        return replace(self.committed, revision=revision, **changes)

    def _apply(self, outcome: Outcome, record: Record | None) -> None:
        if record is not None:
            before, after = self.history.log, record.history.log
            if len(after.tokens) < len(before.tokens):
                self.hints.note(before, len(after.tokens))
            elif self.hints.shared:
                self.hints.note(after, len(before.tokens))
            if CacheKey.of(record.options) != CacheKey.of(self.options):
                self._use_cache_key(record.options)
            self.committed, self.revision = record, record.revision
        if outcome.realign:
            self.binding.align(self.history.log.tokens)
        if outcome.change is not None:
            self.announce(outcome.change)
        for reply in outcome.replies:
            self._replied(reply)

    def _use_cache_key(self, options: Options) -> None:
        """A new salt resets the draft hints, or `accepted_tokens` would reveal text from the old salt."""
        if (key := CacheKey.of(options)).salt != self.binding.key.salt:
            self.hints = DraftHints()
        self.binding.key = key

    def _failed(self, envelope: Envelope, raised: BaseException) -> KvActorsError:
        kind, device = type(envelope.message).__name__, self.binding.worker.label
        error = as_error(raised, kind)
        if not envelope.watched or error is not raised:
            logger.warning("%s: %s failed: %r", self.name, kind, raised, exc_info=error is not raised)
        self.ctx.events.emit(MessageFailed(device=device, actor=self.name, message=kind, error=str(error)))
        if isinstance(envelope.message, messages.Computing):
            self.binding.align(self.history.log.tokens)
        return error

    def _replied(self, reply: Reply) -> None:
        worker = self.binding.worker
        if reply.ttft is not None:  # Otherwise the reply was stopped before its prompt had been computed.
            self._ttft, self._rate = reply.ttft, reply.tokens_per_second
            self._usage += reply.usage
            worker.note_ttft(reply.ttft)
        self.ctx.events.emit(
            Replied(
                device=worker.label,
                actor=self.name,
                finish_reason=reply.finish_reason,
                usage=reply.usage,
                ttft=reply.ttft,
                tokens_per_second=reply.tokens_per_second,
            )
        )

    def _timeout(self, message: object) -> float | None:
        if isinstance(message, messages.Generating) and isinstance(message.timeout, float | None):
            return message.timeout
        return self.options.timeout if isinstance(message, messages.Computing) else None

    async def watch_reader(self, envelope: Envelope) -> None:
        """Waits until a stream has been read. A lagging reader delays no save, and other mail only briefly.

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

    async def _load(self, persistence: "Persistence") -> None:
        self.ctx.registry.set_loaded(self, True)
        await persistence.load_kv(self)
        self.announce("loaded")


async def commit(outcomes: Sequence[tuple[Actor, Outcome]]) -> None:
    """The one place where conversations change: first in the store, in one transaction, then in memory."""
    staged = [(actor, outcome, actor._changed_record(outcome)) for actor, outcome in outcomes]
    stored = [record for actor, _, record in staged if record is not None and actor.persistence]
    if stored and (persistence := staged[0][0].ctx.persistence):
        await persistence.put(stored)
    for actor, outcome, record in staged:
        actor._apply(outcome, record)


def _next_revision(last: int) -> int:
    """Revisions are microseconds on the clock, so none repeats after a crash, a restore or a delete."""
    global _latest_revision
    _latest_revision = revision = max(last + 1, _latest_revision + 1, time.time_ns() // 1000)
    return revision
