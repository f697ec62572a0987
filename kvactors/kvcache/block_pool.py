"""The block pool: which block has which page, and what is evicted when pages run out."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol
from weakref import WeakValueDictionary

import numpy as np

from kvactors.events import BlockChanged, KvUse, Tier
from kvactors.kvcache.base import Bytes, CacheKey, copy_bytes
from kvactors.kvcache.offload import OffloadedBlock, OffloadStore
from kvactors.kvcache.prefix_tree import Attachment, Block, Entry, Place


class Pages(Protocol):
    """A device's KV memory."""

    capacity: int
    page_tokens: int
    page_bytes: int
    state_bytes: int
    """The size of one conversation's recurrent state, or 0 if the model has none."""
    window_bytes: int
    """The size of one page of the sliding-window layers, or 0 if `page_bytes` covers every layer."""
    window: int
    """The longest sliding window, in tokens."""

    def prepare(self, page: int) -> None:
        """Takes a page's memory, before its first use and again after `release`."""

    def release(self, page: int) -> None:
        """Gives the memory of an unused page back to the system."""

    def allocate(self, size: int) -> Bytes:
        """Returns zeroed, aligned memory for a state or a window page."""

    def read(self, page: int, into: Bytes) -> None: ...

    def write(self, page: int, data: Bytes) -> None: ...

    def erase(self, data: Bytes, keep: int) -> None:
        """In a page that was read, zeroes the KV of all but the first `keep` tokens."""

    def erase_window(self, data: Bytes, keep: int) -> None:
        """As `erase`, for a page of the sliding-window layers."""


