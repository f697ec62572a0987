"""The block pool: which block has which page, and what is evicted when pages run out."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol
from weakref import WeakValueDictionary

import numpy as np

from kvactors.events import BlockChanged, KvUse, Tier
from kvactors.kvcache.base import Bytes, CacheKey
from kvactors.kvcache.offload import OffloadedBlock, OffloadStore
from kvactors.kvcache.prefix_tree import Block


class Pages(Protocol):
    """A device's KV memory."""

    capacity: int
    page_tokens: int
    page_bytes: int

    def prepare(self, page: int) -> None:
        """Called before a page's first use, in rising order."""

    def read(self, page: int, into: Bytes) -> None: ...

    def write(self, page: int, data: Bytes) -> None: ...

    def erase(self, data: Bytes, keep: int) -> None:
        """In a page that was read, zero the KV of all but the first `keep` tokens."""


class Pool:
    """Blocks that nobody holds are evicted first, then those of idle conversations are parked.

    Both go least recently used first. Block tables release their last block first, so the end of a log
    is evicted before its start. Pinned blocks, which running sequences use, stay.
    """

    def __init__(
        self, pages: Pages, offload: OffloadStore, report: Callable[[BlockChanged], None] | None
    ) -> None:
        self.pages, self.offload = pages, offload
        self.roots: WeakValueDictionary[CacheKey, Block] = WeakValueDictionary()
        """A prefix tree for each cache key. It lasts while a block or a block table refers to it."""
        self.can_offload = True
        self.pinned = 0
        """Pinned blocks, and pages taken for a step that is not yet committed."""
        self._report = report
        self._ids = itertools.count(1)
        self._free: list[int] = []
        self._touched = 0
        self._unheld: OrderedDict[Block, None] = OrderedDict()
        self._idle: OrderedDict[Block, None] = OrderedDict()
        if report:
            report(BlockChanged(change="created", capacity=pages.capacity))

    @property
    def room(self) -> int:
        return self.pages.capacity - self.pinned

    def root(self, key: CacheKey) -> Block:
        return self.roots.setdefault(key, Block(0, None, [], None))

    def use(self) -> KvUse:
        size, cached = self.pages.page_bytes, len(self._unheld)
        held = self._touched - len(self._free) - cached
        return KvUse(held * size, self.offload.host_bytes, self.offload.disk_bytes, cached * size)

    def take_page(self) -> int:
        """There must be `room`."""
        page = self._vacant_page()
        self.pinned += 1
        return page

    def return_page(self, page: int) -> None:
        self._free.append(page)
        self.pinned -= 1

    def add(self, parent: Block, tokens: list[int], page: int) -> Block:
        """A new block on a page that was taken, held and pinned once."""
        block = Block(next(self._ids), parent, tokens, page)
        block.ref_count = block.pins = 1
        self._announce(block, "stored")
        return block

    def grow(self, block: Block, tokens: list[int]) -> None:
        block.grow(tokens)
        self._announce(block, "stored")

    def hold(self, block: Block) -> None:
        block.ref_count += 1
        if block in self._unheld:
            del self._unheld[block]
            self._idle[block] = None

    def release(self, block: Block) -> None:
        block.ref_count -= 1
        if block.ref_count or block.lost:
            return
        self._idle.pop(block, None)
        if block.page is None or (not block.children and block.cover()):
            self.remove(block)
        else:
            self._unheld[block] = None

    def pin(self, block: Block) -> None:
        self.pinned += not block.pins
        block.pins += 1
        self._idle.pop(block, None)
        if block.offloaded is not None:
            self.offload.touch(block.offloaded)

    def unpin(self, block: Block) -> None:
        block.pins -= 1
        if not block.pins:
            self.pinned -= 1
            if block.page is not None:
                self._idle[block] = None

    def read(self, block: Block, into: Bytes) -> bool:
        """Copy a block out of whichever tier has it."""
        if block.page is not None:
            self.pages.read(block.page, into)
            return True
        data = self.offload.read(block.offloaded) if block.offloaded else None
        if data is not None:
            into[:] = data
        return data is not None

    def park(self, block: Block) -> None:
        assert block.page is not None
        if not self.can_offload:
            self.remove(block)
            return
        data = np.empty(self.pages.page_bytes, np.uint8)
        self.pages.read(block.page, data)
        del self._idle[block]
        self._free.append(block.page)
        block.offloaded = OffloadedBlock(data, partial(self._moved, block))
        block.page = None
        self._announce(block, "updated")
        self.offload.put(block.offloaded)

    def wake(self, block: Block) -> bool:
        """Bring a pinned block back, unless it is lost or every page is pinned."""
        if block.page is not None:
            return True
        offloaded = block.offloaded
        if offloaded is None or not (
            self._free or self._unheld or self._idle or self._touched < self.pages.capacity
        ):
            return False
        data = self.offload.read(offloaded)
        if data is None:
            self.remove(block)
            return False
        self.offload.discard(offloaded)  # First, so that the block it displaces can have its place.
        page = self._vacant_page()
        self.pages.write(page, data)
        block.page, block.offloaded = page, None
        self._announce(block, "updated")
        return True

    def remove(self, top: Block) -> None:
        """Forget a block and all that follows it. Slots that hold them find them lost."""
        top.detach()
        for block in top.subtree():
            if block.page is not None:
                self._free.append(block.page)
            if block.offloaded is not None:
                self.offload.discard(block.offloaded)
            self._unheld.pop(block, None)
            self._idle.pop(block, None)
            block.page, block.offloaded, block.children = None, None, []
            self._announce(block, "removed")

    def reset_prefix_cache(self) -> None:
        while self._unheld:
            self.remove(next(iter(self._unheld)))

    def _vacant_page(self) -> int:
        """Reuses a freed page before it touches a new one."""
        if not self._free and self._touched < self.pages.capacity:
            self.pages.prepare(self._touched)
            self._touched += 1
            return self._touched - 1
        while not self._free:
            if self._unheld:
                self.remove(next(iter(self._unheld)))
            else:
                self.park(next(iter(self._idle)))
        return self._free.pop()

    def _moved(self, block: Block, tier: Tier | None) -> None:
        if tier is None:
            self.remove(block)
        else:
            self._announce(block, "updated")

    def _announce(self, block: Block, change: Literal["stored", "updated", "removed"]) -> None:
        if self._report:
            parent = (block.parent and block.parent.id) or None
            tier = block.offloaded.tier if block.offloaded else "device"
            self._report(
                BlockChanged(change=change, block=block.id, parent=parent, tokens=block.tokens, tier=tier)
            )
