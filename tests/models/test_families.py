"""What is particular to a family's config or weights. `test_export.py` compares them with transformers."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvactors as kv
from kvactors.errors import InvalidRequest, ModelError
from kvactors.models import ROWS_TENSOR, built, convert_model, export, load_model
from kvactors.models.families import Gemma3, read_decoder
from tests.models.drive import Stateful, graph_of, some_tokens
from tests.models.edits import edit_json, edit_tensors
from tests.models.variants import GEMMA3, GRANITE4, VARIANTS, YARN, with_large_activations
from tests.tiny import tiny_tokenizer, write_tiny_model
from tests.tiny_families import GEMMA4, write_family

TOKENS = some_tokens(20)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_a_stored_head_outranks_a_config_that_says_tied(folder, tmp_path):
    untied = load_model(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    for model in load_model(folder), load_model(convert_model(folder, output=tmp_path / "ir")):
        assert (model.fingerprint, model.built.spec) == (untied.fingerprint, untied.built.spec)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path):
    folder = write_tiny_model(tmp_path / "m", tie_word_embeddings=True)
    graph = graph_of(folder)
    edit_tensors(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING]})
    assert graph_of(folder) == graph
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if name != EMBEDDING})
    assert graph_of(folder) == graph


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_gives_its_text_model(tmp_path, prefix):
    folder = write_tiny_model(tmp_path / "m", **GEMMA3)
    text, config = graph_of(folder), json.loads((folder / "config.json").read_bytes())
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "eos_token_id": [1]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": config, "vision_config": {}}))
    images = {"vision_tower.a.weight": np.ones(2), "multi_modal_projector.b.weight": np.ones(2)}
    edit_tensors(folder, lambda old: images | {name.replace("model.", prefix): old[name] for name in old})
    model = load_model(folder)
    assert (graph_of(folder), model.max_context, model.windows) == (text, 8192, (9, None))
    assert model.eos_tokens == (1, 2)


def test_what_a_gemma_config_leaves_out_has_its_default():
    text = {"num_hidden_layers": 12, "sliding_window": 1024, "rope_scaling": GEMMA3["rope_scaling"]}
    spec = read_decoder("m", {"model_type": "gemma3", "text_config": text}, None)
    first = spec.attentions[0]
    assert (spec.vocab_size, first.heads, first.kv_heads, first.head_size) == (262_208, 8, 4, 256)
    assert (spec.windows, spec.limit, spec.tied) == (((1024,) * 5 + (None,)) * 2, 131_072, True)
    assert [rope.frequencies[0] for rope in spec.ropes] == [1, 1 / 8]


def test_gemmas_residual_stream_fits_f16_and_no_logit_changes(tmp_path, monkeypatch):
    folder = with_large_activations(write_tiny_model(tmp_path / "m", **GEMMA3))

    def run():
        graph = load_model(folder, weights="f32").read_graph()
        graph.add_outputs(ROWS_TENSOR)
        runner = Stateful(graph)
        return runner.feed(TOKENS), np.abs(runner.request.get_tensor(ROWS_TENSOR).data).max()

    logits, largest = run()
    monkeypatch.setattr(Gemma3, "RESIDUAL_SCALE", 1)
    original_logits, original_largest = run()
    assert largest < float(np.finfo(np.float16).max) < 500_000 < original_largest
    assert_array_equal(logits, original_logits)


def test_a_tokenizer_may_have_an_image_token_that_the_model_lacks(tmp_path):
    folder, tokenizer = write_tiny_model(tmp_path / "m", **GEMMA3), tiny_tokenizer()
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with kv.start(folder, devices=["CPU"], kernels="stock") as rt:
        reply = rt.spawn().generate("What is <image_soft_token>?", regex="[0-9]{3}")
    assert re.fullmatch("[0-9]{3}", reply.text)


@pytest.mark.parametrize("engine", ["stateful", "paged"])
def test_gemma_4_rewinds_forks_and_parks_on_openvino(tmp_path, engine):
    model = load_model(write_family(tmp_path / "m", GEMMA4), weights="f32")
    expected = Stateful(model.read_graph()).feed(TOKENS)
    with kv.start(model, devices=["CPU"], kernels="stock", engine=engine, kv_precision="f32") as rt:
        chat = rt.spawn()
        chat.feed(TOKENS[:12] + some_tokens(15, seed=1))
        twin = chat.fork(to=12)
        chat.rewind(to=12)
        chat.park()
        for each in chat, twin:
            assert_allclose(each.feed(TOKENS[12:], logits="all"), expected[12:], atol=2e-3)


@pytest.mark.large
def test_a_trained_granite_with_experts_chats():
    with kv.start("ibm-granite/granite-3.1-1b-a400m-instruct", devices=["CPU"]) as rt:
        reply = rt.spawn().generate("What is the capital of France?", temperature=0, max_tokens=30)
        assert (rt.stats().devices[0].kernels, "Paris" in reply.text) == ("native", True)


def test_deepseeks_attn_factor_cancels_yarns_amplitude(tmp_path):
    yarn = YARN | {"attn_factor": 0.8782488562869419}
    (rope,) = load_model(
        write_tiny_model(tmp_path / "m", model_type="qwen3", rope_scaling=yarn)
    ).built.spec.ropes
    assert rope.amplitude == pytest.approx(1)


def test_yarn_lengthens_the_context(tmp_path):
    folder = write_tiny_model(tmp_path / "m", max_position_embeddings=2048, rope_scaling=YARN)
    assert (load_model(folder).max_context, load_model(folder, max_context=5000).max_context) == (8192, 5000)
    with pytest.raises(InvalidRequest, match="at most 8192"):
        load_model(folder, max_context=8193)


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3", {"rope_parameters": {"full_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3", {"model_type": "gemma3"}, "text_config"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("granite", {"num_local_experts": 4}, "num_local_experts"),
        ("granite4", {"position_embedding_type": "alibi"}, "alibi"),
        ("granite4", {"normalization_function": "layernorm"}, "layernorm"),
        ("granite4", {"layer_types": ["attention"]}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("qwen2-yarn", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen2-yarn", {"rope_scaling": YARN | {"beta_fast": 1, "beta_slow": 32}}, "beta_fast"),
        ("qwen2-yarn", {"rope_theta": 1}, "rope_theta"),
    ],
)
def test_what_a_family_does_not_implement_is_refused(folder, variant, changes, named):
    edit_json(folder / "config.json", **VARIANTS[variant] | changes)
    with pytest.raises(ModelError, match=f"Cannot build.*{named}"):
        load_model(folder)


@pytest.mark.parametrize("changes", [{"num_local_experts": 4}, {"layer_types": ["attention", "mamba"]}])
def test_a_granite_with_experts_or_mamba_is_left_to_the_export(folder, monkeypatch, changes):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    edit_json(folder / "config.json", **GRANITE4 | changes)
    with pytest.raises(ModelError, match="`export` extra"):
        load_model(folder)


@pytest.mark.parametrize(
    "changes", [{"version": 8}, {"version": built.GRAPH_VERSION + 1}, {"graph": "another"}]
)
def test_a_folder_from_another_builder_is_a_plain_ir(folder, tmp_path, changes):
    output = convert_model(folder, output=tmp_path / "ir")
    edit_json(output / "kvactors.json", **changes)
    old = load_model(output)
    assert (old.built, old.fingerprint, old.max_context) == (None, graph_of(folder), 8192)