class Pool:
    """Gives device memory to the prefix trees' entries, and takes it back when the budget is full.

    An entry is *pinned* while a running sequence uses it, and then stays. Otherwise it is *idle* if some
    block table holds it, or else *unheld*. Unheld entries are evicted first, and then idle ones are parked,
    both least recently used first. Tables release their last block first, so a log's end goes before its
    start.

    An attachment has memory of its own, for which it borrows as many pages as it weighs.
    """

    def __init__(self, pages: Pages, offload: OffloadStore) -> None:
        self.pages, self.offload = pages, offload
        self.roots: WeakValueDictionary[CacheKey, Block] = WeakValueDictionary()
        """A prefix tree for each cache key. It lasts while an entry or a block table refers to it."""
        self.can_offload = True
        self.pinned = 0
        """The weight of pinned entries, plus the pages taken for a step that is not yet committed."""
        self.report: Callable[[BlockChanged], None] | None = None
        self._ids = itertools.count(1)
        self._free: list[int] = []
        self._released: list[int] = []
        """Unused pages whose memory went back to the system, so that attachments could have it."""
        self._touched = self._lent = self._cached = 0
        """Pages ever used; pages that attachments have borrowed; the weight of what nobody holds."""
        self._buffers: defaultdict[int, list[Bytes]] = defaultdict(list)
        """By size, the memory of removed attachments. Reusing it spares the page faults of new memory."""
        self._unheld: OrderedDict[Entry, None] = OrderedDict()
        self._idle: OrderedDict[Entry, None] = OrderedDict()

    @property
    def room(self) -> int:
        """How many more pages can be pinned."""
        return self.pages.capacity - self.pinned

    def root(self, key: CacheKey) -> Block:
        return self.roots.get(key) or self.roots.setdefault(key, Block(0, None, [], None))

    def weigh(self, size: int) -> int:
        """How many pages `size` bytes count as."""
        return -(-size // self.pages.page_bytes)

    def use(self) -> KvUse:
        size, cached = self.pages.page_bytes, self._cached
        held = self.pages.capacity - self._vacant() - cached
        return KvUse(held * size, self.offload.host_bytes, self.offload.disk_bytes, cached * size)

    def take_page(self) -> int:
        """Pins a page for a coming block. There must be `room`."""
        page = self._vacant_page()
        self.pinned += 1
        return page

    def return_page(self, page: int) -> None:
        self._free.append(page)
        self.pinned -= 1

    def add(self, parent: Block, tokens: list[int], page: int) -> Block:
        """Returns a new block on a page from `take_page`, held and pinned once."""
        block = Block(next(self._ids), parent, tokens, page)
        block.ref_count = block.pins = 1
        self._announce(block, "stored")
        return block

    def new_attachment(self, size: int) -> Attachment:
        """Returns an attachment with no place yet, held and pinned once. There must be `room`."""
        attachment = Attachment(self._vacant_buffer(size), self.weigh(size))
        attachment.ref_count = attachment.pins = 1
        self.pinned += attachment.weight
        return attachment

    def attach(self, attachment: Attachment, place: Place) -> None:
        """Hangs `attachment` at `place`, unless an equal one is there and on the device."""
        if (equal := place.find()) and equal.on_device:
            equal.lasting |= attachment.lasting
            return
        if equal:
            self.remove(equal)
        attachment.move(place)

    def grow(self, block: Block, tokens: list[int]) -> None:
        block.grow(tokens)
        self._announce(block, "stored")

    def hold(self, entry: Entry) -> None:
        entry.ref_count += 1
        if self._leave_unheld(entry):
            self._idle[entry] = None

    def release(self, entry: Entry, *, evict_first: bool = False) -> None:
        entry.ref_count -= 1
        if entry.ref_count or entry.lost:
            return
        self._idle.pop(entry, None)
        if not entry.on_device or entry.redundant:
            self.remove(entry)
        else:
            self._unheld[entry] = None
            self._unheld.move_to_end(entry, last=not evict_first)
            self._cached += entry.weight

    def pin(self, entry: Entry) -> None:
        if not entry.pins:
            self.pinned += entry.weight
        entry.pins += 1
        self._idle.pop(entry, None)
        if entry.offloaded is not None:
            self.offload.touch(entry.offloaded)

    def unpin(self, entry: Entry) -> None:
        entry.pins -= 1
        if not entry.pins:
            self.pinned -= entry.weight
            if entry.on_device:
                self._idle[entry] = None

    def read(self, entry: Entry, into: Bytes) -> bool:
        """Copies an entry out of whichever tier has it. Returns False if it is lost."""
        if isinstance(entry, Block) and entry.page is not None:
            self.pages.read(entry.page, into)
            return True
        data = entry.data if isinstance(entry, Attachment) else None
        if entry.offloaded:
            data = self.offload.read(entry.offloaded)
        if data is not None:
            copy_bytes(into, data)
        return data is not None

    def write(self, entry: Entry, data: Bytes) -> None:
        """Fills an entry that is on the device."""
        if isinstance(entry, Block) and entry.page is not None:
            self.pages.write(entry.page, data)
        elif isinstance(entry, Attachment) and entry.data is not None:
            copy_bytes(entry.data, data)

    def park(self, entry: Entry) -> None:
        """Moves an idle entry off the device."""
        if not self.can_offload:
            self.remove(entry)
            return
        data = np.empty(entry.size if isinstance(entry, Attachment) else self.pages.page_bytes, np.uint8)
        self.read(entry, data)
        self._vacate(entry)
        entry.offloaded = OffloadedBlock(data, partial(self._moved, entry))
        self._announce(entry, "updated")
        self.offload.put(entry.offloaded)

    def wake(self, entry: Entry) -> bool:
        """Brings a pinned entry back to the device, unless it is lost or every page is pinned."""
        if entry.on_device:
            return True
        if (offloaded := entry.offloaded) is None:
            return False
        if (data := self.offload.read(offloaded)) is None:
            self.remove(entry)
            return False
        spare = self._vacant() + self._cached
        idle = itertools.accumulate((each.weight for each in self._idle), initial=spare)
        if not any(total >= entry.weight for total in idle):
            return False
        self.offload.discard(offloaded)  # First, so that what it displaces can have its place.
        if isinstance(entry, Block):
            entry.page = self._vacant_page()
        elif isinstance(entry, Attachment):
            entry.use(self._vacant_buffer(entry.size))
        self.write(entry, data)
        entry.offloaded = None
        self._announce(entry, "updated")
        return True

    def remove(self, top: Entry) -> None:
        """Forgets an entry and all that depends on it. Slots that hold them find them lost."""
        top.detach()
        for entry in list(top.dependents()):
            if entry.offloaded is not None:
                self.offload.discard(entry.offloaded)
            self._vacate(entry)
            entry.forget()
            self._announce(entry, "removed")

    def reset_prefix_cache(self) -> None:
        while self._unheld:
            self.remove(next(iter(self._unheld)))
        while self._drop_buffer():
            pass

    def _vacant(self) -> int:
        """How many pages can be had without evicting or parking anything."""
        return self.pages.capacity - self._touched + len(self._free) + len(self._released) - self._lent

    def _make_room(self, weight: int) -> None:
        while self._vacant() < weight:
            if self._drop_buffer():
                continue
            if self._unheld:
                self.remove(next(iter(self._unheld)))
            else:
                self.park(next(iter(self._idle)))

    def _vacant_page(self) -> int:
        """Reuses a freed page before it touches a new one."""
        self._make_room(1)
        if self._free:
            return self._free.pop()
        page = self._released.pop() if self._released else self._touched
        self.pages.prepare(page)
        self._touched = max(self._touched, page + 1)
        return page

    def _vacant_buffer(self, size: int) -> Bytes:
        """Returns memory for an attachment: an old buffer, or a new one for which free pages give way."""
        weight = self.weigh(size)
        while self._unheld and not self._buffers[size] and self._vacant() < weight:
            self.remove(next(iter(self._unheld)))
        if self._buffers[size]:
            self._cached -= weight
            return self._buffers[size].pop()
        self._make_room(weight)
        self._lent += weight
        while self._touched - len(self._released) + self._lent > self.pages.capacity:
            self._released.append(self._free.pop())
            self.pages.release(self._released[-1])
        return self.pages.allocate(size)

    def _drop_buffer(self) -> bool:
        for size, buffers in self._buffers.items():
            if buffers:
                buffers.pop()
                self._lent -= self.weigh(size)
                self._cached -= self.weigh(size)
                return True
        return False

    def _vacate(self, entry: Entry) -> None:
        """Frees the device memory of `entry`, if it has any."""
        self._leave_unheld(entry)
        self._idle.pop(entry, None)
        if isinstance(entry, Block) and entry.page is not None:
            self._free.append(entry.page)
            entry.page = None
        elif isinstance(entry, Attachment) and entry.data is not None:
            self._buffers[entry.size].append(entry.data)
            self._cached += entry.weight
            entry.data = None

    def _leave_unheld(self, entry: Entry) -> bool:
        if found := entry in self._unheld:
            del self._unheld[entry]
            self._cached -= entry.weight
        return found

    def _moved(self, entry: Entry, tier: Tier | None) -> None:
        if tier is None:
            self.remove(entry)
        else:
            self._announce(entry, "updated")

    def _announce(self, block: Entry, change: Literal["stored", "updated", "removed"]) -> None:
        if self.report and isinstance(block, Block):
            parent = (block.parent and block.parent.id) or None
            tier = block.offloaded.tier if block.offloaded else "device"
            self.report(
                BlockChanged(change=change, block=block.id, parent=parent, tokens=block.tokens, tier=tier)
            )
