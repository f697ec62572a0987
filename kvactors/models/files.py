"""The names of the files in a model's folder, and how they are read and hashed."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from kvactors.errors import ModelError

GRAPH = "openvino_model.xml"
ENCODER_GRAPH, DECODER_GRAPH = "openvino_encoder_model.xml", "openvino_decoder_model.xml"
PROVENANCE = "kvactors.json"
"""The file of a converted folder that says what its weights were made from."""
PACKED = "native"
"""The subfolder of a converted model that holds the native lowering's weights."""
SHARD_INDEX = "model.safetensors.index.json"
SAFETENSORS = ("model.safetensors", SHARD_INDEX)
"""A folder with safetensors has one of these."""
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
"""The files that it takes to run a model, apart from its weights."""


def damaged(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path} is damaged ({cause}). Restore it, or delete it and download the model again.")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. An optional file may be absent, but not damaged."""
    try:
        # Given bytes, json detects the byte order marks that Windows editors write.
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ModelError(f"{path.parent} has no {path.name}. Give a complete model folder.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def files_in(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """Returns the path of each of the named files that the folder has."""
    return {name: folder / name for name in names if (folder / name).is_file()}


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def safetensors_files(folder: Path) -> list[Path]:
    """Returns the safetensors files of a model, whole or sharded."""
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    index = folder / SHARD_INDEX
    if not index.is_file():
        raise ModelError(
            f"{folder} has neither model.safetensors nor {GRAPH}. Give a model in one of those forms; "
            "PyTorch pickles are not read."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(n, str) for n in shards.values()):
        raise damaged(index, "it has no `weight_map`")
    paths = [folder / name for name in sorted(set(shards.values()))]
    for path in paths:
        if path.parent != folder or not path.is_file():
            raise ModelError(f"{folder} has no {path.name}, which its index lists. Download the model again.")
    return paths


def digest(*values: object) -> str:
    """Hashes plain data."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Hashes a file with XXH3, which takes a fraction of SHA-256's time over gigabytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def stamp(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Returns the files' names, sizes and dates, which show a change without reading them."""
    return [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sorted(paths)]
