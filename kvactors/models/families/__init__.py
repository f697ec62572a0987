"""The architectures that kvactors builds itself. Each turns a config.json into a spec."""

from typing import Any

import msgspec

from kvactors.errors import ModelError
from kvactors.models.families.base import Family
from kvactors.models.families.gemma3 import Gemma3
from kvactors.models.families.gemma4 import Gemma4, Gemma4Unified
from kvactors.models.families.granite import Granite, Granite4, GraniteMoe
from kvactors.models.families.lfm2 import Lfm2
from kvactors.models.families.llama import Llama
from kvactors.models.families.mistral import Mistral
from kvactors.models.families.phi3 import Phi3
from kvactors.models.families.qwen2 import Qwen2
from kvactors.models.families.qwen3 import Qwen3, Qwen3Moe
from kvactors.models.families.qwen3_5 import Qwen35, Qwen35Moe
from kvactors.models.families.smollm3 import SmolLM3
from kvactors.models.spec import Decoder

_ALL: tuple[type[Family], ...] = (
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Granite,
    Granite4,
    GraniteMoe,
    Lfm2,
    Llama,
    Mistral,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Qwen35Moe,
    SmolLM3,
)
FAMILIES = {model_type: family for family in _ALL for model_type in family.HEAD_CLASSES}


def is_built(config: dict[str, Any]) -> bool:
    """Whether one of the families builds the model. Any other is left to the export."""
    family = FAMILIES.get(config["model_type"])
    return family is not None and family.covers(config)


def read_decoder(name: str, config: dict[str, Any], max_context: int | None) -> Decoder:
    """Reads the config of one of `FAMILIES`, refusing whatever the spec would get wrong."""
    try:
        return FAMILIES[config["model_type"]].read(config, max_context).decoder()
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelError(
            f"Cannot build {name} from its config.json: {error}. If the file is right, "
            "`optimum-cli export openvino` may be able to convert the model to a folder that kvactors loads."
        ) from error
