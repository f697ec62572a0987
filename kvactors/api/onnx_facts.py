"""What an ONNX Runtime session needs to know about a model."""

from dataclasses import replace
from typing import Any

from kvactors.api.runtime import RuntimeBase
from kvactors.models import Model, onnx
from kvactors.models.model import NodeArg, Signature
from kvactors.models.onnx.interface import PAST, TOKEN_INPUTS
from kvactors.settings import Settings
from kvactors.workers.local import model_for

__all__ = ["PAST", "TOKEN_INPUTS", "NodeArg", "load", "signature", "weight_names"]


def load(source: Any, settings: Settings) -> Model:
    """Loads a model that needs no tokenizer. `source` may also be an ONNX file's bytes."""
    if not isinstance(source, bytes):
        return model_for(source, settings, needs_tokenizer=False)
    graph, ports = onnx.read_decoder("The ONNX model", source, {})
    return replace(model_for(graph, settings, needs_tokenizer=False), onnx=ports)


def signature(rt: RuntimeBase) -> Signature:
    """The inputs and outputs of the model's ONNX file, or those of a plain decoder if it has none."""
    return rt._ctx.processor.model.onnx or Signature(
        [NodeArg(name, "tensor(int64)", [1, length]) for name, length in TOKEN_INPUTS.items()],
        [NodeArg("logits", "tensor(float)", [1, "sequence_length", rt.vocab_size])],
    )


def weight_names(rt: RuntimeBase) -> set[str]:
    """The names of the constants that came from the model's ONNX file."""
    model = rt._ctx.processor.model
    nodes = model.read_graph().get_ops() if model.onnx else ()
    constants = [node for node in nodes if node.get_type_name() == "Constant"]
    return {name for node in constants for name in (node.get_friendly_name(), *node.output(0).get_names())}
