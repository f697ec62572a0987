"""What the page can ask of the kernel, as {"do": name, ...}. See live.py for the "ticket" beside them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Position = Annotated[int, Meta(ge=0)]


class _Command(msgspec.Struct, frozen=True, tag_field="do", tag=str.lower, forbid_unknown_fields=True):
    pass


class Sync(_Command, frozen=True):
    """Send the whole view state."""


class Dismiss(_Command, frozen=True):
    """Clear the error."""


class OnBranch(_Command, frozen=True):
    """A command to a chat pane. It names what the page showed, so that a stale click can be refused."""

    branch: int
    revision: int


class Send(OnBranch, frozen=True):
    text: str


class Stop(OnBranch, frozen=True):
    pass


class Resume(OnBranch, frozen=True):
    """Carry on from the end of the log."""


class Regenerate(OnBranch, frozen=True):
    pass


class Resend(OnBranch, frozen=True):
    """Make `text` another version of message `index` of the history."""

    index: Position
    text: str


class Version(OnBranch, frozen=True):
    """Switch to version `n` of message `index`."""

    index: Position
    n: Position


class Compare(OnBranch, frozen=True):
    """Show two versions of message `index`, or else two branches, side by side. No `pair` ends that."""

    pair: tuple[Position, Position] | None = None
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


class Prune(OnBranch, frozen=True):
    """Close a fork."""


class Configure(OnBranch, frozen=True):
    options: dict[str, Any]


class Select(_Command, frozen=True):
    name: str | None


class Move(_Command, frozen=True):
    name: str
    device: str


class Park(_Command, frozen=True):
    name: str


class Close(_Command, frozen=True):
    name: str


Command = (
    Sync | Dismiss | Send | Stop | Resume | Regenerate | Resend | Version | Compare | Rewind | Undo | Swap
    | Fork | Switch | Prune | Configure | Select | Move | Park | Close
)  # fmt: skip
Once = Resume | Regenerate | Resend | Rewind | Undo | Swap | Fork | Prune | Move | Park | Close
"""Those of which an equal one, at once or while the first still waits, is an impatient second click."""
