"""Finding the stored prefix that shares the most tokens with a prompt."""

import bisect
import threading
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from kvactors.kvcache.base import CacheKey, Tokens

MIN_TOKENS = 16
"""Fewer tokens are quicker to compute than to read."""
_MAX_WASTE = 16
"""A prefix is read whole, so at least one in this many of its tokens must be of use."""


class Prefix(NamedTuple):
    """Tokens under a layout and a cache key. In sorted order, each lies next to those most like it."""

    key: bytes
    ids: bytes

    @classmethod
    def of(cls, layout: str, key: CacheKey, tokens: Tokens) -> "Prefix":
        digest = xxhash.xxh3_128_digest(msgspec.msgpack.encode([layout, key]))
        return cls(digest, np.array(tokens, ">u4").tobytes())

    @property
    def length(self) -> int:
        return len(self.ids) // 4

    @property
    def name(self) -> str:
        """No conversation has such a name, as it holds a control character."""
        return f"\0{xxhash.xxh3_128_hexdigest(self.key + self.ids)}"

    def shared(self, other: "Prefix") -> int:
        count = min(self.length, other.length) * (self.key == other.key)
        differs = np.frombuffer(self.ids, "u4", count) != np.frombuffer(other.ids, "u4", count)
        return int(differs.argmax()) if differs.any() else count


class PrefixIndex:
    """A prefix is warm once this run has read or written it, as the device's own cache then has it."""

    def __init__(self) -> None:
        self._cold, self._warm, self._lock = list[Prefix](), list[Prefix](), threading.Lock()
        self._by_entry: dict[str, Prefix] = {}

    def add(self, entry: str, prefix: Prefix, *, warm: bool) -> None:
        with self._lock:
            if self._by_entry.setdefault(entry, prefix) is prefix:
                bisect.insort(self._warm if warm else self._cold, prefix)

    def remove(self, entry: str) -> None:
        with self._lock:
            if prefix := self._by_entry.pop(entry, None):
                (self._warm if prefix in self._warm else self._cold).remove(prefix)

    def nearest(self, wanted: Prefix) -> tuple[int, Prefix]:
        """Returns how many tokens the prefix most like `wanted` shares with it, and that prefix."""
        with self._lock:
            return max(_nearest(self._cold, wanted), _nearest(self._warm, wanted))

    def warm_up(self, wanted: Prefix) -> Prefix | None:
        """Returns the cold prefix that is worth reading for `wanted`, if any. It then counts as warm."""
        with self._lock:
            shared, prefix = _nearest(self._cold, wanted)
            if shared - _nearest(self._warm, wanted)[0] < max(MIN_TOKENS, prefix.length / _MAX_WASTE):
                return None
            self._cold.remove(prefix)
            bisect.insort(self._warm, prefix)
            return prefix


def _nearest(prefixes: list[Prefix], wanted: Prefix) -> tuple[int, Prefix]:
    at = bisect.bisect(prefixes, wanted)
    return max(
        ((each.shared(wanted), each) for each in prefixes[max(0, at - 1) : at + 1]), default=(0, wanted)
    )
