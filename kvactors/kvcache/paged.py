"""The paged KV cache: a conversation is a block table, whose blocks it may share with others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
from kvactors.kvcache.prefix_tree import Attachment, Block, Entry


class BlockTable(SequenceCache):
    """A paged slot. Only its last block may be partly filled, or have more tokens than the table uses."""

    def __init__(self, key: CacheKey, root: Block) -> None:
        super().__init__(key)
        self.root = root
        self.blocks: list[Block] = []
        self.spare: list[int] = []
        """Pages reserved for the coming step."""
        self.active = self.parked = False
        self.branch = 0
        """How far the tree matched at the last `align`, if only a shorter length could be restored."""

        # The rest stays empty unless the cache is a HybridCache.
        self.needed: list[Attachment] = []
        """What the next step reads: the state, then window pages. They are pinned along with the blocks."""
        self.anchors: list[int] = []
        self.anchored: list[Attachment] = []
        """What going back to one of the lengths in `anchors` would need. They are held, but not pinned."""
        self.new_states: dict[int, Attachment] = {}
        """The states that the coming step writes, by the length that each is for."""
        self.new_windows: dict[int, Attachment] = {}
        """The window pages that the coming step starts, by their index in the table."""


class PagedCache(KvCache[BlockTable]):
    """A slot holds its blocks, and also pins them while it is active. `Pool` says what that protects."""

    def __init__(self, pages: Pages, capabilities: Capabilities, offload: OffloadStore) -> None:
        super().__init__(capabilities, can_trim=True, can_copy=True)
        self.pool = Pool(pages, offload)
        self._size = pages.page_tokens
        self._scratch = np.empty(pages.page_bytes, np.uint8)

    def distrust(self, *, trims: bool, copies: bool) -> None:
        """Trimming and sharing both rest on copy-on-write here, so either doubt ends both."""
        if trims or copies:
            super().distrust(trims=True, copies=True)
            self.pool.can_offload = False

    def set_budget(self, budget: int) -> None:
        pages = self.pool.pages
        pages.capacity = min(pages.capacity, budget // pages.page_bytes)
        super().set_budget(pages.capacity * pages.page_bytes)

    def trace_blocks(self, report: Callable[[BlockChanged], None]) -> None:
        self.pool.report = report
        report(BlockChanged(change="created", capacity=self.pool.pages.capacity))

    def open(self, key: CacheKey = NO_KEY) -> BlockTable:
        return BlockTable(key, self.pool.root(key))

    def close(self, slot: BlockTable) -> None:
        self.deactivate(slot)
        self.align(slot, [])

    def align(self, slot: BlockTable, tokens: Tokens) -> None:
        self._unpark(slot)
        tokens, size = list(tokens), self._size
        own = self._own_prefix(slot, tokens)
        if slot.next_logits and own < slot.next_logits[0]:
            slot.next_logits = None
        if not self.can_trim:
            self._cut(slot, self.restorable(slot.length, own))
            return
        blocks, length = slot.blocks, self._restorable(slot.root, slot.blocks, own)
        whole = own // size  # The tree may go on from the slot's last whole block.
        path, matched = self._match(blocks[whole - 1] if whole else slot.root, tokens, whole * size)
        if matched > length:
            path = blocks[:whole] + path
            if (further := self._restorable(slot.root, path, matched)) > length:
                blocks, length = path, further
        slot.branch = max(own, matched) if max(own, matched) > length else 0
        if blocks is not slot.blocks or length != slot.length or slot.needed:
            self._hold(slot, blocks, length)
            if slot.active:
                self._wake(slot)

    def activate(self, slot: BlockTable, length: int, promised: int) -> bool:
        if self._pages(length + promised) - sum(block.pins > 0 for block in slot.blocks) > self.pool.room:
            return False
        self._unpark(slot)
        slot.active = True
        for entry in (*slot.needed, *reversed(slot.blocks)):
            self.pool.pin(entry)
        self._wake(slot)
        return True

    def deactivate(self, slot: BlockTable) -> None:
        if slot.active:
            self._end_step(slot)
            slot.active = False
            for entry in (*slot.needed, *reversed(slot.blocks)):
                self.pool.unpin(entry)

    def reserve(self, slot: BlockTable, count: int, drafted: int = 0) -> bool:
        copy, pages = self._must_copy(slot), self._pages(slot.length + count + drafted) - len(slot.blocks)
        if not (copy or pages):
            return True
        if self._demand(slot, count + drafted) > self.pool.room:
            return False
        if copy:
            self._copy_tip(slot)
        slot.spare += [self.pool.take_page() for _ in range(pages)]
        return True

    def locate(self, row: Row) -> PageTable:
        return PageTable([block.page for block in row.slot.blocks] + row.slot.spare)

    def commit(self, slot: BlockTable, tokens: list[int]) -> None:
        self._append(slot, tokens)
        self._end_step(slot)

    def cost(self, length: int) -> int:
        return self._pages(length) * self.pool.pages.page_bytes

    def fork(self, slot: BlockTable, twin: BlockTable, tokens: Tokens) -> None:
        if self.can_trim and not any(block.page is None and block.lost for block in slot.blocks):
            self._hold(twin, slot.blocks, self._restorable(slot.root, slot.blocks, slot.length))
            twin.next_logits = slot.next_logits
        self.align(twin, tokens)

    def park(self, slot: BlockTable) -> None:
        """Blocks that an unparked conversation also holds stay on the device."""
        self._unpark(slot)
        slot.parked = True
        for entry in _entries(slot):
            entry.parkers += 1
            if entry.on_device and entry.parkers == entry.ref_count:
                self.pool.park(entry)

    def export_kv(self, slot: BlockTable) -> Copying[KvImage | None]:
        # Blocks only grow, so the copy need not hold them: each keeps its first tokens until it is lost.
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
        self.align(slot, image.tokens)
        if slot.length < image.length and image.data.size == self.cost(image.length) and self.can_copy:
            with self._imported(slot.root, image):
                self.align(slot, image.tokens)

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()

    def usage(self, slot: BlockTable) -> CacheUsage:
        total, needed = slot.length, slot.needed[:]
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
        for attachment in {*needed, *slot.anchored}:
            if not attachment.lost:
                offloaded = attachment.offloaded
                use[offloaded.tier if offloaded else "device"] += attachment.weight * self._scratch.size
        if any(attachment.lost for attachment in needed):
            length = shared = parked = 0
        return CacheUsage(length, shared, parked, KvUse(**use))

    def match_prefix(self, tokens: Tokens, key: CacheKey = NO_KEY) -> int:
        root = self.pool.roots.get(key)
        return self._restorable(root, *self._match(root, list(tokens), 0)) if root and self.can_trim else 0

    def total_use(self) -> KvUse:
        return self.pool.use()

    def shutdown(self) -> None:
        self.pool.offload.close()

    def _pages(self, length: int) -> int:
        return -(-length // self._size)

    def _last(self, slot: BlockTable) -> Block:
        return slot.blocks[-1] if slot.blocks else slot.root

    def _own_prefix(self, slot: BlockTable, tokens: list[int]) -> int:
        """Returns how many of `tokens` the slot's own blocks hold, which may be more than its length."""
        size, length = self._size, 0
        for block in slot.blocks:
            if block.page is None and block.lost:
                break
            if block.tokens != (part := tokens[length : length + size]) or len(part) < size:
                return length + common_prefix(block.tokens, part)
            length += size
        return length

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

    def _restorable(self, root: Block, blocks: list[Block], length: int) -> int:
        """The longest prefix, of the `length` tokens in `blocks`, from which a log can be continued."""
        return length

    @contextmanager
    def _imported(self, root: Block, image: KvImage) -> Iterator[list[Block]]:
        """Puts an image's pages into the tree as far as there is room, and pins their blocks meanwhile."""
        pool, blocks, parent = self.pool, list[Block](), root
        for index, at in enumerate(range(0, image.length, self._size)):
            part = image.tokens[at : at + self._size]
            block, _ = parent.best_child(part)
            if pool.room < 1 and not (block and block.pins and block.tokens == part):
                break
            if block and block.tokens == part:
                pool.hold(block)
                pool.pin(block)
            else:
                page = pool.take_page()
                if blocks and parent.lost:  # It was parked, and has been dropped to make room.
                    pool.return_page(page)
                    break
                block = pool.add(parent, part, page)
                pool.write(block, image.data[index * self._scratch.size :][: self._scratch.size])
            blocks.append(parent := block)
        yield blocks
        for block in reversed(blocks):
            pool.unpin(block)
            pool.release(block)

    def _take(self, slot: BlockTable, entry: Entry) -> None:
        self.pool.hold(entry)
        if slot.active:
            self.pool.pin(entry)

    def _drop(self, slot: BlockTable, entry: Entry) -> None:
        if slot.active:
            self.pool.unpin(entry)
        self.pool.release(entry)

    def _hold(self, slot: BlockTable, blocks: list[Block], length: int) -> None:
        """Makes `slot` hold the first `length` tokens of `blocks`, which must be restorable."""
        old, new = slot.blocks, blocks[: self._pages(length)]
        same = common_prefix(old, new)
        for block in new[same:]:  # These come first, as letting go of the others might remove them.
            self._take(slot, block)
        slot.blocks, slot.length = new, length
        for block in reversed(old[same:]):
            self._drop(slot, block)

    def _cut(self, slot: BlockTable, length: int) -> None:
        self._hold(slot, slot.blocks, self._restorable(slot.root, slot.blocks, length))

    def _wake(self, slot: BlockTable) -> None:
        """Brings an active slot's blocks to the device, and cuts it before the first that cannot come."""
        for index, block in enumerate(slot.blocks):
            if block.page is None and not self.pool.wake(block):
                self._cut(slot, index * self._size)
                return

    def _unpark(self, slot: BlockTable) -> None:
        if slot.parked:
            slot.parked = False
            for entry in _entries(slot):
                entry.parkers -= 1

    def _must_copy(self, slot: BlockTable) -> bool:
        """A table appends to a shared block in place if it is at its end, and no other holder is active."""
        used = slot.length % self._size
        return used > 0 and (len(slot.blocks[-1].tokens) > used or slot.blocks[-1].pins > 1)

    def _demand(self, slot: BlockTable, count: int) -> int:
        """How many more pages `slot` must pin to add `count` tokens."""
        copy = self._must_copy(slot) and slot.blocks[-1].pins > 1
        return self._pages(slot.length + count) - len(slot.blocks) + copy

    def _copy_tip(self, slot: BlockTable) -> None:
        """Copy-on-write. It goes through a buffer, so that in a full pool it can take the original's page."""
        tip = slot.blocks[-1]
        assert tip.parent is not None
        self.pool.read(tip, self._scratch)
        self._drop(slot, tip)
        page = self.pool.take_page()
        self.pool.pages.write(page, self._scratch)
        slot.blocks[-1] = self.pool.add(tip.parent, tip.tokens[: slot.length % self._size], page)

    def _append(self, slot: BlockTable, tokens: list[int]) -> None:
        while tokens:
            used = slot.length % self._size
            part, tokens = tokens[: self._size - used], tokens[self._size - used :]
            if used:
                self.pool.grow(slot.blocks[-1], part)
            else:
                slot.blocks.append(self.pool.add(self._last(slot), part, slot.spare.pop(0)))
            slot.length += len(part)
            if self.can_trim and slot.length % self._size == 0 and (twin := slot.blocks[-1].cover()):
                self._merge(slot, twin)

    def _merge(self, slot: BlockTable, twin: Block) -> None:
        """Swaps a full last block for an equal one that was there before, so that a prefix has one path."""
        self._take(slot, twin)
        tip, slot.blocks[-1] = slot.blocks[-1], twin
        self._drop(slot, tip)

    def _end_step(self, slot: BlockTable) -> None:
        while slot.spare:
            self.pool.return_page(slot.spare.pop())


def _entries(slot: BlockTable) -> list[Entry]:
    """All that `slot` holds, in the order in which it should leave the device."""
    return [*slot.anchored, *slot.needed, *reversed(slot.blocks)]
