"""The paged KV cache: a conversation is a block table, whose blocks it may share with others."""

from collections.abc import Callable

import numpy as np

from kvactors._base.sequences import common_prefix
from kvactors.events import BlockChanged, KvUse
from kvactors.kvcache.base import (
    NO_KEY,
    CacheKey,
    CacheUsage,
    Capabilities,
    Copying,
    KvCache,
    KvImage,
    PageTable,
    Row,
    SequenceCache,
    Tokens,
)
from kvactors.kvcache.block_pool import Pages, Pool
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.prefix_tree import Block


class BlockTable(SequenceCache):
    """Every block but the last is full. The last may have more tokens than this table uses."""

    __slots__ = ("active", "blocks", "parked", "root", "spare")

    def __init__(self, key: CacheKey, root: Block) -> None:
        super().__init__(key)
        self.root = root
        self.blocks: list[Block] = []
        self.spare: list[int] = []
        """Pages reserved for the coming step."""
        self.active = self.parked = False


class PagedCache(KvCache[BlockTable]):
    def __init__(
        self,
        pages: Pages,
        capabilities: Capabilities,
        offload: OffloadStore,
        report: Callable[[BlockChanged], None] | None = None,
    ) -> None:
        super().__init__(capabilities, can_trim=True, can_copy=True)
        self.pool = Pool(pages, offload, report)
        self._size = pages.page_tokens
        self._writers: dict[Block, BlockTable] = {}
        """Who appends to each shared block in the coming step."""
        self._scratch = np.empty(pages.page_bytes, np.uint8)

    def distrust(self, *, trims: bool, copies: bool) -> None:
        """Trimming and sharing both rest on copy-on-write here, so either doubt ends both."""
        if trims or copies:
            super().distrust(trims=True, copies=True)
            self.pool.can_offload = False

    def open(self, key: CacheKey = NO_KEY) -> BlockTable:
        return BlockTable(key, self.pool.root(key))

    def close(self, slot: BlockTable) -> None:
        self.deactivate(slot)
        self.align(slot, [])

    def align(self, slot: BlockTable, tokens: Tokens) -> None:
        self._unpark(slot)
        tokens, size = list(tokens), self._size
        own = 0
        for block in slot.blocks:
            shared = 0 if block.lost else common_prefix(block.tokens, tokens[own : own + size])
            own += shared
            if shared < size:
                break
        if not self.can_trim:
            self._keep(slot, self.restorable(slot.length, own))
            return
        whole = own // size
        path, length = self._match(slot.blocks[whole - 1] if whole else slot.root, tokens, whole * size)
        if length <= own:
            self._keep(slot, own)
            return
        for block in path:  # Hold these first, or letting go of the others might remove them.
            self._take(slot, block)
        self._keep(slot, whole * size)
        slot.blocks, slot.length = slot.blocks + path, length
        if slot.active:
            self._wake(slot)

    def activate(self, slot: BlockTable, length: int, promised: int) -> bool:
        if self._pages(length + promised) - sum(block.pins > 0 for block in slot.blocks) > self.pool.room:
            return False
        self._unpark(slot)
        slot.active = True
        for block in reversed(slot.blocks):
            self.pool.pin(block)
        self._wake(slot)
        return True

    def deactivate(self, slot: BlockTable) -> None:
        if slot.active:
            self._end_step(slot)
            slot.active = False
            for block in reversed(slot.blocks):
                self.pool.unpin(block)

    def reserve(self, slot: BlockTable, count: int) -> bool:
        needed = self._pages(slot.length + count) - len(slot.blocks)
        used = slot.length % self._size
        tip = slot.blocks[-1] if used else None
        # A table may append in place, even to a shared block, if it is at the block's end and alone there.
        copy = tip is not None and (len(tip.tokens) > used or tip in self._writers)
        if needed + (copy and tip is not None and tip.pins > 1) > self.pool.room:
            return False
        if copy:
            self._copy_tip(slot, used)
        if used:
            self._writers[slot.blocks[-1]] = slot
        slot.spare = [self.pool.take_page() for _ in range(needed)]
        return True

    def locate(self, row: Row) -> PageTable:
        return PageTable([block.page for block in row.slot.blocks] + row.slot.spare)

    def commit(self, slot: BlockTable, tokens: list[int]) -> None:
        self._release_tip(slot)
        while tokens:
            used = slot.length % self._size
            part, tokens = tokens[: self._size - used], tokens[self._size - used :]
            if used:
                self.pool.grow(slot.blocks[-1], part)
            else:
                slot.blocks.append(self.pool.add(self._last(slot), part, slot.spare.pop(0)))
            slot.length += len(part)
            tip = slot.blocks[-1]
            if self.can_trim and len(tip.tokens) == self._size and (twin := tip.cover()):
                # Two sequences computed the same block. Keep one, so that a prefix has one path.
                self._take(slot, twin)
                slot.blocks[-1] = twin
                self._drop(slot, tip)
        self._end_step(slot)

    def cost(self, length: int) -> int:
        return self._pages(length) * self.pool.pages.page_bytes

    def park(self, slot: BlockTable) -> None:
        """Blocks that an unparked conversation shares stay on the device."""
        self._unpark(slot)
        slot.parked = True
        for block in reversed(slot.blocks):
            block.parkers += 1
            if block.page is not None and block.parkers == block.ref_count:
                self.pool.park(block)

    def export_kv(self, slot: BlockTable) -> Copying[KvImage | None]:
        # Blocks only grow, so these need not be held: each keeps its first tokens until it is lost.
        blocks, length = slot.blocks[:] if self.can_copy else [], slot.length
        pages = np.empty((len(blocks), self._scratch.size), np.uint8)
        tokens: list[int] = []
        yield 0
        for block, page in zip(blocks, pages, strict=True):
            if not self.pool.read(block, page):
                break
            tokens += block.tokens[: length - len(tokens)]
            yield page.size
        pages = pages[: self._pages(len(tokens))]
        if used := len(tokens) % self._size:  # The rest may be another conversation's, even a deleted one's.
            self.pool.pages.erase(pages[-1], used)
        data = pages.reshape(-1)
        return (
            KvImage(self.capabilities.layout, tokens, data, slot.key, self._scratch.size) if tokens else None
        )

    def import_kv(self, slot: BlockTable, image: KvImage) -> None:
        tokens = image.tokens
        self.align(slot, tokens)
        if slot.length == len(tokens) or image.data.size != self.cost(image.length) or not self.can_copy:
            return
        self._keep(slot, slot.length - slot.length % self._size)
        if self.activate(slot, slot.length, 0):
            data = image.data.reshape(-1, self._scratch.size)
            while slot.length < len(tokens) and self.reserve(slot, 1):
                self.pool.pages.write(slot.spare[0], data[len(slot.blocks)])
                self.commit(slot, tokens[slot.length : slot.length + self._size])
            self.deactivate(slot)

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()

    def usage(self, slot: BlockTable) -> CacheUsage:
        total = slot.length
        length = shared = parked = 0
        use = {"device": 0, "host": 0, "disk": 0}
        for block in slot.blocks[:]:
            offloaded, count = block.offloaded, max(0, min(self._size, total - length))
            if block.lost or (offloaded and offloaded.lost):
                break
            length += count
            shared += count * (block.ref_count > 1)
            parked += count * (offloaded is not None)
            use[offloaded.tier if offloaded else "device"] += self._scratch.size
        return CacheUsage(length, shared, parked, KvUse(**use))

    def match_prefix(self, tokens: Tokens, key: CacheKey = NO_KEY) -> int:
        root = self.pool.roots.get(key)
        return self._match(root, list(tokens), 0)[1] if root and self.can_trim else 0

    def total_use(self) -> KvUse:
        return self.pool.use()

    def shutdown(self) -> None:
        self.pool.offload.close()

    def _pages(self, length: int) -> int:
        return -(-length // self._size)

    def _last(self, slot: BlockTable) -> Block:
        return slot.blocks[-1] if slot.blocks else slot.root

    def _match(self, parent: Block, tokens: list[int], length: int) -> tuple[list[Block], int]:
        """The blocks under `parent` that continue `tokens[:length]`, and the length they reach."""
        path = []
        while length % self._size == 0:
            child, shared = parent.best_child(tokens[length : length + self._size])
            if child is None:
                break
            path.append(parent := child)
            length += shared
        return path, length

    def _take(self, slot: BlockTable, block: Block) -> None:
        self.pool.hold(block)
        if slot.active:
            self.pool.pin(block)

    def _drop(self, slot: BlockTable, block: Block) -> None:
        if slot.active:
            self.pool.unpin(block)
        self.pool.release(block)

    def _keep(self, slot: BlockTable, length: int) -> None:
        slot.length = length
        while len(slot.blocks) > self._pages(length):
            self._drop(slot, slot.blocks.pop())

    def _wake(self, slot: BlockTable) -> None:
        for index, block in enumerate(slot.blocks):
            if not self.pool.wake(block):
                self._keep(slot, index * self._size)
                return

    def _unpark(self, slot: BlockTable) -> None:
        if slot.parked:
            slot.parked = False
            for block in slot.blocks:
                block.parkers -= 1

    def _copy_tip(self, slot: BlockTable, used: int) -> None:
        """Copy-on-write. It goes through a buffer, so that in a full pool it can take the original's page."""
        tip = slot.blocks[-1]
        assert tip.parent is not None
        self.pool.read(tip, self._scratch)
        self._drop(slot, tip)
        page = self.pool.take_page()
        self.pool.pages.write(page, self._scratch)
        slot.blocks[-1] = self.pool.add(tip.parent, tip.tokens[:used], page)

    def _release_tip(self, slot: BlockTable) -> None:
        if self._writers.get(self._last(slot)) is slot:
            del self._writers[slot.blocks[-1]]

    def _end_step(self, slot: BlockTable) -> None:
        self._release_tip(slot)
        while slot.spare:
            self.pool.return_page(slot.spare.pop())
