"""What the rest of the package knows about a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from kvactors.models.spec import Decoder

ROWS_TENSOR = "kvactors.rows"
"""Names the tensor, [batch, positions, hidden], after which no position depends on another."""

WEIGHT_FORMATS = ("int8", "int4", "int4-sym", "f16", "f32")
SYMMETRIC_GROUP = 128
"""Under int4-sym, unless one of the model's widths is no multiple of it. Then each row is one group."""


@dataclass(frozen=True)
class Encoder:
    """The other half of a decoder that attends to an encoded input."""

    read_graph: Callable[[], ov.Model]
    decoder_start: int | None
    """The token that the decoder's log opens with, if a config names it."""


@dataclass(frozen=True)
class Built:
    """A graph that is known to be as the builder wrote it, so that its spec can stand in for it."""

    spec: Decoder
    weights: str
    """One of WEIGHT_FORMATS."""
    fingerprint: str
    origin: str
    """The same for all versions of a checkpoint, so that a new one can replace the old in the cache."""


class NodeArg(NamedTuple):
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str]


class Signature(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]


@dataclass(frozen=True)
class Model:
    """A stateful decoder graph and the facts needed to run it."""

    name: str
    read_graph: Callable[[], ov.Model]
    """Returns a graph of the caller's own to transform. Weights are shared, not copied."""
    tokenizer: Path | Any
    """A folder with tokenizer.json and its companions, the tokenizer object the user gave, or None."""
    vocab_size: int
    """The width of the logits."""
    max_context: int
    eos_tokens: tuple[int, ...]
    generation: Mapping[str, Any]
    """The model's generation_config.json, or nothing."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window. Empty if no layer has one shorter than `max_context`."""
    fingerprint: str
    """Equal only for models that compute the same KV from the same tokens."""
    rewinds_by_mask: bool = False
    """Whether attention ignores a position that is zeroed in `attention_mask`, in sliding windows too."""
    folder: Path | None = None
    """Where the OpenVINO IR lies, unless the graph was given in memory or as an ONNX file."""
    encoder: Encoder | None = None
    built: Built | None = None
    onnx: Signature | None = None
    """If it was an ONNX file, what that took and returned."""
