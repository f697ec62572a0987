"""The interface of a KV cache, and the values that pass through it."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvactors.events import BlockChanged, Kernels, KvUse
from kvactors.options import Options

Logits = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Tokens = Sequence[int]
T = TypeVar("T")
Copying = Generator[int, None, T]
"""A long copy that can be spread over steps. It yields the size in bytes of each part that it has made."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What one backend can do, as the scheduler and the router see it."""

    kind: str
    context: int
    """The longest log that the backend can serve, by the model's limit and the KV budget."""
    budget: int
    bytes_per_token: int
    state_bytes: int = 0
    """The size of a recurrent state, whatever the log's length."""
    layout: str
    """Engines with the same layout can exchange KV images."""
    rows: int
    """How many conversations one inference advances."""
    active: int
    """How many conversations can be mid-reply at once."""
    chunk: int
    """How many prompt tokens one inference takes."""
    chunk_beside_replies: int | None = None
    """A smaller chunk for the steps that replies in progress wait for."""
    shares: bool = False
    """Whether conversations share the KV of a common prefix."""
    drafts: bool = False
    """Whether a step may feed tokens that are then not kept."""
    keeps_logits: bool = False
    """Whether a slot needs the logits after its last token, as taking that token back would be costly."""
    kernels: Kernels = "stock"
    kernels_note: str = ""


class CacheKey(NamedTuple):
    """What identifies KV besides its tokens. Nothing is reused across keys."""

    salt: str = ""
    """Keeps one tenant's prefixes from another's."""
    encoder_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, options: Options) -> "CacheKey":
        return cls(options.cache_salt or "", tuple(options.encoder_tokens or ()))

    @property
    def tenant(self) -> str:
        """The salt up to its first "/". Tenants get equal shares of a device."""
        return self.salt.partition("/")[0]


NO_KEY = CacheKey()


class SequenceCache:
    """A slot: one conversation's KV, for the first `length` tokens of the log it was last aligned with."""

    __slots__ = ("boundaries", "key", "length", "next_logits")

    def __init__(self, key: CacheKey = NO_KEY) -> None:
        self.key = key
        self.length = 0
        self.next_logits: tuple[int, Logits] | None = None
        """A length, and the logits after that many tokens. See `Capabilities.keeps_logits`."""
        self.boundaries: Tokens = ()
        """The lengths that the log is likely to be cut back to, in rising order."""

    def clear(self) -> None:
        self.length, self.next_logits = 0, None

    def kept_logits(self, length: int) -> Logits | None:
        """Returns the logits after `length` tokens, if those are the ones that the slot has kept."""
        return self.next_logits[1] if self.next_logits and self.next_logits[0] == length else None


class Row(NamedTuple):
    """One slot's part in a step: the tokens that it is fed, and how many of the last ones get logits."""

    slot: Any
    tokens: list[int]
    logits: int


class Segment(NamedTuple):
    """Part of a row, for recurrent layers: `length` tokens take the state from `source` to `target`."""

    length: int
    source: Bytes | None
    """None at the start of a log, where the state is zero. Only read, unless it is also the `target`."""
    target: Bytes


class PageTable(list[int]):
    """The numbers of a row's pages, in order, and the memory that other kinds of layer need."""

    segments: Sequence[Segment] = ()
    """For recurrent layers. Together they cover the row's tokens, in order."""
    window_pages: Sequence[int] = ()
    """For sliding-window layers: the address of each page, or 0 if the row's window has passed it."""


class KvImage(NamedTuple):
    """KV outside any device, together with the tokens that made it."""

    layout: str
    tokens: list[int]
    data: Bytes
    cache_key: CacheKey = NO_KEY
    page_bytes: int = 0
    """If `data` is a run of pages, which other images may share, the size of one."""

    @property
    def length(self) -> int:
        return len(self.tokens)


class CacheUsage(NamedTuple):
    """Where a slot's KV is. The first three count tokens."""

    length: int = 0
    shared: int = 0
    parked: int = 0
    use: KvUse = KvUse()


S = TypeVar("S", bound=SequenceCache)


