"""The replies that one request is waiting for, and their deltas in batches."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from kvactors._base.threads import until_done
from kvactors.api.conversation import Conversation
from kvactors.api.stream import DeltaCursor, Pending
from kvactors.errors import Closed
from kvactors.messages import Close, Generate, Sample
from kvactors.replies import Delta, Reply
from kvactors.server.service import Service

PAUSE_PER_REPLY, MAX_PAUSE = 0.002, 0.2
"""Seconds between a stream's writes. A write costs far more than a delta in it, and takes that time from the
model. So the busier the server, the more deltas share one."""


class Generation:
    """Replies are numbered in the order in which they were submitted, and `Delta.index` is that number."""

    def __init__(self, service: Service) -> None:
        self._service, self._begun = service, False
        self.chats: list[Conversation] = []
        self.pendings: list[Pending[Any]] = []

    @cached_property
    def cursor(self) -> DeltaCursor:
        return DeltaCursor(*self.pendings)

    async def start(
        self, messages: list[dict[str, Any]], options: dict[str, Any], message: Generate | Sample
    ) -> None:
        """Sends `message` to a new conversation, which closes with its replies and not with a slow client."""
        self.chats.append(chat := await self._service.rt.spawn(messages=messages, temporary=True, **options))
        self.pendings.append(chat.submit(message).then_close())

    async def next_deltas(self) -> list[Delta]:
        """All that have come since the last call, or none at the end. Raises once a reply has failed."""
        if self._begun:
            # Streams pause until the same moment, so the event loop wakes once for all of them.
            pause = min(MAX_PAUSE, PAUSE_PER_REPLY * self._service.admission.used)
            await until_done(self.cursor.ended, pause - time.monotonic() % pause)
        self._begun = True
        return await self.cursor.read()

    async def replies(self) -> list[Reply]:
        await until_done(self.cursor.ended)
        replies = self.cursor.replies()
        if any(reply.finish_reason == "cancelled" for reply in replies):
            raise Closed("The runtime was closed.")
        for reply in replies:
            self._service.metrics.note_reply(reply)
        return replies

    async def close(self) -> None:
        """Cancels what is unfinished, and waits until the temporary conversations are gone."""
        for chat in self.chats:
            chat.tell(Close())
        for chat in self.chats:
            await chat.close()


@asynccontextmanager
async def generating(service: Service) -> AsyncIterator[Generation]:
    generation = Generation(service)
    try:
        yield generation
    finally:
        await generation.close()
