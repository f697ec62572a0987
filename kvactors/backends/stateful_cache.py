"""The stateful backend's KV cache. A rewind masks positions, and takes recurrent state from a saved state."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import openvino as ov

from kvactors._base.sequences import common_prefix
from kvactors.backends.state import StateLayout
from kvactors.events import KvUse, Tier
from kvactors.kvcache.base import (
    NO_KEY,
    Bytes,
    CacheKey,
    CacheUsage,
    Capabilities,
    Copying,
    KvCache,
    KvImage,
    Row,
    Tokens,
    copy_now,
)
from kvactors.kvcache.offload import OffloadedBlock, OffloadStore
from kvactors.kvcache.saved_states import SavedState, SavedStatePool, SlotCopy, SlotWithStates, next_save

REQUEST_BYTES = 330_000
"""What a used InferRequest costs beside its KV."""
MIN_DEAD = 128
"""Compaction waits for this many masked positions, and for half as many as are live."""
MAX_DONORS = 64
"""A prompt can copy its prefix from this many of the slots that ran last."""
COPY_COST = 0.01
"""Copying a token's KV costs about this share of computing it."""


class RequestState(SlotWithStates):
    """A stateful slot. `tokens` may run past `length`: only the next step cuts them, so a redo is free."""

    __slots__ = ("charge", "mask", "offloaded", "offloaded_states", "request", "run_start", "tokens")

    def __init__(self, key: CacheKey) -> None:
        super().__init__(key)
        self.tokens: list[int] = []
        self.mask = bytearray()
        """One entry for each position in the request: 1 if it is one of `tokens`."""
        self.request: ov.InferRequest | None = None
        self.offloaded: OffloadedBlock | None = None
        self.offloaded_states: list[int] = []
        """The lengths of the saved states that are packed in `offloaded`."""
        self.run_start = 0
        """Where the present job started to add a run of tokens, which is a place to save the state."""
        self.charge = 0
        """The bytes of the budget that the slot's request takes."""


