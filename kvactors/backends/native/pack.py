"""Writes the packed weights that a lowering asks for, reading the source a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import IO, NamedTuple

import numpy as np

from kvactors._base.own_threads import stop_if_closed
from kvactors.backends.native.formats import (
    GGML,
    PANEL,
    Rounding,
    input_factors,
    rearrange,
    round_runs,
    round_up,
)
from kvactors.backends.native.operations import Format, Matrix
from kvactors.backends.native.runs import Runs, block_runs, float_runs
from kvactors.backends.native.weights import Entry, Index, PackedWeights, Product
from kvactors.kvcache.base import Bytes
from kvactors.models.sources import Blocks, Floats, Source
from kvactors.models.spec import Projection

_HUGE_PAGE = 2 * 2**20
_SAMPLED_ROWS = 256
Key = tuple[str, int]
"""A product's name, and a matrix's place in it."""


class Sample(NamedTuple):
    """What calibration needs to know about a matrix that was rounded."""

    columns: list[Floats]
    """For each expert, the mean square of each input's weights, with every row scaled to the same length."""
    rows: Floats
    """A few rows of the first expert."""


@dataclass
class Choices:
    """What calibration changes in the first packing."""

    first: PackedWeights
    roundings: dict[Key, list[Rounding]] = field(default_factory=dict)
    """One for each expert."""
    vectors: dict[str, Floats] = field(default_factory=dict)


class Packer:
    """Stands in for the weights while a model is lowered, and writes each as it is asked for."""

    def __init__(
        self,
        source: Source,
        file: IO[bytes],
        index: Index,
        narrowest: Format,
        threads: int,
        choices: Choices | None,
    ) -> None:
        self._source, self._file, self._narrowest, self._threads = source, file, narrowest, threads
        self._pending = bytearray()
        self.index, self.choices = index, choices
        self.samples: dict[Key, Sample] = {}
        self.products: dict[str, Product] = {}

    def vector(self, name: str, size: int, read: Callable[[Source], Floats]) -> Floats:
        if name not in self.index.entries:
            chosen: Mapping[str, Floats] = self.choices.vectors if self.choices else {}
            values = np.ascontiguousarray(chosen[name] if name in chosen else read(self._source), np.float32)
            self.index.entries[name] = [Entry(*self._write([values.reshape(-1).view(np.uint8)]))]
        return np.ones(size, np.float32)

    def matrices(self, product: Product) -> list[Matrix]:
        if product.name not in self.index.entries:
            self.products[product.name] = product
            pieces = enumerate(self._split_by_format(product))
            self.index.entries[product.name] = [self._pack(place, product, *piece) for place, piece in pieces]
        entries = self.index.entries[product.name]
        return [Matrix(np.empty(0, np.uint8), 0, Format.int8, product.inputs, each.rows) for each in entries]

    def finish(self) -> None:
        self._file.write(self._pending)
        self._file.flush()

    def _split_by_format(self, product: Product) -> Iterator[tuple[Format | None, list[list[Projection]]]]:
        """Yields runs of parts that are stored in the same format, or None for those that must be rounded."""
        experts = [
            [each._replace(parts={name: rows}) for each in stacked for name, rows in each.parts.items()]
            for stacked in product.experts
        ]

        def stored(part: int) -> Format | None:
            blocks = self._source.blocks(experts[0][part])
            return Format[blocks[0].type] if blocks and blocks[0].type in GGML else None

        runs = [(kind, list(parts)) for kind, parts in groupby(range(len(experts[0])), stored)]
        if product.gated and len(runs) > 1:  # A panel holds gates and their values in one format.
            yield Format.int8, experts
        else:
            yield from ((kind, [[parts[at] for at in run] for parts in experts]) for kind, run in runs)

    def _pack(
        self, place: int, product: Product, kind: Format | None, experts: list[list[Projection]]
    ) -> Entry:
        key, rows = (product.name, place), sum(part.rows for part in experts[0])
        rows = 2 * round_up(rows // 2, PANEL // 2) if product.gated else rows
        pieces: Iterable[Bytes]
        roundings = self.choices.roundings.get(key) if self.choices else None
        if self.choices and not roundings and product.name in self.choices.first.index.entries:
            old = self.choices.first.index.entries[product.name][place]
            kind, data = old.format, self.choices.first.data[old.start : old.stop]
            pieces = (data[at : at + _HUGE_PAGE] for at in range(0, len(data), _HUGE_PAGE))
        elif kind is not None and kind.name in GGML:
            pieces = chain.from_iterable(self._rearranged(parts, product.gated) for parts in experts)
        else:
            if kind is None:
                kind = max(self._narrowest, Format[product.least])
            roundings = roundings or [Rounding(kind)] * len(experts)
            kind = roundings[0].format
            each = zip(experts, roundings, strict=True)
            pieces = chain.from_iterable(self._rounded(key, parts, product.gated, how) for parts, how in each)
        return Entry(*self._write(pieces), kind, rows)

    def _rounded(
        self, key: Key, parts: Sequence[Projection], gated: bool, rounding: Rounding
    ) -> Iterator[Bytes]:
        # An odd stride meets every kind of row, however heads and gates alternate.
        stride, sampled = sum(part.rows for part in parts) // _SAMPLED_ROWS | 1, []

        def runs() -> Runs:
            for rows, bias in float_runs(self._source, parts, gated):
                sampled.append(rows[::stride].copy())
                yield rows, bias

        yield from round_runs(runs(), parts[0].columns, rounding, self._threads)
        if not self.choices:
            rows = np.concatenate(sampled)
            squares = np.square(rows, dtype=np.float64)
            columns = (squares / (squares.sum(axis=1, keepdims=True) + 1e-300)).mean(axis=0)
            few = rows[:: len(rows) // (4 * PANEL) | 1][: 4 * PANEL].copy()
            self.samples.setdefault(key, Sample([], few)).columns.append(columns.astype(np.float32))

    def _rearranged(self, parts: Sequence[Projection], gated: bool) -> Iterator[Bytes]:
        stored: list[Blocks] = [blocks for part in parts for blocks in self._source.blocks(part) or ()]
        yield input_factors(Rounding(Format[stored[0].type]), parts[0].columns)
        for rows, bias in block_runs(self._source, parts, gated, stored):
            yield rearrange(stored[0]._replace(data=rows), bias)

    def _write(self, pieces: Iterable[Bytes]) -> tuple[int, int]:
        self._pending += bytes(-len(self._pending) % 64)
        start = self._file.tell() + len(self._pending)
        for piece in pieces:
            stop_if_closed()
            self._pending += piece.data
            # Written in whole huge pages, the file is also cached and mapped in them.
            if whole := len(self._pending) // _HUGE_PAGE * _HUGE_PAGE:
                self._file.write(memoryview(self._pending)[:whole])
                del self._pending[:whole]
        return start, self._file.tell() + len(self._pending)
