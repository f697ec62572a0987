"""A cluster's conversation, in the caller's process. It keeps the log; a worker does the work."""

import asyncio
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvactors import messages
from kvactors._threads import off_loop, resolve, wait
from kvactors.actors.history import History
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.mailbox import Envelope, Mailbox
from kvactors.cluster.relay import Relay
from kvactors.cluster.seat import Seat
from kvactors.cluster.wire import Outcome
from kvactors.errors import Closed
from kvactors.events import ActorState, ActorStats, KvUse
from kvactors.options import Options
from kvactors.replies import Reply, Usage
from kvactors.store import snapshot
from kvactors.text.transcript import Transcript

if TYPE_CHECKING:
    from kvactors.cluster.coordinator import Coordinator


class Proxy:
    """The log changes only when an outcome arrives, so a message that is sent again still happens once."""

    def __init__(
        self, parent: "Coordinator", name: str, history: History, options: Options, seat: Seat
    ) -> None:
        self._parent, self.name, self.history, self.options, self._seat = parent, name, history, options, seat
        self.mailbox = Mailbox(name, parent.settings.mailbox_size, partial(parent.start_task, self._serve))
        self.handles: dict[type, Any] = {}
        self.ready: Future[None] = Future()
        """Its mail waits for this, so that none reaches a worker before the fork that makes it."""
        self._relay: Relay | None = None
        self._last: Reply | None = None
        self._usage = Usage(0, 0, 0)

    @property
    def processor(self) -> InputProcessor:
        return self._parent.processor

    @property
    def engine(self) -> str:
        device = self.stats().device
        return next((each.engine for each in self._parent.device_stats() if each.name == device), "")

    @property
    def log(self) -> Transcript:
        relay = self._relay
        return relay.log() if relay else self.history.log

    def stats(self) -> ActorStats:
        seat, relay, last, length = self._seat, self._relay, self._last, len(self.log.tokens)
        node, reported = seat.node, seat.stats
        held = reported if seat.held else None
        state: ActorState = held.state if held else "idle"
        if relay is not None:
            state = "decode" if relay.started else "prefill"
        return ActorStats(
            name=self.name,
            state="closed" if self.mailbox.closed else state,
            device=node.label(reported.device) if node and reported else "",
            queued=len(self.mailbox),
            tokens=length,
            kv_length=min(held.kv_length, length) if held else 0,
            shared_tokens=min(held.shared_tokens, length) if held else 0,
            parked_tokens=min(held.parked_tokens, length) if held else 0,
            kv=held.kv if held else KvUse(),
            max_context=self._parent.context,
            prompt_tokens=self._usage.prompt_tokens,
            cached_tokens=self._usage.cached_tokens,
            generated_tokens=self._usage.completion_tokens,
            ttft=last.ttft if last else None,
            tokens_per_second=last.tokens_per_second if last else 0.0,
            moves=seat.moves + (held.moves if held else 0),
        )

    async def _serve(self) -> None:
        await wait(self.ready)
        await self.mailbox.serve(self._tallied)

    async def _tallied(self, envelope: Envelope) -> Any:
        result = await self._handle(envelope.message, envelope)
        if isinstance(result, Reply):
            self._last, self._usage = result, self._usage + result.usage
        return result

    async def _handle(self, message: messages.Message, envelope: Envelope) -> Any:
        log = self.history.log
        match message:
            case messages.Generate():
                return await self._generate(message, envelope)
            case messages.Fork():
                return await self._fork(message, envelope)
            case messages.Rewind(turns=turns, to=to, revision=revision):
                self.history.check_revision(revision)
                outcome = await self._forward(messages.Rewind(turns=turns, to=to), envelope)
                self.history.rewind(outcome.log)
            case messages.Redo():
                self.history.redo()
            case messages.Save(path=path, kv=kv):
                header = self.processor.header(self.name, log, self.options)
                image = await self._seat.export(log, self.options) if kv else None
                await off_loop(partial(snapshot.write, Path(path).expanduser(), header, image))
            case messages.Move(device=device):
                await self._seat.move(self._parent.placement.named(device), log, self.options)
            case messages.Close():
                if not self._parent.closed:  # Otherwise its worker is about to end.
                    await self._seat.vacate(log, self.options)
                self._parent.release(self)
            case _:
                outcome = await self._forward(message, envelope)
                if outcome.log != log:
                    rewinds = isinstance(message, messages.SetDynamicOptions)
                    (self.history.rewind if rewinds else self.history.advance)(outcome.log)
                self.options = outcome.options
                return outcome.result
        return None

    async def _forward(self, message: messages.Message, envelope: Envelope) -> Outcome:
        async def work() -> tuple[Transcript, messages.Message]:
            return self.history.log, message

        outcome = await self._seat.serve(work, self.options, envelope)
        if outcome is None:
            raise Closed("The message was cancelled, or its conversation closed, while no worker was up.")
        return outcome

    async def _generate(self, message: messages.Generate, envelope: Envelope) -> Reply:
        options = self.processor.merge(self.options, message.changes())
        relay = self._relay = Relay(self.processor, envelope, message, self.history.log, options)
        self.history.revision += 1
        # Ray's references can be awaited only on asyncio, so that is what this loop is.
        loop = asyncio.get_running_loop()
        timer = options.timeout and loop.call_later(options.timeout, resolve, envelope.halted, "timeout")
        try:
            outcome = await self._seat.serve(relay.remainder, self.options, envelope, relay.take)
            finished = time.monotonic()
            envelope.output.end()
            await wait(envelope.output.released)
            reply = relay.reply(outcome.result if outcome else None, finished)
            if reply.tokens:
                self.history.advance(relay.log())
            elif outcome and reply.finish_reason == "stop":
                self.history.advance(outcome.log)
            return reply
        finally:
            if timer:
                timer.cancel()
            self._relay = None
            self.history.revision += 1

    async def _fork(self, message: messages.Fork, envelope: Envelope) -> "Proxy":
        log = self.history.first(message.to, self.processor.tokenizer)
        twin = self._parent.enrol(message.name, History(log), self.options, None, None)
        try:
            outcome = await self._forward(messages.Fork(to=message.to, name=twin.name), envelope)
            twin._seat.beside(self._seat, outcome.result)
        except Exception:
            twin.mailbox.close()
            raise
        finally:
            twin.ready.set_result(None)
        return twin
