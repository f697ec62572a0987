"""The architectures that kvactors builds itself. Each turns a config.json into a spec."""

from typing import Any

import msgspec

from kvactors.errors import ModelError
from kvactors.models.families.base import Family
from kvactors.models.families.gemma3 import Gemma3
from kvactors.models.families.gemma4 import Gemma4, Gemma4Unified
from kvactors.models.families.granite import Granite, GraniteMoe, GraniteMoeHybrid
from kvactors.models.families.lfm2 import Lfm2
from kvactors.models.families.llama import Llama
from kvactors.models.families.mistral import Mistral
from kvactors.models.families.phi3 import Phi3
from kvactors.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from kvactors.models.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from kvactors.models.families.smollm3 import SmolLM3
from kvactors.models.spec import Decoder

FAMILIES: dict[str, type[Family]] = {
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "lfm2": Lfm2,
    "llama": Llama,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen3_5,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "smollm3": SmolLM3,
}
"""The family of each `model_type`."""
# Without its "_text", the name is that of the multimodal model which holds that text model.
_MULTIMODAL = {name.removesuffix("_text") for name in FAMILIES if name.endswith("_text")}
FAMILIES |= {name: FAMILIES[f"{name}_text"] for name in _MULTIMODAL}


def is_built(config: dict[str, Any]) -> bool:
    """Whether one of the families builds the model. Any other is left to the export."""
    family = FAMILIES.get(str(config.get("model_type")))
    return family is not None and family.covers(config)


def read_family(config: dict[str, Any], max_context: int | None = None) -> Family:
    """Reads the config of one of `FAMILIES`. Raises ValueError for whatever the spec would get wrong."""
    family, multimodal = FAMILIES[config["model_type"]], config["model_type"] in _MULTIMODAL
    generator = family.__name__ + ("ForConditionalGeneration" if multimodal else "ForCausalLM")
    if config.get("architectures") not in (None, [], [generator]):
        raise ValueError(f"`architectures` is {config['architectures']}, not {generator}")
    if multimodal:
        if not isinstance(text := config.get("text_config"), dict):
            raise ValueError("it has no `text_config`")
        outer = ("model_type", "tie_word_embeddings", "quantization_config")
        config = text | {key: config[key] for key in outer if key in config}
    return family.read(config, max_context)


def read_decoder(name: str, config: dict[str, Any], max_context: int | None) -> Decoder:
    try:
        return read_family(config, max_context).decoder()
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelError(
            f"Cannot build {name} from its config.json: {error}. If the file is right, "
            "`optimum-cli export openvino` may be able to convert the model to a folder that kvactors loads."
        ) from error
