"""Reads a matrix from its source in runs of whole panels, so that memory holds little of it at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvactors.backends.native.formats import PANEL, pad_rows, round_up
from kvactors.models.sources import Blocks, Floats, Source
from kvactors.models.sources.base import stacked_rows
from kvactors.models.spec import Projection

Runs = Iterator[tuple[NDArray[Any], Floats]]
"""Rows in the panels' order, with their biases."""
_RUN_VALUES = 1 << 19


def float_runs(source: Source, parts: Sequence[Projection], gated: bool) -> Runs:
    readers = [(part.rows, partial(source.rows, part)) for part in parts]
    return _runs(partial(stacked_rows, readers), _biases(source, parts), parts[0].columns, gated)


def block_runs(source: Source, parts: Sequence[Projection], gated: bool, stored: Sequence[Blocks]) -> Runs:
    readers = [(len(each.data), lambda start, stop, data=each.data: data[start:stop]) for each in stored]
    return _runs(partial(stacked_rows, readers), _biases(source, parts), parts[0].columns, gated)


def _biases(source: Source, parts: Sequence[Projection]) -> Floats:
    biases = ((part.rows, source.bias(part)) for part in parts)
    return np.concatenate([np.zeros(rows, np.float32) if bias is None else bias for rows, bias in biases])


def _runs(read: Callable[[int, int], NDArray[Any]], bias: Floats, columns: int, gated: bool) -> Runs:
    stacks = 1 + gated
    rows, size = len(bias) // stacks, round_up(_RUN_VALUES // columns + 1, PANEL) // stacks
    for first in range(0, rows, size):
        spans = [(at + first, at + min(first + size, rows)) for at in range(0, len(bias), rows)]
        yield _interleaved([read(*span) for span in spans]), _interleaved([bias[a:b] for a, b in spans])


def _interleaved(stacks: list[NDArray[Any]]) -> NDArray[Any]:
    """If there are gates and values, alternates half a panel of each."""
    if len(stacks) == 1:
        return stacks[0]
    row = stacks[0].shape[1:]
    halves = [pad_rows(each, PANEL // 2).reshape(-1, PANEL // 2, *row) for each in stacks]
    return np.stack(halves, axis=1).reshape(-1, *row)
