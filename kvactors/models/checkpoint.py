"""Reads a safetensors checkpoint, whole or sharded, a few rows at a time."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches numpy the bfloat16 type that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvactors.errors import ModelError
from kvactors.models.files import damaged

Floats = NDArray[np.float32]

# Small enough for a block and its temporaries to stay in the processor's cache.
_BLOCK_VALUES = 1 << 18
# Pages of an open file count as the process's memory, so it is reopened after this many values.
_MAPPED_VALUES = 1 << 24
# The parts of a multimodal checkpoint that text never passes through.
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual)\.|mtp\.")
_HEAD = "lm_head.weight"


class _Stored(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error


class Checkpoint:
    """The text model of a multimodal checkpoint has the names here that it would have alone."""

    def __init__(self, paths: list[Path]) -> None:
        self.folder = paths[0].parent
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if not _NOT_TEXT.match(name):
                        view = file.get_slice(name)
                        stored = _Stored(path, name, tuple(view.get_shape()), view.get_dtype())
                        self._stored[name.replace("language_model.", "", 1)] = stored
        self.unread = set(self._stored)
        self.size = sum(math.prod(stored.shape) for stored in self._stored.values())
        """The number of values in all tensors."""

    def vector(self, name: str, size: int) -> Floats:
        return np.concatenate(list(self.blocks(name, (size,))))

    def blocks(self, name: str, shape: tuple[int, ...]) -> Iterator[Floats]:
        """Yields a tensor as runs of whole rows, after checking that it has the expected shape."""
        path, stored_name, _, _ = self._locate(name, shape)
        self.unread.discard(name)
        rows, width = shape[0], math.prod(shape[1:])
        per_block, per_opening = max(_BLOCK_VALUES // width, 1), max(_MAPPED_VALUES // width, 1)
        for first in range(0, rows, per_opening):
            last = min(first + per_opening, rows)
            with _open(path) as file:
                view = file.get_slice(stored_name)
                for start in range(first, last, per_block):
                    block = view[start : min(start + per_block, last)].astype(np.float32)
                    if not np.isfinite(block).all():
                        raise damaged(path, f"{name} holds NaN or infinity")
                    yield block

    def tie(self, name: str, shape: tuple[int, ...]) -> bool:
        """Makes the embedding `name` the LM head too, unless a different head is stored.

        As in transformers, what is stored outranks a config that says tied, and either one will do for both.
        """
        if _HEAD not in self._stored:
            return True
        if name not in self._stored:
            self._stored[name] = self._stored[_HEAD]
        elif not all(map(np.array_equal, self.blocks(name, shape), self.blocks(_HEAD, shape))):
            return False
        self.unread.discard(_HEAD)
        return True

    def _locate(self, name: str, shape: tuple[int, ...]) -> _Stored:
        stored = self._stored.get(name)
        if stored is None:
            problem = f"has no tensor {name}"
        elif stored.shape != shape:
            problem = f"stores {name} as {list(stored.shape)}, but config.json implies {list(shape)}"
        elif stored.dtype not in ("F32", "F16", "BF16", "F64"):
            problem = f"stores {name} as {stored.dtype}, and quantised checkpoints are not supported"
        else:
            return stored
        raise ModelError(f"The checkpoint in {self.folder} {problem}. Use the model's original files.")
