"""What the page asks of the kernel. Each widget's `_obey` has a pattern for each command that it takes."""

from typing import Any, NoReturn

from kvactors.errors import InvalidRequest

Command = dict[str, Any]
"""{"do": a name, and its arguments}. Most also name the revision that the page showed, which may be stale."""
ACT_ONCE = {
    "resume", "answer", "compact", "regenerate", "resend", "rewind", "undo", "swap", "fork", "closefork",
    "move", "park", "close", "rewindgroup", "forkgroup", "undogroup",
}  # fmt: skip
"""An equal command that follows one of these at once, or while it still waits, is a second click."""


class NotDone(Exception):
    """A command did less than it asked, through nobody's fault. The view shows why, as a note."""


def refuse_as_stale(what: str = "conversation") -> NoReturn:
    raise InvalidRequest(f"The {what} has changed since you chose that, so nothing was done. Try again.")


def refuse_as_unknown(command: Command) -> NoReturn:
    raise InvalidRequest(f"This view cannot carry out the command {command!r:.200}.")
