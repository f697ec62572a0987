"""Checkpoints of recurrent state: where they are taken, which are worth keeping, and how they travel.

Recurrent state sums up every token so far, so it cannot be cut as keys and values can. A slot keeps copies
of it from earlier lengths, and a rewind goes back to the nearest one and replays from there.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvactors.kvcache.base import Bytes, CacheKey, Logits, SequenceCache, Tokens

INTERVAL = 256
"""Tokens between two checkpoints, at most."""
MIN_KEPT = 4
_LAST_TURN = 3
"""A turn has up to this many boundaries: its two messages' starts, and the prompt's end."""
_NUMBER = np.dtype("<u4")


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The recurrent state after `length` tokens. Forks share it."""

    length: int
    data: Bytes
    ref_count: int = 0


def next_checkpoint(length: int, boundaries: Tokens) -> int:
    """The first length from `length` on at which a checkpoint is due.

    That is one token short of a boundary, as a log that is cut there feeds its last token again for logits.
    """
    regular, at = -(-length // INTERVAL) * INTERVAL, bisect_right(boundaries, length)
    return min(regular, boundaries[at] - 1) if at < len(boundaries) else regular


def without_one(checkpoints: list[Checkpoint], length: int) -> list[Checkpoint]:
    """Those of a slot that has `length` tokens, less the one that is least useful.

    One is worth the replay that it saves over the one before it, divided by its distance from the end, since
    long rewinds are rare. Those of the last turn go last, and those that only a redo could reach go first.
    """
    if checkpoints[-1].length > length:
        return checkpoints[:-1]
    lengths = [each.length for each in checkpoints]
    last_turn = [at for at in lengths if at % INTERVAL and at < length][-_LAST_TURN:]
    worth = [
        (at == length or at in last_turn, (at - before) / (length - at) if at < length else math.inf)
        for before, at in zip([0, *lengths], lengths, strict=False)
    ]
    least = worth.index(min(worth))
    return checkpoints[:least] + checkpoints[least + 1 :]


def has_spare(checkpoints: list[Checkpoint], state_size: int) -> bool:
    """Short of room, checkpoints may take as much as the slot's own state does, and MIN_KEPT always stay."""
    return len(checkpoints) > MIN_KEPT and len(checkpoints) * checkpoints[0].data.size > state_size


class CheckpointedSlot(SequenceCache):
    __slots__ = ("checkpoints",)

    def __init__(self, key: CacheKey) -> None:
        super().__init__(key)
        self.checkpoints: list[Checkpoint] = []
        """In rising order. The list is replaced and never changed, as other threads read it."""

    @property
    def reached(self) -> list[Checkpoint]:
        """Its checkpoints, less those that it was rewound past."""
        return [each for each in self.checkpoints if each.length <= self.length]

    @property
    def current(self) -> Checkpoint | None:
        return next((each for each in self.checkpoints if each.length == self.length), None)


class CheckpointPool:
    """The checkpoints on one device. One that several slots hold counts once."""

    def __init__(self) -> None:
        self.size = 0
        self._slots: dict[CheckpointedSlot, None] = {}
        """Those that have any. The one that has gone longest without a new one comes first."""

    def add(self, slot: CheckpointedSlot, checkpoint: Checkpoint) -> None:
        """It is later than any that the slot has."""
        self.size += 0 if checkpoint.ref_count else checkpoint.data.size
        checkpoint.ref_count += 1
        slot.checkpoints = [*slot.checkpoints, checkpoint]
        self._slots.pop(slot, None)
        self._slots[slot] = None

    def keep(self, slot: CheckpointedSlot, kept: list[Checkpoint]) -> None:
        """Let go of the slot's others."""
        for checkpoint in set(slot.checkpoints).difference(kept):
            checkpoint.ref_count -= 1
            self.size -= 0 if checkpoint.ref_count else checkpoint.data.size
        slot.checkpoints = kept
        if not kept:
            self._slots.pop(slot, None)

    def drop_spare(self, state_size: Callable[[int], int]) -> bool:
        """Takes one from a slot that has some to spare, if any has. `state_size` is given its length."""
        for slot in self._slots:
            if has_spare(slot.checkpoints, state_size(slot.length)):
                self.keep(slot, without_one(slot.checkpoints, slot.length))
                return True
        return False

    def drop_any(self) -> None:
        """Takes one from the slot that has the most. No slot may be waiting to go back to one."""
        slot = max(self._slots, key=lambda slot: len(slot.checkpoints))
        self.keep(slot, without_one(slot.checkpoints, slot.length))


class SlotCopy(NamedTuple):
    """All that a stateful slot has of `tokens`. docs/snapshots.md specifies its packed form."""

    tokens: list[int]
    state: Bytes
    checkpoints: list[Checkpoint]
    logits: Logits | None
    """Those after the last token, if the slot kept them."""

    def thinned(self) -> "SlotCopy":
        """For leaving the device, where checkpoints are neither shared nor dropped one by one."""
        kept = [each for each in self.checkpoints if each.length < len(self.tokens)]
        while has_spare(kept, self.state.size):
            kept = without_one(kept, len(self.tokens))
        return self._replace(checkpoints=kept)

    def pack(self) -> Bytes:
        if not self.checkpoints and self.logits is None:
            return self.state
        index = np.array([len(self.checkpoints), *(each.length for each in self.checkpoints)], _NUMBER)
        logits = [] if self.logits is None else [self.logits.view(np.uint8)]
        return np.concatenate(
            [self.state, index.view(np.uint8), *(c.data for c in self.checkpoints), *logits]
        )

    @classmethod
    def unpack(
        cls, tokens: list[int], data: Bytes, state_size: int, checkpoint_size: int
    ) -> "SlotCopy | None":
        """None if `data` does not fit those sizes. Only `state` stays a view of it."""
        if data.size == state_size:
            return cls(tokens, data, [], None)
        try:
            count = int(np.frombuffer(data, _NUMBER, 1, state_size)[0])
            lengths = np.frombuffer(data, _NUMBER, count, state_size + _NUMBER.itemsize).tolist()
            start = state_size + (1 + count) * _NUMBER.itemsize
            copies = np.frombuffer(data, np.uint8, count * checkpoint_size, start)
            logits = np.frombuffer(data, np.float32, -1, start + copies.size)
        except ValueError:
            return None
        if lengths != sorted({at for at in lengths if 0 < at < len(tokens) and checkpoint_size}):
            return None
        rows = copies.reshape(count, checkpoint_size)
        checkpoints = [Checkpoint(at, row.copy()) for at, row in zip(lengths, rows, strict=True)]
        return cls(tokens, data[:state_size], checkpoints, logits.copy() if logits.size else None)
