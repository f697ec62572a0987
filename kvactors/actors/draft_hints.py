"""What a conversation remembers for speculation."""

from collections import deque

from kvactors.history.transcript import Transcript
from kvactors.sampling.ngram import MAX_MATCH, pack

MAX_HINTS, MAX_HINT_TOKENS = 8, 4096


class DraftHints:
    """Text that may well come again, for speculation to draft from. All forks of a conversation share it."""

    __slots__ = ("recent", "shared")

    def __init__(self) -> None:
        self.recent: deque[bytes] = deque(maxlen=MAX_HINTS)
        self.shared = False

    def note(self, log: Transcript, start: int) -> None:
        """Remembers `log` from token `start` on, with enough before it to match on."""
        if start < len(log.tokens):
            hint = pack(log.tokens[max(0, start - MAX_MATCH) : start + MAX_HINT_TOKENS])
            if hint not in self.recent:
                self.recent.append(hint)
