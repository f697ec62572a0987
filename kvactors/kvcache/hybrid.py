"""The paged cache of a model with recurrent or sliding-window layers.

Those layers' memory hangs on the prefix tree as attachments: a saved state at some lengths, and a window
page on some blocks. A log can be continued only from a length that has all the attachments it needs, so
`align` goes to the deepest such length and the rest is replayed.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import Bytes, Capabilities, Copying, KvImage, PageTable, Row, Segment, Tokens
from kvactors.kvcache.block_pool import Pages
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import BlockTable, PagedCache
from kvactors.kvcache.prefix_tree import Attachment, Block, Place
from kvactors.kvcache.saved_states import LAST_TURN, Extras, next_save


def paged_cache(pages: Pages, capabilities: Capabilities, offload: OffloadStore) -> PagedCache:
    """Returns the kind of paged cache that the model's layers need."""
    kind = HybridCache if pages.state_bytes or pages.window_bytes else PagedCache
    return kind(pages, capabilities, offload)


class HybridCache(PagedCache):
    """A slot holds the attachments of its present length and of its *anchors*, the last few message
    boundaries, and these are parked and exported with it. All others stay until their room is needed."""

    def __init__(self, pages: Pages, capabilities: Capabilities, offload: OffloadStore) -> None:
        super().__init__(pages, capabilities, offload)
        self._state_bytes, self._window_bytes = pages.state_bytes, pages.window_bytes
        self._state_weight = self.pool.weigh(pages.state_bytes)
        self._window_weight = self.pool.weigh(pages.window_bytes)
        self._window, self.saves_state = pages.window, bool(pages.state_bytes)
        self._active: dict[BlockTable, int] = {}
        """The weight of the attachments that each active slot may come to pin between steps."""
        self.capabilities = replace(
            self.capabilities,
            keeps_logits=True,
            state_bytes=pages.state_bytes,
            bytes_per_token=(pages.page_bytes + pages.window_bytes) // self._size,
        )
        self.set_budget(capabilities.budget)
        if self.capabilities.context < min(self._size, capabilities.context):
            raise InvalidRequest(
                f"kv_budget is {capabilities.budget} bytes, but this model needs {self.cost(self._size)}."
            )

    def activate(self, slot: BlockTable, length: int, promised: int) -> bool:
        working = self._working_weight(length + promised)
        # Other active slots may yet pin more attachments, or copies of those that they share.
        owed = sum(
            max(0, weight - sum(each.weight for each in other.needed if each.pins == 1))
            for other, weight in self._active.items()
        )
        # The first step leaves the state that it starts from as it is, so there are two at once.
        if not super().activate(slot, length, promised + (working + owed + self._state_weight) * self._size):
            return False
        self._active[slot] = working
        if length - slot.length > 1 and next_save(slot.length, slot.boundaries) > slot.length + LAST_TURN:
            self._anchor(slot, [slot.length])  # A rewind may well come back to where a run of tokens starts.
        return True

    def deactivate(self, slot: BlockTable) -> None:
        self._active.pop(slot, None)
        super().deactivate(slot)

    def reserve(self, slot: BlockTable, count: int, drafted: int = 0) -> bool:
        """The state is written after each length that may be kept, and where a save is due."""
        pool, start, end = self.pool, slot.length, slot.length + count + drafted
        source = slot.needed[0] if self._state_bytes and start else None
        # A state that nobody else wants is overwritten, which spares the memory of a new one.
        reused = [source] if source and source.ref_count == 1 and not source.lasting else []
        lengths = set(range(start + count, end + 1)) if self._state_bytes else set()
        pages = range(len(slot.blocks), self._pages(end)) if self._window_bytes else range(0)
        spare = pool.room - self._demand(slot, end - start)
        spare -= (len(lengths) - len(reused)) * self._state_weight
        spare -= (len(pages) + self._must_copy(slot)) * self._window_weight
        if spare < 0 or not super().reserve(slot, count, drafted):
            return False
        slot.new_windows = {index: pool.new_attachment(self._window_bytes) for index in pages}
        if self._state_bytes:
            due = self._due(slot, start, end)
            # A save must not take the room that the step's other rows may need.
            spare -= (len(self._active) - 1) * (self._state_weight + self._window_weight + 2)
            saves = [at for at in reversed(due) if at not in lengths]
            lengths.update(saves[: max(0, spare) // self._state_weight])
            for state in reused:
                state.detach()  # The step overwrites it, so nobody else may find it.
                self._take(slot, state)
            for at in sorted(lengths):
                slot.new_states[at] = reused.pop() if reused else pool.new_attachment(self._state_bytes)
                slot.new_states[at].lasting = at in due
        return True

    def locate(self, row: Row) -> PageTable:
        table, slot = super().locate(row), row.slot
        if self._state_bytes:
            segments, at, source = [], slot.length, slot.needed[0].data if slot.length else None
            for length, state in slot.new_states.items():
                segments.append(Segment(length - at, source, state.data))
                at, source = length, state.data
            table.segments = segments
        if self._window_bytes:
            windows = [*slot.needed[bool(self._state_bytes) :], *slot.new_windows.values()]
            table.window_pages = [0] * (len(table) - len(windows)) + [each.address for each in windows]
        return table

    def commit(self, slot: BlockTable, tokens: list[int]) -> None:
        start = slot.length
        self._append(slot, tokens)
        for index, window in slot.new_windows.items():
            if index < len(slot.blocks):
                self.pool.attach(window, Place(slot.blocks[index]))
        for length, state in slot.new_states.items():
            if length == slot.length or (length < slot.length and state.lasting):
                self.pool.attach(state, self._state_place(slot.root, slot.blocks, length))
        due = self._due(slot, start, slot.length)
        anchors = [at for at in due if at == slot.branch or at + 1 in slot.boundaries]
        if anchors or (self._window_bytes and start // self._size < slot.length // self._size):
            self._anchor(slot, anchors)
        passed, slot.needed = slot.needed, self._find(self._places(slot.root, slot.blocks, slot.length))
        if passed != slot.needed:
            for attachment in slot.needed:
                self._take(slot, attachment)
            self._leave_behind(passed)
        self._end_step(slot)

    def cost(self, length: int) -> int:
        weight = self._working_weight(length) + self._state_weight
        return super().cost(length) + weight * self.pool.pages.page_bytes

    def fork(self, slot: BlockTable, twin: BlockTable, tokens: Tokens) -> None:
        super().fork(slot, twin, tokens)
        self._anchor(twin, slot.anchors)

    def export_kv(self, slot: BlockTable) -> Copying[KvImage | None]:
        """The pages are followed by `Extras`, with the attachments of the length and then of each anchor.

        Attachments are copied at once, as the next step may overwrite a state.
        """
        length, logits = slot.length, slot.kept_logits(slot.length)
        lengths, copies = [], dict[Place, Bytes]()
        for at in dict.fromkeys([length, *slot.anchors]):
            places = self._places(slot.root, slot.blocks, at)
            found = {place: self._copy(place) for place in places if place not in copies}
            if at and all(data.size for data in found.values()):
                lengths.append(at)
                copies |= found
        if length % self._size and (tip := copies.get(Place(slot.blocks[-1]))) is not None:
            self.pool.pages.erase_window(tip, length % self._size)
        image = yield from super().export_kv(slot)
        if image is None or image.length < length or not lengths:
            return None
        parts = [image.data, *Extras.pack(lengths, logits, copies.values())]
        size = sum(part.size for part in parts)
        data = np.concatenate([*parts, np.zeros(-size % image.page_bytes, np.uint8)])
        # Storing an image page by page pays only if most of it is pages that other images share.
        return image._replace(data=data, page_bytes=image.page_bytes * (size <= 2 * image.data.size))

    def import_kv(self, slot: BlockTable, image: KvImage) -> None:
        extras = Extras.unpack(image.data[super().cost(image.length) :], image.length)
        if extras is None or not self.can_copy:
            return
        (lengths, logits, rest), added = extras, []
        with self._imported(slot.root, image) as blocks:
            whole = len(blocks) == self._pages(image.length)
            places = [place for at in lengths if whole for place in self._places(slot.root, blocks, at)]
            for place in dict.fromkeys(places):
                size = self._size_at(place)
                data, rest = rest[:size], rest[size:]
                if data.size == size and self.pool.weigh(size) <= self.pool.room:
                    added.append(attachment := self.pool.new_attachment(size))
                    self.pool.write(attachment, data)
                    attachment.lasting = True
                    self.pool.attach(attachment, place)
            self.align(slot, image.tokens)
            self._anchor(slot, lengths[1:])
            self._leave_behind(added)
        if slot.length == image.length and logits is not None:
            slot.next_logits = slot.length, logits

    def _restorable(self, root: Block, blocks: list[Block], length: int) -> int:
        """Goes back a token at a time, or a whole block where nothing in the block can be restored."""
        while length:
            index = (length - 1) // self._size
            window_gone = self._window_bytes and not Place(blocks[index]).find()
            if window_gone or (self._state_bytes and not (blocks[index - 1] if index else root).attached):
                length = index * self._size
            elif all(place.find() for place in self._places(root, blocks, length)):
                break
            else:  # An earlier length in this block needs all the same window pages.
                length = length - 1 if self._state_bytes else index * self._size
        return length

    def _hold(self, slot: BlockTable, blocks: list[Block], length: int) -> None:
        old, slot.needed = slot.needed, self._find(self._places(slot.root, blocks, length))
        for attachment in slot.needed:
            self._take(slot, attachment)
        super()._hold(slot, blocks, length)
        self._anchor(slot, [])
        for attachment in old:
            self._drop(slot, attachment)

    def _wake(self, slot: BlockTable) -> None:
        super()._wake(slot)
        while not all(self.pool.wake(each) for each in slot.needed):
            for attachment in slot.needed:
                if not attachment.on_device:
                    self.pool.remove(attachment)
            self._cut(slot, slot.length)

    def _copy_tip(self, slot: BlockTable) -> None:
        if not self._window_bytes:
            super()._copy_tip(slot)
            return
        copy, original = self.pool.new_attachment(self._window_bytes), slot.needed.pop()
        assert copy.data is not None
        self.pool.read(original, copy.data)
        self._drop(slot, original)
        super()._copy_tip(slot)
        self.pool.attach(copy, Place(slot.blocks[-1]))
        slot.needed.append(copy)

    def _merge(self, slot: BlockTable, twin: Block) -> None:
        """Gives the twin the tip's window page if it has none. A shared tip needs that, and is not merged."""
        tip, theirs = slot.blocks[-1], Place(twin).find()
        if (window := Place(tip).find()) and not (theirs and theirs.on_device):
            if tip.ref_count > 1:
                return
            self.pool.attach(window, Place(twin))
        super()._merge(slot, twin)

    def _end_step(self, slot: BlockTable) -> None:
        super()._end_step(slot)
        self._leave_behind([*slot.new_windows.values(), *slot.new_states.values()])
        slot.new_windows, slot.new_states = {}, {}

    def _leave_behind(self, pinned: Iterable[Attachment]) -> None:
        """Lets go of attachments that a step has left behind. Only lasting ones are worth their room."""
        for attachment in pinned:
            self.pool.unpin(attachment)
            is_state = attachment.place and attachment.place.tail
            if is_state and not attachment.lasting and attachment.ref_count == 1:
                attachment.detach()
            self.pool.release(attachment, evict_first=not attachment.lasting)

    def _anchor(self, slot: BlockTable, lengths: list[int]) -> None:
        """Adds anchors, and holds the attachments of the last few."""
        slot.anchors = sorted({at for at in (*slot.anchors, *lengths) if 0 < at <= slot.length})[-LAST_TURN:]
        places = (place for at in slot.anchors for place in self._places(slot.root, slot.blocks, at))
        old, slot.anchored = slot.anchored, self._find(dict.fromkeys(places))
        for attachment in slot.anchored:
            attachment.lasting = True
            self.pool.hold(attachment)
        for attachment in old:
            self.pool.release(attachment)

    def _due(self, slot: BlockTable, start: int, end: int) -> list[int]:
        """The lengths after `start` and up to `end` at which the state should be saved."""
        due, at = {slot.branch} if start < slot.branch <= end else set(), start
        while (at := next_save(at + 1, slot.boundaries)) <= end:
            due.add(at)
        return sorted(due)

    def _places(self, root: Block, blocks: list[Block], length: int) -> list[Place]:
        """Where the attachments hang that continuing from `length` needs: the state, then window pages."""
        places = [self._state_place(root, blocks, length)] if length and self._state_bytes else []
        if self._window_bytes:
            first = max(0, length + 1 - self._window) // self._size
            places += map(Place, blocks[first : self._pages(length)])
        return places

    def _state_place(self, root: Block, blocks: list[Block], length: int) -> Place:
        """A state hangs on the block before its last token's, where siblings that share it all find it."""
        index, last = divmod(length - 1, self._size)
        return Place(blocks[index - 1] if index else root, tuple(blocks[index].tokens[: last + 1]))

    def _find(self, places: Iterable[Place]) -> list[Attachment]:
        return [attachment for place in places if (attachment := place.find())]

    def _copy(self, place: Place) -> Bytes:
        """The bytes of the attachment at `place`, or none if it is lost."""
        data, attachment = np.empty(self._size_at(place), np.uint8), place.find()
        return data if attachment and self.pool.read(attachment, data) else data[:0]

    def _size_at(self, place: Place) -> int:
        return self._state_bytes if place.tail else self._window_bytes

    def _working_weight(self, length: int) -> int:
        """What a slot of `length` tokens pins at most: its state, a chunk's windows, and a copy of one."""
        windows = min(self._pages(length), self._pages(self._window + self.capabilities.chunk) + 1) + 1
        return self._state_weight + windows * self._window_weight
