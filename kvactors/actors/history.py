"""A conversation's log over time: the current one, and those that a redo can bring back."""

from collections import deque
from typing import NamedTuple

from kvactors.errors import InvalidRequest
from kvactors.sampling.ngram import MAX_MATCH, pack
from kvactors.text.transcript import Transcript

MAX_REDOS = 64
MAX_HINTS, MAX_HINT_TOKENS = 8, 4096


class History(NamedTuple):
    """Immutable: a verb works out the next history, and nothing changes until the actor commits it."""

    log: Transcript
    undone: tuple[Transcript, ...] = ()

    def advanced(self, log: Transcript) -> "History":
        return History(log)

    def rewound(self, log: Transcript) -> "History":
        return History(log, (*self.undone[1 - MAX_REDOS :], self.log))

    def redone(self) -> "History":
        if not self.undone:
            raise InvalidRequest("There is no rewind to undo: none was made, or something was added since.")
        return History(self.undone[-1], self.undone[:-1])


class DraftHints:
    """Text that may well come again, for speculation to draft from. All forks of a conversation share it."""

    __slots__ = ("recent", "shared")

    def __init__(self) -> None:
        self.recent: deque[bytes] = deque(maxlen=MAX_HINTS)
        self.shared = False

    def note(self, log: Transcript, start: int) -> None:
        """Remember `log` from token `start` on, with enough before it to match on."""
        if start < len(log.tokens):
            hint = pack(log.tokens[max(0, start - MAX_MATCH) : start + MAX_HINT_TOKENS])
            if hint not in self.recent:
                self.recent.append(hint)
