"""Makes an ONNX decoder stateful.

Attention that is recognised is written anew as the builder writes it, so that the graph can be paged,
and rewound by masking. Any other keeps its nodes, and only has its cache turned into state.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino as ov
import openvino.opset13 as ops
from openvino.op.util import Variable

from kvactors.models import hf_config, ir
from kvactors.models.model import Signature
from kvactors.models.onnx.attention import Attention, Unrecognised
from kvactors.models.onnx.grouped import OPERATOR, read_grouped
from kvactors.models.onnx.interface import TOKEN_INPUTS, CachePort, Interface, Layer
from kvactors.models.onnx.masked import read_masked
from kvactors.models.onnx.reader import read_graph
from kvactors.models.stock_graph.attention import StatefulParts, kv_name, repeat_heads
from kvactors.models.stock_graph.nodes import floats, ints, parameter

_LONG_CONTEXT = 2**17
"""How far to look for a sliding window, if no config gives the model's limit."""


def read_decoder(name: str, source: Path | bytes, config: dict[str, Any]) -> tuple[ov.Model, Signature]:
    """Returns the stateful graph, and the inputs and outputs that the file had."""
    graph = read_graph(source)
    interface = Interface(name, graph)
    rewrite, limit = _Rewrite(interface), hf_config.context_limit(config)
    try:
        attentions = _read_attention(graph, interface, rewrite.position_ids, limit or _LONG_CONTEXT)
    except Unrecognised as reason:
        for cache in interface.caches:
            rewrite.keep(cache)
        stateful = rewrite.finish(name)
        ir.forbid_paging(stateful, str(reason))
        return stateful, interface.signature
    for layer, attention in zip(interface.layers, attentions, strict=True):
        rewrite.attend(layer, attention)
    stateful = rewrite.finish(name)
    if rewrite.counts_slots:
        ir.forbid_paging(stateful, "it takes positions from the length of its cache or its mask")
    else:
        limits = [most for most in (limit, *_table_lengths(rewrite.position_ids.output(0))) if most]
        windows = tuple(each.window for each in attentions)
        ir.record_facts(stateful, ir.BuiltFacts(min(limits, default=None), windows))
    if interface.fixed_batch:
        ir.forbid_paging(stateful, "its batch size is fixed")
    return stateful, interface.signature


def _read_attention(
    graph: ov.Model, interface: Interface, positions: ov.Node, context: int
) -> list[Attention]:
    if all(layer.keys.present.get_node().get_type_name() == OPERATOR for layer in interface.layers):
        return [read_grouped(layer, positions) for layer in interface.layers]
    return read_masked(graph, interface, context)


