"""Joins a PEFT adapter's folder with its base model."""

from pathlib import Path

import msgspec

from kvactors.errors import InvalidRequest, ModelError
from kvactors.models.cache import cached
from kvactors.models.families import is_built
from kvactors.models.files import (
    ADAPTER,
    COMPANIONS,
    SAFETENSORS,
    copy_files,
    files_in,
    read_json,
    safetensors_files,
    stamp,
)
from kvactors.models.hf_config import text_part
from kvactors.models.locate import Location, find
from kvactors.models.sources.base import EMBEDDING
from kvactors.models.sources.lora import Lora, read_adapter
from kvactors.models.sources.safetensors import Safetensors


def with_base(adapter: Location) -> Location:
    """The base is the model beside the adapter, as in transformers, or else the one that its config names."""
    base = adapter.folder if files_in(adapter.folder, SAFETENSORS) else _named_base(adapter)
    config = read_json(base / "config.json", optional=True)
    if not files_in(base, SAFETENSORS) or not is_built(config):
        raise ModelError(
            f"{adapter.name} is an adapter for the model in {base}. kvactors merges adapters only into "
            "safetensors of the architectures that it builds. Merge it with PEFT's `merge_and_unload`."
        )
    if config.get("quantization_config"):
        raise ModelError(
            f"{adapter.name} is an adapter for a quantised model. Set `base_model_name_or_path` in its "
            f"{ADAPTER} to the model that was quantised."
        )
    read_adapter(adapter.folder)
    source = Lora(Safetensors(safetensors_files(base)), adapter.folder)
    # An adapter that was saved with its tokenizer has all of that tokenizer's settings and templates.
    has_own = (adapter.folder / "tokenizer_config.json").is_file()
    inherited = ("generation_config.json", "tokenizer.json") if has_own else COMPANIONS
    files = files_in(base, inherited) | files_in(adapter.folder, COMPANIONS)

    def write(folder: Path) -> None:
        copy_files(files, folder)
        if EMBEDDING in source.shapes:  # Training may have added tokens.
            (text_part(config) or config)["vocab_size"] = source.shapes[EMBEDDING][0]
        (folder / "config.json").write_bytes(msgspec.json.encode(config))

    version = [str(base), config, stamp([*files.values(), *source.paths])]
    folder = cached(adapter.name, str(adapter.folder), version, write, "adapters")
    return Location(adapter.name, folder, source)


def _named_base(adapter: Location) -> Path:
    config = read_adapter(adapter.folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        base = find(f"{name}@{revision}" if revision and not Path(str(name)).is_dir() else name).folder
    except (InvalidRequest, ModelError) as error:
        raise ModelError(
            f"{adapter.name} is an adapter, and its base model, `base_model_name_or_path` in {ADAPTER}, "
            f"cannot be found. {error}"
        ) from error
    if (base / ADAPTER).is_file():
        raise ModelError(
            f"{adapter.name} is an adapter whose base, {name}, has an adapter too. Merge that first."
        )
    return base
