"""Backing up a store that no runtime has open, with no model."""

from pathlib import Path


def back_up(store: Path, target: Path) -> tuple[int, dict[str, str]]:
    """Copies what can be read. Returns how many conversations that was, and why each other one failed."""
    from kvactors.store import recovery  # Imported late, as it would slow every command.

    return recovery.back_up(store.expanduser(), target.expanduser())