class _Rewrite(StatefulParts):
    """Puts new inputs and variables in the place of the file's inputs."""

    def __init__(self, interface: Interface) -> None:
        super().__init__(*(parameter(key, [-1, -1], ov.Type.i64) for key in TOKEN_INPUTS))
        self._inputs = dict(
            zip(TOKEN_INPUTS, (self.input_ids, self.attention_mask, self.position_ids), strict=True)
        )
        self._replacements = {port: self._inputs[key] for key, port in interface.tokens.items()}
        self._interface = interface
        self._masks: dict[int | None, ov.Node] = {}
        self.counts_slots = False
        """Whether the file's own nodes still read the cache or the mask. `finish` sets it."""

    def keep(self, cache: CachePort) -> None:
        _, variable = self._state(cache)
        self.sinks.append(ops.assign(ops.convert(cache.present, ov.Type.f32), variable))

    def attend(self, layer: Layer, attention: Attention) -> None:
        keys, values = (
            repeat_heads(self._append(cache, new), attention.heads)
            for cache, new in ((layer.keys, attention.key), (layer.values, attention.value))
        )
        if attention.window not in self._masks:
            self._masks[attention.window] = self.mask(attention.window)
        query = _sized(attention.query, attention.heads, layer.keys.head_size)
        y = ops.scaled_dot_product_attention(
            query, keys, values, self._masks[attention.window], floats(attention.scale), causal=False
        )
        if attention.joins_heads:
            width = attention.heads * layer.values.head_size
            y = ops.reshape(ops.transpose(y, ints(0, 2, 1, 3)), ints(0, 0, width), special_zero=True)
        _replace(attention.output, y)

    def finish(self, name: str) -> ov.Model:
        logits = ops.result(_cast(self._interface.logits, ov.Type.f32))
        slots = [cache.past for cache in self._interface.caches]
        slots += (port for key, port in self._interface.tokens.items() if key == "attention_mask")
        for port in slots:
            for size in _batch_sizes(port):
                _replace(size, self.batch)
        read = _parameters([logits, *self.sinks])
        self.counts_slots = any(port.get_node() in read for port in slots)
        for old, new in self._replacements.items():
            _replace(old, new)
        read = _parameters([logits, *self.sinks])
        inputs = [node for node in (*self._inputs.values(), self.beam_idx) if node in read]
        graph = ov.Model([logits], self.sinks, inputs, name)
        self._interface.logits.set_names(set())
        graph.output(0).set_names({"logits"})
        graph.validate_nodes_and_infer_types()
        return graph

    def _append(self, cache: CachePort, new: ov.Output) -> ov.Node:
        past, variable = self._state(cache)
        present = ops.concat([past, _sized(new, cache.heads, cache.head_size)], -2)
        self.sinks.append(ops.assign(present, variable))
        return present

    def _state(self, cache: CachePort) -> tuple[ov.Node, Variable]:
        _, layer, kind = cache.name.split(".")
        past, variable = self.state(kv_name(int(layer), kind), [cache.heads, -1, cache.head_size])
        self._replacements[cache.past] = past
        return past, variable


def _sized(value: ov.Output, heads: int, head_size: int) -> ov.Node:
    """Converts to f32, and fixes the sizes that an export computes at run time, which paging must know."""
    return ops.reshape(_cast(value, ov.Type.f32), ints(0, heads, 0, head_size), special_zero=True)


def _cast(value: ov.Output, element: ov.Type) -> ov.Output:
    return value if value.get_element_type() == element else ops.convert(value, element).output(0)


def _replace(old: ov.Output, new: ov.Node) -> None:
    source = _cast(new.output(0), old.get_element_type())
    for reader in old.get_target_inputs():
        reader.replace_source_output(source)


def _readers(value: ov.Output, *kinds: str) -> list[ov.Node]:
    return [node for at in value.get_target_inputs() if (node := at.get_node()).get_type_name() in kinds]


def _table_lengths(positions: ov.Output) -> Iterator[int]:
    """Yields the length of each table that the positions index. Past its end, OpenVINO reads zeros."""
    for node in _readers(positions, "Gather"):
        table, _, axis = (value.get_node() for value in node.input_values())
        if table.get_type_name() == axis.get_type_name() == "Constant" and not axis.data.any():
            yield table.get_output_shape(0)[0]
    for node in _readers(positions, "Convert", "Reshape", "Unsqueeze"):
        yield from _table_lengths(node.output(0))


def _batch_sizes(port: ov.Output) -> list[ov.Output]:
    """Returns the slices [0:1] of the port's shape. PyTorch takes the batch size from any input."""

    def bounds(node: ov.Node) -> list[object]:
        sources = (value.get_node() for value in node.input_values()[1:3])
        return [source.data.tolist() for source in sources if source.get_type_name() == "Constant"]

    slices = (node for shape in _readers(port, "ShapeOf") for node in _readers(shape.output(0), "Slice"))
    return [node.output(0) for node in slices if bounds(node) == [[0], [1]]]


def _parameters(ends: list[ov.Node]) -> set[ov.Node]:
    """Returns the inputs that these nodes depend on."""
    seen, waiting = set(ends), list(ends)
    while waiting:
        sources = {value.get_node() for value in waiting.pop().input_values()} - seen
        seen |= sources
        waiting += sources
    return {node for node in seen if node.get_type_name() == "Parameter"}
