"""The built graph means the same to every part of OpenVINO that rewrites it."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from numpy.testing import assert_allclose

from kvactors.models import ROWS_TENSOR, convert_model, load_model
from tests.models.drive import (
    NPU_ON_CPU,
    Paged,
    Stateful,
    has_npu_plugin,
    in_pieces,
    kernel,
    kernels,
    log_softmax,
    some_tokens,
)
from tests.models.variants import LONGROPE, VARIANTS
from tests.tiny import write_tiny_model
from tests.tiny_families import GEMMAS, write_family

TOKENS = some_tokens(70)


@pytest.mark.parametrize("variant", VARIANTS)
def test_chunks_steps_and_pages_agree_and_the_kernels_fuse(tmp_path, variant):
    model = load_model(write_tiny_model(tmp_path / variant, **VARIANTS[variant]))
    stateful, paged = Stateful(model.read_graph()), Paged(model.read_graph())
    whole = stateful.feed(TOKENS)
    stateful.reset()
    assert whole.shape == (len(TOKENS), model.vocab_size)
    assert_allclose(in_pieces(stateful, TOKENS), whole, atol=1e-3)
    assert_allclose(in_pieces(paged, TOKENS), whole, atol=1e-3)
    ropes, norms = 2 if variant == "smollm3" else 4, {"qwen3": 9, "gemma3": 13}.get(variant, 5)
    for runner, attention in (stateful, "ScaledDotProductAttention"), (paged, "PagedAttention"):
        found = kernels(runner.compiled)
        assert (found[attention], found["RoPE"], found["RMS"]) == (2, ropes, norms)
    # Fused with its cache, attention feeds the variables itself, and no Concat copies them at each step.
    writes = [op for op in stateful.compiled.get_runtime_model().get_ops() if kernel(op) == "MemoryOutput"]
    assert [kernel(op.input_value(0).get_node()) for op in writes] == ["ScaledDotProductAttention"] * 4


@pytest.mark.parametrize("variant", GEMMAS)
def test_gemma_4_agrees_in_chunks_in_pages_and_on_gathered_rows(tmp_path, variant):
    model = load_model(write_family(tmp_path, GEMMAS[variant]))
    stateful = Stateful(model.read_graph())
    whole = stateful.feed(TOKENS)
    stateful.reset()
    assert_allclose(in_pieces(stateful, TOKENS), whole, atol=1e-3)
    assert_allclose(in_pieces(Paged(model.read_graph()), TOKENS), whole, atol=1e-3)
    assert_allclose(Stateful(gathering(model.read_graph(), [3, 69])).feed(TOKENS), whole[[3, 69]], atol=1e-3)


def test_logits_depend_on_distant_tokens_and_on_their_order(folder):
    runner = Stateful(load_model(folder).read_graph())
    logits = []
    for head in [5, 6], [6, 5], [7, 6]:
        runner.reset()
        logits.append(runner.feed([*head, *TOKENS[:10]])[-1])
    assert np.abs(logits[0] - logits[1]).max() > 0.2
    assert np.abs(logits[0] - logits[2]).max() > 0.2


@pytest.mark.parametrize("variant", ["llama", "qwen2-mixed-windows"])
def test_masked_positions_are_as_good_as_gone(tmp_path, variant):
    model = load_model(write_tiny_model(tmp_path / variant, **VARIANTS[variant]))
    assert model.rewinds_by_mask
    runner = Stateful(model.read_graph())
    expected = runner.feed(TOKENS[:30])
    runner.reset()
    for start, stop in (0, 20), (20, 21), (21, 30):
        runner.feed(some_tokens(12, seed=stop))
        runner.mask_last(12)
        assert_allclose(runner.feed(TOKENS[start:stop]), expected[start:stop], atol=1e-3)


def test_a_window_hides_exactly_what_lies_outside_it(tmp_path):
    folder = write_tiny_model(tmp_path / "m", model_type="mistral", sliding_window=9, num_hidden_layers=1)
    runner = Stateful(load_model(folder).read_graph())
    first = runner.feed([5, *TOKENS[:12]])
    runner.reset()
    change = np.abs(runner.feed([6, *TOKENS[:12]]) - first).max(axis=1)
    assert (change > 1e-4).tolist() == [True] * 9 + [False] * 4


def test_windows_are_reported_only_where_they_can_bind(tmp_path):
    folder = write_tiny_model(tmp_path / "m", **VARIANTS["qwen2-mixed-windows"])
    assert load_model(folder).windows == (None, 9)
    assert load_model(folder, max_context=9).windows == ()


def test_longrope_follows_max_context(tmp_path):
    folder = write_tiny_model(tmp_path / "m", **LONGROPE)
    short, long, longest = (load_model(folder, max_context=size) for size in (48, 49, None))
    assert short.fingerprint != long.fingerprint == longest.fingerprint
    assert load_model(short.read_graph(), tokenizer=folder).max_context == 48


def gathering(graph, positions):
    (rows,) = (port for op in graph.get_ops() for port in op.outputs() if ROWS_TENSOR in port.get_names())
    consumers = rows.get_target_inputs()
    gathered = ops.gather(rows, ops.constant(np.array(positions)), ops.constant(1))
    for consumer in consumers:
        consumer.replace_source_output(gathered.output(0))
    graph.validate_nodes_and_infer_types()
    return graph


def test_rows_can_be_gathered_at_the_named_tensor(folder):
    model = load_model(folder)
    picked, whole = Stateful(gathering(model.read_graph(), [3, 69])), Stateful(model.read_graph())
    assert_allclose(picked.feed(TOKENS), whole.feed(TOKENS)[[3, 69]], atol=1e-3)


@pytest.mark.parametrize(
    ("weights", "most_kl", "most_bytes"),
    [("f16", 1e-5, 0.51), ("int8", 0.01, 0.27), ("int4", 0.1, 0.2), ("int4-sym", 0.4, 0.17)],
)
def test_compressed_weights_are_small_and_close(folder, weights, most_kl, most_bytes):
    models = [load_model(folder, weights=name) for name in ("f32", weights)]
    exact, rough = (log_softmax(Stateful(model.read_graph()).feed(TOKENS)) for model in models)
    assert 0 < (np.exp(exact) * (exact - rough)).sum(axis=1).mean() < most_kl
    full, small = (
        (convert_model(folder, weights=name) / "openvino_model.bin").stat().st_size
        for name in ("f32", weights)
    )
    assert small < most_bytes * full


@pytest.mark.parametrize(
    ("variant", "weights"),
    [
        ("llama", "int4"),
        ("llama-tied-mha", "int8"),
        ("mistral-window", "f16"),
        ("gemma3", "int8"),
        ("smollm3", "int8"),
    ],
)
@pytest.mark.skipif(not has_npu_plugin(), reason="OpenVINO has no NPU plugin for this platform")
def test_the_npu_pipeline_prefills_and_decodes(tmp_path, variant, weights):
    model = load_model(write_tiny_model(tmp_path / variant, **VARIANTS[variant]), weights=weights)
    expected = Stateful(model.read_graph()).feed(TOKENS)
    npu = Stateful(model.read_graph(), "NPU", NPU_ON_CPU)
    logits = [npu.feed(piece)[-1] for piece in (TOKENS[:66], *([token] for token in TOKENS[66:]))]
    assert_allclose(logits, expected[65:], atol=0.05)


def test_each_caller_gets_a_graph_of_its_own(folder):
    model = load_model(folder)
    Paged(model.read_graph())
    graph = model.read_graph()
    assert [port.any_name for port in graph.inputs] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "beam_idx",
    ]
    assert {str(v.get_info().data_shape) for v in graph.get_variables()} == {
        str(ov.PartialShape([-1, 2, -1, 32]))
    }
