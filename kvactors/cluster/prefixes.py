"""Which prefixes a worker was sent lately. It steers placement only, so a wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import takewhile

BLOCK = 32


class Prefixes:
    def __init__(self, tokens: int) -> None:
        """It remembers as many `tokens` as the worker's devices have room for."""
        self._capacity = tokens // BLOCK
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def known(self, tokens: tuple[int, ...], salt: str) -> int:
        return BLOCK * sum(1 for _ in takewhile(self._blocks.__contains__, _keys(tokens, salt)))

    def note(self, tokens: tuple[int, ...], salt: str) -> None:
        # Backwards, so that a log's end is forgotten before its start.
        for key in reversed(list(_keys(tokens, salt))):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


def _keys(tokens: tuple[int, ...], salt: str) -> Iterator[int]:
    key = hash(salt)
    for end in range(BLOCK, len(tokens) + 1, BLOCK):
        key = hash((key, tokens[end - BLOCK : end]))
        yield key
