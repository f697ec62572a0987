"""A conversation's log over time: the current one, those that a redo can bring back, and drafts' sources."""

from collections import deque

from kvactors.errors import InvalidRequest
from kvactors.sampling.ngram import MAX_MATCH, pack
from kvactors.text.tokenizer import Tokenizer
from kvactors.text.transcript import Transcript

MAX_REDOS = 64
MAX_HINTS, MAX_HINT_TOKENS = 8, 4096


class History:
    __slots__ = ("_forked", "_undone", "hints", "log", "revision")

    def __init__(self, log: Transcript) -> None:
        self.log = log
        self.revision = 0
        """Rises whenever the log changes."""
        self.hints: deque[bytes] = deque(maxlen=MAX_HINTS)
        """Text that may well come again, shared by all forks of one conversation."""
        self._undone: list[Transcript] = []
        self._forked = False

    @property
    def can_redo(self) -> bool:
        return bool(self._undone)

    def check_revision(self, revision: int | None) -> None:
        if revision not in (None, self.revision):
            raise InvalidRequest(
                "The conversation has changed since that rewind was chosen, so nothing was rewound."
            )

    def first(self, count: int | None, tokenizer: Tokenizer) -> Transcript:
        """The log's first `count` tokens, or all of it."""
        length = len(self.log.tokens)
        if count is not None and not 0 <= count <= length:
            raise InvalidRequest(f"to={count} is out of range: the conversation has {length} tokens.")
        return self.log if count is None else self.log.cut(count, tokenizer)

    def advance(self, log: Transcript) -> None:
        if self._forked:
            self._hint(log, len(self.log.tokens))
        self._undone.clear()
        self._set(log)

    def rewind(self, log: Transcript) -> None:
        self._hint(self.log, len(log.tokens))
        self._undone = [*self._undone[1 - MAX_REDOS :], self.log]
        self._set(log)

    def redo(self) -> None:
        if not self._undone:
            raise InvalidRequest("There is no rewind to undo: none was made, or something was added since.")
        self._set(self._undone.pop())

    def fork(self, log: Transcript) -> "History":
        self._hint(self.log, len(log.tokens))
        twin = History(log)
        twin.hints = self.hints
        self._forked = twin._forked = True
        return twin

    def _set(self, log: Transcript) -> None:
        self.log = log
        self.revision += 1

    def _hint(self, log: Transcript, start: int) -> None:
        if start < len(log.tokens):
            hint = pack(log.tokens[max(0, start - MAX_MATCH) : start + MAX_HINT_TOKENS])
            if hint not in self.hints:
                self.hints.append(hint)
