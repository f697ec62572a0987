"""Decoder graphs on the extension's operations."""

import numpy as np
import openvino as ov

from kvactors.backends.native.build import Unavailable
from kvactors.backends.native.operations import Operations, shared_constant
from kvactors.kvcache.base import Bytes
from kvactors.models.nodes import parameter
from kvactors.models.spec import Attention, Decoder, Projection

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
    - `rope0`, `rope1`, ...: each row's cosines, then sines, for each of the spec's `ropes`.

    The graph writes to the KV cache in `pages`. That is a constant which shares the array's memory,
    because the plugin would fill a static input with zeros, and so take the whole budget at once.
    """
    spec, linear = operations.spec, operations.linear
    if any(type(layer.mixer) is not Attention for layer in spec.layers):
        raise Unavailable("the paged kernels need plain attention in every layer")
    waves = {
        rope: parameter(f"rope{index}", [max_rows, 2 * len(rope.frequencies)], ov.Type.f32)
        for index, rope in enumerate(spec.ropes)
    }
    parameters = [
        parameter("hidden", [max_rows, spec.hidden_size], ov.Type.f32),
        parameter("rows", [1], ov.Type.i32),
        parameter("logit_rows", [1], ov.Type.i32),
        parameter("places", [max_rows, 2], ov.Type.i32),
        parameter("tables", [table_entries], ov.Type.i32),
    ]
    x, all_rows, logit_rows, places, tables = (each.output(0) for each in parameters)
    cache = shared_constant(pages)
    for index, (layer, attention) in enumerate(zip(spec.layers, spec.attentions, strict=True)):
        qkv = linear(x, attention.qkv, rows=all_rows, norm=layer.mixer_norm)
        # Once the last layer has stored its keys and values, only rows that need logits go on.
        rows = logit_rows if layer is spec.layers[-1] else all_rows
        wave = waves[attention.rope].output(0) if attention.rope else places  # Without RoPE it is not read.
        inputs = [qkv, all_rows, rows, places, tables, wave, cache]
        attended = operations.attention(inputs, attention, index, half=half)
        x = linear(attended, attention.output, rows=rows, post_norm=layer.mixer_post_norm, residual=x)
        gated = operations.gated(x, layer.mlp, rows=rows, norm=layer.mlp_norm)
        x = linear(gated, layer.mlp.down, rows=rows, post_norm=layer.mlp_post_norm, residual=x)
    logits = linear(x, spec.head, rows=logit_rows, norm=spec.final_norm)
    return ov.Model([ov.op.Result(logits)], [*parameters, *waves.values()], "decoder")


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
        for projection in layer.mixer.projections:
            replace(product_of(projection), projection)
        gated = operations.gated(product_of(layer.mlp.gate_up[0]).input_value(0), layer.mlp)
        replace(product_of(layer.mlp.down), layer.mlp.down, gated)
    replace(products["lm_head"], operations.spec.head)
    graph.validate_nodes_and_infer_types()
