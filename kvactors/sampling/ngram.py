"""Guessing the next tokens from text that is already known, for the batched step to verify."""

import sys
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from kvactors.kvcache.base import Tokens

MAX_DRAFT = 15
MAX_MATCH = 12
MIN_CHANCE = 0.2
"""A cheap first cut, before the cost model weighs a guess against its measured cost."""
_WIDTH = 4
# How often a guess is right after a match of each length, before a reply has shown its own rate. These are
# SmolLM2-135M's rates on MT-Bench at temperature 0.7, smoothed and rounded down.
_PRIOR = (0.0, 0.18, 0.45, 0.5, 0.6, 0.65, 0.7, 0.75, 0.75, 0.8, 0.8, 0.8, 0.92)
_LEARNING_RATE = 0.15
# A token that no vocabulary has. It keeps a guess from running out of one source and into the next.
_GAP = 0xFFFFFFFF


class Guess(NamedTuple):
    token: int
    chance: float
    """The chance that this guess and those before it are all right."""


def pack(tokens: Tokens) -> bytes:
    return array("I", tokens).tobytes()


class Drafter:
    """Finds where the end of the log occurred before, and guesses that the same will follow.

    It looks in the log itself and in `hints`: tails that were rewound, and replies of related forks.
    Its first guess is scored at every step, drafted or not, so it learns for free when drafts pay.
    """

    def __init__(self, log: Tokens, hints: Iterable[bytes]) -> None:
        self._log = bytearray(pack(log))
        self._hints = b"".join(hint + pack([_GAP]) for hint in hints)
        self._rates = list(_PRIOR)
        self._guess: list[int] = []
        self._match = 0

    def propose(self, limit: int) -> list[Guess]:
        """Returns at most `limit` guesses, none of them hopeless."""
        self._match, self._guess = self._search(self._log, 1)
        if self._hints and (hinted := self._search(self._hints, 0))[0] >= self._match:
            self._match, self._guess = hinted
        chance, guesses = 1.0, []
        for index, token in enumerate(self._guess[:limit]):
            chance *= self._rates[min(self._match + index, MAX_MATCH)]
            if chance < MIN_CHANCE:
                break
            guesses.append(Guess(token, chance))
        return guesses

    def accept(self, token: int) -> None:
        self._log += token.to_bytes(_WIDTH, sys.byteorder)
        if self._guess:
            right = self._guess[0] == token
            self._rates[self._match] += _LEARNING_RATE * (right - self._rates[self._match])
            self._match, self._guess = min(self._match + 1, MAX_MATCH), self._guess[1:] if right else []

    def _search(self, source: bytes | bytearray, skip: int) -> tuple[int, list[int]]:
        """The longest match for the end of the log, and what follows its last occurrence."""
        match, follows, end = 0, 0, len(source) - skip * _WIDTH
        while match < min(MAX_MATCH, len(self._log) // _WIDTH):
            needle = self._log[-(match + 1) * _WIDTH :]
            at = source.rfind(needle, 0, end)
            while at > 0 and at % _WIDTH:
                at = source.rfind(needle, 0, at + len(needle) - 1)
            if at < 0:
                break
            match += 1
            follows = end = at + len(needle)
        if not match:
            return 0, []
        guess = array("I", source[follows : follows + MAX_DRAFT * _WIDTH]).tolist()
        guess = guess[: guess.index(_GAP)] if _GAP in guess else guess
        return (match, guess) if guess else (0, [])
