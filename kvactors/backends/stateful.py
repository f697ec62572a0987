"""The stateful engine: each conversation owns an InferRequest, and rewinds by masking its positions."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import openvino as ov

from kvactors.backends.graphs import ROWS_INPUT
from kvactors.backends.inference import Caller
from kvactors.backends.state import StateLayout
from kvactors.events import KvUse, Tier
from kvactors.kvcache.base import (
    Bytes,
    CacheUsage,
    Capabilities,
    KvImage,
    Logits,
    Row,
    SequenceCache,
    Tokens,
    common_prefix,
)
from kvactors.kvcache.offload import OffloadedBlock, OffloadStore

REQUEST_BYTES = 330_000
"""What a used InferRequest costs beside its KV."""
MIN_DEAD = 128
"""Compaction waits for this many masked positions, and for half as many as are live."""


class Owned(SequenceCache):
    """`tokens` may run past `length`: a rewind is only carried out by the next step, so redo is free."""

    __slots__ = ("charge", "mask", "offloaded", "request", "tokens")

    def __init__(self) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.mask = bytearray()
        """One entry for each position in the request: 1 if it is one of `tokens`."""
        self.request: ov.InferRequest | None = None
        self.offloaded: OffloadedBlock | None = None
        self.charge = 0


class StatefulEngine:
    def __init__(
        self,
        compiled: ov.CompiledModel,
        layout: StateLayout,
        capabilities: Capabilities,
        offload: OffloadStore,
        watchdog: float,
        masks: bool,
    ) -> None:
        """Without `masks`, the model cannot be trusted to ignore masked positions, and a rewind replays."""
        self.capabilities = capabilities
        self._compiled, self._layout, self._offload = compiled, layout, offload
        self._call = Caller(compiled, watchdog)
        self._masks = masks and not layout.recurrent
        self._copies = True
        self._idle: OrderedDict[Owned, None] = OrderedDict()
        self._used = self._idle_bytes = 0

    @property
    def can_trim(self) -> bool:
        return self._masks and self._copies

    def open(self) -> Owned:
        return Owned()

    def close(self, slot: Owned) -> None:
        self._clear(slot)

    def align(self, slot: Owned, tokens: Tokens) -> None:
        length = common_prefix(slot.tokens, tokens)
        slot.length = length if self._masks or length == len(slot.tokens) else 0

    def fork(self, slot: Owned, twin: Owned, tokens: Tokens) -> None:
        length = slot.length
        self.align(slot, tokens)
        image = self.export(slot)
        slot.length = length
        if image is not None:
            self.import_kv(twin, tokens, image)

    def activate(self, slot: Owned, length: int, promised: int) -> bool:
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
        self._settle(slot, length - slot.length)
        return True

    def deactivate(self, slot: Owned) -> None:
        if slot.request is not None and slot not in self._idle:
            self._idle[slot] = None
            self._idle_bytes += slot.charge

    def reserve(self, slot: Owned, count: int) -> bool:
        length = slot.length
        self._settle(slot, count)
        return slot.length == length and self._charge(slot, len(slot.mask) + count)

    def run(self, rows: Sequence[Row]) -> Logits:
        ((slot, tokens, wanted),) = rows
        if slot.request is None:
            slot.request = self._compiled.create_infer_request()
        slot.mask += b"\1" * len(tokens)
        slot.tokens = slot.tokens + tokens
        output: Logits = self._call(slot.request, self._inputs(slot, tokens, wanted))[0]
        if len(output) > 1:
            # A request keeps its largest output for good, which the budget knows nothing of.
            output = output.copy()
            slot.request.set_output_tensor(0, ov.Tensor(ov.Type.f32, ov.Shape([1, 1, output.shape[-1]])))
        return output[:wanted]

    def commit(self, slot: Owned, tokens: list[int]) -> None:
        slot.length += len(tokens)

    def cost(self, length: int) -> int:
        return REQUEST_BYTES + self._layout.size(length)

    def park(self, slot: Owned) -> None:
        if slot.request is None:
            return
        image, tokens = self.export(slot), slot.tokens[: slot.length]
        self._clear(slot)
        if image is not None:
            self._shelve(slot, tokens, image.data)

    def export(self, slot: Owned) -> KvImage | None:
        if not slot.length or not self._copies:
            return None
        if slot.offloaded is None:
            data = self._layout.read(slot.request, len(slot.mask), np.flatnonzero(slot.mask)[: slot.length])
        elif (data := self._offload.read(slot.offloaded)) is not None:
            data = self._layout.shorten(data, len(slot.tokens), slot.length)
        return None if data is None else KvImage(self.capabilities.layout, slot.length, data)

    def import_kv(self, slot: Owned, tokens: Tokens, image: KvImage) -> None:
        tokens = list(tokens[: image.length])
        if (
            len(tokens) == image.length
            and image.data.size == self._layout.size(image.length)
            and self._copies
        ):
            if self._load(slot, tokens, image.data):
                self.deactivate(slot)
            else:
                self._shelve(slot, tokens, image.data.copy())  # The image may be a mapped file.

    def set_workload(self, workload_type: str) -> None:
        """Only an NPU has such a setting."""

    def reset_prefix_cache(self) -> None:
        """KV goes with its slot."""

    def distrust(self, *, trims: bool, copies: bool) -> None:
        self._masks &= not trims
        self._copies &= not copies

    def holding(self, slot: Owned) -> CacheUsage:
        if (offloaded := slot.offloaded) is not None:
            return CacheUsage(slot.length, 0, slot.length, KvUse(**{offloaded.tier: offloaded.size}))
        return CacheUsage(slot.length, 0, 0, KvUse(slot.charge))

    def match_prefix(self, tokens: Tokens) -> int:
        return 0

    def use(self) -> KvUse:
        return KvUse(self._used, self._offload.host_bytes, self._offload.disk_bytes)

    def shutdown(self) -> None:
        self._offload.close()

    def _inputs(self, slot: Owned, tokens: list[int], wanted: int) -> dict[str, Any]:
        return {
            "input_ids": [tokens],
            "attention_mask": np.array(slot.mask)[None],
            "position_ids": np.arange(slot.length, slot.length + len(tokens))[None],
            "beam_idx": [0],
            ROWS_INPUT: np.arange(len(tokens) - max(wanted, 1), len(tokens)),
        }

    def _settle(self, slot: Owned, coming: int) -> None:
        """Mask what was rewound, and compact if masked positions are many or in the way of `coming` more."""
        if slot.length < len(slot.tokens):
            first = int(np.flatnonzero(slot.mask)[slot.length])
            slot.mask[first:] = bytes(len(slot.mask) - first)
            slot.tokens = slot.tokens[: slot.length]
        dead, total = len(slot.mask) - slot.length, len(slot.mask) + coming
        others = self._used - self._idle_bytes - slot.charge
        in_the_way = total > self.capabilities.context or others + self.cost(total) > self.capabilities.budget
        if dead and (in_the_way or dead > max(MIN_DEAD, slot.length // 2)):
            image, tokens = self.export(slot), slot.tokens
            self._clear(slot)
            if image is not None:
                self._load(slot, tokens, image.data)

    def _load(self, slot: Owned, tokens: list[int], data: Bytes) -> bool:
        if not self._charge(slot, len(tokens)):
            return False
        slot.request = self._compiled.create_infer_request()
        self._layout.write(slot.request, data, len(tokens))
        slot.tokens, slot.mask, slot.length = tokens, bytearray(b"\1" * len(tokens)), len(tokens)
        return True

    def _shelve(self, slot: Owned, tokens: list[int], data: Bytes) -> None:
        slot.tokens, slot.mask, slot.length = tokens, bytearray(b"\1" * len(tokens)), len(tokens)
        slot.offloaded = OffloadedBlock(data, partial(self._moved, slot))
        self._offload.put(slot.offloaded)

    def _moved(self, slot: Owned, tier: Tier | None) -> None:
        if tier is None:
            self._clear(slot)

    def _charge(self, slot: Owned, positions: int) -> bool:
        """Account for a request of that many positions, parking idle conversations to make room."""
        extra = self.cost(positions) - slot.charge
        if self._used - self._idle_bytes + extra > self.capabilities.budget:
            return False
        while self._used + extra > self.capabilities.budget:
            self.park(next(iter(self._idle)))
        slot.charge += extra
        self._used += extra
        return True

    def _leave_idle(self, slot: Owned) -> None:
        if slot in self._idle:
            del self._idle[slot]
            self._idle_bytes -= slot.charge

    def _clear(self, slot: Owned) -> None:
        """Drops the request, as reset_state would free nothing."""
        self._leave_idle(slot)
        if slot.offloaded is not None:
            self._offload.discard(slot.offloaded)
        self._used -= slot.charge
        slot.length, slot.charge, slot.request, slot.offloaded = 0, 0, None, None
        slot.tokens, slot.mask = [], bytearray()
