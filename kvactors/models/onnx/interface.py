"""A decoder's inputs and outputs: which they are, and why a graph that has others is refused."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class CachePort:
    """One layer's keys or values, which go in as `past` and come out longer as `present`."""

    name: str
    past: ov.Output
    present: ov.Output
    heads: int
    head_size: int


class Layer(NamedTuple):
    number: int
    keys: CachePort
    values: CachePort


class Interface:
    """Raises a ModelError unless the graph is a decoder that kvactors can drive."""

    def __init__(self, name: str, graph: ov.Model) -> None:
        self._name = name
        inputs = {port.get_node().get_friendly_name(): port for port in graph.inputs}
        outputs = {alias: port for port in graph.outputs for alias in port.get_names()}
        self._check(inputs, outputs)
        self.tokens = {key: inputs[key] for key in TOKEN_INPUTS if key in inputs}
        self.logits = outputs["logits"].get_node().input_value(0)
        self.fixed_batch = _size(inputs["input_ids"], 0) is not None
        self.caches: list[CachePort] = []
        given: list[NodeArg] = []
        returned = {
            outputs["logits"].get_node(): NodeArg(
                "logits", "tensor(float)", ["batch_size", "sequence_length", _size(self.logits, 2) or "?"]
            )
        }
        for key, port in inputs.items():
            kind = f"tensor({_ELEMENTS[port.get_element_type().get_type_name()]})"
            if key in TOKEN_INPUTS:
                given.append(NodeArg(key, kind, ["batch_size", TOKEN_INPUTS[key]]))
                continue
            partner = self._partner(key, outputs)
            self.caches.append(cache := self._cache(key, port, outputs[partner]))
            past: list[int | str] = ["batch_size", cache.heads, "past_sequence_length", cache.head_size]
            given.append(NodeArg(key, kind, past))
            present = [*past[:2], "total_sequence_length", past[3]]
            returned[outputs[partner].get_node()] = NodeArg(partner, kind, present)
        self.layers = self._layers({cache.name: cache for cache in self.caches})
        self.signature = Signature(
            given, [returned[node] for node in graph.get_results() if node in returned]
        )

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

    def _layers(self, caches: dict[str, CachePort]) -> list[Layer]:
        layers = []
        for number in sorted({int(name.split(".")[1]) for name in caches}):
            names = [f"past_key_values.{number}.{kind}" for kind in ("key", "value")]
            if missing := [name for name in names if name not in caches]:
                raise self._refused(f"has no input `{missing[0]}`")
            layers.append(Layer(number, caches[names[0]], caches[names[1]]))
        return layers

    def _partner(self, key: str, outputs: dict[str, ov.Output]) -> str:
        names = [key.replace("past_key_values", prefix) for prefix in ("present", "present_key_values")]
        if not (found := [name for name in names if name in outputs]):
            raise self._refused(f"takes `{key}`, but returns no `{names[0]}`")
        return found[0]

    def _cache(self, key: str, past: ov.Output, result: ov.Output) -> CachePort:
        present = result.get_node().input_value(0)
        maker = present.get_node()
        # onnxruntime-genai leaves the head size open, but its attention's new keys have one.
        sized = maker.input_value(1) if maker.get_type_name() == "GroupQueryAttention" else present
        heads, head_size = (_size(past, axis) or _size(sized, axis) for axis in (1, 3))
        if not heads or not head_size:
            raise self._refused(f"does not say how many heads `{key}` has, and of what size")
        return CachePort(key, past, present, heads, head_size)

    def _refused(self, reason: str) -> ModelError:
        return ModelError(f"{self._name} {reason}. {_ADVICE}")


def _size(value: ov.Output, axis: int) -> int | None:
    shape = value.get_partial_shape()
    known = shape.rank.is_static and axis < len(shape) and shape[axis].is_static
    return int(shape[axis].get_length()) if known else None


def _listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.60}" for name in names]
    return ", ".join(shown[:6]) + (f" and {len(shown) - 6} more" if len(shown) > 6 else "")
