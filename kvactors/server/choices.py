"""What /v1/chat/completions and /v1/completions share: a list of choices, whole or as a stream of chunks."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Protocol

from msgspec import Meta

from kvactors.messages import MAX_SAMPLES
from kvactors.replies import Delta, Reply
from kvactors.server.exchange import Answer, Exchange, Json, data_events
from kvactors.server.generation import Generation
from kvactors.server.params import Params

Count = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]


class Shape(Protocol):
    """How an endpoint writes its choices. Each is given without its index."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, reply: Reply) -> Json: ...

    def opening(self, index: int) -> Json | None: ...

    def piece(self, delta: Delta) -> Json | None: ...

    def closing(self, index: int, reply: Reply) -> Json: ...


def finish_reason(reply: Reply) -> str:
    return "stop" if reply.finish_reason == "eos" else reply.finish_reason


async def answer(
    exchange: Exchange, params: Params, generation: Generation, shape: Shape, *, n: int, prompts: int = 1
) -> Answer:
    """`generation` has `n` replies to each prompt, prompt by prompt."""
    head = {
        "id": shape.id_prefix + secrets.token_hex(12),
        "object": shape.chunk_object if params.stream else shape.whole_object,
        "created": int(time.time()),
        "model": params.model,
    }
    if not params.stream:
        replies = await generation.replies()
        choices = [{"index": index, **shape.whole(index, reply)} for index, reply in enumerate(replies)]
        return head | {"choices": choices, "usage": _usage(replies, n)}

    chunk = head | {"usage": None} if params.include_usage else head

    def chunks(choices: Sequence[tuple[int, Json | None]]) -> bytes:
        return data_events([{**chunk, "choices": [{"index": i, **each}]} for i, each in choices if each])

    events = chunks([(index, shape.opening(index)) for index in range(n * prompts)])
    while deltas := await generation.next_deltas():
        await exchange.write(events + chunks([(delta.index, shape.piece(delta)) for delta in deltas]))
        events = b""
    replies = await generation.replies()
    events += chunks([(index, shape.closing(index, reply)) for index, reply in enumerate(replies)])
    if params.include_usage:
        events += data_events([head | {"choices": [], "usage": _usage(replies, n)}])
    return events + b"data: [DONE]\n\n"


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
