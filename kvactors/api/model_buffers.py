"""Graphs from bytes in memory, with some of their weights replaced."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.backends.runner import gist
from kvactors.errors import InvalidRequest, ModelError

Buffer = bytes | bytearray | memoryview
ENCODER_PREFIX = "encoder/"


def read_graph(xml: Buffer | str, weights: Buffer, what: str) -> ov.Model:
    """Returns a graph that has its own copy of both buffers."""
    text = xml.encode() if isinstance(xml, str) else _bytes(xml, f"{what}'s IR")
    try:
        return ov.Core().read_model(text, _bytes(weights, f"{what}'s weights"))
    except RuntimeError as error:
        raise ModelError(
            f"The {what}'s buffers are not an OpenVINO IR and its weights ({gist(error)}). "
            "Give the contents of the .xml file and of the .bin file."
        ) from error


def read_encoder(encoder: tuple[Buffer | str, Buffer] | ov.Model | None) -> ov.Model | None:
    """Returns the encoder's graph. One of the caller's own is copied, as overrides would change it."""
    if isinstance(encoder, ov.Model | None):
        return None if encoder is None else encoder.clone()
    if not isinstance(encoder, tuple | list) or len(encoder) != 2:
        raise InvalidRequest("encoder is a pair of buffers, its IR and its weights, or an openvino.Model.")
    return read_graph(encoder[0], encoder[1], "encoder")


def read_config(text: Buffer | str) -> dict[str, Any]:
    source = text if isinstance(text, str) else _bytes(text, "config JSON")
    try:
        config = json.loads(source)
    except ValueError as error:
        raise ModelError(f"The config JSON is damaged ({error}). Give the model's config.json.") from error
    if not isinstance(config, dict):
        raise ModelError("The config JSON is not an object. Give the model's config.json.")
    return config


def override_weights(decoder: ov.Model, encoder: ov.Model | None, overrides: Mapping[str, Any]) -> None:
    """Replaces constants by name. Those of the encoder have ENCODER_PREFIX before theirs."""
    if not isinstance(overrides, Mapping):
        raise InvalidRequest(f"weight_overrides maps names to arrays; it is no {type(overrides).__name__}.")
    constants = {
        prefix + node.get_friendly_name(): node
        for prefix, graph in (("", decoder), (ENCODER_PREFIX, encoder))
        for node in (graph.get_ops() if graph is not None else ())
        if node.get_type_name() == "Constant"
    }
    for name, values in overrides.items():
        if (old := constants.get(name)) is None:
            close = difflib.get_close_matches(str(name), constants, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Use the name of a Const layer in the IR."
            raise InvalidRequest(f"The model has no weight named {name!r}. {hint}")
        new = _constant(name, values, old.get_element_type(), list(old.get_output_shape(0)))
        new.set_friendly_name(old.get_friendly_name())
        for consumer in old.output(0).get_target_inputs():
            consumer.replace_source_output(new.output(0))


def _constant(name: str, values: Any, element: ov.Type, shape: list[int]) -> ov.Node:
    try:
        array = np.asarray(values.data if isinstance(values, ov.Tensor) else values)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The override of {name} is not an array: {error}") from None
    kind = element.get_type_name()
    if list(array.shape) != shape:
        raise InvalidRequest(f"The override of {name} has the shape {list(array.shape)}, not {shape}.")
    if array.dtype.kind not in ("biuf" if element.is_real() else "biu"):
        raise InvalidRequest(
            f"The override of {name} holds {array.dtype}, but the weight is stored as {kind}. "
            "A compressed weight takes its integer codes; its scales are a weight of their own."
        )
    if element.is_real():
        limit = np.finfo(np.float16 if element == ov.Type.f16 else np.float32).max
        low, high = -float(limit), float(limit)
    else:
        low = -(2 ** (element.bitwidth - 1)) if element.is_signed() else 0
        high = low + 2**element.bitwidth - 1
    if array.size and not low <= array.min().item() <= array.max().item() <= high:
        raise InvalidRequest(f"The override of {name} has values that {kind} cannot hold.")
    return ops.constant(array, element)


def _bytes(buffer: Buffer, what: str) -> bytes:
    try:
        return buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
    except TypeError:
        raise InvalidRequest(f"The {what} must be bytes, not a {type(buffer).__name__}.") from None
