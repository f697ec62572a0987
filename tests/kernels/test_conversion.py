"""Conversion gives the same bytes everywhere, and protects a model whose layers round badly."""

import numpy as np
import pytest

from kvactors.backends.native import calibrate
from kvactors.backends.native.convert import packed_weights, rounding_report
from kvactors.backends.native.library import library
from kvactors.models import load_model
from tests.kernels.drive import Native, divergence
from tests.kernels.reference import Reference
from tests.models.drive import Stateful, some_tokens
from tests.models.edits import edit_tensors
from tests.tiny import write_tiny_model

TOKENS = some_tokens(200)


@pytest.mark.parametrize(("name", "weights"), [("qwen3_5_moe", "int8"), ("awkward-sizes", "int4")])
def test_the_bytes_depend_on_no_instruction_set_or_thread_count(
    name, weights, folder_of, tmp_path, monkeypatch
):
    model, digests = load_model(folder_of(name), weights=weights), set()
    for threads, isa in enumerate(library().supported[:3], 1):
        monkeypatch.setenv("KVACTORS_ISA", isa)
        monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / isa))
        digests.add(packed_weights(model, threads).index.digest)
    assert len(digests) == 1


def key_biases(tensors, at):
    """As in Qwen2.5: in the channels that RoPE turns slowest, where the queries are small."""
    tensors[f"{at}.self_attn.k_proj.bias"][15::16] = 200


def key_biases_everywhere(tensors, at):
    tensors[f"{at}.self_attn.k_proj.bias"][::3] = 200


def key_and_query_biases(tensors, at):
    key_biases(tensors, at)
    tensors[f"{at}.self_attn.q_proj.bias"][15::16] = 20


def key_norm_gains(tensors, at):
    tensors[f"{at}.self_attn.k_norm.weight"][[6, 11]] = 300, 0
    tensors[f"{at}.self_attn.q_norm.weight"][6] = 1 / 300


def final_norm_gains(tensors, _):
    tensors["model.norm.weight"][:] = 0.05
    tensors["model.norm.weight"][[1, 2, 40, 41]] = 0, 15, 15, 0


def huge_activations(tensors, at):
    tensors[f"{at}.mlp.up_proj.weight"][[3, 77]] *= 1000
    tensors[f"{at}.mlp.down_proj.weight"][:, [3, 77]] /= 1000


def huge_values(tensors, at):
    tensors[f"{at}.self_attn.v_proj.weight"][5::32] *= 300
    tensors[f"{at}.self_attn.o_proj.weight"][:, 5::32] /= 300


def norm_gains(tensors, at):
    for norm in "input_layernorm", "post_attention_layernorm":
        tensors[f"{at}.{norm}.weight"][[1, 2, 40, 41]] = 0, 300, 300, 0


def cancelled_norm_gains(tensors, at):
    tensors[f"{at}.post_attention_layernorm.weight"][[1, 2, 40, 41]] = 0, 300, 300, 0
    for name in "gate", "up":
        tensors[f"{at}.mlp.{name}_proj.weight"][:, [2, 40]] /= 300


def huge_residual(tensors, at):
    tensors["model.embed_tokens.weight"][::7, 9] = 60 * tensors["model.embed_tokens.weight"].std()


def huge_residual_channel(tensors, at):
    tensors["model.embed_tokens.weight"][:, 9] = 30


def planted(folder, plant, **config):
    def edit(tensors):
        tensors = {name: np.float32(tensor) for name, tensor in tensors.items()}
        for layer in range(2 * bool(plant)):
            plant(tensors, f"model.layers.{layer}")
        return tensors

    edit_tensors(write_tiny_model(folder, **{"model_type": "qwen2"} | config), edit)
    return load_model(folder)


def divergences(model):
    """Those of the kernels and of OpenVINO's int8, from the unrounded model."""
    expected = Reference(model.built).logits(TOKENS)
    runs = Native(model), Stateful(model.read_graph())
    return [divergence(run.feed(TOKENS), expected).mean() for run in runs]


@pytest.mark.parametrize(
    "plant",
    [
        key_biases,
        key_biases_everywhere,
        key_and_query_biases,
        huge_activations,
        huge_values,
        norm_gains,
        cancelled_norm_gains,
        huge_residual_channel,
    ],
)
def test_planted_outliers_do_no_more_harm_than_to_openvinos_int8(plant, tmp_path):
    ours, stock = divergences(planted(tmp_path, plant))
    assert ours < stock


@pytest.mark.parametrize(("plant", "ratio"), [(None, 1.75), (huge_residual, 1.1)])
def test_rounding_the_inputs_costs_little_where_openvinos_int8_is_unharmed(plant, ratio, tmp_path):
    """Such random weights leave little to balance, and OpenVINO rounds neither the inputs nor the KV."""
    ours, stock = divergences(planted(tmp_path, plant))
    assert ours < ratio * stock


def test_a_tied_embedding_is_looked_up_unrounded_if_the_first_scores_are_sensitive(tmp_path):
    model = planted(tmp_path, key_biases_everywhere, tie_word_embeddings=True)
    ours, stock = divergences(model)
    assert ours < stock / 3
    assert "unrounded" in " ".join(rounding_report(model))


def test_a_tied_embedding_is_looked_up_unrounded_if_balancing_the_head_blurs_it(tmp_path):
    for plant in None, final_norm_gains:
        model = planted(tmp_path / str(bool(plant)), plant, tie_word_embeddings=True)
        assert packed_weights(model).index.wide_embedding == bool(plant)


def test_a_huge_gain_in_the_keys_norm_does_no_more_harm_than_to_openvinos_int8(tmp_path):
    ours, stock = divergences(planted(tmp_path, key_norm_gains, model_type="qwen3"))
    assert ours < stock


@pytest.mark.parametrize(
    ("plant", "line"),
    [
        (key_biases, "KV kept in f16"),
        (key_biases, "Kept wider"),
        (key_and_query_biases, "KV kept in f32"),
        (huge_values, "values would be off"),
    ],
)
def test_the_report_tells_what_was_kept_wider(plant, line, tmp_path):
    assert line in " ".join(rounding_report(planted(tmp_path, plant)))


def test_a_matrix_that_rounds_badly_is_kept_wider(tmp_path):
    """Each input has a twin, and the weights of the two nearly cancel. No balance or rotation mends that."""

    def twins(tensors, at):
        for name in "gate", "up":
            rows = tensors[f"{at}.mlp.{name}_proj.weight"]
            rows[1::2] = rows[0::2]
        down = tensors[f"{at}.mlp.down_proj.weight"]
        large = 30 * down[::-1, 0::2]
        down[:, 0::2] += large
        down[:, 1::2] -= large

    model = planted(tmp_path, twins)
    assert set(packed_weights(model).index.widened) == {f"model.layers.{at}.mlp.down_proj" for at in range(2)}
    assert divergence(Native(model).feed(TOKENS), Reference(model.built).logits(TOKENS)).mean() < 0.005


def test_experts_that_calibration_never_reached_round_as_well_as_the_others(folder_of, tmp_path, monkeypatch):
    model = load_model(folder_of("qwen3_moe"))
    expected = Reference(model.built).logits(TOKENS)
    usual = np.median(divergence(Native(model).feed(TOKENS), expected))
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(calibrate, "_write_texts", lambda *_: [[5] * calibrate.LENGTH] * calibrate.TEXTS)
    assert np.median(divergence(Native(model).feed(TOKENS), expected)) < 2 * usual
