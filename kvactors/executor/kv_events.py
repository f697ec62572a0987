"""The paged engine's block changes, as TensorRT-LLM's KV cache events."""

import itertools
import threading
import time
from collections import OrderedDict
from typing import get_args

import msgspec
from msgspec.structs import replace

from kvactors._base.threads import News
from kvactors.errors import Closed
from kvactors.events import BlockChanged, Tier
from kvactors.executor.timeouts import Timeout, deadline_of

LEVELS: tuple[Tier, ...] = get_args(Tier)
"""The tiers, in the order of their cache levels: device, host, disk."""


class KVCacheCreatedData(msgspec.Struct, frozen=True, tag="created"):
    """The device's cache is empty: it has started, or restarted after a fault."""

    num_blocks_per_cache_level: list[int]


class KVCacheStoredBlockData(msgspec.Struct, frozen=True):
    block_hash: int
    """Names a block of one device, from one Created event to the next."""
    tokens: list[int]
    cache_level: int


class KVCacheStoredData(msgspec.Struct, frozen=True, tag="stored"):
    """A block is new, or has gained tokens."""

    parent_hash: int | None
    blocks: list[KVCacheStoredBlockData]


class KVCacheRemovedData(msgspec.Struct, frozen=True, tag="removed"):
    block_hashes: list[int]


class KVCacheEventDiff(msgspec.Struct, frozen=True):
    old_value: int
    new_value: int


class KVCacheUpdatedData(msgspec.Struct, frozen=True, tag="updated"):
    """A block has changed tier."""

    block_hash: int
    cache_level: KVCacheEventDiff


EventData = KVCacheCreatedData | KVCacheStoredData | KVCacheRemovedData | KVCacheUpdatedData


class KVCacheEvent(msgspec.Struct, frozen=True):
    event_id: int
    """Rises by one from 0, so a gap shows that the buffer dropped events."""
    data: EventData
    window_size: int
    device: str


class KVCacheEventManager:
    """The events that `Executor.get_kv_cache_event_manager` gives access to. Any thread may use it."""

    def __init__(self, size: int, window_size: int) -> None:
        self._size, self._window_size = size, window_size
        self._lock, self._news = threading.Lock(), News()
        self._unread: OrderedDict[int, KVCacheEvent] = OrderedDict()
        self._ids = itertools.count()
        self._blocks: dict[str, dict[int, tuple[int, int]]] = {}
        """Each block's level and the id of its latest event, by device and block."""
        self._started = self._closed = False

    def get_latest_events(
        self, timeout: Timeout = None, *, timeout_ms: float | None = None
    ) -> list[KVCacheEvent]:
        """Returns the events since the last call. With none, it waits for one, the timeout or shutdown."""
        if self._closed and not self._unread:
            raise Closed("The executor is shut down, and all its events have been read.")
        seconds = deadline_of(timeout, timeout_ms) - time.monotonic()
        self._news.block(lambda: self._unread or self._closed, seconds)
        with self._lock:
            events = list(self._unread.values())
            self._unread.clear()
        return events

    def start(self) -> None:
        """Starts recording blocks. Earlier ones are the warm-up's, which removes them all again."""
        self._started = True

    def close(self) -> None:
        self._closed = True
        self._news.announce()

    def record(self, change: BlockChanged) -> None:
        with self._lock:
            if change.change == "created":
                self._blocks[change.device] = {}
                self._add(change, KVCacheCreatedData([change.capacity]))
            elif self._started:
                self._record_block(change, self._blocks[change.device])

    def _record_block(self, change: BlockChanged, blocks: dict[int, tuple[int, int]]) -> None:
        block, level = change.block, LEVELS.index(change.tier)
        old_level, latest = blocks.pop(block, (level, -1))
        if change.change == "removed":
            self._add(change, KVCacheRemovedData([block]))
        elif change.change == "updated":
            update = KVCacheUpdatedData(block, KVCacheEventDiff(old_level, level))
            blocks[block] = level, self._add(change, update)
        else:
            stored = KVCacheStoredData(
                change.parent, [KVCacheStoredBlockData(block, [*change.tokens], level)]
            )
            unread = self._unread.get(latest)
            if unread is not None and isinstance(unread.data, KVCacheStoredData):
                # A block grows with every token, and an event for each would flood the buffer.
                self._unread[latest] = replace(unread, data=stored)
            else:
                latest = self._add(change, stored)
            blocks[block] = level, latest

    def _add(self, change: BlockChanged, data: EventData) -> int:
        event_id = next(self._ids)
        self._unread[event_id] = KVCacheEvent(event_id, data, self._window_size, change.device)
        if len(self._unread) > self._size:
            self._unread.popitem(last=False)
        self._news.announce()
        return event_id
