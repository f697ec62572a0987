"""The paged engine's inferences on OpenVINO."""

from collections.abc import Sequence
from itertools import pairwise

import openvino as ov

from kvactors.backends.graphs import ROWS_INPUT
from kvactors.backends.inference import Caller
from kvactors.backends.pages import HostPages, RemotePages
from kvactors.kvcache.base import Logits, Row

MAX_SINGLY = 4
"""On a CPU, rows of up to this many tokens are fed as that many sequences of one token."""


class PagedRunner:
    def __init__(
        self, compiled: ov.CompiledModel, budget: int, watchdog: float, core: ov.Core, device: str
    ) -> None:
        self._request = compiled.create_infer_request()
        self._call = Caller(compiled, watchdog)
        self._on_cpu = device == "CPU"
        self.pages = (
            HostPages(compiled, self._request, budget)
            if self._on_cpu
            else RemotePages(compiled, self._request, budget, core, device)
        )

    def forward(self, rows: Sequence[Row], tables: Sequence[list[int]]) -> Logits:
        # The CPU plugin has a quicker attention for steps in which every sequence adds one token, and
        # writes a step's KV before it reads any. So a few tokens go as that many sequences on one table.
        singly = self._on_cpu and all(len(row.tokens) <= MAX_SINGLY for row in rows)
        ids: list[int] = []
        positions: list[int] = []
        pasts: list[int] = []
        pages: list[int] = []
        wanted: list[int] = []
        row_starts, table_starts = [0], [0]
        for (slot, tokens, logits), table in zip(rows, tables, strict=True):
            start, stop = slot.length, slot.length + len(tokens)
            ids += tokens
            positions += range(start, stop)
            wanted += range(len(ids) - logits, len(ids))
            for past, end in pairwise(range(start, stop + 1) if singly else (start, stop)):
                pasts.append(past)
                pages += table[: -(-end // self.pages.page_tokens)]
                row_starts.append(row_starts[-1] + end - past)
                table_starts.append(len(pages))
        inputs = {
            "input_ids": ids,
            "position_ids": positions,
            "past_lens": pasts,
            "subsequence_begins": row_starts,
            "block_indices": pages,
            "block_indices_begins": table_starts,
            "max_context_len": max(positions) + 1,
            ROWS_INPUT: wanted or [0],  # Not every plugin takes an empty tensor.
        }
        output: Logits = self._call(self._request, inputs)
        return output.reshape(-1, output.shape[-1])[: len(wanted)]
