"""LFM2 and Qwen3.5 as the builder makes them. The `export` group holds them to transformers."""

import json

import pytest
from numpy.testing import assert_allclose

import kvactors as kv
from kvactors.errors import ModelError
from kvactors.models import load_model
from tests.helpers import computed, exactly
from tests.models.drive import Stateful, in_pieces, kernels, some_tokens
from tests.models.test_export import TOKENS, assert_matches, reference, reference_model
from tests.tiny_hybrids import HYBRIDS, LFM2, QWEN3_5, write_hybrid

VARIANTS = HYBRIDS | {
    "lfm2-biases-untied": LFM2
    | {"conv_bias": True, "conv_L_cache": 5, "tie_embedding": False, "rope_theta": 500.0, "norm_eps": 0.01}
    | {"block_auto_adjust_ff_dim": False, "block_ff_dim": 192, "full_attn_idxs": [0, 2]},
    "qwen3_5-awkward": QWEN3_5
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_key_head_dim": 24}
    | {"linear_value_head_dim": 40, "linear_conv_kernel_dim": 2, "attention_bias": True}
    | {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
}


def test_the_delta_rule_fuses_and_carries_on_from_chunk_to_chunk(tmp_path):
    model = load_model(write_hybrid(tmp_path, QWEN3_5, multimodal=True))
    runner = Stateful(model.read_graph())
    whole = runner.feed(TOKENS)
    runner.reset()
    assert_allclose(in_pieces(runner, TOKENS), whole, atol=1e-3)
    found = kernels(runner.compiled)
    assert (found["GatedDeltaNet"], found["ScaledDotProductAttention"], model.eos_tokens) == (2, 1, (2,))


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (QWEN3_5 | {"num_experts": 8}, "`num_experts` is not implemented"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN3_5 | {"linear_num_key_heads": 3}, "not a multiple"),
        (LFM2 | {"head_dim": 2**20}, "cannot rotate 1048576 channels"),
        (LFM2 | {"num_experts": 8}, "`num_experts` is not implemented"),
        (LFM2 | {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        (LFM2 | {"layer_types": ["conv"]}, "one entry for each layer"),
    ],
)
def test_what_the_builder_would_misread_is_refused(folder, config, problem):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=problem):
        load_model(folder)


def test_lfm2_5_loads_with_the_keys_that_its_training_left_behind(tmp_path):
    switches = ("ffn_te_autocast", "sequence_parallel_norm_across_tp")
    left = {prefix + key: True for key in switches for prefix in ("", "block_")}
    published = LFM2 | left | {"block__name_mlp": "parallel_mlp_merged"}
    found, plain = (load_model(write_hybrid(tmp_path / n, c)) for n, c in (("a", published), ("b", LFM2)))
    assert found.built.spec == plain.built.spec


@pytest.mark.export
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_builder_matches_transformers(tmp_path, variant):
    folder, tokens = write_hybrid(tmp_path / variant, VARIANTS[variant]), some_tokens(200)
    expected = reference(folder, tokens)
    assert_matches(load_model(folder, weights="f32"), expected, tokens)
    # Saved again, the config has every key that this release of transformers writes.
    reference_model(folder).save_pretrained(tmp_path / "saved")
    assert_matches(load_model(tmp_path / "saved", weights="f32", tokenizer=folder), expected, tokens)


@pytest.mark.export
def test_the_multimodal_model_matches_transformers(tmp_path):
    import torch
    import transformers

    folder = write_hybrid(tmp_path / "text", QWEN3_5 | {"tie_word_embeddings": True})
    text = reference_model(folder)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    with torch.no_grad():
        expected = whole(torch.tensor([TOKENS])).logits[0].numpy()
    assert_matches(load_model(tmp_path / "whole", weights="f32", tokenizer=folder), expected)


@pytest.mark.export
@pytest.mark.parametrize("name", HYBRIDS)
def test_rewinding_a_turn_of_a_long_log_matches_transformers_and_replays_none_of_it(tmp_path, name):
    folder = write_hybrid(tmp_path / name, HYBRIDS[name])
    with kv.start(folder, weights="f32", kv_precision="f32", devices=["CPU"]) as rt:
        chat = rt.spawn(system="Be brief.")
        while len(chat.tokens) < 2000:
            chat.generate(f"At token {len(chat.tokens)}: " + "what is the world made of? " * 6, **exactly(20))
        chat.generate("This turn is taken back.", **exactly(20))
        chat.rewind()
        before, added = computed(rt), some_tokens(10)
        logits = chat.feed(added, logits="all")
        assert computed(rt) - before == 1 + len(added)
        assert_allclose(logits, reference(folder, chat.tokens)[-len(added) :], rtol=0, atol=1e-3)


@pytest.mark.export
def test_an_exported_mamba_hybrid_goes_back_to_a_saved_state(folder):
    import torch
    import transformers

    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "shared_intermediate_size": 64}
    config = transformers.GraniteMoeHybridConfig(
        **sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2},
        **{"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_d_head": 32, "num_local_experts": 0},
        layer_types=["mamba", "attention"],
        num_experts_per_tok=0,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    with kv.start(folder, weights="f32", kv_precision="f32", devices=["CPU"]) as rt:
        chat = rt.spawn()
        for _ in range(3):
            chat.generate("Hello world", **exactly(5))
        chat.rewind()
        before, logits = computed(rt), chat.feed(TOKENS[:10], logits="all")
        assert computed(rt) - before == 11
        assert_allclose(logits, reference(folder, chat.tokens)[-10:], rtol=0, atol=1e-3)
