"""Puts log-probabilities into the shapes of OpenAI's routes.

Each token's entry is encoded as soon as it is made, as its dicts would take ten times the memory.
"""

import math
from collections import deque
from collections.abc import Iterable

from msgspec import Raw

from kvactors.api.bodies.fields import Json
from kvactors.api.runtime import Runtime
from kvactors.api.tokens import token_bytes
from kvactors.replies import Delta, TokenLogprob
from kvactors.server.writer import encode

_IMPOSSIBLE = -9999.0
"""OpenAI's value for minus infinity, which JSON lacks."""


def chat_logprobs(rt: Runtime, logprobs: Iterable[TokenLogprob], *, with_bytes: bool = True) -> list[Raw]:
    """The chosen tokens' `bytes` add up to the text, so the token that ends a reply is left out."""

    def entry(token: int, logprob: float) -> Json:
        data = _shown(rt, token)
        fields: Json = {"token": _name(data), "logprob": max(logprob, _IMPOSSIBLE)}
        if with_bytes:
            fields["bytes"] = list(data)
        return fields

    return [
        Raw(encode(entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}))
        for each in logprobs
        if token_bytes(rt, each.token)
    ]


def text_logprobs(rt: Runtime, logprobs: list[TokenLogprob], offset: int) -> Json:
    """Returns the columns of /v1/completions. `offset` is the number of characters before the first token.

    A prompt's first token has NaN for its log-probability, and gets nulls.
    """
    columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for each in logprobs:
        scored = not math.isnan(each.logprob)
        ranked = reversed([*each.top, (each.token, each.logprob)])  # Of two namesakes, the likelier stays.
        top = {_name(_shown(rt, token)): max(logprob, _IMPOSSIBLE) for token, logprob in ranked}
        columns["tokens"].append(_name(_shown(rt, each.token)))
        columns["token_logprobs"].append(max(each.logprob, _IMPOSSIBLE) if scored else None)
        columns["top_logprobs"].append(Raw(encode(dict(reversed(top.items())))) if scored else None)
        columns["text_offset"].append(max(offset, 0))
        offset += characters(rt, [each.token])
    return columns


def characters(rt: Runtime, tokens: Iterable[int]) -> int:
    """Counts the characters that begin in `tokens`. A control token counts as its marker's text."""
    return sum(byte & 0xC0 != 0x80 for token in tokens for byte in _shown(rt, token))


class ContentTokens:
    """Picks out the tokens of a reply's content, which lags behind them while it could still be markup."""

    def __init__(self, rt: Runtime) -> None:
        self._rt, self._written, self._claimed = rt, bytearray(), 0
        self._waiting: deque[tuple[int, int, TokenLogprob]] = deque()
        """Tokens that no content has claimed or passed, each with its span in `_written`."""

    def of(self, delta: Delta) -> list[TokenLogprob]:
        for each in delta.logprobs or ():
            start = len(self._written)
            self._written += token_bytes(self._rt, each.token)
            self._waiting.append((start, len(self._written), each))
        if not (content := delta.content.encode()) or not self._waiting:
            return []
        # Bytes that are not UTF-8 stand in the content as U+FFFD, and are not found.
        found = self._written.rfind(content, self._claimed)
        start, self._claimed = (
            (found, found + len(content)) if found >= 0 else (self._claimed, len(self._written))
        )
        passed = []
        while self._waiting and self._waiting[0][0] < self._claimed:
            passed.append(self._waiting.popleft())
        return [each for _, end, each in passed if end > start]


def _shown(rt: Runtime, token: int) -> bytes:
    return token_bytes(rt, token) or rt.decode([token]).encode()


def _name(data: bytes) -> str:
    """Spells a part of a character as escapes, so that two such tokens never share a name."""
    return data.decode(errors="backslashreplace")
