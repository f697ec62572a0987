"""A converted folder serves both lowerings, whichever release wrote it."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvactors as kv
from kvactors.errors import ModelError
from kvactors.models import convert_model, load_model
from kvactors.models.spec import projections, tensors
from tests.models.drive import CORE, Stateful, some_tokens
from tests.models.edits import edit_json
from tests.models.test_adapters import FACTORS, write_adapter
from tests.models.variants import VARIANTS
from tests.tiny import write_tiny_model
from tests.tiny_families import GEMMAS, QWEN3_MOE, write_family
from tests.tiny_gguf import write_gguf
from tests.tiny_hybrids import QWEN3_5, write_hybrid

TOKENS = some_tokens(30)


def native_logits(model, **settings):
    with kv.start(model, devices=["CPU"], kernels="native", **settings) as rt:
        return np.array(rt.spawn().feed(TOKENS, logits="all"))


def test_a_folder_that_version_0_1_converted_runs_on_both_lowerings(tmp_path):
    """It is a tiny Granite in int4, so it has two formats, biases, and scales that are folded in."""
    shutil.unpack_archive(Path(__file__).with_name("converted-0.1.zip"), tmp_path / "old")
    model = load_model(tmp_path / "old")
    assert (model.built.weights, model.fingerprint[:12]) == ("int4", "73ceb6fe26ec")
    stock = Stateful(model.read_graph()).feed(TOKENS)
    assert np.linalg.norm(native_logits(model) - stock) < 0.03 * np.linalg.norm(stock)


@pytest.mark.parametrize("weights", ["f16", "int8", "int4", "int4-sym"])
def test_the_graph_gives_back_the_matrices_that_it_computes_with(tmp_path, weights):
    folder = write_tiny_model(tmp_path / "m", **VARIANTS["granite"], intermediate_size=256)
    model = load_model(convert_model(folder, weights=weights), tokenizer=folder)
    source, graph = model.built.source, model.read_graph()
    products = {op.friendly_name: op for op in graph.get_ops()}
    matrices = list(projections(model.built.spec.layers[0]))
    expanded = ov.Model([products[next(iter(each.parts))].input_value(1) for each in matrices], [])
    for projection, expected in zip(matrices, CORE.compile_model(expanded, "CPU")().values(), strict=True):
        assert_allclose(np.concatenate([*source.matrix(projection)]), expected, rtol=1e-3)
        if weights != "f16":
            parts = source.blocks(projection)
            decoded = [gguf.dequantize(each.data, gguf.GGMLQuantizationType[each.type]) for each in parts]
            assert_allclose(np.concatenate(decoded), expected, atol=4e-4)


@pytest.mark.parametrize("write", [write_hybrid, write_family])
def test_the_graph_gives_back_every_other_tensor(tmp_path, write):
    folder = write(tmp_path / "m", QWEN3_5 if write is write_hybrid else GEMMAS["gemma4-large"])
    original = load_model(folder).built
    converted = load_model(convert_model(folder, weights="f32"), tokenizer=folder).built
    for tensor in tensors(original.spec):
        if "norm" not in tensor.name:
            assert_array_equal(converted.source.read(tensor), original.source.read(tensor))
    norm = original.spec.final_norm
    assert_array_equal(converted.source.gain(norm), original.source.gain(norm))


def test_a_hybrid_of_version_0_1_is_a_plain_ir(tmp_path):
    output = convert_model(write_hybrid(tmp_path / "m", QWEN3_5), output=tmp_path / "out", weights="f16")
    digest = load_model(load_model(output).read_graph(), tokenizer=output).fingerprint
    edit_json(output / "kvactors.json", version=9, graph=None, fingerprint=digest)
    assert (load_model(output).built, load_model(output).max_context) == (None, 8192)


@pytest.mark.parametrize("form", ["dense", "experts", "experts-gguf", "experts-adapter"])
def test_a_new_folder_gives_the_same_bits_with_no_source_and_no_cache(folder, tmp_path, cache, form):
    source = folder if form == "dense" else write_family(folder, QWEN3_MOE)
    if form == "experts-gguf":
        source = write_gguf(folder, folder / "sha256-12", "Q4_0")
    elif form == "experts-adapter":
        source = write_adapter(folder / "adapter", folder, dict(list(FACTORS.items())[:2]))
    expected = native_logits(source, weights="int4")
    output = convert_model(source, output=tmp_path / "out", weights="int4")
    shutil.rmtree(folder)
    shutil.rmtree(cache)
    assert_array_equal(native_logits(output), expected)
    assert not list(cache.rglob("packed.bin"))


def test_experts_have_no_graph(tmp_path):
    with pytest.raises(ModelError, match="has experts, which only kvactors' CPU kernels run"):
        load_model(write_family(tmp_path / "m", QWEN3_MOE)).read_graph()
