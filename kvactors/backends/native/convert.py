"""Converts a model for the kernels, once: it is packed, calibrated, and then packed for good."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO

import msgspec

from kvactors.backends import host
from kvactors.backends.native.calibrate import calibrate
from kvactors.backends.native.library import Unavailable, library
from kvactors.backends.native.lowering import Lowering
from kvactors.backends.native.operations import Format
from kvactors.backends.native.pack import Packer
from kvactors.backends.native.pages import NativePages
from kvactors.backends.native.weights import Index, PackedWeights
from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.model import Built, Model

VERSION = 5
"""Raise this with any change to the packed bytes or to what the kernels compute from them."""
_DATA, _INDEX = "packed.bin", "packed.json"
_FORMATS = {"int8": Format.int8, "int4": Format.int4, "int4-sym": Format.int4}


def built_for_kernels(model: Model) -> Built:
    """Raises Unavailable if the kernels cannot run the model."""
    if model.built is None:
        raise Unavailable("the kernels need a model of an architecture that kvactors builds itself")
    if model.built.weights not in _FORMATS:
        raise Unavailable(f"the kernels need int8 or int4 weights, not {model.built.weights}")
    library()
    return model.built


def packed_weights(model: Model, threads: int | None = None) -> PackedWeights:
    folder = packed_folder(model, threads)
    with (folder / _DATA).open("rb") as file:
        return PackedWeights(file, msgspec.json.decode((folder / _INDEX).read_bytes(), type=Index))


def write_packed(model: Model, folder: Path) -> None:
    """Puts the packed weights in a converted model's `folder`."""
    packed = packed_folder(model)
    for name in (_DATA, _INDEX):
        shutil.copyfile(packed / name, folder / name)


def rounding_report(model: Model) -> list[str]:
    """Lines that tell how the model's layers round, and which were kept wider."""
    index = packed_weights(model).index
    matrices = [entry for entries in index.entries.values() for entry in entries if entry.format is not None]
    counts = Counter(entry.format.name for entry in matrices if entry.format is not None)
    size = sum(entry.stop - entry.start for entry in matrices) / 1e6
    lines = [
        f"Matrices: {', '.join(f'{count} in {name}' for name, count in counts.items())} ({size:,.0f} MB)."
    ]
    if index.errors:
        errors, worst = sorted(index.errors.values()), max(index.errors, key=index.errors.__getitem__)
        lines.append(
            f"Rounding error: {errors[len(errors) // 2]:.1%} at the median, {errors[-1]:.1%} in {worst}."
        )
    lines += (
        f"Kept wider: {name}, whose error would be {error:.1%}." for name, error in index.widened.items()
    )
    return lines + [f"KV kept in f16: {name}, whose {why}." for name, why in index.wide_kv.items()]


def packed_folder(model: Model, threads: int | None = None) -> Path:
    """Returns the folder with the packed weights, converting the model into the cache if need be."""
    built = built_for_kernels(model)
    if built.packed and _is_whole(built.packed):
        return built.packed
    start = built.config.get("bos_token_id")
    openings = sorted({*model.eos_tokens, *([start] if start in range(model.vocab_size) else ())})
    try:
        return cached(
            f"{model.name}-{built.weights}-packed",
            built.origin,
            [VERSION, built.fingerprint, openings],
            lambda folder: _convert(built, openings, folder, threads or host.cpu_count()),
        )
    except ModelError as error:
        if model.folder and isinstance(error.__cause__, OSError):  # OpenVINO can run its IR with no cache.
            raise Unavailable(f"the weights cannot be packed in the cache ({error.__cause__})") from error
        raise


def _is_whole(folder: Path) -> bool:
    """Whether a converted folder has packed weights of this version, at their full length."""
    try:
        index = msgspec.json.decode((folder / _INDEX).read_bytes(), type=Index)
        size = max(entry.stop for entries in index.entries.values() for entry in entries)
        return index.version == VERSION and (folder / _DATA).stat().st_size == size
    except (OSError, ValueError):
        return False


def _convert(built: Built, openings: list[int], folder: Path, threads: int) -> None:
    def packer(file: IO[bytes]) -> Packer:
        return Packer(built.source, file, Index(VERSION), _FORMATS[built.weights], threads)

    def pack(writer: Packer) -> None:
        Lowering(built.spec, writer, NativePages(built.spec, "f16").caches, rows=1)
        writer.finish()

    with tempfile.TemporaryFile(dir=folder) as scratch, (folder / _DATA).open("wb") as file:
        pack(first := packer(scratch))
        final = packer(file)
        unbalanced = PackedWeights(scratch, first.index)
        final.choices = calibrate(built.spec, unbalanced, first.samples, openings, threads, final.index)
        pack(final)
    (folder / _INDEX).write_bytes(msgspec.json.encode(final.index))
