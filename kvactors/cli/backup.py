"""`kvactors backup`: a copy of all that can be read of a store."""

from pathlib import Path
from typing import Annotated

import typer

from kvactors.api.backup import back_up
from kvactors.cli import common


def backup(
    store: Annotated[Path, typer.Argument(help="The folder of a store that is not in use.")],
    target: Annotated[Path, typer.Argument(help="A new folder, which becomes a store.")],
) -> None:
    """Copy a store's sound conversations, and name those that are damaged."""
    copied, unread = back_up(store, target)
    for name, cause in unread.items():
        common.complain(f"Cannot read {name!r}: {cause}.")
    common.note(f"{copied} of {copied + len(unread)} conversations were copied to {target}.")
    if unread:
        raise typer.Exit(1)
