"""Reads safetensors files, whole or sharded."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from kvactors.models.files import damaged
from kvactors.models.sources.base import Floats, Shape, Source

# Pages of an open file count as the process's memory, so the file is reopened after this many values.
_MAPPED_VALUES = 1 << 24
# The parts of a multimodal model that text never passes through, and RoPE tables that old files store.
_UNUSED = re.compile(
    r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|visual)\."
    r"|mtp\.|.*rotary_emb\.inv_freq"
)
# Experts may be stacked in one tensor, under transformers' names or Granite's older ones.
_STACKED = re.compile(
    r"(?P<at>.*)\.(?:(?P<gate_up>experts\.gate_up_proj|input_linear\.weight)"
    r"|experts\.down_proj|output_linear\.weight)"
)


class _Stored(NamedTuple):
    path: Path
    name: str
    shape: Shape
    expert: int | None = None
    """Its index along the first axis of a stack of experts."""
    first_row: int = 0


def _plain_name(name: str) -> str:
    """The name that a tensor has in the spec: without PEFT's or a multimodal model's wrappers."""
    name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
    return name.replace("language_model.", "", 1).replace(".router.layer.", ".router.")


def _open(path: Path) -> Any:
    import ml_dtypes  # noqa: F401 (teaches numpy the bfloat16 type that safetensors asks it for)

    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error


def _unstacked(stored: _Stored) -> Iterator[tuple[str, _Stored]]:
    """Yields a tensor under its plain name, or each expert's matrices if it is a stack of them."""
    name = _plain_name(stored.name)
    if len(stored.shape) != 3 or not (stack := _STACKED.fullmatch(name)):
        yield name, stored
        return
    kinds = ("gate", "up") if stack["gate_up"] else ("down",)
    count, rows, columns = stored.shape
    rows //= len(kinds)
    for expert in range(count):
        for index, kind in enumerate(kinds):
            part = stored._replace(shape=(rows, columns), expert=expert, first_row=index * rows)
            yield f"{stack['at']}.experts.{expert}.{kind}_proj.weight", part


class Safetensors(Source):
    def __init__(self, paths: list[Path]) -> None:
        super().__init__(paths, paths)
        self._file: Any = None
        self._open_path: Path | None = None
        self._values_read = 0

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: stored.shape for name, stored in self._stored.items()}

    def name_in_file(self, name: str) -> str:
        return self._stored[name].name

    def stored_rows(self, name: str, start: int, stop: int) -> Floats:
        path, stored_name, shape, expert, first_row = self._stored[name]
        if path != self._open_path:
            self._file, self._open_path, self._values_read = _open(path), path, 0
        view, rows = self._file.get_slice(stored_name), slice(first_row + start, first_row + stop)
        stored = view[rows] if expert is None else view[expert : expert + 1, rows][0]
        run: Floats = stored.astype(np.float32)
        self._values_read += run.size
        # Closed after each tensor too, since Windows cannot replace or delete a file that is mapped.
        if stop == shape[0] or self._values_read > _MAPPED_VALUES:
            self._file = self._open_path = None
        return run

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        found: dict[str, _Stored] = {}
        for path in self.paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if _UNUSED.match(_plain_name(name)):
                        continue
                    view = file.get_slice(name)
                    if (dtype := view.get_dtype()) not in ("F32", "F16", "BF16", "F64"):
                        raise self.refusal(
                            f"stores {name} as {dtype}, and quantised safetensors are not read"
                        )
                    found.update(_unstacked(_Stored(path, name, tuple(view.get_shape()))))
        return found
