"""Conversion measures the whole model, and widens it until it is more accurate than on OpenVINO."""

import numpy as np
import pytest

from kvactors.backends.native import trial, widen
from kvactors.backends.native.convert import packed_weights, rounding_report
from kvactors.backends.native.operations import Format
from kvactors.models import load_model
from tests.conftest import SMOLLM
from tests.kernels import outliers
from tests.kernels.conftest import NAMES
from tests.kernels.drive import Native, divergence
from tests.kernels.outliers import TOKENS, divergences, planted
from tests.kernels.reference import Reference

pytestmark = pytest.mark.usefixtures("widening")

PLANTS = [
    None,
    outliers.key_biases,
    outliers.key_biases_everywhere,
    outliers.huge_activations,
    outliers.huge_residual,
    outliers.huge_tokens,
    outliers.huge_weights,
    outliers.huge_outputs,
    outliers.norm_gains,
    outliers.final_norm_gains,
    outliers.zero_gains,
]


@pytest.fixture
def as_large(monkeypatch):
    monkeypatch.setattr(widen, "SMALL_WEIGHTS", 0)


@pytest.fixture
def as_trained(as_large, monkeypatch):
    monkeypatch.setattr(trial, "UNTRAINED_ENTROPY", np.inf)


def formats(model):
    return {entry.format for entries in packed_weights(model).index.entries.values() for entry in entries}


@pytest.mark.parametrize("plant", PLANTS)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_no_outlier_makes_the_kernels_worse_than_openvino(plant, tied, weights, tmp_path):
    ours, stock = divergences(planted(tmp_path / "model", plant, weights, tie_word_embeddings=tied))
    assert ours < stock


@pytest.mark.parametrize("name", NAMES)
def test_no_family_is_worse_than_on_openvino(name, folder_of):
    model = load_model(folder_of(name))
    if model.built.spec.has_experts:  # It has no graph.
        ours = divergence(Native(model).feed(TOKENS), Reference(model.built).logits(TOKENS)).mean()
        stock = packed_weights(model).index.divergence[1]
    else:
        ours, stock = divergences(model)
    assert ours < stock


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_what_is_measured_at_conversion_holds_on_another_text(weights, tmp_path, as_trained):
    model = planted(tmp_path / "model", None, weights)
    assert divergences(model) == pytest.approx(packed_weights(model).index.divergence, rel=0.25)
    assert "KL divergence on a short text" in " ".join(rounding_report(model))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_large_model_is_widened_only_in_part(weights, tmp_path, as_trained):
    model = planted(tmp_path / "model", None, weights)
    ours, stock = divergences(model)
    assert stock / 2 < ours < stock
    assert Format[weights] in formats(model)
    assert "would move the logits" in " ".join(rounding_report(model))


def test_a_large_model_that_rounds_better_as_it_is_stays_narrow(tmp_path, as_trained):
    index = packed_weights(planted(tmp_path / "model", outliers.cancelled_norm_gains)).index
    assert index.divergence[0] < index.divergence[1] / 4
    assert (index.widened, index.wide_kv) == ({}, {})


def test_smollm2_is_more_accurate_than_on_openvino_with_nothing_widened():
    index = packed_weights(load_model(SMOLLM)).index
    assert index.divergence[0] < widen.MARGIN * index.divergence[1]
    assert (index.widened, index.wide_kv, index.wide_embedding) == ({}, {}, False)


def test_a_large_model_that_guesses_at_random_stays_narrow(tmp_path, as_large):
    def flat(tensors, _):
        tensors["lm_head.weight"] /= 4

    index = packed_weights(planted(tmp_path / "model", flat)).index
    assert (index.widened, index.divergence) == ({}, None)


def test_a_plain_small_model_keeps_its_kv_in_bytes(tmp_path):
    assert not packed_weights(planted(tmp_path / "model", None)).index.wide_kv


def test_a_tied_embedding_is_looked_up_unrounded_where_that_helps(tmp_path, as_trained):
    model = planted(tmp_path / "model", outliers.key_biases_everywhere, tie_word_embeddings=True)
    ours, stock = divergences(model)
    assert ours < stock / 3
    assert "unrounded" in " ".join(rounding_report(model))
