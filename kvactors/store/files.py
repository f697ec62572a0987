"""Writing files so that a crash leaves each one whole."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kvactors.errors import SnapshotError

Data = bytes | memoryview
Sync = Callable[[int], None] | None
"""How a file gets to the disk: `sync_file`; `os.fsync` for one of many that a `sync_folder` follows; or None
for one that need only outlast the process."""


@contextmanager
def reporting(what: str, kind: type[SnapshotError] = SnapshotError) -> Iterator[None]:
    """Turns the system's errors into one that says "Cannot `what`", and why."""
    try:
        yield
    except (OSError, ValueError, MemoryError) as error:
        raise kind(f"Cannot {what}: {getattr(error, 'strerror', None) or error}.") from None


def sync_file(handle: int) -> None:
    """Makes what was written outlast a power cut. On macOS, `os.fsync` alone stops at the drive's cache."""
    os.fsync(handle)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network file systems do not have it.
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` outlast a power cut. Windows has no such call."""
    if sys.platform != "win32":
        handle = os.open(folder, os.O_RDONLY)
        try:
            sync_file(handle)
        finally:
            os.close(handle)


def write_atomically(
    path: Path, parts: Sequence[Data], *, prefix: str = ".kva-", sync: Sync = sync_file
) -> None:
    """Whatever happens, `path` is the earlier file or the whole new one. Only its owner can read it."""
    with reporting(f"write {path}"):
        handle, temporary = tempfile.mkstemp(prefix=prefix, suffix=".tmp", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines(parts)
                file.flush()
                if sync:
                    sync(file.fileno())
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)
