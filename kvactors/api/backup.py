"""Backing up a store that no runtime has open, with no model."""

import os
from typing import NamedTuple

from kvactors._base.validation import checked_path


class Backup(NamedTuple):
    copied: int
    unread: dict[str, str]
    """Why each conversation that was not copied could not be read, by name."""


def back_up(store: str | os.PathLike[str], target: str | os.PathLike[str]) -> Backup:
    """Copies every conversation that can be read, however damaged `store` is, into the new store `target`."""
    from kvactors.store import recovery  # Imported late, as it would slow every command.

    return Backup(*recovery.back_up(checked_path(store), checked_path(target)))
