"""Admission: which sequences are running, which wait, and in what order."""

import heapq
import itertools
from typing import Any

from kvactors.engine.sequence import Sequence
from kvactors.kvcache.base import CacheKey, KvCache, SequenceCache

PRIORITY_STEPS = 64
"""One point of priority is worth having waited this many steps, so that nobody waits for ever."""
EFFICIENT_STEPS = 512
"""Efficient work queues as if it had come this many steps later."""
TIME_SLICE = 256
"""After this many steps of its own, a running sequence is preempted for one that waits."""
HEADROOM = 32
"""Tokens that each running sequence should be able to add before another is admitted."""


class Queues:
    """No call looks at more of the waiting sequences than those that it admits, and the next."""

    cache: KvCache[Any]

    def __init__(self, policy: str) -> None:
        self.slots: dict[int, SequenceCache] = {}
        """Each seq_id's KV, whether or not it has a sequence."""
        self.running: dict[Sequence, None] = {}
        self.waiting: dict[Sequence, int] = {}
        """With the serial number of its heap entry. Entries of removed sequences are skipped lazily."""
        self.changed: dict[Sequence, None] = {}
        """Sequences with news that the engine has yet to report."""
        self.now = 0
        """Steps so far."""
        self._policy = policy
        self._heap: list[tuple[int, int]] = []
        self._entries: dict[int, Sequence] = {}
        self._serials = itertools.count()
        self._virtual_now = 0.0

    def slot(self, seq_id: int, key: CacheKey) -> SequenceCache:
        """KV under another key is of no use, so it is dropped."""
        if seq_id not in self.slots or self.slots[seq_id].key != key:
            self.free(seq_id)
            self.slots[seq_id] = self.cache.open(key)
        return self.slots[seq_id]

    def free(self, seq_id: int) -> None:
        if (slot := self.slots.pop(seq_id, None)) is not None:
            self.cache.close(slot)

    def add(self, sequence: Sequence) -> None:
        """To the back of the queue, for its priority."""
        sequence.rank = self._rank(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self._entries[self.waiting.pop(sequence)]
            if len(self._heap) > 2 * len(self.waiting) + 64:
                self._heap = sorted(entry for entry in self._heap if entry[1] in self._entries)
        elif sequence in self.running:
            del self.running[sequence]
            self.cache.deactivate(sequence.slot)

    def preempt(self, sequence: Sequence) -> None:
        """Back to its place in the queue. Its KV may now be offloaded."""
        self.remove(sequence)
        self._enqueue(sequence)
        self.changed[sequence] = None

    def detach(self) -> None:
        """Forget the cache, without calling it. Given another, the sequences replay their tokens."""
        running, self.running, self.slots = self.running, {}, {}
        vars(self).pop("cache", None)
        for sequence in running:
            self.preempt(sequence)
        for sequence in self.waiting:
            sequence.slot = SequenceCache()

    def admit(self) -> list[Sequence]:
        """Start waiting sequences, strictly in order, while there is room."""
        admitted: list[Sequence] = []
        if self._policy == "static_batch" and self.running:
            return admitted
        while self._heap:
            sequence = self._entries.get(self._heap[0][1])
            if sequence is None:
                heapq.heappop(self._heap)
            elif self._start(sequence):
                admitted.append(sequence)
            elif not self._end_a_time_slice(sequence):
                break
        return admitted

    def least_served_first(self) -> list[Sequence]:
        return sorted(self.running, key=lambda sequence: (sequence.root.served, sequence.rank))

    def charge(self, served: list[tuple[Sequence, int]]) -> None:
        """Weighted fair queueing: note a step in which each sequence, least served first, fed that much."""
        self.now += 1
        self._virtual_now = max(self._virtual_now, served[0][0].root.served)
        for sequence, tokens in served:
            weight, root = 2.0 ** max(-4, min(sequence.options.priority, 4)), sequence.root
            root.served = max(root.served, self._virtual_now) + (1 + tokens / 8) / weight
            sequence.steps += 1

    def _rank(self, sequence: Sequence) -> int:
        return self.now - PRIORITY_STEPS * sequence.options.priority + EFFICIENT_STEPS * sequence.efficient

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.phase = "queued"
        serial = self.waiting[sequence] = next(self._serials)
        self._entries[serial] = sequence
        heapq.heappush(self._heap, (sequence.rank, serial))

    def _start(self, sequence: Sequence) -> bool:
        cache, running = self.cache, self.running
        if len(running) >= cache.capabilities.active:
            return False
        if running and self._policy != "max_utilization":
            worst = sum(cache.cost(len(each.tokens) + each.remaining) for each in (sequence, *running))
            if worst > cache.capabilities.budget:
                return False
        slot = sequence.slot = self.slot(sequence.seq_id, sequence.cache_key)
        # A position is computed again for its logits, unless the slot has kept those.
        kept = slot.next_logits is not None and slot.next_logits[0] == sequence.wanted + 1
        cache.align(slot, sequence.tokens[: sequence.wanted + kept])
        promised = sum(other.pending + min(other.remaining, HEADROOM) for other in running)
        if not cache.activate(slot, len(sequence.tokens), promised):
            return False
        self.remove(sequence)
        sequence.root.served = max(sequence.root.served, self._virtual_now)
        sequence.steps, sequence.phase = 0, "prefill"
        running[sequence] = self.changed[sequence] = None
        return True

    def _end_a_time_slice(self, waiting: Sequence) -> bool:
        """Requeue a sequence that has had its time slice, if it would then be behind `waiting`."""
        if self._policy == "max_utilization":
            for sequence in self.running:
                if sequence.steps >= TIME_SLICE and self._rank(sequence) > waiting.rank:
                    sequence.rank = self._rank(sequence)
                    self.preempt(sequence)
                    return True
        return False
