"""The protocol that every engine implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvactors.events import KvUse

Logits = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Tokens = Sequence[int]


class Fault(Exception):
    """An inference failed, hung or gave nonsense. The engine must be built anew."""


class Stuck(Fault):
    """An inference hung and would not be cancelled. The device is beyond restarting."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    kind: str
    context: int
    """The longest log it can serve, by the model's limit and the KV budget."""
    budget: int
    bytes_per_token: int
    layout: str
    """Engines with the same layout can exchange KV images."""
    rows: int
    """How many conversations one inference advances."""
    active: int
    """How many can be mid-reply at once."""
    chunk: int
    """How many prompt tokens one inference takes."""
    shares: bool = False
    """Whether conversations share the KV of a common prefix."""


class SequenceCache:
    """One conversation's KV. It holds the first `length` tokens of the log it was last aligned with."""

    __slots__ = ("length", "source")

    def __init__(self) -> None:
        self.length = 0
        self.source: list[int] | None = None
        """The encoder's input, for a model that has one. It is set while the slot is still empty."""


class Row(NamedTuple):
    """Feed `tokens` to `slot`, and return logits for the last `logits` of them."""

    slot: Any
    tokens: list[int]
    logits: int


class KvImage(NamedTuple):
    """The KV of a log's first `length` tokens, outside any device."""

    layout: str
    length: int
    data: Bytes


class CacheUsage(NamedTuple):
    """Where a slot's KV is. The first three count tokens."""

    length: int = 0
    shared: int = 0
    parked: int = 0
    use: KvUse = KvUse()


S = TypeVar("S", bound=SequenceCache)


class Engine(Protocol[S]):
    """A step is `reserve` for each row, one `run`, then `commit` for each row.

    `holding`, `match_prefix` and `use` only read, touch no device, and may be called from any thread.
    """

    capabilities: Capabilities

    @property
    def can_trim(self) -> bool:
        """Whether dropping the last few tokens is free, which speculation needs."""

    def open(self) -> S: ...

    def close(self, slot: S) -> None: ...

    def align(self, slot: S, tokens: Tokens) -> None:
        """Make `slot` hold the longest prefix of `tokens` that needs no computing."""

    def fork(self, slot: S, twin: S, tokens: Tokens) -> None:
        """Give the empty slot `twin` what `slot` has of `tokens`."""

    def activate(self, slot: S, length: int, promised: int) -> bool:
        """Bring `slot` onto the device and keep it there, if it can grow to `length` tokens while the
        other active slots grow by `promised`. It may come back shorter than it was."""

    def deactivate(self, slot: S) -> None:
        """Allow `slot` to be parked."""

    def reserve(self, slot: S, count: int) -> bool:
        """Make room for `count` more tokens, unless the active slots leave none or the slot lost its KV."""

    def run(self, rows: Sequence[Row]) -> Logits:
        """The rows' logits, one after another. They are valid until the next call."""

    def commit(self, slot: S, tokens: list[int]) -> None:
        """Keep `tokens`, which are the start of what the row fed."""

    def cost(self, length: int) -> int:
        """The most of the budget that a slot of `length` tokens takes."""

    def park(self, slot: S) -> None: ...

    def export(self, slot: S) -> KvImage | None: ...

    def import_kv(self, slot: S, tokens: Tokens, image: KvImage) -> None:
        """Fill an empty slot from an image in this engine's layout, as far as there is room."""

    def set_workload(self, workload_type: str) -> None:
        """Pass on the kind of work that comes next, if the device cares."""

    def reset_prefix_cache(self) -> None:
        """Drop the KV that no slot holds."""

    def distrust(self, *, trims: bool, copies: bool) -> None:
        """Replay from now on, where cutting or copying KV has proved wrong."""

    def holding(self, slot: S) -> CacheUsage: ...

    def match_prefix(self, tokens: Tokens) -> int:
        """How much of `tokens` a new slot would get for free."""

    def use(self) -> KvUse: ...

    def shutdown(self) -> None:
        """Free what the garbage collector would not."""


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many leading items agree. Compares slices, which is far quicker than a loop over them."""
    a, b = list(a[: len(b)]), list(b[: len(a)])
    if a == b:
        return len(a)
    low, high = 0, len(a)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low
