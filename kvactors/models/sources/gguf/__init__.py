"""llama.cpp's files. A header is unpacked once, into a cached folder, which later starts read instead."""

from pathlib import Path

from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.files import stamp
from kvactors.models.sources.gguf.names import parts_of
from kvactors.models.sources.gguf.source import Gguf

_VERSION = 4
"""Raise this with any change to what `unpack` writes."""


def open_gguf(path: Path) -> tuple[Path, Gguf]:
    """Returns a folder with the config and tokenizer, and the weights. Any part of a split file will do."""
    paths = [path.with_name(name) for name in parts_of(path.name)]
    for part in paths:
        if not part.is_file():
            raise ModelError(f"{part.parent} has no {part.name}, which is a part of {path.name}.")

    def write(folder: Path) -> None:
        from kvactors.models.sources.gguf.unpack import unpack  # A warm start needs none of it.

        unpack(paths, folder)

    folder = cached(paths[0].name, str(paths[0]), [_VERSION, stamp(paths)], write, "gguf")
    return folder, Gguf(paths, folder)
