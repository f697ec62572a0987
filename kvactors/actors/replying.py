"""One message's replies, from a composed prompt to the history that keeps what was delivered."""

import asyncio
import time
from collections.abc import Sequence

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope
from kvactors.actors.seeds import Seeds, noise_seed, reply_number
from kvactors.engine.jobs import FeedJob, GenerateJob, Update
from kvactors.errors import ContextOverflow
from kvactors.history.transcript import Transcript
from kvactors.history.tree import History
from kvactors.options import Options
from kvactors.parsers.offered_tools import check_tools
from kvactors.parsers.reply_entries import parsed
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_reader import DeltaReader
from kvactors.replies import Delta, FinishReason, Reply, Usage

Hints = tuple[bytes, ...] | None


class Replying:
    """Generates a reply for each seed. Until they are committed, the conversation shows the first."""

    def __init__(
        self,
        ctx: RuntimeContext,
        envelope: Envelope,
        prompt: History,
        options: Options,
        seeds: Sequence[Seeds],
        dropped: int,
    ) -> None:
        """`dropped` is how many messages left the context to make room for the prompt."""
        self.envelope, self._prompt, self._options, self._dropped = envelope, prompt, options, dropped
        number = reply_number(prompt)
        self._samples = list[_Sample]()
        for index, (usual, seed) in enumerate(seeds):
            log = prompt.log if seed == usual else prompt.log.with_last(seeds=(usual, seed))
            own = replace(options, seed=seed)
            self._samples.append(_Sample(ctx, envelope, log, own, index, noise_seed(seed, number)))

    @property
    def length(self) -> int:
        return len(self._prompt.log.tokens) + self.envelope.output.delivered_tokens

    def log(self) -> Transcript:
        """Returns the prompt and what has been delivered so far. Safe from any thread, like `history`."""
        return self._samples[0].log()

    def history(self) -> History:
        return self._prompt.advanced(self.log())

    async def run(self, name: str, binding: DeviceBinding, hints: Hints) -> None:
        if len(self._samples) == 1:
            return await self._samples[0].run(name, binding, hints)
        # The prompt is computed once, and each further reply goes on in a fork of its KV.
        tokens, halted = self._prompt.log.tokens, self.envelope.halted
        starts = self._prompt.log.starts()
        job = FeedJob(name=name, tokens=tokens, starts=starts, options=self._options, wanted=len(tokens) - 1)
        if (fed := await binding.run(lambda: job, halted, lambda _: None)) is not None:
            self._samples[0].cached = fed.cached
        forks = [binding.beside() for _ in self._samples[1:]]

        async def run_one(sample: _Sample, own: DeviceBinding) -> None:
            try:
                await sample.run(name, own, hints)
            except BaseException:
                halted.set("cancelled")
                raise

        try:
            await asyncio.gather(*(fork.enter_as_fork(binding, tokens) for fork in forks))
            runs = map(run_one, self._samples, [binding, *forks])
            for error in filter(None, await asyncio.gather(*runs, return_exceptions=True)):
                raise error
        finally:
            await asyncio.gather(*(fork.leave() for fork in forks))
        return None

    def finish(self) -> tuple[list[Reply], History | None]:
        """Returns the replies as they were delivered, and the history with them: None if all are empty."""
        replies = [sample.reply(self._dropped) for sample in self._samples]
        pairs = zip(self._samples, replies, strict=True)
        logs = [sample.log(reply) for sample, reply in pairs if reply.tokens or reply.stop is not None]
        return replies, self._prompt.sampled(logs) if logs else None


