"""POST /v1/completions: text or ids that the model continues, with no chat template."""

from typing import Annotated

import msgspec
from msgspec import Meta

from kvactors.api.map import derive_seed
from kvactors.api.runtime import Runtime
from kvactors.api.tokens import encode_prompts
from kvactors.messages import Generate
from kvactors.replies import Delta, Reply
from kvactors.server import choices
from kvactors.server.exchange import Answer, Exchange, Json
from kvactors.server.generation import generating
from kvactors.server.logprobs import MAX_TOP, text_logprobs
from kvactors.server.params import REQUIRED, Params, invalid

DEFAULT_MAX_TOKENS = 16
Prompt = str | list[int]


async def create(exchange: Exchange) -> Answer:
    rt, params = exchange.service.rt, Params(exchange)
    prompts, n = _prompts(params), params.take("n", choices.Count, 1)
    exchange.admit(n * len(prompts))
    params.allow_only("suffix", "")
    params.allow_only("best_of", 1, n)
    echo, top = (
        params.take("echo", bool, False),
        params.take("logprobs", Annotated[int, Meta(ge=0, le=MAX_TOP)]),
    )
    if echo and top is not None:
        raise invalid(
            "echo", "this server gives no log-probabilities for a prompt, so leave out one of the two."
        )
    given = {"max_tokens": DEFAULT_MAX_TOKENS} | params.take_present("max_tokens", "response_format")
    options = params.options(given) | {"logprobs": top}
    # All are checked before any starts, so that none can fail once the stream has begun.
    encoded = await encode_prompts(rt, prompts)
    texts = [each if isinstance(each, str) else rt.decode(each) for each in prompts]
    shape = _TextShape(rt, [text for text in texts for _ in range(n)], echo)
    seed = options.get("seed")
    seeds = [seed if seed is None or index == 0 else derive_seed(seed, index) for index in range(n)]
    async with generating(exchange.service) as generation:
        for tokens in encoded:
            for own in seeds:
                await generation.start([], options, Generate(tokens=tokens, seed=own))
        return await choices.answer(exchange, params, generation, shape, n=n, prompts=len(prompts))


def _prompts(params: Params) -> list[Prompt]:
    given = params.take("prompt", str | list[int | Prompt], REQUIRED)
    many = isinstance(given, list) and given and not isinstance(given[0], int)
    try:
        return msgspec.convert(given if many else [given], list[Prompt])
    except msgspec.ValidationError:
        raise invalid("prompt", "give text, a list of token ids, or a list of those.") from None


class _TextShape:
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, rt: Runtime, prompts: list[str], echo: bool) -> None:
        """`prompts` has one for each choice."""
        self._rt, self._echoes = rt, prompts if echo else [""] * len(prompts)
        self._offsets = [len(prompt) for prompt in prompts]

    def whole(self, index: int, reply: Reply) -> Json:
        text, reason = self._echoes[index] + reply.text, choices.finish_reason(reply)
        return {"text": text, "logprobs": self._logprobs(index, reply), "finish_reason": reason}

    def opening(self, index: int) -> Json | None:
        echo = self._echoes[index]
        return {"text": echo, "logprobs": None, "finish_reason": None} if echo else None

    def piece(self, delta: Delta) -> Json | None:
        if not delta.text:
            return None
        return {"text": delta.text, "logprobs": self._logprobs(delta.index, delta), "finish_reason": None}

    def closing(self, index: int, reply: Reply) -> Json:
        return {"text": "", "logprobs": None, "finish_reason": choices.finish_reason(reply)}

    def _logprobs(self, index: int, written: Reply | Delta) -> Json | None:
        offset = self._offsets[index]
        self._offsets[index] += len(written.text)
        return None if written.logprobs is None else text_logprobs(self._rt, written.logprobs, offset)
