"""Where a model's files lie, in each runtime's format."""

import json
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


@dataclass(frozen=True)
class ModelFiles:
    checkpoint: Path
    """The hub's snapshot. Its name is the revision, so a new revision gets new conversions."""

    @property
    def cache(self) -> Path:
        return user_cache_path("kvactors-bench") / self.checkpoint.name

    def export(self, weights: str) -> Path:
        return self.cache / f"optimum-{weights}"

    def gguf(self, weights: str) -> Path:
        return self.cache / f"{weights}.gguf"

    @property
    def texts(self) -> Path:
        """The token ids on which accuracy is measured."""
        return self.cache / "texts.json"

    @property
    def reference(self) -> Path:
        """The f32 model's logits after each token of `texts`."""
        return self.cache / "reference.npy"

    def accuracy(self, peer: str) -> Path:
        return self.cache / f"{peer}.accuracy.json"

    def f16_bytes_per_token(self) -> int:
        config = json.loads((self.checkpoint / "config.json").read_text())
        head_size = config["hidden_size"] // config["num_attention_heads"]
        # A key and a value in each layer, of two bytes a number.
        return 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size * 2


def download(model: str) -> ModelFiles:
    from huggingface_hub import snapshot_download  # Not at the top: measured processes import this module.

    return ModelFiles(Path(snapshot_download(MODELS[model], allow_patterns=["*.json", "*.safetensors"])))
