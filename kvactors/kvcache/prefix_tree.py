"""The prefix cache's index: a tree of KV blocks in which the path to a block spells the tokens before it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from kvactors._base.sequences import common_prefix
from kvactors.kvcache.offload import OffloadedBlock

_TOKENS = attrgetter("tokens")


class Block:
    """Up to one page of tokens' KV. It only ever grows, so those who hold a part of it are never disturbed.

    Children are sorted by their tokens. The best match for a query is then next to where the query
    would go, and matching compares tokens themselves: there is no hash to collide.
    """

    __slots__ = (
        "__weakref__",
        "children",
        "id",
        "offloaded",
        "page",
        "parent",
        "parkers",
        "pins",
        "ref_count",
        "tokens",
    )

    def __init__(self, id: int, parent: "Block | None", tokens: list[int], page: int | None) -> None:
        self.id, self.parent, self.tokens = id, parent, tokens
        self.page = page
        """Where it is on the device; else it is in `offloaded`; else it is lost."""
        self.offloaded: OffloadedBlock | None = None
        self.children: list[Block] = []
        self.ref_count = 0
        """The block tables that hold it."""
        self.pins = 0
        """Those of them that are running."""
        self.parkers = 0
        """Those of them that asked to be parked."""
        if parent is not None:
            insort(parent.children, self, key=_TOKENS)

    @property
    def lost(self) -> bool:
        return self.page is None and self.offloaded is None

    def best_child(self, tokens: list[int]) -> "tuple[Block | None, int]":
        """The child that shares most of `tokens`, and how many it shares."""
        at = bisect_left(self.children, tokens, key=_TOKENS)
        best, most = None, 0
        for child in self.children[max(at - 1, 0) : at + 1]:
            if (shared := common_prefix(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most

    def cover(self) -> "Block | None":
        """A sibling on the device that holds all of this block's tokens."""
        siblings, at = self._place()
        near = siblings[max(at - 1, 0) : at] + siblings[at + 1 : at + 2]
        size = len(self.tokens)
        return next((b for b in near if b.page is not None and b.tokens[:size] == self.tokens), None)

    def grow(self, tokens: list[int]) -> None:
        siblings, at = self._place()
        self.tokens = self.tokens + tokens
        if at + 1 < len(siblings) and siblings[at + 1].tokens < self.tokens:
            insort(siblings, siblings.pop(at), key=_TOKENS)

    def detach(self) -> None:
        siblings, at = self._place()
        del siblings[at]

    def subtree(self) -> "Iterator[Block]":
        pending = [self]
        while pending:
            block = pending.pop()
            pending += block.children
            yield block

    def _place(self) -> "tuple[list[Block], int]":
        assert self.parent is not None
        siblings = self.parent.children
        return siblings, siblings.index(self, bisect_left(siblings, self.tokens, key=_TOKENS))