class KvCache(ABC, Generic[S]):
    """A device's KV, with a slot for each conversation. A step calls `reserve`, `locate` and `commit`.

    The defaults suit a cache that neither shares nor copies KV. `usage`, `match_prefix` and `total_use`
    only read, touch no device, and may be called from any thread.
    """

    cut_tokens = 1
    """A cut leaves a multiple of this many tokens."""
    saves_state = False
    """Whether a cut goes back to a saved state. One is saved wherever a run of tokens starts."""

    def __init__(self, capabilities: Capabilities, *, can_trim: bool, can_copy: bool) -> None:
        self.capabilities = capabilities
        self._trust(can_trim, can_copy)

    def restorable(self, held: int, wanted: int) -> int:
        """The longest prefix, of at most `wanted` tokens, that KV for `held` tokens can be cut back to."""
        return min(held, wanted) if self.can_trim or wanted >= held else 0

    def distrust(self, *, trims: bool, copies: bool) -> None:
        """Has the cache replay from now on, where trimming or copying KV has proved wrong."""
        self.saves_state &= not (trims or copies)
        self._trust(self.can_trim and not trims, self.can_copy and not copies)

    def set_budget(self, budget: int) -> None:
        """Lowers the budget of a cache that is still empty, and the context to what then fits."""
        context = bisect_right(range(1, self.capabilities.context + 1), budget, key=self.cost)
        self.capabilities = replace(self.capabilities, budget=budget, context=context)

    def trace_blocks(self, report: Callable[[BlockChanged], None]) -> None:
        """Has a cache that is still empty report each change to its blocks, if it has blocks."""

    @abstractmethod
    def open(self, key: CacheKey = NO_KEY) -> S: ...

    @abstractmethod
    def close(self, slot: S) -> None:
        """Lets go of the slot's KV. The slot is not used again."""

    @abstractmethod
    def align(self, slot: S, tokens: Tokens) -> None:
        """Makes `slot` hold the longest restorable prefix of `tokens`."""

    def align_for_logits(self, slot: S, tokens: Tokens, wanted: int) -> None:
        """Aligns `slot` short of position `wanted`, or just past it if it has kept that position's logits."""
        if slot.kept_logits(wanted + 1) is not None:
            self.align(slot, tokens[: wanted + 1])
            if slot.next_logits and slot.length > wanted:
                return
        self.align(slot, tokens[:wanted])

    @abstractmethod
    def activate(self, slot: S, length: int, promised: int) -> bool:
        """Brings `slot` onto the device and keeps it there, if it can grow to `length` tokens while the
        other active slots grow by `promised`. It may come back shorter than it was."""

    @abstractmethod
    def deactivate(self, slot: S) -> None:
        """Allows `slot` to be offloaded."""

    @abstractmethod
    def reserve(self, slot: S, count: int, drafted: int = 0) -> bool:
        """Makes room for `count` more tokens and then `drafted` guesses, of which any first part may be kept.

        Returns False if the active slots leave no room, or if the slot has lost its KV.
        """

    def longest_row(self, slot: S) -> int:
        """The most tokens that `slot` should be fed in its next step."""
        return self.capabilities.chunk

    @abstractmethod
    def locate(self, row: Row) -> Any:
        """Returns where the model runner is to read and write this row's KV."""

    def commit(self, slot: S, tokens: list[int]) -> None:
        """Keeps `tokens`, which are the start of what the row fed."""
        slot.length += len(tokens)

    @abstractmethod
    def cost(self, length: int) -> int:
        """The most of the budget that a slot of `length` tokens takes."""

    def fork(self, slot: S, twin: S, tokens: Tokens) -> None:
        """Gives the empty slot `twin` what `slot` has of `tokens`."""
        self.align(twin, tokens)

    def park(self, slot: S) -> None:
        """Takes an inactive slot's KV off the device."""
        self.close(slot)

    def export_kv(self, slot: S) -> Copying[KvImage | None]:
        """Copies what `slot` holds at the first `next`, or as much of it as lasts until it is copied."""
        yield 0
        return None

    def import_kv(self, slot: S, image: KvImage) -> None:
        """Fills an empty slot from an image with its key and this layout, as far as there is room."""

    def match_prefix(self, tokens: Tokens, key: CacheKey = NO_KEY) -> int:
        """How much of `tokens` a new slot would get from the prefix cache."""
        return 0

    def reset_prefix_cache(self) -> None:
        """Drops the KV that no slot holds."""

    @abstractmethod
    def usage(self, slot: S) -> CacheUsage: ...

    @abstractmethod
    def total_use(self) -> KvUse: ...

    def shutdown(self) -> None:
        """Frees what the garbage collector would not."""

    def _trust(self, can_trim: bool, can_copy: bool) -> None:
        self.can_trim, self.can_copy = can_trim, can_copy
        # Rejected drafts are trimmed away, and a stateful slot is compacted by copying.
        self.capabilities = replace(
            self.capabilities,
            shares=self.capabilities.shares and (can_trim or self.saves_state),
            drafts=can_trim and can_copy,
            keeps_logits=not can_trim,
        )


def copy_bytes(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies between contiguous arrays without releasing the GIL, as NumPy would."""
    target.data.cast("B")[:] = source.data.cast("B")


def copy_now(copying: Copying[T]) -> T:
    """Runs a copy to its end, and returns its result."""
    while True:
        try:
            next(copying)
        except StopIteration as end:
            result: T = end.value
            return result
