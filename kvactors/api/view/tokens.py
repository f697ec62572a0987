"""A log as the token view shows it: each token's text, probability and alternatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from kvactors._base.sequences import common_prefix
from kvactors.api.conversation import ConversationBase
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import PackedLogprob, Transcript

MAX_ALTERNATIVES = 9
"""The token view chooses an alternative with the keys 1 to 9."""
_PARTIAL, _MAX_CHARACTER_BYTES = "\ufffd", 4
Spell = Callable[[Sequence[int]], list[str]]
"""Gives each token's text."""
Cell = tuple[Any, ...]
"""(text,), or (text, probability, id, [(id, text, probability), ...]) where logprobs were recorded."""


class TokenCells:
    """Spells a log's tokens. Only those that changed since the last call are spelled again."""

    def __init__(self, chat: ConversationBase) -> None:
        self._chat = chat
        try:
            # Decoding drops a space that opens a text and half a character that ends one,
            # so tokens are decoded between two letters.
            self._anchor: list[int] | None = chat.encode("a")
            self._before = chat.decode(self._anchor)
            self._after = chat.decode(2 * self._anchor).removeprefix(self._before)
        except InvalidRequest:
            self._anchor = None  # The model has no tokenizer.
        self._texts: dict[int, str] = {}
        self._tokens: Sequence[int] = ()
        self._logprobs: list[PackedLogprob | None] = []
        self._cells: list[Cell] = []

    def of(self, log: Transcript) -> list[Cell]:
        tokens = log.tokens
        logprobs: list[PackedLogprob | None] = [None] * len(tokens)
        for entry in log.entries:
            logprobs[entry.body : entry.body + len(entry.logprobs)] = entry.logprobs
        kept = min(common_prefix(self._tokens, tokens), common_prefix(self._logprobs, logprobs))
        while kept and _PARTIAL in self._text(tokens[kept - 1]):
            kept -= 1  # How part of a character reads depends on what follows it.
        fresh = map(self._cell, self.texts(tokens[kept:]), logprobs[kept:])
        self._tokens, self._logprobs, self._cells = tokens, logprobs, [*self._cells[:kept], *fresh]
        return self._cells

    def texts(self, tokens: Sequence[int]) -> list[str]:
        """Returns each token's text. Joined, the texts equal the decoded tokens."""
        texts: list[str] = []
        while len(texts) < len(tokens):
            texts += self._spell(tokens[len(texts) : len(texts) + _MAX_CHARACTER_BYTES])
        return texts

    def _decode(self, tokens: Sequence[int]) -> str:
        """Returns `tokens` as they read within a text, or as ids if the model has no tokenizer."""
        if self._anchor is None:
            return "".join(f"{token} " for token in tokens)
        text = self._chat.decode([*self._anchor, *tokens, *self._anchor])
        return text.removeprefix(self._before).removesuffix(self._after)

    def _spell(self, tokens: Sequence[int]) -> list[str]:
        """Returns the first token's text. A character of several tokens is shown by the last of them."""
        first = self._text(tokens[0])
        if _PARTIAL in first:
            for count in range(2, len(tokens) + 1):
                if _PARTIAL not in (text := self._decode(tokens[:count])):
                    return [""] * (count - 1) + [text]
        return [first]

    def _cell(self, text: str, logprob: PackedLogprob | None) -> Cell:
        if logprob is None:
            return (text,)
        likeliest = logprob.unpacked().top[:MAX_ALTERNATIVES]
        top = [(token, self._text(token), _share(value)) for token, value in likeliest]
        return text, _share(logprob.logprob), logprob.token, top

    def _text(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self._decode([token])
        return self._texts[token]


def _share(logprob: float) -> float:
    return round(math.exp(logprob), 4)
