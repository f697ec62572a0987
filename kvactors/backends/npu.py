"""The NPU backend, on the plugin's static LLM pipeline.

The pipeline has one KV cache, which can be started afresh or grown by a token but not cut, copied or
shared: two requests on one compiled model corrupt each other. So one conversation is live at a time,
and anything but a short continuation replays the log.
"""

import logging
from collections.abc import Sequence

import numpy as np
import openvino as ov

from kvactors.backends.inference import Caller
from kvactors.events import KvUse
from kvactors.kvcache.base import (
    NO_KEY,
    CacheKey,
    CacheUsage,
    Capabilities,
    KvCache,
    Logits,
    Row,
    SequenceCache,
    Tokens,
)

logger = logging.getLogger("kvactors")
MAX_STEPPED = 4
"""More new tokens than this are quicker to prefill with the whole log than to feed one by one."""


class NpuCache(KvCache[SequenceCache]):
    """Tracks which conversation the pipeline holds. `capabilities.chunk` is its longest prompt."""

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__(capabilities, can_trim=False, can_copy=False)
        self._live = SequenceCache()
        self._tokens: list[int] = []

    def open(self, key: CacheKey = NO_KEY) -> SequenceCache:
        return SequenceCache(key)

    def close(self, slot: SequenceCache) -> None:
        slot.clear()

    def align(self, slot: SequenceCache, tokens: Tokens) -> None:
        if list(tokens[: slot.length]) != self._tokens:
            slot.clear()

    def activate(self, slot: SequenceCache, length: int, promised: int) -> bool:
        if self._live is not slot:
            self._live.clear()
            self._live = slot
        elif min(length, self.capabilities.chunk) - slot.length > MAX_STEPPED:
            slot.clear()
        return True

    def deactivate(self, slot: SequenceCache) -> None:
        """It stays live until another slot is activated."""

    def reserve(self, slot: SequenceCache, count: int) -> bool:
        return True

    def locate(self, row: Row) -> None:
        self._tokens[row.slot.length :] = row.tokens

    def cost(self, length: int) -> int:
        return self.capabilities.budget

    def usage(self, slot: SequenceCache) -> CacheUsage:
        return CacheUsage(slot.length, use=KvUse(slot.length * self.capabilities.bytes_per_token))

    def total_use(self) -> KvUse:
        return self.usage(self._live).use


class NpuRunner:
    def __init__(self, compiled: ov.CompiledModel, watchdog: float) -> None:
        self._compiled = compiled
        self._workload: str | None = "Default"
        """None once the plugin has refused to change it."""
        self._request = compiled.create_infer_request()
        self._call = Caller(compiled, watchdog)

    def forward(self, rows: Sequence[Row], places: Sequence[None]) -> Logits:
        ((slot, tokens, wanted),) = rows
        at_once = 1
        if not slot.length:
            self._request.reset_state()
            at_once = len(tokens) - max(wanted - 1, 0)  # A prefill gives logits for its last position alone.
        logits = [self._feed(slot.length, tokens[:at_once])]
        logits += [self._feed(slot.length + at, [tokens[at]]) for at in range(at_once, len(tokens))]
        return np.stack(logits)[len(logits) - wanted :]

    def set_workload(self, workload_type: str) -> None:
        if self._workload not in (workload_type, None):
            try:
                self._compiled.set_property({"WORKLOAD_TYPE": workload_type.upper()})
                self._workload = workload_type
            except RuntimeError:
                logger.info(
                    "This NPU does not take WORKLOAD_TYPE at run time; give it in Device(properties=)."
                )
                self._workload = None

    def _feed(self, start: int, tokens: list[int]) -> Logits:
        stop = start + len(tokens)
        inputs = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, stop)),
            "position_ids": np.arange(start, stop)[None],
            "beam_idx": [0],
        }
        return np.array(self._call(self._request, inputs)[0, -1], np.float32)
