"""Adapters that PEFT itself writes give PEFT's logits, or a refusal that names the cause."""

import pytest

from kvactors.errors import ModelError
from kvactors.models import load_model
from tests.models.test_export import TOKENS, assert_matches, reference_model
from tests.models.variants import GEMMA3, VARIANTS
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.export

TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]


def train(base, output, vocab_size=None, **options):
    """Saves an adapter with noise for training, and returns the logits that PEFT gives after loading it."""
    import peft
    import torch

    def base_model():
        model = reference_model(base)
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(base_model(), config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
        model.save_pretrained(output)
        return peft.PeftModel.from_pretrained(base_model(), output)(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ({}, {}),
        ({}, {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["q_proj", "up_proj"]}),
        ({}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20, "^model.*k_proj": 1}}),
        ({}, {"modules_to_save": [*TABLES, "input_layernorm"]}),
        ({}, {"target_modules": [*TABLES, "q_proj"]}),
        ({}, {"vocab_size": 320}),
        ({}, {"init_lora_weights": "mica"}),
        ({}, {"init_lora_weights": "nora"}),
        ({}, {"init_lora_weights": "orthogonal"}),
        (TIED, {"modules_to_save": ["lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ["embed_tokens"]}),
        (TIED, {"target_modules": ["lm_head"]}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"vocab_size": 320}),
        (GEMMA3, {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["norm"]}),
        (VARIANTS["granite"], {"use_dora": True}),
        (VARIANTS["phi3-window"], {"use_dora": True, "use_rslora": True}),
        (VARIANTS["qwen2-yarn"], {"bias": "all"}),
    ],
    ids=lambda value: ",".join(f"{key}={each}" for key, each in value.items())[:70],
)
def test_an_adapter_gives_the_logits_of_peft(tmp_path, base, options):
    expected = train(write_tiny_model(tmp_path / "base", **base), tmp_path / "adapter", **options)
    assert_matches(load_model(tmp_path / "adapter", weights="f32"), expected)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [5, 7]}, "trainable_token_indices"),
        ({"use_dora": True, "target_modules": ["embed_tokens"]}, "DoRA"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_is_not_merged_names_the_cause(folder, tmp_path, options, named):
    train(folder, tmp_path / "adapter", **options)
    with pytest.raises(ModelError, match=f"Cannot merge.*{named}.*merge_and_unload"):
        load_model(tmp_path / "adapter")
