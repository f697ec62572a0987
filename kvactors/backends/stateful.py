"""The stateful backend: each conversation owns an InferRequest, and rewinds by masking its positions."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from kvactors.backends.graphs import ROWS_INPUT
from kvactors.backends.inference import Caller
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
    Logits,
    Row,
    SequenceCache,
    Tokens,
    common_prefix,
    copy_now,
)
from kvactors.kvcache.offload import OffloadedBlock, OffloadStore

REQUEST_BYTES = 330_000
"""What a used InferRequest costs beside its KV."""
MIN_DEAD = 128
"""Compaction waits for this many masked positions, and for half as many as are live."""


class RequestState(SequenceCache):
    """`tokens` may run past `length`: a rewind is only carried out by the next step, so redo is free."""

    __slots__ = ("charge", "mask", "offloaded", "request", "tokens")

    def __init__(self, key: CacheKey) -> None:
        super().__init__(key)
        self.tokens: list[int] = []
        self.mask = bytearray()
        """One entry for each position in the request: 1 if it is one of `tokens`."""
        self.request: ov.InferRequest | None = None
        self.offloaded: OffloadedBlock | None = None
        self.charge = 0
        """The bytes of the budget that it takes."""


class StatefulRunner:
    def __init__(self, compiled: ov.CompiledModel, watchdog: float, *, gpu: bool = False) -> None:
        self._call = Caller(compiled, watchdog)
        self._spare = compiled.create_infer_request() if gpu else None
        self._last = 0, 0
        """The positions that the last inference's request had, before and after it."""

    def forward(self, rows: Sequence[Row], requests: Sequence[ov.InferRequest]) -> Logits:
        (row,), (request,) = rows, requests
        self._separate(len(row.slot.mask) - len(row.tokens), len(row.slot.mask))
        output: Logits = self._call(request, self._inputs(*row))[0]
        if len(output) > 1:
            # A request keeps its largest output for good, which the budget knows nothing of.
            output = output.copy()
            request.set_output_tensor(0, ov.Tensor(ov.Type.f32, ov.Shape([1, 1, output.shape[-1]])))
        return output[: row.logits]

    def prime(self, request: ov.InferRequest) -> None:
        """Runs a throw-away token. The GPU plugin ignores state that is set on a request that never ran."""
        self._separate(0, 1)
        self._throw_away(request, 1)

    def _separate(self, past: int, total: int) -> None:
        """The GPU plugin turns to a request's own KV only when shapes change. Two requests of one length
        would share the first one's, so an inference of another length goes between them."""
        last_past, last_total = self._last
        if self._spare is not None and (total == last_total or 0 < past == last_past):
            self._spare.reset_state()
            self._throw_away(self._spare, min({1, 2, 3} - {total, last_total}))
        self._last = past, total

    def _throw_away(self, request: ov.InferRequest, count: int) -> None:
        slot = RequestState(NO_KEY)
        slot.mask += b"\1" * count
        self._call(request, self._inputs(slot, [0] * count, 1))

    def _inputs(self, slot: RequestState, tokens: list[int], wanted: int) -> dict[str, Any]:
        return {
            "input_ids": [tokens],
            "attention_mask": np.array(slot.mask)[None],
            "position_ids": np.arange(slot.length, slot.length + len(tokens))[None],
            "beam_idx": [0],
            ROWS_INPUT: np.arange(len(tokens) - max(wanted, 1), len(tokens)),
        }


