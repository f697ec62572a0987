"""The replies that one request is waiting for, and their deltas in batches."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from kvactors._base.threads import Promise, until_done, wait_shielded
from kvactors.actors.mailbox import Envelope
from kvactors.api.conversation import Conversation
from kvactors.errors import Closed
from kvactors.messages import Generate, Sample
from kvactors.replies import Delta, Reply
from kvactors.server.service import Service

PAUSE_PER_REPLY, MAX_PAUSE = 0.002, 0.2
"""Seconds between a stream's writes. A write costs far more than a delta in it, and takes that time from the
model. So the busier the server, the more deltas share one."""


class Generation:
    """Replies are numbered in the order in which they were submitted, and `Delta.index` is that number."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._chats: list[Conversation] = []
        self._envelopes: list[Envelope] = []
        self._taken: list[int] = []
        self._news: Promise[None] = Promise()
        self._ended: Promise[None] = Promise()
        self._sealed = False

    async def start(
        self, messages: list[dict[str, Any]], options: dict[str, Any], message: Generate | Sample
    ) -> None:
        """In a conversation that stays out of the store. Its KV does not wait for a slow client."""
        self._chats.append(chat := await self._service.rt._temporary(messages, None, options))
        self.submit(chat, message)
        self._envelopes[-1].outcome.listen(chat._actor.mailbox.close)

    def submit(self, chat: Conversation, message: Generate | Sample) -> None:
        """In a conversation that the caller closes. A `Sample` must be the only message."""
        envelope = chat.submit(message)._envelope
        self._envelopes.append(envelope)
        self._taken.append(0)
        envelope.output.on_put = self._wake
        envelope.outcome.listen(self._check_ended)

    async def next_deltas(self) -> list[Delta]:
        """All that have come since the last call, or none at the end. Raises once a reply has failed."""
        self._seal()
        if any(self._taken):
            # Streams pause until the same moment, so the event loop wakes once for all of them.
            pause = min(MAX_PAUSE, PAUSE_PER_REPLY * self._service.admission.used)
            await until_done(self._ended, pause - time.monotonic() % pause)
        while True:
            self._news = Promise()  # Before looking, so that nothing comes unnoticed in between.
            if ended := self._ended.done():
                self._results()
            if (deltas := self._take()) or ended:
                return deltas
            await until_done(self._news)

    async def ended(self) -> None:
        self._seal()
        await until_done(self._ended)

    async def replies(self) -> list[Reply]:
        await self.ended()
        replies = self._results()
        for reply in replies:
            self._service.metrics.note_reply(reply)
        return replies

    async def close(self) -> None:
        """Cancels what is unfinished, and waits until the temporary conversations are gone."""
        for closing in [chat._actor.mailbox.close() for chat in self._chats]:
            await wait_shielded(closing.outcome)

    def _take(self) -> list[Delta]:
        deltas = []
        for number, envelope in enumerate(self._envelopes):
            fresh = envelope.output.deltas[self._taken[number] :]
            self._taken[number] += len(fresh)
            deltas += [replace(delta, index=number) for delta in fresh] if number else fresh
        return deltas

    def _results(self) -> list[Reply]:
        results = [each.outcome.result() for each in self._envelopes if each.outcome.done()]
        replies = [reply for each in results for reply in ([each] if isinstance(each, Reply) else each)]
        if any(reply.finish_reason == "cancelled" for reply in replies):
            raise Closed("The runtime was closed.")
        return replies

    def _seal(self) -> None:
        """Until the first wait, more may be submitted."""
        if not self._sealed:
            self._sealed = True
            self._check_ended()

    def _check_ended(self) -> None:
        outcomes = [envelope.outcome for envelope in self._envelopes if envelope.outcome.done()]
        if self._sealed and (len(outcomes) == len(self._envelopes) or any(map(Promise.error, outcomes))):
            self._ended.set(None)
            self._wake()

    def _wake(self) -> None:
        self._news.set(None)


@asynccontextmanager
async def generating(service: Service) -> AsyncIterator[Generation]:
    generation = Generation(service)
    try:
        yield generation
    finally:
        await generation.close()
