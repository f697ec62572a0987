"""The folders in which OpenVINO keeps what it compiled for a GPU or NPU. It never deletes any of it."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import openvino as ov

from kvactors.models import cache_dir
from kvactors.models.files import digest

MAX_BYTES = 16 * 2**30
MAX_IDLE_SECONDS = 30 * 86400
IN_USE_SECONDS = 3600
"""A folder that was used this recently stays, since another worker may be compiling into it."""


def compiled_folder(kind: str, fingerprint: str) -> Path | None:
    """Marks a model's folder as used, and evicts others. Returns None if the cache cannot be written."""
    folder = cache_dir() / "compiled" / f"{kind}-{digest(fingerprint, ov.get_version())[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
    except OSError:
        return None
    with contextlib.suppress(OSError):  # Another process is evicting too.
        _evict(folder.parent)
    return folder


def _evict(root: Path) -> None:
    """Deletes the folders that are too old, and the least recently used beyond MAX_BYTES."""
    kept = 0
    for used, entry in sorted(((entry.stat().st_mtime, entry) for entry in root.iterdir()), reverse=True):
        size, idle = sum(path.stat().st_size for path in (entry, *entry.glob("*"))), time.time() - used
        if idle < IN_USE_SECONDS or (idle < MAX_IDLE_SECONDS and kept + size <= MAX_BYTES):
            kept += size
        else:
            shutil.rmtree(entry, ignore_errors=True)
