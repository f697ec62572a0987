"""What the rest of the package knows about a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from kvactors.models.sources import Source
from kvactors.models.spec import Decoder

ROWS_TENSOR = "kvactors.rows"
"""Names the tensor, [batch, positions, hidden], after which no position depends on another."""

WEIGHT_FORMATS = ("int8", "int4", "int4-sym", "f16", "f32")
SYMMETRIC_GROUP = 128
"""The group size of int4-sym. If one of the model's widths is no multiple of it, each row is one group."""


@dataclass(frozen=True)
class Encoder:
    """The other half of a decoder that attends to an encoded input."""

    read_graph: Callable[[], ov.Model]
    decoder_start: int | None
    """The token that the decoder's log opens with, if a config names it."""


@dataclass(frozen=True)
class Built:
    """A model of one of the families, from which either lowering can be made."""

    spec: Decoder
    source: Source = field(compare=False)
    weights: str
    """One of WEIGHT_FORMATS."""
    fingerprint: str
    origin: str
    """The model's identity in the cache. It outlasts changes to the files, whose old entry is replaced."""
    config: dict[str, Any]
    max_context: int | None
    """The limit that the user asked for. The spec follows from it and `config`."""
    packed: Path | None = None
    """In a converted folder, where the native lowering put its weights."""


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
    """A decoder, and the facts needed to run it."""

    name: str
    read_graph: Callable[[], ov.Model]
    """Returns a stateful graph of the caller's own to transform. The first call may convert the model."""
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
    """A digest that is equal only for models that compute the same KV from the same tokens."""
    rewinds_by_mask: bool = False
    """Whether attention ignores a position that is zeroed in `attention_mask`, in sliding windows too."""
    folder: Path | None = None
    """Where the OpenVINO IR lies, if the model was given or exported as one."""
    encoder: Encoder | None = None
    built: Built | None = None
    onnx: Signature | None = None
    """The inputs and outputs of the ONNX file that the model came from, if it came from one."""
