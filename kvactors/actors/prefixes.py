"""Keeping the KV of temporary conversations in the store, so that their prefixes survive a restart."""

import math
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

import anyio

from kvactors._base.threads import ThreadPool
from kvactors.kvcache.base import Tokens
from kvactors.store.kv_cache import StoredKv
from kvactors.store.prefix_index import MIN_TOKENS, Prefix

if TYPE_CHECKING:
    from kvactors.actors.actor import Actor
    from kvactors.actors.persistence import Persistence

MAX_WAITING = 256
"""How many of the latest conversations wait to have their KV written."""
QUIET_SECONDS = 1.0
"""KV is written once no request has come for this long, so that the copying delays nobody."""
CLOSING_SECONDS = 10.0
"""How long a closing runtime goes on writing prefixes."""
_QUEUE = ""
"""No conversation has this name. Closing waits for the work that `ctx.names` has under it."""


class Prefixes:
    """Reads a stored prefix for each new request, and writes finished ones when the runtime is quiet."""

    def __init__(self, persistence: "Persistence", kv: StoredKv, pool: ThreadPool) -> None:
        self._persistence, self._kv, self._pool = persistence, kv, pool
        self._waiting: deque[Actor] = deque(maxlen=MAX_WAITING)
        self._last_request, self._writing = 0.0, False

    async def keep(self, actor: "Actor", tokens: Tokens) -> None:
        """Gives an idle `actor` the stored KV that suits `tokens`, and stores its own after it has closed."""
        self._waiting.append(actor)
        self._last_request = time.monotonic()
        if not self._writing:
            self._writing = True
            actor.ctx.names.run(_QUEUE, self._write_waiting)
        if not self._kv.prefixes_known:
            await self._pool.run(self._kv.count)
        if found := self._kv.prefixes.warm_up(_prefix(actor, tokens)):
            await actor.binding.enter(tokens, await self._persistence.read_kv(found.name))

    async def _write_waiting(self) -> None:
        """Writes the latest request's KV first, as that often includes its chat's earlier requests."""
        deadline = math.inf
        try:
            while self._waiting and time.monotonic() < deadline:
                actor = self._waiting[-1]
                quiet = (
                    time.monotonic() - self._last_request > QUIET_SECONDS and not actor.binding.worker.backlog
                )
                if actor.ctx.registry.closed:
                    deadline = min(deadline, time.monotonic() + CLOSING_SECONDS)
                elif not (quiet and actor.mailbox.closed):
                    await anyio.sleep(0.05)
                    continue
                await self._write(self._waiting.pop())
        finally:
            self._writing = False

    async def _write(self, actor: "Actor") -> None:
        """The conversation is gone, so a stand-in takes its tokens' KV from the device's prefix cache."""
        tokens, stand_in = actor.history.log.tokens, actor.binding.beside()
        if len(tokens) - self._kv.prefixes.nearest(_prefix(actor, tokens))[0] >= MIN_TOKENS:
            try:
                await stand_in.enter(tokens, None)
                image = await self._persistence.export(stand_in)
            finally:
                await stand_in.leave()
            if image is not None and image.length >= MIN_TOKENS:
                await self._pool.run(partial(self._kv.put_prefix, image))


def _prefix(actor: "Actor", tokens: Tokens) -> Prefix:
    return Prefix.of(actor.binding.worker.capabilities.layout, actor.binding.key, tokens)
