"""What the page can ask of the kernel, as {"do": name, ...}. See live.py for the "ticket" beside them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Position = Annotated[int, Meta(ge=0)]
STALE = "The conversation has changed since you chose that, so nothing was done. Try again."


class NotDone(Exception):
    """A command did less than it asked, through nobody's fault. The view shows why, as a note."""


class _Command(msgspec.Struct, frozen=True, tag_field="do", tag=str.lower, forbid_unknown_fields=True):
    pass


class Sync(_Command, frozen=True):
    """Send the whole view state."""


class Dismiss(_Command, frozen=True):
    """Clear the error or the note."""


class OnBranch(_Command, frozen=True):
    """A command to a chat pane. It names what the page showed, so that a stale click can be refused."""

    branch: int | str
    revision: int


class Send(OnBranch, frozen=True):
    text: str


class Stop(OnBranch, frozen=True):
    pass


class Resume(OnBranch, frozen=True):
    """Carry on from the end of the log."""


class Answer(OnBranch, frozen=True):
    """Give a result to each tool call that waits, and let the model reply."""

    results: list[str]


class Compact(OnBranch, frozen=True):
    pass


class Regenerate(OnBranch, frozen=True):
    pass


class Resend(OnBranch, frozen=True):
    """Make `text` another version of message `index` of the history, with the tool `calls` given as JSON."""

    index: Position
    text: str
    calls: str | None = None


class Version(OnBranch, frozen=True):
    """Switch to version `n` of message `index`."""

    index: Position
    n: Position


class Compare(OnBranch, frozen=True):
    """Show two versions of message `index`, or else two branches, side by side. No `pair` ends that."""

    pair: tuple[Position | str, Position | str] | None = None
    index: Position | None = None


class Rewind(OnBranch, frozen=True):
    to: Position


class Undo(OnBranch, frozen=True):
    pass


class Swap(OnBranch, frozen=True):
    """Keep the first `to` tokens, then carry on from `token`."""

    to: Position
    token: Position


class Fork(OnBranch, frozen=True):
    to: Position


class Switch(OnBranch, frozen=True):
    pass


class CloseFork(OnBranch, frozen=True):
    erase: bool = False


class Configure(OnBranch, frozen=True):
    options: dict[str, Any]


class Search(_Command, frozen=True):
    """List that many pages of the stored conversations that match `words`."""

    words: str
    pages: Annotated[int, Meta(ge=1)]


class Select(_Command, frozen=True):
    name: str | None


class OnActor(_Command, frozen=True):
    """A command to the dashboard's conversation of that name."""

    name: str


class Move(OnActor, frozen=True):
    device: str


class Park(OnActor, frozen=True):
    pass


class Close(OnActor, frozen=True):
    erase: bool = False


class OnGroup(_Command, frozen=True):
    """A command that changes a group. It names what the page showed, so that a stale click can be refused."""

    revision: str


class RewindGroup(OnGroup, frozen=True):
    keep: Position
    """How many rounds stay."""


class ForkGroup(OnGroup, frozen=True):
    keep: Position | None


class UndoGroup(OnGroup, frozen=True):
    pass


class ShowWorlds(_Command, frozen=True):
    world: str
    beside: str | None


class OpenCell(_Command, frozen=True):
    agent: str | None
    round: Position = 0


ChangesTranscript = Send | Resume | Answer | Compact | Regenerate | Rewind
Once = (
    Resume | Answer | Compact | Regenerate | Resend | Rewind | Undo | Swap | Fork | CloseFork
    | Move | Park | Close | RewindGroup | ForkGroup | UndoGroup
)  # fmt: skip
"""An equal command that follows one of these at once, or while it still waits, is a second click."""
Command = (
    Once
    | Sync
    | Dismiss
    | Send
    | Stop
    | Version
    | Compare
    | Switch
    | Configure
    | Search
    | Select
    | ShowWorlds
    | OpenCell
)
