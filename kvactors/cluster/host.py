"""The Ray actor: a runtime that serves requests. All that it holds is a cache of what its caller knows."""

import dataclasses
import itertools
import os
import socket
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any, NoReturn

from msgspec.structs import replace

from kvactors import messages
from kvactors._threads import wait
from kvactors.actors.actor import Actor
from kvactors.actors.mailbox import Envelope
from kvactors.actors.supervisor import Supervisor
from kvactors.cluster.wire import Greeting, Outcome, Progress, Pulse, Request, unpack
from kvactors.errors import Closed, KvActorsError, ModelError
from kvactors.events import Event
from kvactors.replies import Delta
from kvactors.settings import Settings

MAX_UNSENT_EVENTS = 65_536
MAX_EARLY_CANCELS = 4096


class Host:
    """Its caller sends one request at a time for each conversation."""

    def __init__(self, model: str, settings: Settings) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_UNSENT_EVENTS)
        self._pulses = itertools.count()
        self._envelopes: dict[int, tuple[Actor, Envelope]] = {}
        self._cancelled: deque[int] = deque(maxlen=MAX_EARLY_CANCELS)
        self._epoch = 0
        self._forgotten: list[Envelope] = []
        self._failure: KvActorsError | None = None
        try:
            self._supervisor = Supervisor(model, replace(settings, on_event=self._events.append))
        except KvActorsError as error:
            self._failure = error  # Raised here, it would reach the caller as the text of a traceback.

    async def greet(self) -> Greeting | KvActorsError:
        if self._failure is not None:
            return self._failure
        processor = self._supervisor.processor
        model, encoder = processor.model, processor.model.encoder
        model = dataclasses.replace(
            model,
            read_graph=_no_graph,
            encoder=encoder and dataclasses.replace(encoder, read_graph=_no_graph),
            tokenizer=None if model.tokenizer is None else processor.tokenizer,
            folder=None,
        )
        return Greeting(model, socket.gethostname(), os.getpid(), self._pulse())

    async def pulse(self, epoch: int) -> Pulse:
        await self._enter(epoch)
        return self._pulse()

    async def cancel(self, ticket: int) -> None:
        if ticket in self._envelopes:
            actor, envelope = self._envelopes[ticket]
            actor.mailbox.cancel(envelope)
        else:
            self._cancelled.append(ticket)  # It may have overtaken its request.

    async def serve(self, request: Request) -> AsyncIterator[Progress | Outcome]:
        actor = result = error = None
        rest = Progress([], None)
        try:
            actor = await self._actor(request)
            envelope = self._envelope(actor, request)
            if isinstance(envelope.message, messages.Generate):
                async for progress, last in self._progress(actor, envelope.message, envelope):
                    if last:
                        rest = progress
                    else:
                        yield progress
            result = await self._result(actor, envelope)
        except Exception as raised:
            error = raised
        finally:
            self._envelopes.pop(request.ticket, None)
        if actor is None:
            yield Outcome(result, error, rest, request.log, request.options, None, self._pulse())
        else:
            yield Outcome(result, error, rest, actor.log, actor.options, actor.stats(), self._pulse())

    async def _enter(self, epoch: int) -> None:
        if epoch > self._epoch:
            self._epoch = epoch
            self._forgotten = [actor.mailbox.close() for actor in self._supervisor.living()]
        for closing in self._forgotten:
            await wait(closing.outcome)
        self._forgotten = []

    async def _actor(self, request: Request) -> Actor:
        """The conversation as the caller has it."""
        await self._enter(request.epoch)
        if request.epoch < self._epoch:
            raise Closed("The conversation has gone to another worker.")
        actor = self._supervisor.actors.get(request.name)
        if actor is None:
            # Ray's arrays are read-only views of its object store.
            image = request.image and request.image._replace(data=request.image.data.copy())
            return await self._supervisor.admit(
                request.name, request.log, request.options, request.device, image
            )
        actor.options = request.options
        if actor.log != request.log:
            actor.history.rewind(request.log)
            actor.binding.align(request.log.tokens)
        return actor

    def _envelope(self, actor: Actor, request: Request) -> Envelope:
        message = unpack(request.message)
        if isinstance(message, messages.Close):
            return actor.mailbox.close()
        envelope = Envelope(message, streamed=isinstance(message, messages.Generate))
        if not isinstance(message, messages.Save):
            actor.mailbox.post(envelope, waits=True)
            self._envelopes[request.ticket] = actor, envelope
            if request.ticket in self._cancelled:
                actor.mailbox.cancel(envelope)
        return envelope

    async def _result(self, actor: Actor, envelope: Envelope) -> Any:
        if isinstance(envelope.message, messages.Save):
            return await actor.binding.export()  # The path is on the caller's machine.
        result = await wait(envelope.outcome)
        return result.stats() if isinstance(result, Actor) else result

    async def _progress(
        self, actor: Actor, message: messages.Generate, envelope: Envelope
    ) -> AsyncIterator[tuple[Progress, bool]]:
        """Deltas as they come, and whether they are the last.

        One that may end the reply waits for the outcome, so that a caller who loses this worker is never
        left with a whole reply and no word that it was.
        """
        options = actor.options.merge(message.changes())
        endings = actor.processor.eos_tokens | {token for stop in options.stop_tokens for token in stop}
        deltas: list[Delta] = []
        prompt, room = None, None
        while (item := envelope.output.take()) is not None:
            if isinstance(item, Future):
                if deltas and room and deltas[-1].tokens[-1] not in endings:
                    yield Progress(deltas, prompt), False
                    deltas, prompt = [], None
                await wait(item)
                continue
            if room is None:
                prompt = actor.prompt
                assert prompt is not None
                room = min(options.max_tokens, self._supervisor.context - len(prompt.tokens))
            deltas.append(item)
            room -= len(item.tokens)
        yield Progress(deltas, prompt), True

    def _pulse(self) -> Pulse:
        events = [self._events.popleft() for _ in range(len(self._events))]
        return Pulse(next(self._pulses), self._supervisor.device_stats(), events)


def _no_graph() -> NoReturn:
    raise ModelError("A cluster's graph is on its workers.")
