"""Saved states of recurrent layers: where they are taken, which are worth keeping, and how they travel.

Recurrent state sums up every token so far, so it cannot be cut as keys and values can. A slot keeps copies
of it from earlier lengths, and a rewind goes back to the nearest one and replays from there.

Both engines share `next_save` and `Extras`. The paged engine hangs its saved states on the prefix tree. The
stateful one has no tree, as a state is useless without the KV in one request, so there a slot has a list.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvactors.kvcache.base import Bytes, CacheKey, Logits, SequenceCache, Tokens

INTERVAL = 256
"""Tokens between two saved states, at most."""
MIN_KEPT = 4
LAST_TURN = 3
"""A turn has up to this many boundaries: its two messages' starts, and the prompt's end."""
_NUMBER = np.dtype("<u4")


@dataclass(eq=False, slots=True)
class SavedState:
    """The recurrent state after `length` tokens. Forks share it."""

    length: int
    data: Bytes
    ref_count: int = 0


def next_save(length: int, boundaries: Tokens) -> int:
    """The first length from `length` on at which a saved state is due.

    That is one token short of a boundary, as a log that is cut there feeds its last token again for logits.
    """
    regular, at = -(-length // INTERVAL) * INTERVAL, bisect_right(boundaries, length)
    return min(regular, boundaries[at] - 1) if at < len(boundaries) else regular


def without_one(saved_states: list[SavedState], length: int) -> list[SavedState]:
    """Returns the saved states of a slot of `length` tokens, less the least useful.

    A state is worth the replay that it spares over the one before it, divided by its distance from the end,
    since long rewinds are rare. The last turn's states go last, and those that only a redo reaches go first.
    """
    if saved_states[-1].length > length:
        return saved_states[:-1]
    lengths = [each.length for each in saved_states]
    last_turn = [at for at in lengths if at % INTERVAL and at < length][-LAST_TURN:]
    worth = [
        (at == length or at in last_turn, (at - before) / (length - at) if at < length else math.inf)
        for before, at in zip([0, *lengths], lengths, strict=False)
    ]
    least = worth.index(min(worth))
    return saved_states[:least] + saved_states[least + 1 :]


def has_spare(saved_states: list[SavedState], state_size: int) -> bool:
    """Whether the saved states number over MIN_KEPT, and outweigh the slot's own state."""
    return len(saved_states) > MIN_KEPT and len(saved_states) * saved_states[0].data.size > state_size


class SlotWithStates(SequenceCache):
    __slots__ = ("saved_states",)

    def __init__(self, key: CacheKey) -> None:
        super().__init__(key)
        self.saved_states: list[SavedState] = []
        """Sorted by length. Other threads read the list, so it is replaced and never changed."""

    @property
    def reached(self) -> list[SavedState]:
        """The saved states that the slot has not been rewound past."""
        return [each for each in self.saved_states if each.length <= self.length]

    @property
    def current(self) -> SavedState | None:
        return next((each for each in self.saved_states if each.length == self.length), None)


class SavedStatePool:
    """The saved states on one device. One that several slots hold counts once."""

    def __init__(self) -> None:
        self.size = 0
        self._slots: dict[SlotWithStates, None] = {}
        """The slots that have saved states, starting with the one that saved least recently."""

    def add(self, slot: SlotWithStates, saved: SavedState) -> None:
        """`saved` must be later than all of the slot's saved states."""
        self.size += 0 if saved.ref_count else saved.data.size
        saved.ref_count += 1
        slot.saved_states = [*slot.saved_states, saved]
        self._slots.pop(slot, None)
        self._slots[slot] = None

    def keep(self, slot: SlotWithStates, kept: list[SavedState]) -> None:
        """Releases the slot's saved states that are not in `kept`."""
        for saved in set(slot.saved_states).difference(kept):
            saved.ref_count -= 1
            self.size -= 0 if saved.ref_count else saved.data.size
        slot.saved_states = kept
        if not kept:
            self._slots.pop(slot, None)

    def drop_spare(self, state_size: Callable[[int], int]) -> bool:
        """Drops a saved state that some slot can spare, if any. `state_size` is given a slot's length."""
        for slot in self._slots:
            if has_spare(slot.saved_states, state_size(slot.length)):
                self.keep(slot, without_one(slot.saved_states, slot.length))
                return True
        return False

    def drop_any(self) -> None:
        """Drops a saved state of the slot that has the most. No rewind may be pending."""
        slot = max(self._slots, key=lambda slot: len(slot.saved_states))
        self.keep(slot, without_one(slot.saved_states, slot.length))


class Extras(NamedTuple):
    """What follows the keys and values in an image, so that its last turn can be rewound or continued.

    Packed, it is the count of `lengths`, the count of `logits` and each length, as u32; the logits as f32;
    and `data`.
    """

    lengths: list[int]
    logits: Logits | None
    """The logits after the last token, if the slot kept them."""
    data: Bytes
    """What going back to each of the lengths needs, in a form that only the cache knows."""

    @staticmethod
    def pack(lengths: list[int], logits: Logits | None, data: Iterable[Bytes]) -> list[Bytes]:
        """Returns the parts, for the caller to join to its keys and values in a single copy."""
        logits = np.empty(0, np.float32) if logits is None else logits
        header = np.array([len(lengths), logits.size, *lengths], _NUMBER)
        return [header.view(np.uint8), logits.view(np.uint8), *data]

    @classmethod
    def unpack(cls, packed: Bytes, longest: int) -> "Extras | None":
        """Returns None if `packed` is cut short, or has a length that is not from 1 to `longest`."""
        try:
            count, width = np.frombuffer(packed, _NUMBER, 2).tolist()
            header = np.frombuffer(packed, _NUMBER, 2 + count)
            logits = np.frombuffer(packed, np.float32, width, header.nbytes)
        except ValueError:
            return None
        if not all(0 < at <= longest for at in header[2:]):
            return None
        data = packed[header.nbytes + logits.nbytes :]
        return cls(header[2:].tolist(), logits.copy() if width else None, data)


class SlotCopy(NamedTuple):
    """All that a stateful slot has of `tokens`. Packed, it is `state` and then any `Extras`."""

    tokens: list[int]
    state: Bytes
    saved_states: list[SavedState]
    logits: Logits | None

    def thinned(self) -> "SlotCopy":
        """Returns a copy with fewer saved states, as off the device they cannot be dropped one by one."""
        kept = [each for each in self.saved_states if each.length < len(self.tokens)]
        while has_spare(kept, self.state.size):
            kept = without_one(kept, len(self.tokens))
        return self._replace(saved_states=kept)

    def pack(self) -> Bytes:
        if not self.saved_states and self.logits is None:
            return self.state
        lengths, data = [each.length for each in self.saved_states], (each.data for each in self.saved_states)
        return np.concatenate([self.state, *Extras.pack(lengths, self.logits, data)])

    @classmethod
    def unpack(cls, tokens: list[int], data: Bytes, state_size: int, saved_size: int) -> "SlotCopy | None":
        """Returns None if `data` does not fit those sizes. Only `state` stays a view of it."""
        if data.size == state_size:
            return cls(tokens, data, [], None)
        if (extras := Extras.unpack(data[state_size:], len(tokens) - 1 if saved_size else 0)) is None:
            return None
        lengths, logits, states = extras
        if lengths != sorted(set(lengths)) or states.size != len(lengths) * saved_size:
            return None
        rows = states.reshape(len(lengths), saved_size)
        saved_states = [SavedState(at, row.copy()) for at, row in zip(lengths, rows, strict=True)]
        return cls(tokens, data[:state_size], saved_states, logits)
