"""The least code that runs a model on the kernels, with no engine and no KV cache around them."""

import itertools

import numpy as np

from kvactors.backends.native.convert import packed_weights
from kvactors.backends.native.pages import PAGE, NativePages
from kvactors.backends.native.runner import NativeRunner
from kvactors.kvcache.base import PageTable, Row, Segment, SequenceCache


class Native:
    def __init__(self, model, precision="int8", threads=1, context=2**30, budget=2**28):
        self.weights, spec = packed_weights(model, threads), model.built.spec
        self.pages = NativePages(spec, precision, budget, context, self.weights.index)
        self.runner = NativeRunner(spec, self.weights, self.pages, threads)
        self.free = itertools.count()

    def feed(self, tokens):
        """The logits of a new sequence."""
        return self.step((Log(), tokens, len(tokens)))

    def step(self, *rows):
        rows = [Row(*row) for row in rows]
        logits = self.runner.forward(rows, [log.table(self, len(tokens)) for log, tokens, _ in rows]).copy()
        for log, tokens, _ in rows:
            log.length += len(tokens)
        return logits


class Log(SequenceCache):
    """One sequence's memory. Its window's old pages are withheld, and each step's state is a new array."""

    def __init__(self):
        super().__init__()
        self.pages, self.windows, self.state = [], [], None

    def table(self, native, count):
        while len(self.pages) * PAGE < self.length + count:
            self.pages.append(next(native.free))
            self.windows.append(np.zeros(native.pages.window_bytes, np.uint8))
        table, passed = PageTable(self.pages), (self.length + 1 - native.pages.window) // PAGE
        table.window_pages = [page.ctypes.data * (at >= passed) for at, page in enumerate(self.windows)]
        table.segments = [Segment(count, self.state, np.full(native.pages.state_bytes, 255, np.uint8))]
        self.state = table.segments[0].target
        return table


def divergence(logits, expected):
    """The KL divergence at each position."""
    p, q = (x - x.max(axis=1, keepdims=True) for x in (np.float64(expected), np.float64(logits)))
    p, q = (x - np.log(np.exp(x).sum(axis=1, keepdims=True)) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(axis=1)
