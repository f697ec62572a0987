"""A tenant's queue, and the record of its service by which tenants share a device equally."""

import heapq
import itertools

from kvactors.engine.sequence import Sequence


class Tenant:
    """The sequences that have one `CacheKey.tenant`. It lasts while any of them waits or runs."""

    def __init__(self, now: int) -> None:
        self.waiting: dict[Sequence, int] = {}
        """The serial number of each waiting sequence's heap entry. Other entries are stale."""
        self.seats = 0
        """How many of the tenant's sequences are running."""
        self.seated_at = now
        """The step at which the tenant last took or gave up a seat."""
        self.served_at = float(now)
        """The step in which the tenant last got a prompt chunk, or had the device to itself."""
        self.virtual_now = 0.0
        """The virtual time of the tenant's least served sequence, from which a new one starts."""
        self._heap: list[tuple[int, int]] = []
        self._entries: dict[int, Sequence] = {}
        self._serials = itertools.count()

    def add(self, sequence: Sequence) -> None:
        # Among equal ranks, one that was preempted comes before those that have yet to start.
        serial = self.waiting[sequence] = next(self._serials) * (-1 if sequence.reached else 1)
        self._entries[serial] = sequence
        heapq.heappush(self._heap, (sequence.rank, serial))

    def remove(self, sequence: Sequence) -> None:
        del self._entries[self.waiting.pop(sequence)]
        if len(self._heap) > 2 * len(self.waiting) + 64:
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._entries)

    def first(self) -> Sequence:
        """The waiting sequence with the lowest rank. There must be one."""
        while self._heap[0][1] not in self._entries:
            heapq.heappop(self._heap)
        return self._entries[self._heap[0][1]]