class StatefulCache(KvCache[RequestState]):
    """Saved states take only room that no running sequence needs, so admission does not count them.

    A recurrent model may have no paged engine to turn to, so its slots share prefixes here, by copying.
    """

    def __init__(
        self,
        compiled: ov.CompiledModel,
        layout: StateLayout,
        capabilities: Capabilities,
        offload: OffloadStore,
        *,
        masks: bool,
        copies: bool = True,
        prime: Callable[[ov.InferRequest], None] | None = None,
    ) -> None:
        """Without `masks`, the model cannot be trusted to ignore masked positions. A rewind then replays,
        or for a recurrent model copies the positions that stay.

        `prime` readies a new request to have its state set.
        """
        self.saves_state = layout.recurrent and copies
        capabilities = replace(capabilities, shares=self.saves_state, state_bytes=layout.fixed_bytes)
        super().__init__(capabilities, can_trim=masks and not layout.recurrent, can_copy=copies)
        self._compiled, self._layout, self._offload, self._prime = compiled, layout, offload, prime
        self._masks, self._pool = masks, SavedStatePool()
        self._active: set[RequestState] = set()
        self._idle: OrderedDict[RequestState, None] = OrderedDict()
        """The open slots that have a request and are not active, least recently used first."""
        self._used = 0
        """The sum of all slots' charges."""
        self._donors: OrderedDict[RequestState, None] = OrderedDict()
        """The slots that ran most recently, whose prefixes others may copy."""
        self._abandoned: dict[RequestState, None] = {}
        """The donors that have been closed."""

    def open(self, key: CacheKey = NO_KEY) -> RequestState:
        return RequestState(key)

    def close(self, slot: RequestState) -> None:
        """A slot whose prefix others may want leaves its request behind, until the room is needed."""
        self.deactivate(slot)
        if slot in self._donors and slot.request is not None:
            self._idle.pop(slot, None)
            self._abandoned[slot] = slot.next_logits = None
        else:
            self._discard(slot)

    def align(self, slot: RequestState, tokens: Tokens) -> None:
        """An active slot also takes a copy of another's longer prefix, if the model saves states."""
        slot.length = self._reach(slot, tokens)
        if slot in self._active and self.capabilities.shares:
            donor, length = self._best_donor(tokens, slot.key)
            worthwhile = length - slot.length > length * COPY_COST
            if donor and worthwhile and self._could_fit(self.cost(length) - slot.charge):
                self._borrow(slot, donor, tokens)

    def fork(self, slot: RequestState, twin: RequestState, tokens: Tokens) -> None:
        self._fill(twin, self._copy_prefix(slot, tokens))

    def activate(self, slot: RequestState, length: int, promised: int) -> bool:
        if not self._could_fit(self.cost(length) + promised * self._layout.token_bytes):
            return False
        self._idle.pop(slot, None)
        self._active.add(slot)
        if not slot.length:
            self._clear(slot)
        elif slot.offloaded is not None:
            self._reload(slot)
        self._compact(slot, length - slot.length)
        slot.run_start = slot.length if length - slot.length > 1 else 0
        return True

    def deactivate(self, slot: RequestState) -> None:
        self._active.discard(slot)
        if slot.request is not None:
            self._idle[slot] = None

    def reserve(self, slot: RequestState, count: int, drafted: int = 0) -> bool:
        length = slot.length
        self._compact(slot, count + drafted)
        if slot.length != length or not self._charge(slot, len(slot.mask) + count + drafted):
            return False
        due = self.saves_state and length in (slot.run_start, next_save(length, slot.boundaries))
        if due and length and slot.current is None and self._make_room(self._layout.fixed_bytes):
            self._pool.add(slot, SavedState(length, self._layout.read_recurrent(slot.request)))
        return True

    def longest_row(self, slot: RequestState) -> int:
        """A request's state can be copied only between steps, so a row ends where the next save is due."""
        if self.saves_state:
            return next_save(slot.length + 1, slot.boundaries) - slot.length
        return self.capabilities.chunk

    def locate(self, row: Row) -> ov.InferRequest:
        """The request takes in all that the row feeds. What is not committed is masked later."""
        slot = row.slot
        if slot.request is None:
            slot.request = self._compiled.create_infer_request()
        slot.mask += b"\1" * len(row.tokens)
        slot.tokens = slot.tokens + row.tokens
        self._offer(slot)
        return slot.request

    def cost(self, length: int) -> int:
        return REQUEST_BYTES + self._layout.size(length)

    def park(self, slot: RequestState) -> None:
        if slot.request is None:
            return
        if (copy := copy_now(self._read(slot))) is None:
            self._discard(slot)
        else:
            self._clear(slot)
            self._park_copy(slot, copy)

    def export_kv(self, slot: RequestState) -> Copying[KvImage | None]:
        copy = yield from self._read(slot)
        return copy and KvImage(self.capabilities.layout, copy.tokens, copy.thinned().pack(), slot.key)

    def import_kv(self, slot: RequestState, image: KvImage) -> None:
        if self.can_copy and (copy := self._unpack(image.tokens, image.data)):
            self._fill(slot, copy if self.saves_state else copy._replace(saved_states=[]))

    def usage(self, slot: RequestState) -> CacheUsage:
        if (offloaded := slot.offloaded) is not None:
            length = 0 if offloaded.lost else slot.length
            return CacheUsage(length, 0, length, KvUse(**{offloaded.tier: offloaded.size}))
        return CacheUsage(slot.length, 0, 0, KvUse(slot.charge + sum(c.data.size for c in slot.saved_states)))

    def total_use(self) -> KvUse:
        abandoned = list(self._abandoned)
        states = Counter(saved for slot in abandoned for saved in slot.saved_states)
        cached = sum(slot.charge for slot in abandoned)
        cached += sum(saved.data.size for saved, count in states.items() if count == saved.ref_count)
        held = self._used + self._pool.size - cached
        return KvUse(held, self._offload.host_bytes, self._offload.disk_bytes, cached)

    def match_prefix(self, tokens: Tokens, key: CacheKey = NO_KEY) -> int:
        return self._best_donor(tokens, key)[1]

    def reset_prefix_cache(self) -> None:
        while self._abandoned:
            self._discard(next(iter(self._abandoned)))

    def shutdown(self) -> None:
        self._offload.close()

    def _reach(self, slot: RequestState, tokens: Tokens) -> int:
        """The longest prefix of `tokens` that `slot` can go back to, or forward to."""
        shared = common_prefix(slot.tokens, tokens)
        saved = slot.offloaded_states or [each.length for each in slot.saved_states]
        return max([self.restorable(len(slot.tokens), shared), *(at for at in saved if at <= shared)])

    def _best_donor(self, tokens: Tokens, key: CacheKey) -> tuple[RequestState | None, int]:
        reaches = [(each, self._reach(each, tokens)) for each in list(self._donors) if each.key == key]
        return max(reaches, key=lambda pair: pair[1], default=(None, 0))

    def _offer(self, slot: RequestState) -> None:
        """Makes `slot` the most recent donor. The oldest beyond MAX_DONORS is forgotten."""
        if not self.capabilities.shares:
            return
        self._donors[slot] = None
        self._donors.move_to_end(slot)
        if len(self._donors) > MAX_DONORS:
            oldest, _ = self._donors.popitem(last=False)
            if oldest in self._abandoned:
                self._discard(oldest)

    def _borrow(self, slot: RequestState, donor: RequestState, tokens: Tokens) -> None:
        if (copy := self._copy_prefix(donor, tokens)) is None:
            return
        superseded = all(each.length <= len(copy.tokens) for each in donor.saved_states)
        if donor in self._abandoned and superseded:
            self._discard(donor)
        self._clear(slot)
        self._load(slot, copy)
        slot.run_start, slot.next_logits = slot.length, None

    def _copy_prefix(self, slot: RequestState, tokens: Tokens) -> SlotCopy | None:
        length, slot.length = slot.length, self._reach(slot, tokens)
        copy = copy_now(self._read(slot))
        slot.length = length
        return copy

    def _compact(self, slot: RequestState, coming: int) -> None:
        """Carries out a rewind, and compacts if masked positions are many or in the way of `coming` more."""
        if slot.length < len(slot.tokens):
            if not self._masks:
                self._reload(slot)
                return
            first = int(np.flatnonzero(slot.mask)[slot.length])
            slot.mask[first:] = bytes(len(slot.mask) - first)
            slot.tokens = slot.tokens[: slot.length]
            if saved := slot.current:
                self._layout.write(slot.request, saved.data, 0)
                self._pool.keep(slot, slot.reached)
        if dead := len(slot.mask) - slot.length:
            total = len(slot.mask) + coming
            fits = total <= self.capabilities.context and self._could_fit(self.cost(total) - slot.charge)
            if not fits or dead > max(MIN_DEAD, slot.length // 2):
                self._reload(slot)

    def _read(self, slot: RequestState) -> Copying[SlotCopy | None]:
        """Copies the slot's first `length` tokens, as they are when the copy starts."""
        tokens = slot.tokens[: slot.length] if self.can_copy else []
        logits = slot.kept_logits(len(tokens))
        if tokens and slot.offloaded is None:
            saved_states, live = slot.reached, np.flatnonzero(slot.mask)[: slot.length]
            recurrent = slot.current.data if slot.current else None
            state = yield from self._layout.read(slot.request, len(slot.mask), live, recurrent)
            return None if state is None else SlotCopy(tokens, state, saved_states, logits)
        data = self._offload.read(slot.offloaded) if tokens and slot.offloaded else None
        copy = None if data is None else self._unpack(slot.tokens, data)
        yield 0
        if copy and len(tokens) < len(copy.tokens):
            saved_states = [each for each in copy.saved_states if each.length <= len(tokens)]
            recurrent = saved_states[-1].data if saved_states else None
            state = self._layout.shorten(copy.state, len(copy.tokens), len(tokens), recurrent)
            return SlotCopy(tokens, state, saved_states, logits)
        return copy and copy._replace(logits=logits)

    def _unpack(self, tokens: list[int], data: Bytes) -> SlotCopy | None:
        return SlotCopy.unpack(tokens, data, self._layout.size(len(tokens)), self._layout.fixed_bytes)

    def _fill(self, slot: RequestState, copy: SlotCopy | None) -> None:
        """Gives `copy` to an empty, idle slot: on the device if there is room, and otherwise parked."""
        if copy is None:
            return
        slot.next_logits = None if copy.logits is None else (len(copy.tokens), copy.logits)
        self._offer(slot)
        self._active.add(slot)  # So that the room for its saved states does not come from itself.
        loaded = self._load(slot, copy)
        self.deactivate(slot)
        if not loaded:
            self._park_copy(slot, copy._replace(state=copy.state.copy()))  # It may be a mapped file.

    def _reload(self, slot: RequestState) -> None:
        """Moves the slot into a new request, which gets only the live positions."""
        copy = copy_now(self._read(slot))
        self._clear(slot)
        if copy is not None:
            self._load(slot, copy)

    def _load(self, slot: RequestState, copy: SlotCopy) -> bool:
        if not self._charge(slot, len(copy.tokens)):
            return False
        slot.request = self._compiled.create_infer_request()
        if self._prime:
            self._prime(slot.request)
        self._layout.write(slot.request, copy.state, len(copy.tokens))
        _set_tokens(slot, copy.tokens)
        for saved in copy.saved_states:
            if saved.ref_count or self._make_room(saved.data.size):
                self._pool.add(slot, saved)
        return True

    def _park_copy(self, slot: RequestState, copy: SlotCopy) -> None:
        copy = copy.thinned()._replace(logits=None)  # The slot keeps those.
        _set_tokens(slot, copy.tokens)
        slot.offloaded_states = [each.length for each in copy.saved_states]
        slot.offloaded = OffloadedBlock(copy.pack(), partial(self._moved, slot))
        self._offload.put(slot.offloaded)

    def _moved(self, slot: RequestState, tier: Tier | None) -> None:
        if tier is None:
            self._discard(slot)

    def _charge(self, slot: RequestState, positions: int) -> bool:
        """Charges the budget for a request of that many positions. Returns False if there is no room."""
        if not self._make_room(extra := self.cost(positions) - slot.charge):
            return False
        slot.charge += extra
        self._used += extra
        return True

    def _could_fit(self, size: int) -> bool:
        """Whether `size` bytes fit beside the requests of the active slots."""
        return sum(slot.charge for slot in self._active) + size <= self.capabilities.budget

    def _make_room(self, size: int) -> bool:
        """Drops abandoned slots, thins saved states, parks idle slots, and last drops any saved state."""
        while self._used + self._pool.size + size > self.capabilities.budget:
            if not self._could_fit(size):
                return False
            if self._abandoned:
                self._discard(next(iter(self._abandoned)))
            elif self._pool.drop_spare(self._layout.size):
                continue
            elif self._idle:
                self.park(next(iter(self._idle)))
            else:
                self._pool.drop_any()
        return True

    def _discard(self, slot: RequestState) -> None:
        self._abandoned.pop(slot, None)
        self._donors.pop(slot, None)
        self._clear(slot)
        slot.clear()

    def _clear(self, slot: RequestState) -> None:
        """Empties the slot. Its request is dropped, as `reset_state` would free nothing."""
        self._idle.pop(slot, None)
        self._pool.keep(slot, [])
        if slot.offloaded is not None:
            self._offload.discard(slot.offloaded)
        self._used -= slot.charge
        slot.charge, slot.request, slot.offloaded, slot.offloaded_states = 0, None, None, []
        _set_tokens(slot, [])


def _set_tokens(slot: RequestState, tokens: list[int]) -> None:
    slot.tokens, slot.mask, slot.length = tokens, bytearray(b"\1" * len(tokens)), len(tokens)
