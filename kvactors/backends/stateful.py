"""The stateful backend's runner: each conversation owns an InferRequest, and a step advances one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov

from kvactors.backends.graphs import ROWS_INPUT
from kvactors.backends.inference import Caller
from kvactors.backends.stateful_cache import RequestState
from kvactors.kvcache.base import NO_KEY, Logits, Row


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
