"""Merges a PEFT LoRA adapter into its base model's weights as they are read."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kvactors.errors import ModelError
from kvactors.models.files import ADAPTER, ADAPTER_WEIGHTS, read_json
from kvactors.models.sources.base import EMBEDDING, HEAD, Floats, Shape, Source
from kvactors.models.sources.safetensors import Safetensors

# Each of these changes what the adapter computes, in a way that merging two factors would miss.
_UNMERGEABLE = (
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
    "lora_bias",
    "trainable_token_indices",
)
# Other starting points, such as PiSSA's, take a part out of the base's weights, which no file then holds.
_KEEPS_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_FACTOR = re.compile(
    r"(?P<module>.*)\.lora_(?P<role>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)


def read_adapter(folder: Path) -> dict[str, Any]:
    """Returns adapter_config.json, after refusing an adapter that cannot be merged."""
    config = read_json(folder / ADAPTER)
    if config.get("peft_type") != "LORA":
        raise _refusal(folder, f"it is of the type {config.get('peft_type')!r}, and not LoRA")
    if str(config.get("init_lora_weights", True)).lower() not in _KEEPS_BASE:
        raise _refusal(folder, f"`init_lora_weights` is {config['init_lora_weights']!r}")
    for key in filter(config.get, _UNMERGEABLE):
        raise _refusal(folder, f"`{key}` is not implemented")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise _refusal(folder, f"it has no {ADAPTER_WEIGHTS}, and PyTorch pickles are not read")
    return config


def _refusal(folder: Path, problem: str) -> ModelError:
    return ModelError(
        f"Cannot merge the adapter in {folder}: {problem}. Merge it with PEFT's `merge_and_unload`, and load "
        "the folder that `save_pretrained` writes."
    )


class Lora(Source):
    def __init__(self, base: Source, folder: Path) -> None:
        super().__init__([*base.paths, folder / ADAPTER_WEIGHTS, folder / ADAPTER], base, folder)
        self._base, self._folder, self._adapter = base, folder, Safetensors([folder / ADAPTER_WEIGHTS])

    @cached_property
    def _config(self) -> dict[str, Any]:
        return read_adapter(self._folder)

    @cached_property
    def _replaced(self) -> dict[str, Shape]:
        """The tensors that the adapter stores whole."""
        return {name: shape for name, shape in self._adapter.shapes.items() if not _FACTOR.fullmatch(name)}

    @cached_property
    def _factors(self) -> dict[str, dict[str, str]]:
        """For each adapted matrix, the names of the adapter's tensors by their role."""
        factors: dict[str, dict[str, str]] = {}
        for factor in filter(None, map(_FACTOR.fullmatch, self._adapter.shapes)):
            factors.setdefault(f"{factor['module']}.weight", {})[factor["role"]] = factor[0]
        return factors

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes, changed = dict(self._base.shapes), {*self._factors, *self._replaced}
        if not changed:
            raise _refusal(self._folder, "it has no weights for the text model")
        # To PEFT a tied embedding and head are two modules, and it adapts each by itself.
        if {EMBEDDING, HEAD} & changed:
            for name in EMBEDDING, HEAD:
                shapes.setdefault(name, shapes.get(EMBEDDING) or shapes.get(HEAD, ()))
        if unknown := changed - shapes.keys():
            raise _refusal(self._folder, f"its base model has no tensor {min(unknown)}")
        shapes |= self._replaced
        for name, roles in self._factors.items():
            if {"embedding_A", "magnitude_vector"} <= roles.keys():
                raise _refusal(self._folder, "DoRA is not implemented for an embedding")
            if not _fits({role: self._adapter.shapes[own] for role, own in roles.items()}, shapes[name]):
                raise _refusal(self._folder, f"its factors do not fit the base model's {name}")
        return shapes

    def refusal(self, problem: str) -> ModelError:
        base = self.paths[0].parent
        return ModelError(f"The model in {base}, merged with the adapter in {self._folder}, {problem}.")

    def stored_rows(self, name: str, start: int, stop: int) -> Floats:
        if name in self._replaced:
            rows = self._adapter.stored_rows(name, start, stop)
        else:
            tied = EMBEDDING if name == HEAD else HEAD
            rows = self._base.stored_rows(name if name in self._base.shapes else tied, start, stop)
        if name not in self._factors:
            return rows
        # In f64, so that rounding to f32 hides the order in which this machine's BLAS adds.
        roles = {role: self._loaded[stored] for role, stored in self._factors[name].items()}
        left, right = (
            (roles["B"], roles["A"]) if "A" in roles else (roles["embedding_A"].T, roles["embedding_B"].T)
        )
        merged = rows + self._scale(name, len(right)) * (left[start:stop].astype(np.float64) @ right)
        if "magnitude_vector" in roles:  # DoRA gives each row a length of its own.
            lengths = roles["magnitude_vector"][start:stop, None]
            merged *= lengths / np.linalg.norm(merged, axis=1, keepdims=True)
        return np.asarray(merged, np.float32)

    @cached_property
    def _loaded(self) -> dict[str, Floats]:
        names = (stored for roles in self._factors.values() for stored in roles.values())
        return {name: self._adapter.stored_rows(name, 0, self._adapter.shapes[name][0]) for name in names}

    def _scale(self, name: str, rank: int) -> float:
        factor = self._adapter.name_in_file(min(self._factors[name].values()))
        module = factor.removeprefix("base_model.model.").rpartition(".lora_")[0]
        try:
            patterns = self._config.get("alpha_pattern") or {}
            own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = float(next(own, self._config.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise _refusal(self._folder, f"`lora_alpha` or `alpha_pattern` is damaged ({error})") from error
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _fits(factors: dict[str, Shape], matrix: Shape) -> bool:
    if len(matrix) != 2:
        return False
    (rows, columns), rank = matrix, (factors.get("A") or factors.get("embedding_A") or (0,))[0]
    linear = {"A": (rank, columns), "B": (rows, rank)}
    embedding = {"embedding_A": (rank, rows), "embedding_B": (columns, rank)}
    return rank > 0 and factors in (linear, linear | {"magnitude_vector": (rows,)}, embedding)
