"""Converts a model for the kernels, once: it is packed, calibrated, and then packed for good."""

import logging
import shutil
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO

import msgspec

from kvactors.backends import host
from kvactors.backends.native.calibrate import calibrate, write_texts
from kvactors.backends.native.library import Unavailable, library
from kvactors.backends.native.lowering import Lowering
from kvactors.backends.native.operations import Format
from kvactors.backends.native.pack import Choices, Packer
from kvactors.backends.native.pages import NativePages
from kvactors.backends.native.weights import Index, PackedWeights
from kvactors.backends.native.widen import widen
from kvactors.errors import ModelError
from kvactors.models.cache import cached, remembered
from kvactors.models.files import digest, file_digest, stamp
from kvactors.models.hf_config import text_part
from kvactors.models.model import Built, Model

VERSION = 10
"""Raise this with any change to the packed bytes or to what the kernels compute from them."""
_DATA, _INDEX = "packed.bin", "packed.json"
_FORMATS = {"int8": Format.int8, "int4": Format.int4, "int4-sym": Format.int4}

logger = logging.getLogger("kvactors")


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
        return PackedWeights(file, _read_index(folder))


def write_packed(model: Model, folder: Path) -> None:
    """Puts the packed weights in a converted model's `folder`."""
    packed = packed_folder(model)
    for name in (_DATA, _INDEX):
        shutil.copyfile(packed / name, folder / name)


def rounding_report(model: Model) -> list[str]:
    """Lines that tell how the model's layers round, and which were kept wider."""
    index = packed_weights(model).index
    entries = [entry for each in index.entries.values() for entry in each]
    counts = Counter(entry.format.name for entry in entries if entry.format is not None)
    formats = ", ".join(f"{count} in {name}" for name, count in counts.items())
    lines = [f"Matrices: {formats} ({max(entry.stop for entry in entries) / 1e6:,.0f} MB)."]
    if errors := index.errors:
        median, worst = statistics.median(errors.values()), max(errors, key=errors.__getitem__)
        lines.append(f"Rounding error: {median:.1%} at the median, {errors[worst]:.1%} in {worst}.")
    if index.divergence:
        lines.append(
            "KL divergence on a short text: {:g}, against {:g} on OpenVINO.".format(*index.divergence)
        )
    if index.wide_embedding:
        lines.append("Tokens are looked up in an unrounded table.")
    lines += (f"Kept wider: {name}, whose {why}." for name, why in index.widened.items())
    lines += (f"KV kept in {kind.name}: {name}, whose {why}." for name, (kind, why) in index.wide_kv.items())
    return lines


def packed_folder(model: Model, threads: int | None = None) -> Path:
    """Returns the folder with the packed weights, converting the model into the cache if need be."""
    built = built_for_kernels(model)
    if built.packed:
        if _is_intact(built.packed, model, built):
            return built.packed
        logger.warning("%s is damaged or outdated, so replies may differ. Convert anew.", built.packed)
    start = text_part(built.config).get("bos_token_id", model.generation.get("bos_token_id"))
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


def _is_intact(folder: Path, model: Model, built: Built) -> bool:
    """Whether a converted folder has this model's packed weights, undamaged and of this version."""
    try:
        index, data = _read_index(folder), folder / _DATA
        if (index.version, index.fingerprint) != (VERSION, built.fingerprint):
            return False
        contents = remembered(model.name, str(data), stamp([data]), lambda: file_digest(data))
        return _packing_digest(contents, index) == index.digest
    except (OSError, ValueError):
        return False


def _packing_digest(contents: str, index: Index) -> str:
    """Joins the data file's digest with the parts of the index that say how to read it."""
    return digest(contents, msgspec.to_builtins([index.entries, index.wide_kv, index.wide_embedding]))


def _read_index(folder: Path) -> Index:
    return msgspec.json.decode((folder / _INDEX).read_bytes(), type=Index)


def _convert(built: Built, openings: list[int], folder: Path, threads: int) -> None:
    def pack(file: IO[bytes], index: Index, choices: Choices | None = None) -> Packer:
        file.seek(0)
        file.truncate()
        index.entries.clear()
        packer = Packer(built.source, file, index, _FORMATS[built.weights], threads, choices)
        Lowering(built.spec, packer, NativePages(built.spec, "f16").caches, rows=1)
        packer.finish()
        return packer

    # An f16 embedding of its own costs disk space, but no time.
    index = Index(VERSION, built.fingerprint, wide_embedding=built.weights == "int8" and not built.spec.tied)
    with tempfile.TemporaryFile(dir=folder) as scratch, (folder / _DATA).open("w+b") as file:
        first = pack(scratch, Index(VERSION, built.fingerprint))
        unbalanced = PackedWeights(scratch, first.index)
        texts = write_texts(built.spec, unbalanced, openings, threads)
        choices = calibrate(built.spec, unbalanced, first.samples, texts, threads, index)
        # A new mapping lets go of the pages that calibration read.
        choices.first = unbalanced = PackedWeights(scratch, first.index)
        products = pack(file, index, choices).products
        if widen(built, PackedWeights(file, index), products, choices, texts, threads):
            pack(file, index, choices)
    index.digest = _packing_digest(file_digest(folder / _DATA), index)
    (folder / _INDEX).write_bytes(msgspec.json.encode(index))
