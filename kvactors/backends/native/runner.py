"""The paged engine's inferences on kvactors' own CPU kernels."""

from collections.abc import Sequence

import numpy as np

from kvactors.backends.native.library import TOKEN_FIELDS, Program, Step
from kvactors.backends.native.lowering import Lowering
from kvactors.backends.native.pages import PAGE, NativePages
from kvactors.backends.native.weights import Weights
from kvactors.backends.runner import Fault
from kvactors.kvcache.base import Bytes, Logits, Row, Segment
from kvactors.models.spec import Decoder

MAX_ROWS = 256
"""A step with more tokens than this takes several calls, which changes no result."""


class NativeRunner:
    """A step lets go of the GIL once, so it is prepared without NumPy, which would let go too."""

    def __init__(
        self,
        spec: Decoder,
        weights: Weights,
        pages: NativePages,
        threads: int,
        watchdog: float = np.inf,
        rows: int = MAX_ROWS,
    ) -> None:
        self.lowering = Lowering(spec, weights, pages.caches, rows)
        self.pages, self._watchdog = pages, watchdog
        pages.state_bytes = self.lowering.state_bytes
        self._program = Program(self.lowering.operations, threads)

    def forward(self, rows: Sequence[Row], tables: Sequence[list[int]]) -> Logits:
        tokens, entries = self.describe(rows, tables)
        most = len(self.lowering.logits) * TOKEN_FIELDS
        if len(tokens) <= most:
            return self._run(tokens, entries)
        starts = range(0, len(tokens), most)
        return np.concatenate([self._run(tokens[start : start + most], entries).copy() for start in starts])

    def describe(self, rows: Sequence[Row], tables: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Returns the fields of each `Token` of src/step.h, and the entries of all block tables."""
        tokens: list[int] = []
        entries: list[int] = []
        for (slot, ids, logits), table in zip(rows, tables, strict=True):
            position, end = slot.length, slot.length + len(ids)
            windows = getattr(table, "window_pages", ()) if self.pages.window_bytes else table
            if min(len(table), len(windows)) * PAGE < end:
                raise Fault("a position is outside its block table")
            start, window_start = len(entries), len(entries) + len(table)
            entries += table
            if windows is not table:
                entries += windows
            states = (
                self._states(getattr(table, "segments", ()))
                if self.pages.state_bytes
                else [(0, 0)] * len(ids)
            )
            for token, (before, after) in zip(ids, states, strict=True):
                tokens += token, position, position >= end - logits, start, window_start, before, after
                position += 1
        return tokens, entries

    def _states(self, segments: Sequence[Segment]) -> list[tuple[int, int]]:
        """For each token, the addresses of the recurrent state before it and after it."""
        states = []
        for length, source, target in segments:
            after = self._address(target)
            states += [(0 if source is None else self._address(source), after)] + [(after, after)] * (
                length - 1
            )
        return states

    def _address(self, state: Bytes) -> int:
        if state.nbytes < self.pages.state_bytes:
            raise Fault("a recurrent state is too small")
        return state.ctypes.data

    def _run(self, tokens: list[int], entries: list[int]) -> Logits:
        self._program.run(step := Step(tokens, entries, self._watchdog))
        return self.lowering.logits[: step.rows]
