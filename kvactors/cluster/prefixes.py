"""Which prefixes a worker was sent lately. It steers placement only, so a wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

from kvactors.kvcache.base import CacheKey

BLOCK = 32


class Prefixes:
    def __init__(self, tokens: int) -> None:
        """`tokens` is how many the worker has room for, and so how many are remembered."""
        self._capacity = tokens // BLOCK
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def known(self, tokens: tuple[int, ...], key: CacheKey) -> int:
        return BLOCK * sum(1 for _ in takewhile(self._blocks.__contains__, _hashes(tokens, key)))

    def note(self, tokens: tuple[int, ...], key: CacheKey) -> None:
        # Backwards, so that a log's end is forgotten before its start.
        for digest in reversed(list(_hashes(tokens, key))):
            self._blocks[digest] = None
            self._blocks.move_to_end(digest)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


def _hashes(tokens: tuple[int, ...], key: CacheKey) -> Iterator[int]:
    digest = hash(key)
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        digest = hash((digest, tokens[end - BLOCK : end]))
        yield digest
