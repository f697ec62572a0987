"""Conversion gives the same bytes everywhere, and protects a model whose layers round badly."""

import numpy as np
import pytest

from kvactors.backends.native import calibrate, convert
from kvactors.backends.native.convert import packed_weights, rounding_report
from kvactors.backends.native.library import library
from kvactors.models import load_model
from tests.kernels.drive import Native, divergence
from tests.kernels.outliers import (
    TOKENS,
    cancelled_norm_gains,
    divergences,
    huge_activations,
    huge_residual,
    huge_residual_channel,
    huge_values,
    key_and_query_biases,
    key_biases,
    key_biases_everywhere,
    key_norm_gains,
    norm_gains,
    planted,
)
from tests.kernels.reference import Reference

pytestmark = pytest.mark.usefixtures("narrow")


@pytest.mark.parametrize(("name", "weights"), [("qwen3_5_moe", "int8"), ("awkward-sizes", "int4")])
def test_the_bytes_depend_on_no_instruction_set_or_thread_count(
    name, weights, folder_of, tmp_path, monkeypatch, widening
):
    model, digests = load_model(folder_of(name), weights=weights), set()
    for threads, isa in enumerate(library().supported[:3], 1):
        monkeypatch.setenv("KVACTORS_ISA", isa)
        monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / isa))
        digests.add(packed_weights(model, threads).index.digest)
    assert len(digests) == 1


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
def test_calibration_alone_copes_with_these_outliers_better_than_openvinos_int8(plant, tmp_path):
    ours, stock = divergences(planted(tmp_path, plant))
    assert ours < stock


@pytest.mark.parametrize(("plant", "ratio"), [(None, 1.75), (huge_residual, 1.1)])
def test_rounding_the_inputs_costs_little_where_openvinos_int8_is_unharmed(plant, ratio, tmp_path):
    """Such random weights leave little to balance, and OpenVINO rounds neither the inputs nor the KV."""
    ours, stock = divergences(planted(tmp_path, plant))
    assert ours < ratio * stock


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


def test_a_padding_token_of_zeros_widens_nothing(tmp_path):
    """The calibration texts start from it, and a relative error of nothing would be infinite."""

    def padding(tensors, _):
        tensors["model.embed_tokens.weight"][:3] = 0

    assert not packed_weights(planted(tmp_path, padding, "int4", model_type="llama")).index.widened


def test_experts_that_calibration_never_reached_round_as_well_as_the_others(folder_of, tmp_path, monkeypatch):
    model = load_model(folder_of("qwen3_moe"))
    expected = Reference(model.built).logits(TOKENS)
    usual = np.median(divergence(Native(model).feed(TOKENS), expected))
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(convert, "write_texts", lambda *_: [[5] * calibrate.LENGTH] * calibrate.TEXTS)
    assert np.median(divergence(Native(model).feed(TOKENS), expected)) < 2 * usual
