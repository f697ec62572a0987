"""The families that the builder knows, a file each."""

from typing import Any

import msgspec

from kvactors.errors import ModelError
from kvactors.models.families.base import Family
from kvactors.models.families.llama import Llama
from kvactors.models.families.mistral import Mistral
from kvactors.models.families.phi3 import Phi3
from kvactors.models.families.qwen2 import Qwen2
from kvactors.models.families.qwen3 import Qwen3
from kvactors.models.spec import Decoder

_ALL: tuple[type[Family], ...] = (
    Llama,
    Mistral,
    Phi3,
    Qwen2,
    Qwen3,
)
FAMILIES = {model_type: family for family in _ALL for model_type in family.HEAD_CLASSES}


def read_decoder(name: str, config: dict[str, Any], max_context: int | None) -> Decoder:
    """Reads the config of one of `FAMILIES`, refusing whatever the builder would get wrong."""
    try:
        return FAMILIES[config["model_type"]].read(config, max_context).decoder()
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelError(
            f"Cannot build {name} from its config.json: {error}. If the file is right, convert the model "
            "with `optimum-cli export openvino` and load the folder that it writes."
        ) from error
