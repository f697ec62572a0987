"""The NPU backend, on the plugin's static LLM pipeline.

The pipeline has one KV cache, which cannot be copied or shared: two requests on one compiled model corrupt
each other. So one conversation is live at a time. The cache grows a token at a time, or by a prefill. A
prefill starts from nothing or, with continuous prefill, from whole chunks of what earlier prefills wrote.
"""

from collections.abc import Sequence

import numpy as np
import openvino as ov

from kvactors._base.sequences import common_prefix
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

MAX_STEPPED = 4
"""More new tokens than this are quicker to prefill than to feed one by one."""
SHORT_TURN = 32
"""Up to this many new tokens are still fed one by one, if a prefill would recompute more than a chunk."""


class NpuRunner:
    def __init__(
        self, compiled: ov.CompiledModel, watchdog: float, *, prompt: int, chunk: int | None
    ) -> None:
        """`prompt` is how far a prefill can reach. `chunk` is given if the model has continuous prefill."""
        self.prompt, self.chunk = prompt, chunk
        self.tokens: list[int] = []
        """The tokens whose KV the pipeline holds."""
        self._prefilled = 0
        self._must_prefill = True
        self._request = compiled.create_infer_request()
        self._call = Caller(compiled, watchdog)

    def keepable(self, length: int) -> int:
        """How many of the first `length` tokens a prefill can start from."""
        if self.chunk is None or (self._must_prefill and length < len(self.tokens)):
            # The NPU accepts one prefix length for each prefill. A second, shorter cut must start from zero.
            return 0
        return min(length, self._prefilled, self.prompt - self.chunk) // self.chunk * self.chunk

    def cut(self, length: int) -> int:
        """Keeps at most `length` tokens for the next inference, which is a prefill. Returns how many."""
        if not (kept := self.keepable(length)):
            self._request.reset_state()
        elif not self._must_prefill:
            if len(self.tokens) == self._prefilled:
                self._feed([0])  # Only a decoding step moves a prompt's KV to where it can be kept from.
            stored = next(s for s in self._request.query_state() if s.name == "npuw_stored_tokens_state")
            stored.state = ov.Tensor(np.array([kept], np.int64))
            kept = int(stored.state.data[0])  # The pipeline may grant less than was proposed.
        del self.tokens[kept:]
        self._prefilled, self._must_prefill = kept, True
        return kept

    def forward(self, rows: Sequence[Row], places: Sequence[None]) -> Logits:
        ((_, tokens, wanted),) = rows
        at_once = 1
        if self._must_prefill:  # A prefill gives logits for its last position alone.
            at_once = min(len(tokens) - max(wanted - 1, 0), self.prompt - len(self.tokens))
            self._prefilled, self._must_prefill = len(self.tokens) + at_once, False
        logits = [self._feed(tokens[:at_once]), *(self._feed([token]) for token in tokens[at_once:])]
        return np.stack(logits)[len(logits) - wanted :]

    def _feed(self, tokens: list[int]) -> Logits:
        start = len(self.tokens)
        self.tokens += tokens
        inputs = {
            "input_ids": [tokens],
            "attention_mask": np.ones((1, len(self.tokens))),
            "position_ids": np.arange(start, len(self.tokens))[None],
            "beam_idx": [0],
        }
        return np.array(self._call(self._request, inputs)[0, -1], np.float32)


class NpuCache(KvCache[SequenceCache]):
    """Tracks which conversation the pipeline holds, and chooses between a prefill and single steps."""

    def __init__(self, capabilities: Capabilities, pipeline: NpuRunner) -> None:
        super().__init__(capabilities, can_trim=False, can_copy=False)
        self.cut_tokens = pipeline.chunk or 1
        self._pipeline = pipeline
        self._live = SequenceCache()

    def distrust(self, *, trims: bool, copies: bool) -> None:
        if trims:
            self._pipeline.chunk = None

    def open(self, key: CacheKey = NO_KEY) -> SequenceCache:
        return SequenceCache(key)

    def close(self, slot: SequenceCache) -> None:
        slot.clear()

    def align(self, slot: SequenceCache, tokens: Tokens) -> None:
        if (shared := common_prefix(self._pipeline.tokens[: slot.length], tokens)) < slot.length:
            slot.length, slot.next_logits = self._pipeline.keepable(shared), None

    def activate(self, slot: SequenceCache, length: int, promised: int) -> bool:
        if self._live is not slot:
            self._live.clear()
            self._live = slot
        if not 0 < slot.length == len(self._pipeline.tokens) or not self._steps(slot.length, length):
            slot.length, slot.next_logits = self._pipeline.cut(slot.length), None
        return True

    def deactivate(self, slot: SequenceCache) -> None:
        """The slot stays live until another slot is activated."""

    def reserve(self, slot: SequenceCache, count: int, drafted: int = 0) -> bool:
        return True

    def locate(self, row: Row) -> None:
        """The pipeline has one cache, so a row needs no address."""

    def cost(self, length: int) -> int:
        return self.capabilities.budget

    def usage(self, slot: SequenceCache) -> CacheUsage:
        return CacheUsage(slot.length, use=KvUse(slot.length * self.capabilities.bytes_per_token))

    def total_use(self) -> KvUse:
        return self.usage(self._live).use

    def _steps(self, held: int, length: int) -> bool:
        """Whether to go from `held` tokens to `length` without a prefill."""
        pipeline = self._pipeline
        costly = pipeline.chunk is not None and held - pipeline.keepable(held) > pipeline.chunk
        return min(length, pipeline.prompt) - held <= (SHORT_TURN if costly else MAX_STEPPED)
