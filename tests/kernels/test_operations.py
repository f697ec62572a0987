"""The extension's operations inside OpenVINO: they compute the stock graph's model, and refuse bad input."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from numpy.testing import assert_allclose

from kvactors.backends.inference import infer
from kvactors.backends.native.build import library
from kvactors.backends.native.graph import replace_linears
from kvactors.backends.native.operations import Operations, node_factory
from kvactors.backends.native.runner import NativeRunner
from kvactors.kvcache.base import Row, SequenceCache
from kvactors.models import load_model
from kvactors.settings import Settings
from tests.models.drive import Stateful, some_tokens
from tests.models.variants import VARIANTS
from tests.tiny import write_tiny_model

TOKENS = some_tokens(300)


def compile_(graph):
    return ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.mark.parametrize(
    ("variant", "weights"),
    [*((name, ("int8", "int4")[i % 2]) for i, name in enumerate(VARIANTS)), ("phi3-window", "int4-sym")],
)
def test_both_graphs_compute_what_the_stock_graph_does(tmp_path, variant, weights):
    model = load_model(write_tiny_model(tmp_path / variant, **VARIANTS[variant]), weights=weights)
    expected, operations = Stateful(model.read_graph()).feed(TOKENS), Operations(model)

    runner = NativeRunner(operations, Settings(kv_precision="f32"), compile_, budget=2**23, context=512)
    table = list(range(12, 2, -1))
    assert_allclose(runner.forward([Row(SequenceCache(), TOKENS, len(TOKENS))], [table]), expected, atol=0.01)

    replace_linears(operations, graph := model.read_graph())
    assert sum(op.get_type_name() == "KvLinear" for op in graph.get_ops()) == 9
    assert_allclose(Stateful(graph).feed(TOKENS), expected, atol=0.01)


LINEAR = (
    "KvLinear",
    {
        "inputs": 70,
        "outputs": 33,
        "weight_bits": 8,
        "counted": True,
        "normed": True,
        "post_normed": True,
        "post_epsilon": 1e-6,
        "adds": True,
    },
    {
        "x": np.ones((4, 70), np.float32),
        "matrix": np.zeros(2 * (256 + 2 * 2048), np.uint8),
        "rows": np.int32([4]),
        "gain": np.ones(70, np.float32),
        "post_gain": np.ones(33, np.float32),
        "residual": np.ones((4, 33), np.float32),
    },
)
ATTENTION = (
    "KvAttention",
    {"heads": 2, "kv_heads": 1, "head_size": 32, "rotated": 16, "layers": 1, "normed": True},
    {
        "qkv": np.ones((2, 128), np.float32),
        "rows": np.int32([2]),
        "queries": np.int32([2]),
        "places": np.int32([[63, 0], [0, 2]]),
        "tables": np.int32([0, 1, 2]),
        "rope": np.ones((2, 16), np.float32),
        "cache": np.zeros((3, 4096), np.uint8),
        "gains": np.ones(64, np.float32),
    },
)


def run(operation, **changes):
    name, attributes, inputs = operation
    arrays = [changes.pop(key, array) for key, array in inputs.items()]
    parameters = [ops.parameter(array.shape, array.dtype) for array in arrays]
    node = node_factory(library().path).create(name, [p.output(0) for p in parameters], attributes | changes)
    request = compile_(ov.Model([ov.op.Result(node.output(0))], parameters)).create_infer_request()
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, ov.Tensor(array))
    infer(request, 60)  # With one thread, OpenVINO's own blocking call swallows an operation's error.
    return request.get_output_tensor(0).data.copy()


def test_the_inputs_that_the_other_tests_spoil_are_good():
    assert_allclose(run(LINEAR), np.ones((4, 33)))
    assert_allclose(run(ATTENTION)[1], np.ones(64))


@pytest.mark.parametrize(
    ("operation", "name"),
    [(operation, name) for operation in (LINEAR, ATTENTION) for name in operation[2]],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_input_that_is_short_or_of_another_type_is_refused(operation, name):
    good = operation[2][name]
    other = np.float32 if good.dtype != np.float32 else np.int32
    for wrong in good[..., :-1] if good.size > 1 else np.tile(good, 2), good.astype(other):
        with pytest.raises(RuntimeError, match=r"must have|outside"):
            run(operation, **{name: np.ascontiguousarray(wrong)})


@pytest.mark.parametrize(
    ("operation", "changes", "cause"),
    [
        (LINEAR, {"rows": np.int32([5])}, "5 rows do not fit in 4"),
        (LINEAR, {"rows": np.int32([-1])}, "do not fit"),
        (LINEAR, {"weight_bits": 4}, "the matrix must have"),
        (LINEAR, {"weight_bits": 2}, "attributes or inputs are wrong"),
        (LINEAR, {"outputs": 0}, "attributes or inputs are wrong"),
        (LINEAR, {"adds": False}, "attributes or inputs are wrong"),
        (ATTENTION, {"rows": np.int32([1])}, "2 rows do not fit in 1"),
        (ATTENTION, {"places": np.int32([[96, 0], [0, 2]])}, "outside its block table"),
        (ATTENTION, {"places": np.int32([[0, 0], [32, 2]])}, "outside its block table"),
        (ATTENTION, {"places": np.int32([[-1, 0], [0, 2]])}, "outside its block table"),
        (ATTENTION, {"tables": np.int32([0, 3, 2])}, "page outside the cache"),
        (ATTENTION, {"tables": np.int32([-1, 1, 2])}, "page outside the cache"),
        (ATTENTION, {"layer": 1}, "attributes or inputs are wrong"),
        (ATTENTION, {"kv_heads": 0}, "attributes or inputs are wrong"),
        (ATTENTION, {"rotated": 34}, "attributes or inputs are wrong"),
    ],
)
def test_what_would_lead_out_of_bounds_is_refused(operation, changes, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(operation, **changes)
