"""Decoder graphs on the extension's operations."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.kernels.operations import Operations, shared_constant
from kvactors.kernels.pack import Bytes
from kvactors.models.spec import Decoder, Projection

PAGE = 32
"""Tokens in a page of the KV cache."""


def page_layout(spec: Decoder, *, half: bool) -> np.dtype[np.void]:
    """A page as the attention kernel has it. A head's values are padded to a multiple of PAGE channels."""
    number, padded = np.float16 if half else np.float32, -(-spec.head_size // PAGE) * PAGE
    head = np.dtype([("keys", number, (spec.head_size, PAGE)), ("values", number, (PAGE, padded))])
    return np.dtype([("heads", head, (len(spec.windows), spec.kv_heads))])


def paged_graph(
    operations: Operations, pages: Bytes, *, half: bool, max_rows: int, table_entries: int
) -> ov.Model:
    """A whole decoder. Its shapes are static, which saves OpenVINO about a millisecond a step.

    - `hidden`: the embedding of each row. Rows that need logits come first.
    - `rows`, `logit_rows`: how many rows are in use, and how many of them need logits.
    - `places`: each row's position, and where its block table starts in `tables`.
    - `rope`: each row's cosines, then sines.

    The graph writes to the KV cache in `pages`. That is a constant which shares the array's memory,
    because the plugin would fill a static input with zeros, and so take the whole budget at once.
    """
    spec, linear = operations.spec, operations.linear
    parameters = [
        _parameter("hidden", [max_rows, spec.hidden_size], ov.Type.f32),
        _parameter("rows", [1], ov.Type.i32),
        _parameter("logit_rows", [1], ov.Type.i32),
        _parameter("places", [max_rows, 2], ov.Type.i32),
        _parameter("tables", [table_entries], ov.Type.i32),
        _parameter("rope", [max_rows, 2 * len(spec.rope.frequencies)], ov.Type.f32),
    ]
    x, all_rows, logit_rows, *addressing = (parameter.output(0) for parameter in parameters)
    cache = shared_constant(pages)
    for index, layer in enumerate(spec.layers):
        qkv = linear(x, layer.qkv, rows=all_rows, norm=layer.attention_norm)
        # Once the last layer has stored its keys and values, only rows that need logits go on.
        rows = logit_rows if index == len(spec.windows) - 1 else all_rows
        attended = operations.attention([qkv, all_rows, rows, *addressing, cache], layer, index, half=half)
        x = linear(attended, layer.output, rows=rows, residual=x)
        gated = linear(x, layer.gate_up[0], rows=rows, norm=layer.mlp_norm, gated=True)
        x = linear(gated, layer.down, rows=rows, residual=x)
    logits = linear(x, spec.head, rows=logit_rows, norm=spec.FINAL_NORM)
    return ov.Model([ov.op.Result(logits)], parameters, "decoder")


def replace_linears(operations: Operations, graph: ov.Model) -> None:
    """Puts the linear operation in place of each matrix product of a stock graph. Attention stays."""
    products = {op.friendly_name: op for op in graph.get_ops() if op.get_type_name() == "MatMul"}

    def replace(product: ov.Node, projection: Projection, x: ov.Output | None = None) -> None:
        old = product.output(0)
        if projection.bias:
            old = next(iter(old.get_target_inputs())).get_node().output(0)
        old.replace(operations.linear(product.input_value(0) if x is None else x, projection))

    def product_of(projection: Projection) -> ov.Node:
        return products[next(iter(projection.parts))]

    for layer in operations.spec.layers:
        replace(product_of(layer.qkv), layer.qkv)
        replace(product_of(layer.output), layer.output)
        gate = layer.gate_up[0]
        gated = operations.linear(product_of(gate).input_value(0), gate, gated=True)
        replace(product_of(layer.down), layer.down, gated)
    replace(products["lm_head"], operations.spec.head)
    graph.validate_nodes_and_infer_types()


def _parameter(name: str, shape: list[int], element: ov.Type) -> ov.Node:
    parameter = ops.parameter(shape, element, name=name)
    parameter.output(0).set_names({name})
    return parameter
