"""What every source of weights offers to a lowering."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvactors.errors import ModelError
from kvactors.models.spec import Decoder, Norm, Projection, Tensor, tensors

Floats = NDArray[np.float32]
Shape = tuple[int, ...]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Few enough for a run of rows and its temporaries to stay in the processor's cache.
RUN_VALUES = 1 << 18


class Blocks(NamedTuple):
    """A matrix that is already quantised, in one of ggml's block formats."""

    type: str
    """ggml's name for the format, such as "Q4_K"."""
    data: NDArray[np.uint8]
    """[rows, bytes in a row]."""
    scale: float = 1
    """A factor on the values that the blocks decode to."""


def stacked_rows(
    parts: Sequence[tuple[int, Callable[[int, int], NDArray[Any]]]], start: int, stop: int
) -> NDArray[Any]:
    """A slice of a stack of matrices. Each part is its number of rows, and what reads a slice of them."""
    pieces = []
    for count, read in parts:
        if start < count and stop > 0:
            pieces.append(read(max(start, 0), min(stop, count)))
        start, stop = start - count, stop - count
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]


class Source(ABC):
    """A model's tensors, under the names that its spec uses. Files are opened only when they are needed."""

    def __init__(self, paths: list[Path], *arguments: object) -> None:
        """`arguments` are the subclass's own, from which a pickled source is made again."""
        self.paths, self._arguments = paths, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @property
    @abstractmethod
    def shapes(self) -> Mapping[str, Shape]:
        """The shape of each stored tensor."""

    @abstractmethod
    def stored_rows(self, name: str, start: int, stop: int) -> Floats:
        """Reads a slice along the first axis of one of `shapes`."""

    def stored_blocks(self, name: str) -> Blocks | None:
        return None

    def matrix(self, projection: Projection) -> Iterator[Floats]:
        """Yields runs of whole rows."""
        step = max(RUN_VALUES // projection.columns, 1)
        return (self.rows(projection, start, start + step) for start in range(0, projection.rows, step))

    def rows(self, projection: Projection, start: int, stop: int) -> Floats:
        rows = stacked_rows(
            [(tensor.shape[0], partial(self._rows, tensor)) for tensor in projection.weights], start, stop
        )
        return rows if projection.scale == 1 else rows * np.float32(projection.scale)

    def blocks(self, projection: Projection) -> list[Blocks] | None:
        """Each part of the matrix as it is stored, or None unless all of them are quantised."""
        parts = [self.stored_blocks(self._stored_name(tensor)) for tensor in projection.weights]
        found = [part._replace(scale=projection.scale) for part in parts if part]
        return found if len(found) == len(parts) else None

    def bias(self, projection: Projection) -> Floats | None:
        parts = [self.read(tensor) for tensor in projection.biases]
        return np.concatenate(parts) * np.float32(projection.scale) if parts else None

    def gain(self, norm: Norm) -> Floats:
        if not norm.learned:
            return np.ones(norm.size, np.float32)
        return (self.read(norm.weight) + np.float32(norm.offset)) * np.float32(norm.scale)

    def read(self, tensor: Tensor) -> Floats:
        return self._rows(tensor, 0, tensor.shape[0])

    def ties(self, spec: Decoder) -> bool:
        """Whether the LM head is the embedding. As in transformers, a stored head outranks the config."""
        if not spec.tied or not {EMBEDDING, HEAD} <= self.shapes.keys():
            return spec.tied
        return all(map(np.array_equal, self.matrix(spec.embedding), self.matrix(spec.untied().head)))

    def check(self, spec: Decoder) -> None:
        """Raises ModelError unless the stored tensors are the spec's, in name and shape."""
        if not spec.tied and EMBEDDING not in self.shapes:
            raise self.refusal(f"has no tensor {EMBEDDING}")
        used = {HEAD, *map(self._stored_name, tensors(spec))}
        if extra := [name for name in self.shapes.keys() - used if not name.startswith(spec.unused)]:
            raise self.refusal(f"has tensors that its config does not account for, such as {min(extra)}")

    def refusal(self, problem: str) -> ModelError:
        return ModelError(f"The model in {self.paths[0].parent} {problem}. Use the model's original files.")

    def _stored_name(self, tensor: Tensor) -> str:
        """Returns the tensor's name, after checking its shape. A tied matrix may be stored as the head."""
        name = tensor.name
        if name == EMBEDDING and name not in self.shapes and HEAD in self.shapes:
            name = HEAD
        if name not in self.shapes:
            raise self.refusal(f"has no tensor {name}")
        if (shape := self.shapes[name]) != tensor.shape:
            raise self.refusal(f"stores {name} as {list(shape)}, but its config implies {list(tensor.shape)}")
        return name

    def _rows(self, tensor: Tensor, start: int, stop: int) -> Floats:
        name = self._stored_name(tensor)
        if not np.isfinite(rows := self.stored_rows(name, start, stop)).all():
            raise self.refusal(f"has NaN or infinity in {name}")
        return rows
