"""The families with experts, Gemma 4 and GGUF files on the CPU kernels: close to transformers, and exact."""

import numpy as np
import pytest

import kvactors as kv
from kvactors.backends.native import convert
from kvactors.backends.native.operations import Format
from kvactors.models import load_model
from tests.kernels.drive import Native, divergence
from tests.kernels.test_exactness import (  # noqa: F401 (they run again, on this file's `subject`)
    Subject,
    test_after_a_fork_and_a_rewind,
    test_after_parking_and_from_a_snapshot,
    test_any_chunking_and_thread_count,
    test_in_a_batch_with_others_that_share_its_prefix,
    test_with_drafts,
)
from tests.models.test_export import TOKENS, reference, reference_model
from tests.tiny_families import FAMILIES, write_family
from tests.tiny_gguf import write_gguf
from tests.tiny_hybrids import HYBRIDS

pytestmark = pytest.mark.export

CONFIGS = FAMILIES | HYBRIDS


@pytest.fixture(
    scope="module", params=["granitemoe", "qwen3_moe", "gemma4-large", "qwen3_5", "qwen3_5_moe:Q4_0"]
)
def subject(request, tmp_path_factory):
    name, _, kind = request.param.partition(":")
    folder = write_family(tmp_path_factory.mktemp(name), CONFIGS[name])
    return Subject(write_gguf(folder, folder / "m.gguf", kind) if kind else folder, {}, 300)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_is_close_to_transformers(tmp_path, name):
    folder = write_family(tmp_path / name, CONFIGS[name])
    with kv.start(folder, devices=["CPU"], kernels="native") as rt:
        found = rt.spawn().feed(TOKENS, logits="all")
    assert np.median(divergence(found, reference(folder, TOKENS))) < 0.02


@pytest.mark.parametrize("name", CONFIGS)
def test_with_wide_weights_it_matches_what_transformers_saves(tmp_path, name, monkeypatch):
    """Rounding to bytes would hide a small mistake, so every matrix is f16 here."""
    monkeypatch.setattr(convert, "_FORMATS", {"int8": Format.f16})
    folder = write_family(tmp_path / name, CONFIGS[name])
    reference_model(folder).save_pretrained(tmp_path / "saved")
    found = Native(load_model(tmp_path / "saved", tokenizer=folder), "f32").feed(TOKENS)
    # Now and then, rounding makes the router choose another expert.
    assert np.quantile(np.abs(found - reference(folder, TOKENS)).max(axis=1), 0.9) < 0.04
