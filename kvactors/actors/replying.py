"""One reply, from a composed prompt to the log that keeps what was delivered."""

import math
import time
from collections.abc import Iterable
from functools import partial

import anyio

from kvactors._threads import off_loop, wait
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope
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
    def __init__(self, ctx: RuntimeContext, envelope: Envelope, prompt: Transcript, options: Options) -> None:
        self._ctx, self._envelope, self.prompt, self._options = ctx, envelope, prompt, options
        self._tokenizer = ctx.processor.tokenizer

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + sum(len(delta.tokens) for delta in self._envelope.output.delivered())

    def log(self) -> Transcript:
        """The prompt and what has been delivered so far. Safe from any thread."""
        return self._ctx.processor.answered(self.prompt, self._envelope.output.delivered())

    async def run(self, name: str, binding: DeviceBinding, hints: Iterable[bytes]) -> Reply:
        envelope, options, prompt = self._envelope, self._options, self.prompt
        deadline = anyio.current_time() + (options.timeout or math.inf)
        written = prompt.tokens[prompt.reply_start :]
        compile_grammar = partial(self._ctx.processor.grammars.compile, options, written)
        constraint = await off_loop(compile_grammar) if options.constrained else None
        job = self._job(name, constraint, hints)
        try:
            await binding.run(job, envelope, deadline)
        except ContextOverflow:
            if len(job.tokens) == job.prompt_length:
                raise
            job.finish("length")
        if not job.done:
            job.finish(envelope.halted.result())
        finished = time.monotonic()
        envelope.output.end()
        await wait(envelope.output.released)

        deltas = envelope.output.delivered()
        text, tokens = (
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.tokens],
        )
        reason: FinishReason = (
            job.finish_reason if job.finish_reason and envelope.output.complete else "cancelled"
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
            ttft=job.first_token_at and job.first_token_at - envelope.sent,
            duration=finished - envelope.sent,
            logprobs=None
            if options.logprobs is None
            else [each for d in deltas for each in d.logprobs or ()],
            document=document,
            struct=str(schema[STRUCT_KEY]) if schema and STRUCT_KEY in schema else None,
        )

    def _job(self, name: str, constraint: Constraint | None, hints: Iterable[bytes]) -> Generation:
        ctx, options, tokens = self._ctx, self._options, self.prompt.tokens
        last = self.prompt.entries[-1]
        opening = self._tokenizer.chats and last.role == "assistant" and last.body == len(tokens)
        return Generation(
            name,
            tokens,
            options,
            limit=ctx.router.context,
            eos_tokens=ctx.processor.eos_tokens,
            sampler=Sampler(options, tokens, self.prompt.reply_start),
            stream=DeltaStream(self._tokenizer, options.stop, tokens, opening),
            constraint=constraint,
            drafter=Drafter(tokens, hints) if ctx.settings.speculate else None,
            deliver=self._envelope.output.put,
        )
