"""Rewrites of a stateful graph that the engines need."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from kvactors.models.ir import paging_obstacle
from kvactors.models.model import ROWS_TENSOR

ROWS_INPUT = "logit_rows"
_AFTER_HEAD = ("Convert", "Add", "Multiply", "Divide", "Tanh")


def to_paged(graph: ov.Model) -> None:
    """Replaces attention over state with attention over pages. Raises if the graph does not suit."""
    if reason := paging_obstacle(graph):
        raise RuntimeError(reason)
    # A private module, so it is imported here alone and its absence is one more reason not to page.
    from openvino._offline_transformations import paged_attention_transformation

    paged_attention_transformation(graph)
    graph.validate_nodes_and_infer_types()
    if graph.get_sinks():
        raise RuntimeError("it has state other than attention keys and values")


def select_rows(graph: ov.Model, axis: int) -> None:
    """Adds the input ROWS_INPUT: the positions along `axis` that get logits.

    They are picked as early as is known to be safe: before the last MLP in our own graphs, else
    before the LM head, else from the logits.
    """
    marked = (out for op in graph.get_ops() for out in op.outputs() if ROWS_TENSOR in out.get_names())
    if (source := next(marked, None)) is not None:
        consumers = list(source.get_target_inputs())
    else:
        result = graph.get_results()[0]
        node = result.input_value(0).get_node()
        while node.get_type_name() in _AFTER_HEAD:
            node = node.input_value(0).get_node()
        is_head = node.get_type_name() == "MatMul" and len(node.get_input_partial_shape(0)) == 3
        consumers = [(node if is_head else result).input(0)]
        source = consumers[0].get_source_output()
    rows = ops.parameter([-1], np.int32, name=ROWS_INPUT)
    rows.output(0).set_names({ROWS_INPUT})
    picked = ops.gather(source, rows, ops.constant(np.int32(axis)))
    for consumer in consumers:
        consumer.replace_source_output(picked.output(0))
    graph.add_parameters([rows])
    graph.validate_nodes_and_infer_types()
