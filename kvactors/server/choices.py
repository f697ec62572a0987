"""The list of choices that /v1/chat/completions and /v1/completions both answer with."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvactors.api.bodies import Request
from kvactors.api.bodies.fields import Json
from kvactors.replies import Reply
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Exchange
from kvactors.server.writer import Writer, encode


class ChoicesWriter(Writer):
    """Writes `n` replies to each prompt, prompt by prompt."""

    def __init__(self, exchange: Exchange, request: Request, id_prefix: str, kind: str, empty: Json) -> None:
        """`kind` is the answer's `object`, and `empty` is a streamed choice that adds nothing."""
        super().__init__(exchange.wants_stream)
        self._rt, self._request, self._wants_usage = exchange.service.rt, request, exchange.wants_usage
        self._empty, self._texts = empty, defaultdict[int, list[str]](list)
        self._head = {
            "id": id_prefix + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": exchange.model,
        }
        self._chunk = self._head | {"usage": None} if self._wants_usage else self._head

    def finish(self, replies: list[Reply]) -> None:
        choices = [
            {"index": index, "finish_reason": "stop" if reply.finish_reason == "eos" else reply.finish_reason}
            | ({} if self.streams else self._whole(index, reply))
            for index, reply in enumerate(replies)
        ]
        self.document = self._head | {"choices": choices, "usage": _usage(replies, self._request.n)}

    def encoded(self) -> Iterator[bytes]:
        """Log-probabilities make an answer large, so then it is never encoded all at once."""
        if "logprobs" not in self._request.options:
            yield from super().encoded()
            return
        opening = encode(self._head | {"usage": self.document["usage"], "choices": []}).removesuffix(b"]}")
        for index, choice in enumerate(self.document["choices"]):
            yield b"," if index else opening
            yield encode(choice)
        yield b"]}"

    def emit_heartbeat(self) -> None:
        self._emit_choice(0, {})

    def emit_end(self) -> None:
        for choice in self.document["choices"]:
            self._emit_choice(choice["index"], choice)
        if self._wants_usage:
            self._emit(self.document | {"choices": []})
        self._events.append(b"data: [DONE]\n\n")

    def emit_error(self, error: ApiError) -> None:
        self._emit(error.for_openai())

    @abstractmethod
    def _whole(self, index: int, reply: Reply) -> Json:
        """Returns the fields of a choice that was not streamed."""

    def _emit_choice(self, index: int, fields: Json) -> None:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **self._empty, **fields}
        self._emit(self._chunk | {"choices": [choice]})


def _usage(replies: Sequence[Reply], n: int) -> Json:
    """A prompt counts once, and is as cached as it was for the reply that had to compute it."""
    groups = [[reply.usage for reply in replies[at : at + n]] for at in range(0, len(replies), n)]
    prompt = sum(group[0].prompt_tokens for group in groups)
    cached = sum(min(usage.cached_tokens for usage in group) for group in groups)
    completion = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {
            "reasoning_tokens": sum(reply.usage.reasoning_tokens for reply in replies)
        },
    }
