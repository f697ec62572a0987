"""One reply, from a composed prompt to the log that keeps what was delivered."""

import math
import time
from collections.abc import Iterable
from functools import partial

import anyio

from kvactors._threads import off_loop, wait
from kvactors.actors.binding import Residence
from kvactors.actors.context import World
from kvactors.actors.mailbox import Letter
from kvactors.engine.sequence import Generation
from kvactors.errors import ContextOverflow
from kvactors.options import STRUCT_KEY, Options
from kvactors.replies import FinishReason, Reply, Usage
from kvactors.sampling.grammar import Constraint
from kvactors.sampling.ngram import Drafter
from kvactors.sampling.sampler import Sampler
from kvactors.text.detokenizer import DeltaStream
from kvactors.text.transcript import Transcript


class Replying:
    def __init__(self, world: World, letter: Letter, prompt: Transcript, options: Options) -> None:
        self._world, self._letter, self.prompt, self._options = world, letter, prompt, options
        self._tokenizer = world.language.tokenizer

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + sum(len(delta.tokens) for delta in self._letter.outlet.delivered())

    def log(self) -> Transcript:
        """The prompt and what has been delivered so far. Safe from any thread."""
        return self._world.language.answered(self.prompt, self._letter.outlet.delivered())

    async def run(self, name: str, residence: Residence, hints: Iterable[bytes]) -> Reply:
        letter, options, prompt = self._letter, self._options, self.prompt
        deadline = anyio.current_time() + (options.timeout or math.inf)
        written = prompt.tokens[prompt.reply_start :]
        compile_grammar = partial(self._world.language.grammars.compile, options, written)
        constraint = await off_loop(compile_grammar) if options.constrained else None
        job = self._job(name, constraint, hints)
        try:
            await residence.run(job, letter, deadline)
        except ContextOverflow:
            if len(job.tokens) == job.prompt_length:
                raise
            job.finish("length")
        if not job.done:
            job.finish(letter.halted.result())
        finished = time.monotonic()
        letter.outlet.end()
        await wait(letter.outlet.released)

        deltas = letter.outlet.delivered()
        text, tokens = (
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.tokens],
        )
        reason: FinishReason = (
            job.finish_reason if job.finish_reason and letter.outlet.complete else "cancelled"
        )
        schema, document = options.json_schema, None
        if schema is not None and constraint is not None:
            document = self._tokenizer.content([*written, *tokens]) if constraint.resumed else text
        return Reply(
            text=text,
            tokens=tokens,
            finish_reason=reason,
            usage=Usage(
                job.prompt_length,
                job.cached if job.first_token_at else 0,
                len(tokens),
                job.drafted,
                job.accepted,
            ),
            ttft=job.first_token_at and job.first_token_at - letter.sent,
            duration=finished - letter.sent,
            logprobs=None
            if options.logprobs is None
            else [each for d in deltas for each in d.logprobs or ()],
            document=document,
            struct=str(schema[STRUCT_KEY]) if schema and STRUCT_KEY in schema else None,
        )

    def _job(self, name: str, constraint: Constraint | None, hints: Iterable[bytes]) -> Generation:
        world, options, tokens = self._world, self._options, self.prompt.tokens
        last = self.prompt.entries[-1]
        opening = self._tokenizer.chats and last.role == "assistant" and last.body == len(tokens)
        return Generation(
            name,
            tokens,
            options,
            limit=world.fleet.context,
            eos_tokens=world.language.eos_tokens,
            sampler=Sampler(options, tokens, self.prompt.reply_start),
            stream=DeltaStream(self._tokenizer, options.stop, tokens, opening),
            constraint=constraint,
            drafter=Drafter(tokens, hints) if world.settings.speculate else None,
            deliver=self._letter.outlet.put,
        )