class _Sample:
    """One reply: its job, and the deltas that its workers have returned."""

    def __init__(
        self,
        ctx: RuntimeContext,
        envelope: Envelope,
        prompt: Transcript,
        options: Options,
        index: int,
        noise: int,
    ) -> None:
        """`noise` is the sampler's seed. It is fixed here, so that a change of workers changes no draw."""
        self._envelope, self._output, self._index = envelope, envelope.output, index
        self._prompt, self._options, self._noise = prompt, options, noise
        self._processor, self._limit = ctx.processor, ctx.router.context
        self._form = ctx.processor.reply_format
        if prompt.entries[-1].role != "assistant":  # Bare ids, or a user's message that was cut off.
            self._form = ReplyFormat(self._form.tokenizer, chat=False)
        check_tools(self._form, options)
        self._reader = DeltaReader(self._form, prompt, options)
        self._deltas: list[Delta] = []
        self._last = Update()
        self.cached = len(prompt.tokens)
        self._drafted = self._accepted = 0
        self._first_at: float | None = None
        self._finished_at = envelope.sent
        self._reason: FinishReason = "cancelled"
        self._stop: str | None = None

    def log(self, reply: Reply | None = None) -> Transcript:
        """Returns the prompt with what has been delivered. With `reply`, the log notes why that ended."""
        log = self._processor.answered(self._prompt, self._delivered())
        if reply is not None and log.entries[-1].open and log.entries[-1].role != RAW:
            reason = "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason
            log = log.with_last(finish_reason=reason, stop_string=reply.stop)
        return parsed(self._form, log, self._prompt, self._options)

    async def run(self, name: str, binding: DeviceBinding, hints: Hints) -> None:
        prompt, halted = self._prompt, self._envelope.halted
        job = GenerateJob(
            name=name,
            tokens=prompt.tokens,
            starts=prompt.starts(),
            options=replace(self._options, seed=self._noise),
            limit=self._limit,
            reply_start=prompt.reply_start,
            noise_start=prompt.entries[-1].body + prompt.entries[-1].given,
            lead_start=self._reader.lead_start,
            opening=self._processor.opens_reply(prompt),
            hints=hints,
        )

        def remainder() -> GenerateJob:
            self._add_counts()
            generated = (token for delta in self._deltas for token in delta.tokens)
            return replace(job, generated=tuple(generated))

        try:
            last = await binding.run(remainder, halted, self._receive)
            self._reason = last.finish_reason if last and last.finish_reason else halted.result()
        except ContextOverflow:
            if self._first_at is None:
                raise
            self._reason = "length"
        self._stop = self._last.stop
        if self._first_at is not None:
            self._put(self._reader.finish([], ended=False))
        self._add_counts()
        self._finished_at = time.monotonic()

    def reply(self, dropped: int) -> Reply:
        output, prompt, options, sent = self._output, self._prompt, self._options, self._envelope.sent
        deltas, reader, reason = self._delivered(), self._reader, self._reason
        if len(deltas) < len(self._deltas):
            # The reply ends where its reader left it, with whatever was held back at that point.
            reader, reason = DeltaReader(self._form, prompt, options), output.released.result()
            deltas = reader.again(deltas)
        content = "".join(delta.content for delta in deltas)
        tokens = [token for delta in deltas for token in delta.tokens]
        calls = [call for delta in deltas for call in delta.tool_calls]
        schema, document = options.json_schema, None
        if schema is not None:
            # A prefill that is no start of the JSON stands before it.
            own = content.removeprefix(options.prefill or "")
            document = self.log().entries[-1].content if self._last.resumed else own
        logprobs = [each for delta in deltas for each in delta.logprobs or ()]
        cached = self.cached if self._first_at else 0
        return Reply(
            text="".join(delta.text for delta in deltas),
            content=content,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=calls,
            tokens=tokens,
            finish_reason="tool_calls" if calls and reason in ("eos", "stop") else reason,
            stop=self._stop if reason == "stop" else None,
            usage=Usage(
                len(prompt.tokens),
                cached,
                len(tokens),
                self._drafted,
                self._accepted,
                reader.reasoning_tokens,
                dropped if tokens or reason == "stop" else 0,  # An empty reply commits nothing.
            ),
            ttft=self._first_at and self._first_at - sent,
            duration=self._finished_at - sent,
            logprobs=None if options.logprobs is None else logprobs,
            document=document,
            seed=options.seed,
        ).of_schema(schema)

    def _delivered(self) -> list[Delta]:
        if self._output.reader is None:
            return self._deltas[:]
        return [delta for delta in self._output.delivered() if delta.index == self._index]

    def _receive(self, update: Update) -> None:
        self._last = update
        if update.phase == "decode":
            self.cached = min(self.cached, update.cached)
            self._first_at = self._first_at or time.monotonic()
        deltas = [self._reader.read(delta) for delta in update.deltas]
        if update.finish_reason is not None:
            deltas = self._reader.finish(deltas, ended=update.finish_reason != "length")
        self._put(deltas)

    def _put(self, deltas: list[Delta]) -> None:
        if deltas:
            numbered = [replace(delta, index=self._index) for delta in deltas] if self._index else deltas
            self._deltas += numbered
            self._output.put(numbered)

    def _add_counts(self) -> None:
        """Adds the last worker's draft counts to the totals, as each worker counts from zero."""
        self._drafted += self._last.drafted
        self._accepted += self._last.accepted
        self._last = Update(resumed=self._last.resumed)
