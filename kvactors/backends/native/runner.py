"""The paged engine's inferences on kvactors' own CPU kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import openvino as ov

from kvactors.backends import inference
from kvactors.backends.native.build import Unavailable
from kvactors.backends.native.graph import PAGE, page_layout, paged_graph
from kvactors.backends.native.operations import Operations
from kvactors.backends.native.pack import Embedding
from kvactors.backends.pages import MappedPages
from kvactors.kvcache.base import Bytes, Logits, Row
from kvactors.settings import Settings

MAX_ROWS = 256
"""A step with more tokens than this takes several inferences, which changes no result."""
KV_VERSION = 1
"""Raise this with any change to the bits that the kernels compute, so that saved KV is computed anew."""


class NativePages(MappedPages):
    """A page is one run of bytes, with every layer in it."""

    page_tokens = PAGE

    def __init__(self, layout: np.dtype[np.void], budget: int) -> None:
        super().__init__([layout.itemsize], budget)
        self._layout, self.memory = layout, self.arrays[0]

    def erase(self, data: Bytes, keep: int) -> None:
        heads = data.view(self._layout)["heads"]
        heads["keys"][..., keep:], heads["values"][..., keep:, :] = 0, 0


class _Token(NamedTuple):
    id: int
    position: int
    table: int
    """Where its block table starts among the step's."""
    needs_logits: bool


class NativeRunner:
    def __init__(
        self,
        operations: Operations,
        settings: Settings,
        compile_: Callable[[ov.Model], ov.CompiledModel],
        *,
        budget: int,
        context: int,
    ) -> None:
        spec, half = operations.spec, settings.kv_precision == "f16"
        self.pages = pages = NativePages(page_layout(spec, half=half), budget)
        self.layout = f"native{KV_VERSION}/{settings.kv_precision}"
        entries = settings.max_batch * min(len(pages.memory), -(-context // PAGE))
        compiled = compile_(
            paged_graph(operations, pages.memory, half=half, max_rows=MAX_ROWS, table_entries=entries)
        )
        self._request, self._watchdog = compiled.create_infer_request(), settings.watchdog
        self._inputs = {port.any_name: self._request.get_tensor(port).data for port in compiled.inputs}
        self._logits: Logits = self._request.get_output_tensor(0).data
        self._embed = Embedding(operations.weights[spec.embedding.name], spec.hidden_size)
        self._embedding_scale = np.float32(spec.embedding_scale)
        self._ropes = [
            (np.array(rope.frequencies, np.float32), rope.amplitude, self._inputs[f"rope{index}"])
            for index, rope in enumerate(spec.ropes)
        ]

    def check_shared(self) -> None:
        """Call it after an inference. Several streams on several sockets make OpenVINO copy constants.

        The self-check cannot stand in for this: its verdict is cached, and it answers wrong copies of pages
        by replaying logs, where the stock operations would do better.
        """
        if not self.pages.memory[0].any():
            raise Unavailable("OpenVINO made a copy of the KV cache")

    def forward(self, rows: Sequence[Row], tables: Sequence[list[int]]) -> Logits:
        tokens: list[_Token] = []
        pages: list[int] = []
        for (slot, ids, logits), table in zip(rows, tables, strict=True):
            first_wanted = slot.length + len(ids) - logits
            tokens += (
                _Token(id_, at, len(pages), at >= first_wanted) for at, id_ in enumerate(ids, slot.length)
            )
            pages += table
        self._inputs["tables"][: len(pages)] = pages
        if len(tokens) <= MAX_ROWS:
            return self._infer(tokens)
        starts = range(0, len(tokens), MAX_ROWS)
        return np.concatenate([self._infer(tokens[start : start + MAX_ROWS]).copy() for start in starts])

    def _infer(self, tokens: list[_Token]) -> Logits:
        """All of an inference's keys and values are written before any is read, so rows may be reordered."""
        ids, positions, tables, wanted = zip(*sorted(tokens, key=lambda t: not t.needs_logits), strict=True)
        inputs, count = self._inputs, len(tokens)
        inputs["rows"][0], inputs["logit_rows"][0] = count, sum(wanted)
        places, hidden = inputs["places"][:count], inputs["hidden"][:count]
        places[:, 0], places[:, 1] = positions, tables
        self._embed(ids, hidden)
        hidden *= self._embedding_scale
        for frequencies, amplitude, waves in self._ropes:
            # The angles are rounded to f32 as in transformers. Their sines are taken in f64, so that
            # rounding to f32 hides the differences between NumPy's code paths.
            angles = (places[:, :1].astype(np.float32) * frequencies).astype(np.float64)
            pairs = len(frequencies)
            waves[:count, :pairs] = np.cos(angles) * amplitude
            waves[:count, pairs:] = np.sin(angles) * amplitude
        inference.infer(self._request, self._watchdog)
        return self._logits[: sum(wanted)]
