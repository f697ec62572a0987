"""POST /v1/completions: text or ids that the model continues, with no chat template."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from kvactors.api.bodies import Request
from kvactors.api.bodies.completions import read_completion
from kvactors.api.bodies.fields import Json
from kvactors.api.tokens import encode_prompts, token_bytes
from kvactors.replies import Delta, Reply, TokenLogprob, Usage
from kvactors.server.body import read_request
from kvactors.server.choices import ChoicesWriter
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Answer, Exchange
from kvactors.server.generation import Generation
from kvactors.server.logprobs import characters, text_logprobs
from kvactors.server.writer import encode

_MAX_COPIED = 2**24
"""Each reply has a conversation, with its own copy of the options. This bounds the bytes of those copies."""
_ECHO_SLICE = 128


async def create(exchange: Exchange) -> Answer:
    rt, request = exchange.service.rt, await read_request(exchange, read_completion)
    async with Generation(exchange, request, writer := _TextWriter(exchange, request)) as generation:
        if len(encode(request.options)) * request.n * len(request.prompts) > _MAX_COPIED:
            raise ApiError(413, "The options are too large for so many replies. Ask for fewer at a time.")
        # Every prompt is checked before any starts, so that none is refused once the stream has begun.
        prompts = await generation.prepare(partial(encode_prompts, rt, request.prompts))
        scored = prompts if request.scores_prompts else []
        scorings = [request.score(await generation.spawn(), tokens) for tokens in scored]
        for number, tokens in enumerate(prompts):
            scores = [TokenLogprob(tokens[0], math.nan, []), *await scorings[number]] if scored else []
            await generation.write(writer.begin_prompt(number, tokens, scores))
        if request.only_echoes:
            writer.finish([_no_reply(tokens) for tokens in prompts for _ in range(request.n)])
            return writer
        for tokens in prompts:
            for sample in range(request.n):
                await generation.start(tokens, sample)
        await generation.run()
    return writer


def _no_reply(prompt: list[int]) -> Reply:
    return Reply(text="", tokens=[], finish_reason="length", usage=Usage(len(prompt), 0, 0))


class _TextWriter(ChoicesWriter):
    def __init__(self, exchange: Exchange, request: Request) -> None:
        super().__init__(exchange, request, "cmpl-", "text_completion", {"text": ""})
        self._logprobs = defaultdict[int, Json](lambda: text_logprobs(self._rt, [], 0))
        self._offsets = defaultdict[int, int](int)
        """For each choice, the characters before its next token, with those of the prompt."""

    def begin_prompt(self, number: int, tokens: list[int], scores: list[TokenLogprob]) -> Iterator[Delta]:
        """Sets the offsets of a prompt's choices, and yields the deltas that echo it."""
        rt, request = self._rt, self._request
        if not request.echo and "logprobs" not in request.options:
            return
        text = given if isinstance(given := request.prompts[number], str) else rt.decode(tokens)
        for index in range(number * request.n, (number + 1) * request.n):
            # The tokens can spell more than the text has, such as a BOS before it.
            self._offsets[index] = len(text) - (characters(rt, tokens) if scores else 0)
            if request.echo:
                yield Delta(text, tokens, index=index)
            for start in range(0, len(scores), _ECHO_SLICE):
                part = slice(start, start + _ECHO_SLICE)
                yield Delta("", tokens[part], scores[part], index)

    def add(self, delta: Delta) -> None:
        # A client that scores takes the last entry of an echo for the reply's, so an end token stays in.
        shown = [
            each for each in delta.logprobs or () if self._request.echo or token_bytes(self._rt, each.token)
        ]
        logprobs = text_logprobs(self._rt, shown, self._offsets[delta.index]) if shown else None
        self._offsets[delta.index] += characters(self._rt, (each.token for each in shown))
        if not self.streams:
            self._texts[delta.index].append(delta.text)
            for name, column in (logprobs or {}).items():
                self._logprobs[delta.index][name] += column
        elif delta.text or logprobs:
            self._emit_choice(delta.index, {"text": delta.text, "logprobs": logprobs})

    def _whole(self, index: int, reply: Reply) -> Json:
        logprobs = self._logprobs[index] if "logprobs" in self._request.options else None
        return {"text": "".join(self._texts[index]), "logprobs": logprobs}
