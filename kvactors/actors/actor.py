"""A conversation's actor. It takes one message at a time, and each happens whole or changes nothing."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kvactors import messages
from kvactors._threads import off_loop
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.history import History
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.mailbox import Envelope, Mailbox
from kvactors.actors.replying import Replying
from kvactors.actors.scoring import Scorer
from kvactors.engine.sequence import Feeding
from kvactors.errors import Closed, ContextOverflow, InvalidRequest
from kvactors.events import ActorChanged, ActorState, ActorStats, MessageFailed, Replied
from kvactors.kvcache.base import Logits
from kvactors.options import Options
from kvactors.replies import Delta, Reply, Usage
from kvactors.store import snapshot
from kvactors.text.composer import clean_messages
from kvactors.text.transcript import Transcript


class Parent(Protocol):
    def enrol(
        self, name: str | None, history: History, options: Options, binding: DeviceBinding
    ) -> "Actor": ...

    def release(self, actor: "Actor") -> None: ...


class Actor:
    """It has a task only while it has mail. Its properties and `stats` are safe from any thread."""

    def __init__(
        self,
        ctx: RuntimeContext,
        parent: Parent,
        name: str,
        history: History,
        options: Options,
        binding: DeviceBinding,
    ) -> None:
        self.ctx, self.name, self.binding = ctx, name, binding
        self.history, self.options = history, options
        self.mailbox = Mailbox(name, ctx.settings.mailbox_size, partial(ctx.start_task, self._serve))
        self.handles: dict[type, Any] = {}
        """The objects through which users know it."""
        self._parent = parent
        self._replying: Replying | None = None
        self._usage = Usage(0, 0, 0)
        self._ttft: float | None = None
        self._rate = 0.0
        binding.on_move = partial(self.announce, "moved")

    @property
    def processor(self) -> InputProcessor:
        return self.ctx.processor

    @property
    def engine(self) -> str:
        return self.binding.worker.capabilities.kind

    @property
    def prompt(self) -> Transcript | None:
        """What the reply in progress follows."""
        replying = self._replying
        return replying.prompt if replying else None

    @property
    def log(self) -> Transcript:
        """With the reply in progress, as far as it has been delivered."""
        replying = self._replying
        return replying.log() if replying else self.history.log

    @property
    def length(self) -> int:
        replying = self._replying
        return replying.length if replying else len(self.history.log.tokens)

    def stats(self) -> ActorStats:
        holding, length, job = self.binding.holding(), self.length, self.binding.job
        state: ActorState = job.phase if job else "parked" if holding.parked else "idle"
        return ActorStats(
            name=self.name,
            state="closed" if self.mailbox.closed else state,
            device=self.binding.worker.label,
            queued=len(self.mailbox),
            tokens=length,
            kv_length=min(holding.length, length),
            shared_tokens=min(holding.shared, length),
            parked_tokens=min(holding.parked, length),
            kv=holding.use,
            max_context=self.ctx.router.context,
            prompt_tokens=self._usage.prompt_tokens,
            cached_tokens=self._usage.cached_tokens,
            generated_tokens=self._usage.completion_tokens,
            ttft=self._ttft,
            tokens_per_second=self._rate,
            moves=self.binding.moves,
        )

    def announce(self, change: Any) -> None:
        device = self.binding.worker.label
        self.ctx.events.emit(ActorChanged(device=device, actor=self.name, change=change, tokens=self.length))

    async def _serve(self) -> None:
        await self.mailbox.serve(self._handle)

    async def _handle(self, envelope: Envelope) -> Any:
        message = envelope.message
        try:
            return await _HANDLERS[type(message)](self, message, envelope)
        except Exception as error:
            device, kind = self.binding.worker.label, type(message).__name__
            self.ctx.events.emit(
                MessageFailed(device=device, actor=self.name, message=kind, error=str(error))
            )
            if isinstance(message, messages.Generate | messages.Feed | messages.Choose | messages.Score):
                self._realign()
            raise

    async def _generate(self, message: messages.Generate, envelope: Envelope) -> Reply:
        processor, before, limit = self.processor, self.history.log, self.ctx.router.context
        options = processor.merge(self.options, message.changes())
        if message.tokens and message.prompt is None:
            processor.check_tokens(message.tokens)
            prompt = before.with_raw(message.tokens, processor.tokenizer, new_turn=True)
        elif message.tokens:
            raise InvalidRequest("Give a prompt or tokens, not both.")
        else:
            prompt = await self._opened(message.prompt, options)
        replying = Replying(
            self.ctx, envelope, processor.fit(before, prompt, options, limit, reply=True), options
        )
        self._replying = replying
        self.history.revision += 1
        try:
            reply = await replying.run(self.name, self.binding, self.history.hints)
            if reply.tokens or reply.finish_reason == "stop":
                self.history.advance(replying.log())
        finally:
            self._replying = None
            self.history.revision += 1
        if reply.finish_reason not in ("eos", "length"):
            self._realign()
        return self._replied(reply)

    async def _feed(self, message: messages.Feed, envelope: Envelope) -> Logits | None:
        processor, before = self.processor, self.history.log
        processor.check_tokens(message.tokens)
        log = (
            before.with_raw(message.tokens, processor.tokenizer, new_turn=False) if message.tokens else before
        )
        log = processor.fit(before, log, self.options, self.ctx.router.context, reply=False)
        count = {"last": 1, "all": len(message.tokens), None: 0}[message.logits]
        if count > len(log.tokens):
            raise InvalidRequest("The conversation is empty, so there are no logits to return.")
        job = Feeding(self.name, log.tokens, len(log.tokens) - count, self.options)
        await self.binding.run(job, envelope)
        if not job.done:
            raise Closed("The feed was cancelled, or its conversation closed, before it was done.")
        if message.tokens:
            self.history.advance(log)
        logits = np.concatenate(job.logits or [np.empty((0, processor.model.vocab_size), np.float32)])
        return None if message.logits is None else logits if message.logits == "all" else logits[0]

    async def _choose(self, message: messages.Choose, envelope: Envelope) -> Reply:
        processor, limit = self.processor, self.ctx.router.context
        prompt = await self._opened(message.prompt, self.options)
        prompt = processor.fit(self.history.log, prompt, self.options, limit, reply=True)
        reply = await self._scorer(envelope, prompt).choose(message.choices)
        self.history.advance(processor.answered(prompt, [Delta(reply.text, reply.tokens)]))
        self._realign()
        return self._replied(reply)

    async def _score(self, message: messages.Score, envelope: Envelope) -> float:
        total = await self._scorer(envelope, await self._opened(None, self.options)).score(message.text)
        self._realign()
        return total

    async def _append(self, message: messages.Append, envelope: Envelope) -> None:
        processor, before, limit = self.processor, self.history.log, self.ctx.router.context
        added = clean_messages([message.fields | {"role": message.role, "content": message.content}])
        log = await processor.add(before, added, self.options, limit, reply=False)
        self.history.advance(processor.fit(before, log, self.options, limit, reply=False))
        self._realign()

    async def _set_options(self, message: messages.SetOptions, envelope: Envelope) -> None:
        options = self.processor.merge(self.options, message.changes())
        if message.json_schema or message.regex:
            await self.processor.check_grammar(options)
        self.options = options

    async def _set_dynamic_options(self, message: messages.SetDynamicOptions, envelope: Envelope) -> None:
        options = self.options.merge(
            {} if message.workload_type is None else {"workload_type": message.workload_type}
        )
        if message.keep is not None and message.keep < self.length:
            await self._rewind(messages.Rewind(to=message.keep), envelope)
        self.options = options

    async def _rewind(self, message: messages.Rewind, envelope: Envelope) -> None:
        log = self.history.log
        self.history.check_revision(message.revision)
        if message.to is None:
            starts, turns = log.turns(), 1 if message.turns is None else message.turns
            if not 0 <= turns <= len(starts):
                raise InvalidRequest(f"Cannot rewind {turns} turns: the conversation has {len(starts)}.")
            self.history.rewind(log.before(starts[-turns]) if turns else log)
        elif message.turns is None:
            self.history.rewind(self.history.first(message.to, self.processor.tokenizer))
        else:
            raise InvalidRequest("Give rewind turns= or to=, not both.")
        self._realign()
        self.announce("rewound")

    async def _redo(self, message: messages.Redo, envelope: Envelope) -> None:
        self.history.redo()
        tokens = self.history.log.tokens
        await self.binding.use(lambda engine, slot: engine.align(slot, tokens))
        self.announce("redone")

    async def _fork(self, message: messages.Fork, envelope: Envelope) -> "Actor":
        log = self.history.first(message.to, self.processor.tokenizer)
        binding = await self.binding.fork(log.tokens)
        twin = self._parent.enrol(message.name, self.history.fork(log), self.options, binding)
        twin.announce("forked")
        return twin

    async def _save(self, message: messages.Save, envelope: Envelope) -> None:
        header = self.processor.header(self.name, self.history.log, self.options)
        image = await self.binding.export() if message.kv else None
        await off_loop(partial(snapshot.write, Path(message.path).expanduser(), header, image))
        self.announce("saved")

    async def _park(self, message: messages.Park, envelope: Envelope) -> None:
        await self.binding.use(lambda engine, slot: engine.park(slot))
        self.announce("parked")

    async def _move(self, message: messages.Move, envelope: Envelope) -> None:
        target = self.ctx.router.named(message.device)
        if self.length > target.capabilities.context:
            raise ContextOverflow(
                self.length, 0, target.capabilities.context, f"It does not fit {target.label}."
            )
        await self.binding.move(target, self.history.log.tokens)
        self.binding.pin = target

    async def _close(self, message: messages.Close, envelope: Envelope) -> None:
        self.binding.vacate()
        await self.binding.flush()
        self._parent.release(self)
        self.announce("closed")

    async def _opened(self, prompt: str | None, options: Options) -> Transcript:
        """The log with `prompt` added, ready for the next token of a reply."""
        log = self.history.log
        if prompt is not None or log.awaits_reply:
            added = [] if prompt is None else [{"role": "user", "content": prompt}]
            log = await self.processor.add(log, added, options, self.ctx.router.context, reply=True)
        if not log.tokens:
            raise InvalidRequest("The conversation is empty, so there is nothing to continue. Give a prompt.")
        return log

    def _scorer(self, envelope: Envelope, prompt: Transcript) -> Scorer:
        return Scorer(self.ctx, self.name, self.binding, envelope, prompt, self.options)

    def _realign(self) -> None:
        self.binding.align(self.history.log.tokens)

    def _replied(self, reply: Reply) -> Reply:
        usage, worker = reply.usage, self.binding.worker
        self._usage += usage
        self._ttft, self._rate = reply.ttft, reply.tokens_per_second
        if reply.ttft is not None:
            worker.meter.note_ttft(reply.ttft)
        self.ctx.events.emit(
            Replied(
                device=worker.label,
                actor=self.name,
                finish_reason=reply.finish_reason,
                usage=usage,
                ttft=reply.ttft,
                tokens_per_second=self._rate,
            )
        )
        return reply


_HANDLERS: dict[type, Callable[[Actor, Any, Envelope], Awaitable[Any]]] = {
    messages.Generate: Actor._generate,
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
    messages.Park: Actor._park,
    messages.Move: Actor._move,
    messages.Close: Actor._close,
}
