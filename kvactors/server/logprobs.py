"""Log-probabilities in the shapes of OpenAI's endpoints."""

from collections.abc import Sequence
from typing import Any

from kvactors.api.runtime import Runtime
from kvactors.api.tokens import token_bytes
from kvactors.replies import TokenLogprob

MAX_TOP = 20
_IMPOSSIBLE = -9999.0
"""OpenAI's value for minus infinity, which JSON lacks."""


def chat_logprobs(rt: Runtime, logprobs: Sequence[TokenLogprob] | None) -> list[dict[str, Any]]:
    """The chosen tokens' `bytes` add up to the text, so the token that ends a reply is left out."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = _bytes(rt, token)
        return {"token": _name(data), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in logprobs or ()
        if token_bytes(rt, each.token)
    ]


def text_logprobs(rt: Runtime, logprobs: Sequence[TokenLogprob] | None, offset: int) -> dict[str, Any]:
    """For /v1/completions. `offset` is the number of characters before the first token."""
    shown = [each for each in logprobs or () if token_bytes(rt, each.token)]
    offsets = []
    for each in shown:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in token_bytes(rt, each.token))  # Bytes that start one
    return {
        "tokens": [_name(token_bytes(rt, each.token)) for each in shown],
        "token_logprobs": [max(each.logprob, _IMPOSSIBLE) for each in shown],
        "top_logprobs": [
            {
                _name(_bytes(rt, token)): max(logprob, _IMPOSSIBLE)
                for token, logprob in (*each.top, (each.token, each.logprob))
            }
            for each in shown
        ],
        "text_offset": offsets,
    }


def _bytes(rt: Runtime, token: int) -> bytes:
    return token_bytes(rt, token) or rt.decode([token]).encode()


def _name(data: bytes) -> str:
    """A part of a character is spelled as escapes, so that two such tokens never share a name."""
    return data.decode(errors="backslashreplace")
