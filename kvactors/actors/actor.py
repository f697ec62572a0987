"""A conversation's actor. It takes one message at a time, and each happens whole or changes nothing."""

import asyncio
import logging
import weakref
from typing import TYPE_CHECKING, Any

from kvactors import messages
from kvactors._base.threads import Promise, until_done, wait
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.draft_hints import DraftHints
from kvactors.actors.mailbox import Capture, Envelope, Mailbox, Unload
from kvactors.actors.replying import Replying
from kvactors.actors.verbs import VERBS, Outcome
from kvactors.errors import KvActorsError, as_error
from kvactors.events import ActorChanged, ActorState, ActorStats, Change, MessageFailed, Replied
from kvactors.history.transcript import Transcript
from kvactors.replies import Reply, Usage
from kvactors.store.record import Record

if TYPE_CHECKING:
    from kvactors.actors.persistence import Persistence

logger = logging.getLogger("kvactors")
READER_TICK = 0.25
STALLED_SECONDS = 1.0
_COMPUTING = messages.Generating | messages.Feed | messages.Choose | messages.Score


class Actor:
    """It has a task only while it has mail. Its properties and `stats` are safe from any thread."""

    def __init__(
        self,
        ctx: RuntimeContext,
        record: Record,
        binding: DeviceBinding,
        hints: DraftHints | None = None,
        *,
        persistence: "Persistence | None",
    ) -> None:
        """With a `persistence`, it is in the store."""
        self.ctx, self.binding, self.persistence = ctx, binding, persistence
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
        self.hints = hints or DraftHints()
        self.replying: Replying | None = None
        self._usage = Usage(0, 0, 0)
        self._ttft: float | None = None
        self._rate = 0.0
        binding.on_move = lambda: me.announce("moved")

    @property
    def log(self) -> Transcript:
        """With the reply in progress, as far as it has been delivered."""
        replying = self.replying
        return replying.log() if replying else self.history.log

    @property
    def committed(self) -> Record:
        return Record(self.name, self.history, self.options, self.lineage)

    @property
    def record(self) -> Record:
        """With the reply in progress, like `log`."""
        replying = self.replying
        return self.committed._replace(history=replying.history()) if replying else self.committed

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
            if isinstance(message, _COMPUTING):
                own = message.changes() if isinstance(message, messages.Generating) else {}
                self._use_salt(own.get("cache_salt", self.options.cache_salt))
            outcome = await VERBS[type(message)](self, message, envelope)
            # A cancelled reply keeps what was delivered. Any other cancelled verb leaves nothing.
            replied = outcome.replies and isinstance(message, messages.Generating)
            if envelope.withdrawn and not (replied or isinstance(message, messages.Fork)):
                outcome = Outcome(realign=True)
            await self.commit(outcome)
            result = outcome.result
        except BaseException as raised:  # A panic in a Rust library is no Exception.
            error = self._failed(envelope, raised)
        if timer:
            timer.cancel()
        if self.replying and self.replying.envelope is envelope:
            self.replying = None
            self.revision += 1
        envelope.finish(result, error)

    async def commit(self, outcome: Outcome) -> None:
        """The one place where a conversation changes. Its sender has heard nothing yet."""
        if self.persistence and (outcome.history or outcome.options or outcome.lineage):
            changed = (
                outcome.history or self.history,
                outcome.options or self.options,
                outcome.lineage or self.lineage,
            )
            await wait(self.persistence.database.put(Record(self.name, *changed)))
        if outcome.history is not None:
            before, after = self.history.log, outcome.history.log
            if len(after.tokens) < len(before.tokens):
                self.hints.note(before, len(after.tokens))
            elif self.hints.shared:
                self.hints.note(after, len(before.tokens))
            self.history = outcome.history
            self.revision += 1
        if outcome.options is not None:
            if outcome.options.cache_salt != self.options.cache_salt:
                self._use_salt(outcome.options.cache_salt)
            self.options = outcome.options
        if outcome.lineage is not None:
            self.lineage = outcome.lineage
        if outcome.realign:
            self.binding.align(self.history.log.tokens)
        if outcome.change is not None:
            self.announce(outcome.change)
        for reply in outcome.replies:
            self._replied(reply)

    def _use_salt(self, salt: str | None) -> None:
        """Hints are left behind with the KV, or a count of accepted drafts would tell what a fork wrote."""
        if (salt or "") != self.binding.salt:
            self.binding.salt, self.hints = salt or "", DraftHints()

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

    async def watch_reader(self, envelope: Envelope) -> None:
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

    async def _load(self, persistence: "Persistence") -> None:
        self.ctx.registry.set_loaded(self.name, self, True)
        self.unloaded = False
        await persistence.load_kv(self)
        self.announce("loaded")
