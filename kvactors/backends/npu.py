"""The NPU engine, on the plugin's static LLM pipeline.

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
from kvactors.kvcache.base import CacheUsage, Capabilities, KvImage, Logits, Row, SequenceCache, Tokens

logger = logging.getLogger("kvactors")
MAX_STEPPED = 4
"""More new tokens than this are quicker to prefill with the whole log than to feed one by one."""


class NpuEngine:
    can_trim = False

    def __init__(self, compiled: ov.CompiledModel, capabilities: Capabilities, watchdog: float) -> None:
        """`capabilities.chunk` is the pipeline's longest prompt."""
        self.capabilities = capabilities
        self._compiled = compiled
        self._workload: str | None = "Default"
        self._request = compiled.create_infer_request()
        self._call = Caller(compiled, watchdog)
        self._live: SequenceCache | None = None
        self._tokens: list[int] = []

    def open(self) -> SequenceCache:
        return SequenceCache()

    def close(self, slot: SequenceCache) -> None:
        slot.length = 0

    def align(self, slot: SequenceCache, tokens: Tokens) -> None:
        if list(tokens[: slot.length]) != self._tokens:
            slot.length = 0

    def fork(self, slot: SequenceCache, twin: SequenceCache, tokens: Tokens) -> None:
        """The twin replays."""

    def activate(self, slot: SequenceCache, length: int, promised: int) -> bool:
        if self._live is not slot:
            if self._live is not None:
                self._live.length = 0
            self._live = slot
        elif min(length, self.capabilities.chunk) - slot.length > MAX_STEPPED:
            slot.length = 0
        return True

    def deactivate(self, slot: SequenceCache) -> None:
        """It stays live until another slot is activated."""

    def reserve(self, slot: SequenceCache, count: int) -> bool:
        return True

    def run(self, rows: Sequence[Row]) -> Logits:
        ((slot, tokens, wanted),) = rows
        at_once = 1
        if not slot.length:
            self._request.reset_state()
            self._tokens = []
            at_once = len(tokens) - max(wanted - 1, 0)  # A prefill gives logits for its last position alone.
        logits = [self._feed(tokens[:at_once]), *(self._feed([token]) for token in tokens[at_once:])]
        return np.stack(logits)[len(logits) - wanted :]

    def commit(self, slot: SequenceCache, tokens: list[int]) -> None:
        slot.length += len(tokens)

    def cost(self, length: int) -> int:
        return self.capabilities.budget

    def park(self, slot: SequenceCache) -> None:
        slot.length = 0

    def export(self, slot: SequenceCache) -> KvImage | None:
        return None

    def import_kv(self, slot: SequenceCache, tokens: Tokens, image: KvImage) -> None:
        """No image has this engine's layout."""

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

    def reset_prefix_cache(self) -> None:
        """KV goes with its slot."""

    def distrust(self, *, trims: bool, copies: bool) -> None:
        """It does neither."""

    def holding(self, slot: SequenceCache) -> CacheUsage:
        return CacheUsage(slot.length, use=KvUse(slot.length * self.capabilities.bytes_per_token))

    def match_prefix(self, tokens: Tokens) -> int:
        return 0

    def use(self) -> KvUse:
        return self.holding(self._live or SequenceCache()).use

    def shutdown(self) -> None:
        """The request goes with the engine."""

    def _feed(self, tokens: list[int]) -> Logits:
        start, stop = len(self._tokens), len(self._tokens) + len(tokens)
        inputs = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, stop)),
            "position_ids": np.arange(start, stop)[None],
            "beam_idx": [0],
        }
        self._tokens += tokens
        return np.array(self._call(self._request, inputs)[0, -1], np.float32)
