"""A log as the token view shows it: each token's text, probability and alternatives."""

import math
from typing import Any

from kvactors.conversation import ConversationBase
from kvactors.errors import InvalidRequest
from kvactors.kvcache.base import common_prefix
from kvactors.replies import Span, TokenLogprob

MAX_ALTERNATIVES = 9
"""One for each digit key."""
_PARTIAL, _MAX_CHARACTER_BYTES = "\ufffd", 4
Cell = tuple[Any, ...]
"""(text,), or (text, probability, id, [(id, text, probability), ...]) where logprobs were recorded."""


class TokenCells:
    """It spells only the tokens that changed since the last call."""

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
        self._keys: list[tuple[int, TokenLogprob | None]] = []
        self._cells: list[Cell] = []

    def of(self, tokens: list[int], spans: list[Span]) -> list[Cell]:
        logprobs: list[TokenLogprob | None] = [None] * len(tokens)
        for span in spans:
            logprobs[span.body : span.body + len(span.logprobs)] = span.logprobs
        keys = list(zip(tokens, logprobs, strict=False))
        cells = self._cells[: common_prefix(self._keys, keys)]
        while cells and _PARTIAL in self._text(tokens[len(cells) - 1]):
            cells.pop()  # How part of a character reads depends on what follows it.
        while len(cells) < len(keys):
            at = len(cells)
            texts = self._spell(tokens[at : at + _MAX_CHARACTER_BYTES])
            cells += [self._cell(text, logprobs[index]) for index, text in enumerate(texts, at)]
        self._keys, self._cells = keys, cells
        return cells

    def decode(self, tokens: list[int]) -> str:
        """`tokens` as they read within a text, or as ids if the model has no tokenizer."""
        if self._anchor is None:
            return "".join(f"{token} " for token in tokens)
        text = self._chat.decode([*self._anchor, *tokens, *self._anchor])
        return text.removeprefix(self._before).removesuffix(self._after)

    def _spell(self, tokens: list[int]) -> list[str]:
        """The first token's text. If it takes several to make a character, the last of them shows it."""
        first = self._text(tokens[0])
        if _PARTIAL in first:
            for count in range(2, len(tokens) + 1):
                if _PARTIAL not in (text := self.decode(tokens[:count])):
                    return [""] * (count - 1) + [text]
        return [first]

    def _cell(self, text: str, logprob: TokenLogprob | None) -> Cell:
        if logprob is None:
            return (text,)
        top = [(token, self._text(token), _share(value)) for token, value in logprob.top[:MAX_ALTERNATIVES]]
        return text, _share(logprob.logprob), logprob.token, top

    def _text(self, token: int) -> str:
        if token not in self._texts:
            self._texts[token] = self.decode([token])
        return self._texts[token]


def _share(logprob: float) -> float:
    return round(math.exp(logprob), 4)
