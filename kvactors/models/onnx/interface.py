"""A decoder's inputs and outputs: which they are, and why a graph that has others is refused."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import openvino as ov

from kvactors.errors import ModelError
from kvactors.models.model import NodeArg, Signature

TOKEN_INPUTS = {
    "input_ids": "sequence_length",
    "attention_mask": "total_sequence_length",
    "position_ids": "sequence_length",
}
"""The inputs that have an entry for each token, with the name of each one's second axis."""
PAST = re.compile(r"past_key_values\.(0|[1-9][0-9]{0,5})\.(key|value)")
_ELEMENTS = {
    "i64": "int64",
    "i32": "int32",
    "boolean": "bool",
    "f32": "float",
    "f16": "float16",
    "bf16": "bfloat16",
}
_ADVICE = "Export it with `optimum-cli export onnx --task text-generation-with-past`."


class CachePort(NamedTuple):
    """One layer's keys or values, which go in as `past` and come out longer as `present`."""

    name: str
    output_name: str
    past: ov.Output
    present: ov.Output
    heads: int
    head_size: int


class Layer(NamedTuple):
    keys: CachePort
    values: CachePort


class Interface:
    """Raises a ModelError unless the graph is a decoder that kvactors can drive."""

    def __init__(self, name: str, graph: ov.Model) -> None:
        self._name = name
        self._inputs = {port.get_node().get_friendly_name(): port for port in graph.inputs}
        self._outputs = {alias: port for port in graph.outputs for alias in port.get_names()}
        self._check(self._inputs, self._outputs)
        self.tokens = {key: self._inputs[key] for key in TOKEN_INPUTS if key in self._inputs}
        self.logits = self._outputs["logits"].get_node().input_value(0)
        self.fixed_batch = _size(self._inputs["input_ids"], 0) is not None
        numbers = sorted({int(past[1]) for past in map(PAST.fullmatch, self._inputs) if past})
        self.layers = [Layer(self._cache(number, "key"), self._cache(number, "value")) for number in numbers]
        self.caches = [cache for layer in self.layers for cache in layer]
        self.signature = self._signature()

    def _signature(self) -> Signature:
        """Describes the inputs and outputs as ONNX Runtime does, in the file's order."""
        described = {key: _described(key, port, TOKEN_INPUTS[key]) for key, port in self.tokens.items()}
        width = _size(self.logits, 2) or "?"
        described["logits"] = NodeArg("logits", "tensor(float)", ["batch_size", "sequence_length", width])
        for name, output_name, past, _, heads, size in self.caches:
            described[name] = _described(name, past, heads, "past_sequence_length", size)
            described[output_name] = _described(output_name, past, heads, "total_sequence_length", size)
        outputs = [described[key] for key in self._outputs if key in described]
        return Signature([described[key] for key in self._inputs], outputs)

    def _check(self, inputs: dict[str, ov.Output], outputs: dict[str, ov.Output]) -> None:
        if not outputs:
            raise ModelError(f"{self._name} is damaged, or is not an ONNX model: it has no graph.")
        others = [key for key in inputs if key not in TOKEN_INPUTS and not PAST.fullmatch(key)]
        if "encoder_hidden_states" in others or "encoder_attention_mask" in others:
            raise ModelError(
                f"{self._name} is half of an encoder-decoder. Conversations need a decoder-only model."
            )
        if "use_cache_branch" in others:
            raise self._refused("is two graphs merged behind `use_cache_branch`, which is not supported")
        if "input_ids" not in inputs or "logits" not in outputs:
            ends = f"its inputs are {_listed(inputs)}, and its outputs {_listed(outputs)}"
            raise self._refused(f"is not a text decoder from `input_ids` to `logits`: {ends}")
        if not any(map(PAST.fullmatch, inputs)):
            raise self._refused(
                f"has no KV cache as `past_key_values.N.key`: its inputs are {_listed(inputs)}"
            )
        if others:
            raise self._refused(f"has inputs that kvactors cannot supply: {_listed(others)}")
        for key, port in inputs.items():
            shape, element = port.get_partial_shape(), port.get_element_type()
            rank, axis = (2, 1) if key in TOKEN_INPUTS else (4, 2)
            if shape.rank != rank or shape[axis].is_static:
                wanted = "[batch, any length]" if rank == 2 else "[batch, heads, any length, head size]"
                raise self._refused(f"takes `{key}` as {shape}, and not as {wanted}")
            if element.get_type_name() not in (_ELEMENTS if rank == 2 else ("f32", "f16")):
                raise self._refused(f"takes `{key}` as {element.get_type_name()}, which is not supported")
        if outputs["logits"].get_partial_shape().rank != 3 or not _size(outputs["logits"], 2):
            raise self._refused("has no output `logits` of [batch, positions, vocabulary]")

    def _cache(self, layer: int, kind: str) -> CachePort:
        if (key := f"past_key_values.{layer}.{kind}") not in self._inputs:
            raise self._refused(f"has no input `{key}`")
        names = [f"{prefix}.{layer}.{kind}" for prefix in ("present", "present_key_values")]
        if not (found := [name for name in names if name in self._outputs]):
            raise self._refused(f"takes `{key}`, but returns no `{names[0]}`")
        past, present = self._inputs[key], self._outputs[found[0]].get_node().input_value(0)
        maker = present.get_node()
        # onnxruntime-genai leaves the head size open, but its attention's new keys have one.
        sized = maker.input_value(1) if maker.get_type_name() == "GroupQueryAttention" else present
        heads, head_size = (_size(past, axis) or _size(sized, axis) for axis in (1, 3))
        if not heads or not head_size:
            raise self._refused(f"does not say how many heads `{key}` has, and of what size")
        return CachePort(key, found[0], past, present, heads, head_size)

    def _refused(self, reason: str) -> ModelError:
        return ModelError(f"{self._name} {reason}. {_ADVICE}")


def _described(name: str, port: ov.Output, *axes: int | str) -> NodeArg:
    element = _ELEMENTS[port.get_element_type().get_type_name()]
    return NodeArg(name, f"tensor({element})", ["batch_size", *axes])


def _size(value: ov.Output, axis: int) -> int | None:
    shape = value.get_partial_shape()
    known = shape.rank.is_static and axis < len(shape) and shape[axis].is_static
    return int(shape[axis].get_length()) if known else None


def _listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.60}" for name in names]
    return ", ".join(shown[:6]) + (f" and {len(shown) - 6} more" if len(shown) > 6 else "")
