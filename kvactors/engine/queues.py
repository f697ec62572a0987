"""Admission: which sequences run, which wait, and which give way when seats or KV run out."""

from typing import Any

from kvactors.engine.sequence import Sequence
from kvactors.engine.tenants import Tenant
from kvactors.kvcache.base import CacheKey, KvCache, SequenceCache

PRIORITY_STEPS = 64
"""One point of priority is worth having waited this many steps, so that nobody waits for ever."""
EFFICIENT_STEPS = 512
"""Efficient work queues as if it had come this many steps later."""
TIME_SLICE = 256
"""After this many steps of decoding, a running sequence is preempted for one that waits."""
SEAT_WAIT = 3
"""A tenant with no seat for this many steps preempts the sequence that has been running longest."""
HEADROOM = 32
"""Tokens that each running sequence should be able to add before another is admitted."""


class Queues:
    """Each tenant has a queue of its own, and a free seat goes to the tenant that has the fewest.

    A preempted sequence may lose its KV and have to replay it. It then has a *debt*: it is not preempted for
    anyone's turn until it has computed as many new tokens as it has ever replayed, and admission leaves
    room for those. So every sequence finishes, having replayed at most about twice its own length.
    """

    cache: KvCache[Any]

    def __init__(self, policy: str) -> None:
        self.slots: dict[int, SequenceCache] = {}
        """Each seq_id's KV, whether or not it has a sequence."""
        self.running: dict[Sequence, Tenant] = {}
        self.waiting: dict[Sequence, Tenant] = {}
        self.changed: dict[Sequence, None] = {}
        """Sequences with news that the engine has yet to report."""
        self.now = 0
        """Steps so far."""
        self._policy = policy
        self._tenants: dict[str, Tenant] = {}

    def slot(self, seq_id: int, key: CacheKey) -> SequenceCache:
        """Returns the slot of `seq_id`. A slot under another key is useless, and is replaced."""
        if seq_id not in self.slots or self.slots[seq_id].key != key:
            self.free(seq_id)
            self.slots[seq_id] = self.cache.open(key)
        return self.slots[seq_id]

    def free(self, seq_id: int) -> None:
        if (slot := self.slots.pop(seq_id, None)) is not None:
            self.cache.close(slot)

    def add(self, sequence: Sequence) -> None:
        """Queues `sequence` last for its priority.

        A job that comes back with its next part keeps its place if it has had to replay, or it might
        replay its prompt for every part.
        """
        if not sequence.replayed:
            sequence.rank = self.now + _handicap(sequence)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if tenant := self.waiting.pop(sequence, None):
            tenant.remove(sequence)
        elif tenant := self.running.pop(sequence, None):
            tenant.seats, tenant.seated_at = tenant.seats - 1, self.now
            sequence.reached = max(sequence.reached, sequence.slot.length)
            self.cache.deactivate(sequence.slot)
        if tenant and not tenant.seats and not tenant.waiting:
            del self._tenants[sequence.cache_key.tenant]

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to its place in the queue. Its KV may then be offloaded."""
        self.remove(sequence)
        self._enqueue(sequence)
        self.changed[sequence] = None

    def expendability(self, sequence: Sequence) -> tuple[bool, int, int]:
        """When KV runs out, the running sequence with the greatest of these is preempted."""
        return not sequence.debt, self.running[sequence].seats, sequence.rank

    def detach(self) -> None:
        """Forgets the cache without calling it. With the next cache, the sequences replay their tokens."""
        running, self.running, self.slots = self.running, {}, {}
        vars(self).pop("cache", None)
        for sequence, tenant in running.items():
            tenant.seats = 0
            self.preempt(sequence)
        for sequence in self.waiting:
            sequence.slot = SequenceCache()

    def admit(self) -> list[Sequence]:
        """Starts waiting sequences, strictly in order, while there is room. Returns those that now run."""
        if self._policy == "static_batch" and self.running:
            return []
        admitted: dict[Sequence, None] = {}
        while self.waiting:
            tenant = min((each for each in self._tenants.values() if each.waiting), key=_claim)
            if self._start(sequence := tenant.first()):
                admitted[sequence] = None
            elif self._policy != "max_utilization" or not self._make_way(sequence, admitted):
                break
        return list(admitted)

    def least_served_first(self) -> list[Sequence]:
        running = self.running
        return sorted(running, key=lambda each: (running[each].served_at, each.root.served, each.rank))

    def charge(self, served: list[tuple[Sequence, int]]) -> None:
        """Notes a step in which each sequence, least served first, fed that many tokens.

        Tenants take turns at the prompt chunk, and at a step that has a single row. Within a tenant,
        sequences follow weighted fair queueing.
        """
        self.now += 1
        seen = set()
        for sequence, tokens in served:
            tenant, root = self.running[sequence], sequence.root
            if tenant not in seen:
                seen.add(tenant)
                tenant.virtual_now = max(tenant.virtual_now, root.served)
            root.served = max(root.served, tenant.virtual_now) + (1 + tokens / 8) / sequence.weight
            if sequence.phase == "decode":
                sequence.decoded += 1
            if sequence.phase == "prefill" or len(served) == 1:
                # Of two that shared a chunk, the one that got only the remainder goes first next time.
                tenant.served_at = self.now + tokens / (tokens + 1)

    def _enqueue(self, sequence: Sequence) -> None:
        if (name := sequence.cache_key.tenant) not in self._tenants:
            self._tenants[name] = Tenant(self.now)
        sequence.phase, self.waiting[sequence] = "queued", self._tenants[name]
        self._tenants[name].add(sequence)

    def _start(self, sequence: Sequence) -> bool:
        cache, running = self.cache, self.running
        if len(running) >= cache.capabilities.active:
            return False
        if running and self._policy != "max_utilization":
            worst = sum(cache.cost(len(each.tokens) + each.remaining) for each in (sequence, *running))
            if worst > cache.capabilities.budget:
                return False
        slot = sequence.slot = self.slot(sequence.seq_id, sequence.cache_key)
        slot.boundaries = sequence.boundaries
        cache.align_for_logits(slot, sequence.tokens, sequence.wanted)
        if not cache.activate(slot, len(sequence.tokens), self._promised(sequence)):
            return False
        tenant = running[sequence] = self.waiting.pop(sequence)
        tenant.remove(sequence)
        tenant.seats, tenant.seated_at = tenant.seats + 1, self.now
        sequence.root.served = max(sequence.root.served, tenant.virtual_now)
        sequence.replayed += max(0, sequence.reached - slot.length)
        sequence.phase, self.changed[sequence] = "prefill", None
        return True

    def _promised(self, joining: Sequence) -> int:
        """Tokens to leave room for. Replies grow together, so all must fit until the last debt is paid."""
        if not self.running:
            return 0
        owed = joining.replayed + max(0, joining.reached - joining.slot.length)
        growth = max(HEADROOM, owed, *(each.debt for each in self.running))
        own = min(joining.remaining, growth) if growth > HEADROOM else 0
        return own + sum(each.pending + min(each.remaining, growth) for each in self.running)

    def _make_way(self, waiting: Sequence, admitted: dict[Sequence, None]) -> bool:
        """Preempts one sequence for `waiting`: of a tenant with more than its share, or else one whose
        time slice is over. Returns whether there was one."""
        running, share = self.running, self.waiting[waiting].seats + 1
        able = [each for each in running if each not in admitted and not each.debt]
        if not waiting.efficient and (greedy := [each for each in able if running[each].seats > share]):
            self.preempt(max(greedy, key=lambda each: (running[each].seats, -each.slot.length, each.rank)))
            return True
        for sequence in able:
            if sequence.decoded >= TIME_SLICE and (rank := self.now + _handicap(sequence)) > waiting.rank:
                sequence.rank, sequence.decoded = rank, 0
                self.preempt(sequence)
                return True
        if able and not admitted and self._is_owed_seat(waiting):
            self.preempt(able[0])
            return True
        return False

    def _is_owed_seat(self, waiting: Sequence) -> bool:
        """Seats change hands quickly only where that costs nothing: all who take turns keep their KV."""
        tenant, capabilities = self.waiting[waiting], self.cache.capabilities
        if tenant.seats or self.now - tenant.seated_at < SEAT_WAIT or waiting.efficient:
            return False
        if len(self.running) < capabilities.active or not capabilities.shares:
            return False
        rivals = [*self.running, *(each.first() for each in self._tenants.values() if each.waiting)]
        return sum(self.cache.cost(len(each.tokens) + HEADROOM) for each in rivals) <= capabilities.budget


def _handicap(sequence: Sequence) -> int:
    """How many steps later than its arrival a sequence queues."""
    return EFFICIENT_STEPS * sequence.efficient - PRIORITY_STEPS * sequence.options.priority


def _claim(tenant: Tenant) -> tuple[int, int]:
    """The waiting tenant with the least of these gets the next seat."""
    return tenant.seats, tenant.seated_at + _handicap(tenant.first())
