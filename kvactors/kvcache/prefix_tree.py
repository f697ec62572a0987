"""The prefix cache's index: a tree of KV blocks in which the path to a block spells the tokens before it."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from kvactors._base.sequences import common_prefix
from kvactors.kvcache.base import Bytes
from kvactors.kvcache.offload import OffloadedBlock

_TOKENS = attrgetter("tokens")


class Entry(ABC):
    """Something in the tree that takes memory. It is on the device, or else `offloaded`, or else lost."""

    __slots__ = ("offloaded", "parkers", "pins", "ref_count", "weight")

    def __init__(self, weight: int) -> None:
        self.weight = weight
        """How many pages of the budget the entry takes on the device."""
        self.offloaded: OffloadedBlock | None = None
        self.ref_count = self.pins = self.parkers = 0
        """The block tables that hold the entry, those that are running, and those that are parked."""

    @property
    def lost(self) -> bool:
        return self.offloaded is None and not self.on_device

    @property
    @abstractmethod
    def on_device(self) -> bool: ...

    @property
    @abstractmethod
    def redundant(self) -> bool:
        """Whether no lookup would miss the entry."""

    @abstractmethod
    def detach(self) -> None:
        """Takes the entry out of the tree."""

    def dependents(self) -> "Iterator[Entry]":
        """Yields the entry, and all that is useless without it."""
        yield self

    def forget(self) -> None:
        self.offloaded = None


class Place(NamedTuple):
    """Where an attachment hangs: a block's window page, or the state after `tail` has followed the block."""

    block: "Block"
    tail: tuple[int, ...] = ()

    def find(self) -> "Attachment | None":
        return self.block.attached.get(self.tail)


class Attachment(Entry):
    """A saved state of the recurrent layers, or one page of the sliding-window layers."""

    __slots__ = ("address", "data", "lasting", "place", "size")

    def __init__(self, data: Bytes, weight: int) -> None:
        super().__init__(weight)
        self.size = data.size
        self.place: Place | None = None
        self.lasting = False
        """Whether the attachment is worth keeping after the sequence that made it has moved on."""
        self.use(data)

    @property
    def on_device(self) -> bool:
        return self.data is not None

    @property
    def redundant(self) -> bool:
        return self.place is None

    def use(self, data: Bytes) -> None:
        self.data: Bytes | None = data
        self.address: int = data.ctypes.data

    def move(self, place: Place) -> None:
        self.detach()
        self.place, place.block.attached[place.tail] = place, self

    def detach(self) -> None:
        if self.place:
            del self.place.block.attached[self.place.tail]
        self.place = None

    def forget(self) -> None:
        super().forget()
        self.detach()


class Block(Entry):
    """Up to one page of tokens' KV. It only ever grows, so those who hold a part of it are never disturbed.

    Children are sorted by their tokens. The best match for a query is then next to where the query
    would go, and matching compares tokens themselves: there is no hash to collide.
    """

    __slots__ = ("__weakref__", "attached", "children", "id", "page", "parent", "tokens")

    def __init__(self, id: int, parent: "Block | None", tokens: list[int], page: int | None) -> None:
        super().__init__(1)
        self.id, self.parent, self.tokens, self.page = id, parent, tokens, page
        self.children: list[Block] = []
        self.attached: dict[tuple[int, ...], Attachment] = {}
        """The block's window page and saved states, by `Place.tail`."""
        if parent is not None:
            insort(parent.children, self, key=_TOKENS)

    @property
    def on_device(self) -> bool:
        return self.page is not None

    @property
    def redundant(self) -> bool:
        twin = None if self.children else self.cover()
        return twin is not None and self.attached.keys() <= twin.attached.keys()

    def dependents(self) -> Iterator[Entry]:
        for block in self.subtree():
            yield block
            yield from block.attached.values()

    def forget(self) -> None:
        super().forget()
        self.children = []

    def best_child(self, tokens: list[int]) -> "tuple[Block | None, int]":
        """The child that shares most of `tokens`, and how many it shares."""
        at = bisect_left(self.children, tokens, key=_TOKENS)
        if tokens and at < len(self.children) and self.children[at].tokens == tokens:
            return self.children[at], len(tokens)
        best, most = None, 0
        for child in self.children[max(at - 1, 0) : at + 1]:
            if (shared := common_prefix(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most

    def cover(self) -> "Block | None":
        """A sibling on the device that holds all of this block's tokens."""
        siblings, at = self._among_siblings()
        near = siblings[max(at - 1, 0) : at] + siblings[at + 1 : at + 2]
        size = len(self.tokens)
        return next((b for b in near if b.page is not None and b.tokens[:size] == self.tokens), None)

    def grow(self, tokens: list[int]) -> None:
        siblings, at = self._among_siblings()
        self.tokens = self.tokens + tokens
        if at + 1 < len(siblings) and siblings[at + 1].tokens < self.tokens:
            insort(siblings, siblings.pop(at), key=_TOKENS)

    def detach(self) -> None:
        siblings, at = self._among_siblings()
        del siblings[at]

    def subtree(self) -> "Iterator[Block]":
        pending = [self]
        while pending:
            block = pending.pop()
            pending += block.children
            yield block

    def _among_siblings(self) -> "tuple[list[Block], int]":
        assert self.parent is not None
        siblings = self.parent.children
        if len(siblings) == 1:
            return siblings, 0
        return siblings, siblings.index(self, bisect_left(siblings, self.tokens, key=_TOKENS))
