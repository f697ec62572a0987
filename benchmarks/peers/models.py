"""The models that are measured, and where a model's files lie in each runtime's format."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path


@dataclass(frozen=True)
class Subject:
    repository: str | None
    """None for the hybrid, which has Qwen3.5-0.8B's shape and random weights."""
    room: int
    """KV room in tokens: enough for all of its workloads, even on a runtime that shares nothing."""
    draft: str | None = None
    """The model that drafts for it. Without one, speculation looks tokens up in known text."""
    scored: bool = True
    """Whether accuracy is measured on it."""
    rewinds: bool = True
    """Whether every runtime can rewind it."""


MODELS = {
    "135M": Subject("HuggingFaceTB/SmolLM2-135M-Instruct", 12_288),
    "360M": Subject("HuggingFaceTB/SmolLM2-360M-Instruct", 12_288),
    "1.7B": Subject("HuggingFaceTB/SmolLM2-1.7B-Instruct", 4096, draft="135M"),
    "experts": Subject("ibm-granite/granite-3.1-1b-a400m-instruct", 4096, scored=False),
    "hybrid": Subject(None, 4096, scored=False, rewinds=False),
}
CACHE = user_cache_path("kvactors-bench")
_QWEN3_5 = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ModelFiles:
    source: Path
    """The hub's snapshot. Its name is the revision, so a new revision gets new conversions."""

    @property
    def cache(self) -> Path:
        return CACHE / self.source.name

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

    def kv_sizes(self, runtime: str) -> Path:
        """A file with the bytes that one of our runtimes takes for a token, and for a recurrent state."""
        return self.cache / f"{runtime}.sizes.json"


def download(model: str) -> ModelFiles:
    from huggingface_hub import snapshot_download  # Not at the top: measured processes import this module.

    if (repository := MODELS[model].repository) is None:
        return ModelFiles(made_once(CACHE / "random" / model, _write_hybrid))
    return ModelFiles(Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])))


def made_once(target: Path, write: Callable[[Path], None]) -> Path:
    """Writes `target` unless it exists. It appears only when it is whole."""
    if not target.exists():
        draft = target.with_name(f"{target.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        write(draft)
        draft.rename(target)
    return target


def _write_hybrid(folder: Path) -> None:
    from tests.tiny_families import write_family
    from tests.tiny_hybrids import QWEN3_5

    rope = QWEN3_5["rope_parameters"] | {"mrope_section": [11, 11, 10]}
    write_family(folder, QWEN3_5 | _QWEN3_5 | {"rope_parameters": rope})
    for path in download("135M").source.glob("tokenizer*.json"):  # The workloads' text needs a real one.
        shutil.copyfile(path, folder / path.name)
