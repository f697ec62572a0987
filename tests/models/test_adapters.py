"""A PEFT adapter's folder gives the model that merging it by hand does."""

import json
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from kvactors.errors import ModelError
from kvactors.models import convert_model, load_model
from kvactors.models.spec import tensors
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.models.drive import graph_of
from tests.models.edits import edit_json
from tests.tiny import CHATML, write_tiny_model

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
EMBEDDING = "model.embed_tokens"


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


FACTORS = {f"{QUERY}.lora_A.weight": random(4, 128), f"{QUERY}.lora_B.weight": random(128, 4)}
FACTORS |= {f"{DOWN}.lora_A.weight": random(4, 192), f"{DOWN}.lora_B.weight": random(128, 4)}


def write_adapter(folder, base, stored=FACTORS, **config):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 2}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    named = {f"base_model.model.{name}": tensor for name, tensor in stored.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return folder


def update(module):
    return FACTORS[f"{module}.lora_B.weight"] @ FACTORS[f"{module}.lora_A.weight"]


def assert_weights(folder, expected):
    built = load_model(folder).built
    source = pickle.loads(pickle.dumps(built.source))
    found = {tensor.name: source.read(tensor) for tensor in tensors(built.spec)}
    assert found.keys() == expected.keys()
    for name in found:
        assert_allclose(found[name], expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("config", "scales"),
    [({}, (0.5, 0.5)), ({"use_rslora": True}, (1, 1)), ({"alpha_pattern": {"down_proj": 12}}, (0.5, 3))],
)
@pytest.mark.parametrize("place", ["adapter", "tiny"])
def test_the_update_is_scaled_and_added_apart_from_or_beside_the_base(
    folder, tmp_path, config, scales, place
):
    expected = load_file(folder / "model.safetensors")
    for module, scale in zip((QUERY, DOWN), scales, strict=True):
        expected[f"{module}.weight"] = expected[f"{module}.weight"] + scale * update(module)
    assert_weights(write_adapter(tmp_path / place, folder, **config), expected)


@pytest.mark.parametrize(
    "pattern",
    [
        "model.language_model.layers.1.mlp.down_proj",
        r"^model\.language_model\..*down_proj",
        ".*language_model.*down_proj",
    ],
)
def test_alpha_pattern_goes_by_the_names_in_a_multimodal_model(folder, tmp_path, pattern):
    expected = load_file(folder / "model.safetensors")
    for module, scale in (QUERY, 0.5), (DOWN, 3):
        expected[f"{module}.weight"] = expected[f"{module}.weight"] + scale * update(module)
    stored = {name.replace("model.", "model.language_model."): each for name, each in FACTORS.items()}
    assert_weights(write_adapter(tmp_path / "a", folder, stored, alpha_pattern={pattern: 12}), expected)


def test_dora_sets_the_length_of_each_row(folder, tmp_path):
    expected, lengths = load_file(folder / "model.safetensors"), np.abs(random(128))
    merged = expected[f"{QUERY}.weight"] + 0.5 * update(QUERY)
    expected[f"{QUERY}.weight"] = merged / np.linalg.norm(merged, axis=1, keepdims=True) * lengths[:, None]
    stored = dict(list(FACTORS.items())[:2]) | {f"{QUERY}.lora_magnitude_vector": lengths}
    assert_weights(write_adapter(tmp_path / "a", folder, stored, use_dora=True), expected)


def test_an_adapted_embedding_leaves_a_tied_head_as_it_was(tmp_path):
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    expected = load_file(base / "model.safetensors")
    table = expected["lm_head.weight"] = expected[f"{EMBEDDING}.weight"]
    a, b = random(4, len(table)), random(128, 4)
    expected[f"{EMBEDDING}.weight"] = table + 0.5 * (b @ a).T
    stored = {f"{EMBEDDING}.lora_embedding_A": a, f"{EMBEDDING}.lora_embedding_B": b}
    assert_weights(write_adapter(tmp_path / "a", base, stored), expected)


def test_modules_that_were_saved_whole_replace_the_bases_and_may_add_tokens(folder, tmp_path):
    stored = {f"{EMBEDDING}.weight": random(400, 128), "lm_head.weight": -random(400, 128)}
    assert_weights(
        write_adapter(tmp_path / "a", folder, stored), load_file(folder / "model.safetensors") | stored
    )


def test_an_adapters_template_wins_and_a_converted_folder_has_it_all(folder, tmp_path):
    adapter = write_adapter(tmp_path / "a", folder)
    assert Tokenizer.load(load_model(adapter).tokenizer).templates == {"default": CHATML}
    (adapter / "chat_template.jinja").write_text("Tuned. " + CHATML)
    output, graph = convert_model(adapter, output=tmp_path / "out"), graph_of(adapter)
    assert load_model(output).fingerprint == load_model(adapter).fingerprint != load_model(folder).fingerprint
    assert graph != graph_of(folder)
    edit_json(adapter / "adapter_config.json", lora_alpha=3)
    assert graph != graph_of(adapter)
    sent = pickle.dumps(load_model(adapter))
    shutil.rmtree(folder)
    shutil.rmtree(adapter)
    assert pickle.loads(sent).built.spec  # The caller of a cluster has none of the files.
    assert (graph_of(output), Tokenizer.load(output).templates["default"][:6]) == (graph, "Tuned.")


@pytest.mark.parametrize(
    ("stored", "config", "named"),
    [
        (FACTORS, {"peft_type": "IA3"}, "not LoRA"),
        (FACTORS, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        (FACTORS, {"init_lora_weights": "astra"}, "init_lora_weights"),
        (FACTORS, {"layer_replication": [[0, 2]]}, "layer_replication"),
        (FACTORS, {"base_model_name_or_path": "/absent/base"}, "base model.*cannot be found"),
        (FACTORS, {"base_model_name_or_path": None}, "base model.*cannot be found"),
        (FACTORS | {f"{QUERY}.lora_A.weight": random(4, 64)}, {}, "do not fit"),
        (dict(list(FACTORS.items())[:3]), {}, "do not fit"),
        (FACTORS | {"score.weight": random(2, 128)}, {}, r"no tensor score\.weight"),
        ({}, {}, "no weights"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(folder, tmp_path, stored, config, named):
    with pytest.raises(ModelError, match=f"adapter.*{named}"):
        load_model(write_adapter(tmp_path / "a", folder, stored, **config))


def test_training_that_diverged_is_not_blamed_on_the_base_alone(folder, tmp_path):
    stored = FACTORS | {f"{QUERY}.lora_A.weight": random(4, 128) * np.nan}
    with pytest.raises(ModelError, match=r"adapter in .*diverged, has NaN"):
        load_model(write_adapter(tmp_path / "diverged", folder, stored)).read_graph()


def test_an_adapter_is_not_ignored_as_a_pickle_or_on_a_model_that_is_not_built(folder, tmp_path):
    with pytest.raises(ModelError, match="merges adapters only into safetensors"):
        load_model(write_adapter(tmp_path / "a", convert_model(folder, output=tmp_path / "ir")))
    (write_adapter(folder, folder) / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match=r"adapter.*pickles are not read"):
        load_model(folder)
    edit_json(folder / "config.json", model_type="gpt2")
    with pytest.raises(ModelError, match="merges adapters only into safetensors"):
        load_model(folder)