class StatefulCache(KvCache[RequestState]):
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
        """Without `masks`, the model cannot be trusted to ignore masked positions, and a rewind replays.

        `prime` readies a new request to have its state set.
        """
        super().__init__(capabilities, can_trim=masks and not layout.recurrent, can_copy=copies)
        self._compiled, self._layout, self._offload, self._prime = compiled, layout, offload, prime
        self._idle: OrderedDict[RequestState, None] = OrderedDict()
        self._used = self._idle_bytes = 0

    def open(self, key: CacheKey = NO_KEY) -> RequestState:
        return RequestState(key)

    def close(self, slot: RequestState) -> None:
        self._clear(slot)
        slot.clear()

    def align(self, slot: RequestState, tokens: Tokens) -> None:
        slot.length = self.restorable(len(slot.tokens), common_prefix(slot.tokens, tokens))

    def fork(self, slot: RequestState, twin: RequestState, tokens: Tokens) -> None:
        length = slot.length
        self.align(slot, tokens)
        image = copy_now(self.export_kv(slot))
        slot.length = length
        if image is not None:
            self.import_kv(twin, image)

    def activate(self, slot: RequestState, length: int, promised: int) -> bool:
        busy = self._used - self._idle_bytes
        if busy + self.cost(length) + promised * self._layout.token_bytes > self.capabilities.budget:
            return False
        self._leave_idle(slot)
        if not slot.length:
            self._clear(slot)
        elif slot.offloaded is not None:
            data, tokens, kept = self._offload.read(slot.offloaded), slot.tokens, slot.length
            self._clear(slot)
            if data is not None and self._load(slot, tokens, data):
                slot.length = kept
        self._compact(slot, length - slot.length)
        return True

    def deactivate(self, slot: RequestState) -> None:
        if slot.request is not None and slot not in self._idle:
            self._idle[slot] = None
            self._idle_bytes += slot.charge

    def reserve(self, slot: RequestState, count: int) -> bool:
        length = slot.length
        self._compact(slot, count)
        return slot.length == length and self._charge(slot, len(slot.mask) + count)

    def locate(self, row: Row) -> ov.InferRequest:
        """The request takes in all that the row feeds. What is not committed is masked later."""
        slot = row.slot
        if slot.request is None:
            slot.request = self._compiled.create_infer_request()
        slot.mask += b"\1" * len(row.tokens)
        slot.tokens = slot.tokens + row.tokens
        return slot.request

    def cost(self, length: int) -> int:
        return REQUEST_BYTES + self._layout.size(length)

    def park(self, slot: RequestState) -> None:
        if slot.request is None:
            return
        if (image := copy_now(self.export_kv(slot))) is None:
            self.close(slot)
        else:
            self._clear(slot)
            self._store(slot, image.tokens, image.data)

    def export_kv(self, slot: RequestState) -> Copying[KvImage | None]:
        tokens, data = slot.tokens[: slot.length] if self.can_copy else [], None
        if tokens and slot.offloaded is None:
            live = np.flatnonzero(slot.mask)[: slot.length]
            data = yield from self._layout.read(slot.request, len(slot.mask), live)
        else:
            if tokens and slot.offloaded and (data := self._offload.read(slot.offloaded)) is not None:
                data = self._layout.shorten(data, len(slot.tokens), slot.length)
            yield 0
        return None if data is None else KvImage(self.capabilities.layout, tokens, data, slot.key)

    def import_kv(self, slot: RequestState, image: KvImage) -> None:
        if image.data.size == self._layout.size(image.length) and self.can_copy:
            if self._load(slot, image.tokens, image.data):
                self.deactivate(slot)
            else:
                self._store(slot, image.tokens, image.data.copy())  # The image may be a mapped file.

    def usage(self, slot: RequestState) -> CacheUsage:
        if (offloaded := slot.offloaded) is not None:
            length = 0 if offloaded.lost else slot.length
            return CacheUsage(length, 0, length, KvUse(**{offloaded.tier: offloaded.size}))
        return CacheUsage(slot.length, 0, 0, KvUse(slot.charge))

    def total_use(self) -> KvUse:
        return KvUse(self._used, self._offload.host_bytes, self._offload.disk_bytes)

    def shutdown(self) -> None:
        self._offload.close()

    def _compact(self, slot: RequestState, coming: int) -> None:
        """Mask what was rewound, and compact if masked positions are many or in the way of `coming` more."""
        if slot.length < len(slot.tokens):
            first = int(np.flatnonzero(slot.mask)[slot.length])
            slot.mask[first:] = bytes(len(slot.mask) - first)
            slot.tokens = slot.tokens[: slot.length]
        dead, total = len(slot.mask) - slot.length, len(slot.mask) + coming
        others = self._used - self._idle_bytes - slot.charge
        in_the_way = total > self.capabilities.context or others + self.cost(total) > self.capabilities.budget
        if dead and (in_the_way or dead > max(MIN_DEAD, slot.length // 2)):
            image = copy_now(self.export_kv(slot))
            self._clear(slot)
            if image is not None:
                self._load(slot, image.tokens, image.data)

    def _load(self, slot: RequestState, tokens: list[int], data: Bytes) -> bool:
        if not self._charge(slot, len(tokens)):
            return False
        slot.request = self._compiled.create_infer_request()
        if self._prime:
            self._prime(slot.request)
        self._layout.write(slot.request, data, len(tokens))
        slot.tokens, slot.mask, slot.length = tokens, bytearray(b"\1" * len(tokens)), len(tokens)
        return True

    def _store(self, slot: RequestState, tokens: list[int], data: Bytes) -> None:
        slot.tokens, slot.mask, slot.length = tokens, bytearray(b"\1" * len(tokens)), len(tokens)
        slot.offloaded = OffloadedBlock(data, partial(self._moved, slot))
        self._offload.put(slot.offloaded)

    def _moved(self, slot: RequestState, tier: Tier | None) -> None:
        if tier is None:
            self.close(slot)

    def _charge(self, slot: RequestState, positions: int) -> bool:
        """Account for a request of that many positions, parking idle conversations to make room."""
        extra = self.cost(positions) - slot.charge
        if self._used - self._idle_bytes + extra > self.capabilities.budget:
            return False
        while self._used + extra > self.capabilities.budget:
            self.park(next(iter(self._idle)))
        slot.charge += extra
        self._used += extra
        return True

    def _leave_idle(self, slot: RequestState) -> None:
        if slot in self._idle:
            del self._idle[slot]
            self._idle_bytes -= slot.charge

    def _clear(self, slot: RequestState) -> None:
        """Drops the request, as reset_state would free nothing."""
        self._leave_idle(slot)
        if slot.offloaded is not None:
            self._offload.discard(slot.offloaded)
        self._used -= slot.charge
        slot.length, slot.charge, slot.request, slot.offloaded = 0, 0, None, None
        slot.tokens, slot.mask = [], bytearray()
