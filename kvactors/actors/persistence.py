"""The actors' side of a store: their commits, their KV, and which of them stay in memory."""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kvactors._base.threads import Promise, ThreadPool, wait
from kvactors._base.validation import checked_path
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.mailbox import Envelope, Unload
from kvactors.actors.prefixes import Prefixes
from kvactors.errors import Closed
from kvactors.kvcache.base import KvImage
from kvactors.replies import FinishReason
from kvactors.settings import Settings
from kvactors.store.database import Database
from kvactors.store.kv_cache import StoredKv
from kvactors.store.record import Origin, Record

if TYPE_CHECKING:
    from kvactors.actors.actor import Actor

EXPORT_PATIENCE = 30.0
"""Seconds to wait for a conversation's KV, in case its device is hung."""
MAX_IMAGES = 2
"""How many conversations' KV may be on the way to disk, and how many on the way back."""


class Persistence:
    """A runtime's store: the database, the folder of KV, and the list of idle conversations to unload."""

    def __init__(self, folder: str, settings: Settings, origin: Origin) -> None:
        self.kv = StoredKv(path := checked_path(folder).absolute(), settings.store_kv_budget)
        self.database = Database(path, origin)
        self._settings, self._pool = settings, ThreadPool("store-kv", MAX_IMAGES)
        self._saving, self._loading = asyncio.Semaphore(MAX_IMAGES), asyncio.Semaphore(MAX_IMAGES)
        self._idle_since: OrderedDict[Actor, float] = OrderedDict()
        self._kv_tokens: dict[str, tuple[int, ...]] = {}
        """For each conversation in memory that came from the store: the ids that its stored KV has."""
        self._lock = threading.Lock()
        self.prefixes = Prefixes(self, self.kv, self._pool)

    async def create(self, actors: Sequence["Actor"]) -> None:
        """Stores new conversations, all or none."""
        await wait(self.database.create([actor.committed for actor in actors if not actor.discarded]))
        for actor in actors:
            self.note(actor, idle=True)

    async def put(self, records: Sequence[Record]) -> None:
        """Commits all of `records`, or none.

        Stored KV goes before the ids that it has leave its log, as a later delete of a conversation that
        shared those ids could not find it after a kill.
        """
        for record in records:
            tokens = self._kv_tokens.get(record.name, ())
            if record.history.log.tokens[: len(tokens)] != tokens:
                await self._pool.run(partial(self.kv.delete, record.name))
                del self._kv_tokens[record.name]
        await wait(self.database.put(*records))

    async def delete(self, name: str) -> None:
        """Erases a conversation. Its KV goes first, so that a crash leaves none that belongs to nobody."""
        await self._pool.run(partial(self.kv.delete, name))
        await wait(self.database.delete(name))

    async def read_kv(self, name: str, layout: str | None = None) -> KvImage | None:
        return await self._pool.run(partial(self.kv.get, name, layout))

    async def load_kv(self, actor: "Actor") -> None:
        binding, tokens = actor.binding, actor.history.log.tokens
        self._kv_tokens[actor.name] = await self._pool.run(partial(self.kv.tokens, actor.name))
        async with self._loading:
            await binding.enter(tokens, await self.read_kv(actor.name, binding.worker.capabilities.layout))
        binding.align(tokens)  # After a crash the KV is older than the log.

    async def save_kv(self, actor: "Actor") -> None:
        self._kv_tokens.pop(actor.name, None)
        if actor.binding.usage().length:
            async with self._saving:
                if image := None if actor.discarded else await self.export(actor.binding):
                    await self._pool.run(partial(self.kv.put, actor.name, image))

    async def export(self, binding: DeviceBinding) -> KvImage | None:
        """Fetches a conversation's KV from its device, or gives up after EXPORT_PATIENCE."""
        given_up: Promise[FinishReason] = Promise()
        timer = asyncio.get_running_loop().call_later(EXPORT_PATIENCE, given_up.set, "timeout")
        image = await binding.export(given_up)
        timer.cancel()
        return image

    def note(self, actor: "Actor", *, idle: bool) -> None:
        """Records that `actor` has become idle or busy."""
        with self._lock:
            self._idle_since.pop(actor, None)
            if idle and not actor.unloaded and not actor.mailbox.closed:
                self._idle_since[actor] = time.monotonic()
        self.unload_idle()

    def unload_idle(self) -> None:
        """Unloads the conversations that have been idle too long, and the longest idle of too many."""
        idle, too_old = self._idle_since, time.monotonic() - self._settings.idle_timeout
        with self._lock:
            while idle and (len(idle) > self._settings.max_idle or next(iter(idle.values())) < too_old):
                with contextlib.suppress(Closed):
                    idle.popitem(last=False)[0].mailbox.post(Envelope(Unload(), watched=False), waits=True)

    def close(self) -> None:
        self._pool.close()
        self.kv.close()
        self.database.close()
