"""Folders of converted models and notes on them that are either complete or absent."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from kvactors.errors import ModelError
from kvactors.models.files import digest, file_digest

MANIFEST = "manifest.json"

logger = logging.getLogger(__name__)


def cache_dir() -> Path:
    """Returns the folder for what can be made again. `KVACTORS_CACHE` overrides the platform's place."""
    if override := os.environ.get("KVACTORS_CACHE"):
        return Path(override).expanduser().absolute()
    return platformdirs.user_cache_path("kvactors", appauthor=False)


def cached(
    label: str, identity: object, version: object, build: Callable[[Path], None], section: str = "models"
) -> Path:
    """Returns an entry's folder, first calling `build` on an empty folder if it is absent or damaged.

    `identity` and `version` are plain data. A new version of an identity replaces the older ones.
    """
    readable = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII)[-48:]
    family = cache_dir() / section / f"{readable}-{digest(identity)[:10]}"
    folder = family / digest(version)[:10]
    if _intact(folder):
        return folder

    from filelock import FileLock  # A warm start does not pay for this import.

    try:
        family.mkdir(parents=True, exist_ok=True)
        with FileLock(family.with_name(f"{family.name}.lock")):
            # Whoever held the lock before may have built it meanwhile.
            if not _intact(folder):
                if section == "models":  # The other sections take no time worth a message.
                    logger.info("Preparing %s in %s. Later starts reuse it.", label, folder)
                _build(folder, build)
    except OSError as error:
        raise ModelError(
            f"Cannot write to the cache: {error}. Make room, or set KVACTORS_CACHE to another folder."
        ) from error
    return folder


def remembered(
    label: str, identity: object, version: object, compute: Callable[[], object], section: str = "notes"
) -> Any:
    """Returns what `compute` does, as JSON reads it back. Only the first call for a version computes it."""

    def write(folder: Path) -> None:
        (folder / "value.json").write_text(json.dumps(compute()), encoding="utf-8")

    try:
        return json.loads((cached(label, identity, version, write, section) / "value.json").read_bytes())
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return compute()  # A model that needs no conversion loads even where the cache cannot be written.


def _intact(folder: Path) -> bool:
    try:
        files = json.loads((folder / MANIFEST).read_bytes())
        for name, (size, modified, contents) in files.items():
            stat = (folder / name).stat()
            # Hashing gigabytes at every start is too slow, so only a file that was touched is read.
            if stat.st_size != size or (
                stat.st_mtime_ns != modified and file_digest(folder / name) != contents
            ):
                return False
        return bool(files)
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    # Under the lock, whatever is here is outdated, damaged, or left by a process that was killed.
    for stale in folder.parent.iterdir():
        shutil.rmtree(stale, ignore_errors=True)
    staging = folder.with_name(f"partial-{os.getpid()}")
    staging.mkdir()
    try:
        build(staging)
        paths = filter(Path.is_file, staging.rglob("*"))
        files = {path.relative_to(staging).as_posix(): _seal(path) for path in paths}
        (staging / MANIFEST).write_text(json.dumps(files), encoding="utf-8")
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _seal(path: Path) -> tuple[int, int, str]:
    # Without the flush, a power cut could leave a file of the right size and date but the wrong bytes.
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, file_digest(path)
