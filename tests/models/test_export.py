"""Against transformers and optimum-intel, which the `export` extra installs."""

import json

import openvino as ov
import pytest
from numpy.testing import assert_allclose

from kvactors.errors import ModelError
from kvactors.models import convert_model, export, export_encoder_decoder, load_model
from kvactors.models.locate import find
from tests.models.drive import Paged, Stateful, in_pieces, some_tokens
from tests.models.edits import edit_json
from tests.models.variants import GEMMA3, GRANITE4, LONGROPE, VARIANTS, YARN, with_large_activations
from tests.tiny import write_tiny_model
from tests.tiny_families import GEMMA4, GEMMAS, write_family

pytestmark = pytest.mark.export

TOKENS = some_tokens(70)


def reference_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def reference(folder, tokens):
    import torch

    with torch.no_grad():
        return reference_model(folder)(torch.tensor([tokens])).logits[0].numpy()


def assert_matches(model, expected, tokens=TOKENS):
    assert_allclose(in_pieces(Stateful(model.read_graph()), tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_builder_matches_transformers(tmp_path, variant):
    folder = write_tiny_model(tmp_path / variant, **VARIANTS[variant])
    expected = reference(folder, TOKENS)
    assert_matches(load_model(folder, weights="f32"), expected)
    # Saved again, the config has every key that this release of transformers writes.
    reference_model(folder).save_pretrained(tmp_path / "saved", max_shard_size="500KB")
    assert_matches(load_model(tmp_path / "saved", weights="f32", tokenizer=folder), expected)


@pytest.mark.parametrize(
    "config", [*GEMMAS.values(), GEMMAS["gemma4-large"] | {"model_type": "gemma4_unified_text"}]
)
def test_gemma_4_matches_transformers(tmp_path, config):
    folder = write_family(tmp_path / "m", config)
    expected = reference(folder, TOKENS)
    assert_matches(load_model(folder, weights="f32"), expected)
    reference_model(folder).save_pretrained(tmp_path / "saved")
    assert_matches(load_model(tmp_path / "saved", weights="f32", tokenizer=folder), expected)


def test_a_multimodal_gemma_4_matches_transformers(tmp_path):
    import transformers

    folder = write_family(tmp_path / "text", GEMMA4)
    text = reference_model(folder)
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = tower | {"intermediate_size": 8, "num_key_value_heads": 1, "position_embedding_size": 8}
    config = transformers.Gemma4Config(text_config=text.config, vision_config=vision, audio_config=tower)
    whole = transformers.Gemma4ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    assert_matches(load_model(tmp_path / "whole", weights="f32", tokenizer=folder), reference(folder, TOKENS))


def test_short_longrope_matches_transformers(tmp_path):
    folder = write_tiny_model(tmp_path / "m", **LONGROPE)
    assert_matches(
        load_model(folder, weights="f32", max_context=48), reference(folder, TOKENS[:48]), TOKENS[:48]
    )


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 1.3}, "original_max_position_embeddings": 64},
        GEMMA3 | {"rope_scaling": YARN, "attention_bias": True, "tie_word_embeddings": False},
        GRANITE4 | {"position_embedding_type": "nope", "attention_bias": True},
        {"model_type": "smollm3", "no_rope_layers": [0, 1], "mlp_bias": True},
    ],
)
def test_rarer_settings_match_transformers(tmp_path, config):
    folder = write_tiny_model(tmp_path / "m", **config)
    assert_matches(load_model(folder, weights="f32"), reference(folder, TOKENS))


def test_a_stored_head_outranks_the_config_in_transformers_too(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_matches(load_model(folder, weights="f32"), reference(folder, TOKENS))


def test_a_multimodal_gemma_with_large_activations_matches_transformers(tmp_path):
    import transformers

    folder = with_large_activations(write_tiny_model(tmp_path / "text", **GEMMA3))
    text = reference_model(folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    model = load_model(tmp_path / "whole", weights="f32", tokenizer=folder)
    assert_matches(model, reference(tmp_path / "whole", TOKENS))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"])
def test_a_trained_model_matches_transformers(name):
    model = load_model(name, weights="f32")
    assert_matches(model, reference(model.tokenizer, TOKENS))


def test_an_optimum_export_loads_as_it_is(tmp_path):
    folder = write_tiny_model(tmp_path / "m", model_type="mistral", sliding_window=9)
    export.export(find(folder), {"model_type": "mistral"}, export.DECODER, "f32", tmp_path / "ir")
    model, expected = load_model(tmp_path / "ir"), reference(folder, TOKENS)
    assert (model.windows, model.rewinds_by_mask) == ((9, 9), False)
    assert_matches(model, expected)
    assert_allclose(in_pieces(Paged(model.read_graph()), TOKENS), expected, rtol=0, atol=1e-3)
    graph = ov.Core().read_model(tmp_path / "ir" / "openvino_model.xml")
    assert load_model(graph, tokenizer=folder).fingerprint == model.fingerprint


def test_distilgpt2_goes_through_the_extra(tmp_path, monkeypatch):
    model = load_model("distilbert/distilgpt2", weights="f32")
    assert (model.max_context, model.eos_tokens, model.rewinds_by_mask) == (1024, (50256,), True)
    assert_matches(model, reference(find("distilbert/distilgpt2").folder, TOKENS))
    monkeypatch.setattr(export, "export", lambda *_: pytest.fail("It was exported again."))
    output = convert_model("distilbert/distilgpt2", weights="f32", output=tmp_path / "ir")
    assert load_model(output).fingerprint == model.fingerprint


def test_an_encoder_decoder_exports_as_a_pair():
    folder = export_encoder_decoder("google/flan-t5-small")
    encoder, decoder = (
        ov.Core().read_model(folder / f"openvino_{n}_model.xml") for n in ("encoder", "decoder")
    )
    assert (bool(encoder.get_variables()), bool(decoder.get_variables())) == (False, True)
    assert (folder / "tokenizer.json").is_file()
    assert export_encoder_decoder(folder) == folder.resolve()


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gemma", r"only with transformers>=\S+,<=5\.0, and 5\.15\S+ is installed"),
        ("helium", "does not support that architecture"),
    ],
)
def test_a_failed_export_names_its_cause(tmp_path, model_type, cause):
    with pytest.raises(ModelError, match=f"'{model_type}' model: .*{cause}"):
        load_model(write_tiny_model(tmp_path / "m", model_type=model_type))


def test_remote_code_is_never_run(folder, tmp_path):
    marker = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(ModelError, match="remote code"):
        load_model(folder)
    assert not marker.exists()
