"""Writing files so that a crash leaves each one whole."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvactors.errors import SnapshotError

Data = bytes | memoryview


@contextmanager
def reporting(what: str, kind: type[SnapshotError] = SnapshotError) -> Iterator[None]:
    """Turns the system's errors into one that says "Cannot `what`", and why."""
    try:
        yield
    except (OSError, ValueError, MemoryError) as error:
        raise kind(f"Cannot {what}: {getattr(error, 'strerror', None) or error}.") from None


def write_atomically(path: Path, parts: Sequence[Data], *, prefix: str = ".kva-", sync: bool = True) -> None:
    """Whatever happens, `path` is the earlier file or the whole new one. Only its owner can read it.

    Without `sync`, that holds if the process dies, but not if the machine does.
    """
    with reporting(f"write {path}"):
        handle, temporary = tempfile.mkstemp(prefix=prefix, suffix=".tmp", dir=path.parent)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines(parts)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` outlast a power cut. Windows has no such call."""
    if sys.platform != "win32":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
