"""One reply, from a composed prompt to the log that keeps what was delivered."""

import secrets
import time

from msgspec.structs import replace

from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope
from kvactors.engine.jobs import GenerateJob, Update
from kvactors.errors import ContextOverflow
from kvactors.options import STRUCT_KEY, Options
from kvactors.replies import FinishReason, Reply, Usage
from kvactors.text.transcript import Transcript


class Replying:
    def __init__(self, ctx: RuntimeContext, envelope: Envelope, prompt: Transcript, options: Options) -> None:
        self.envelope, self._output, self._prompt = envelope, envelope.output, prompt
        self._processor, self._limit = ctx.processor, ctx.router.context
        # Fixed here, so that a reply that changes workers goes on with the same draws.
        self._options = replace(options, seed=secrets.randbits(63)) if options.seed is None else options
        self._last = Update()
        self._cached = self._drafted = self._accepted = 0
        self._first_at: float | None = None
        self._finished_at = envelope.sent
        self._reason: FinishReason = "cancelled"

    @property
    def length(self) -> int:
        return len(self._prompt.tokens) + self._output.delivered_tokens

    def log(self) -> Transcript:
        """The prompt and what has been delivered so far. Safe from any thread."""
        return self._processor.answered(self._prompt, self._output.delivered())

    async def run(self, name: str, binding: DeviceBinding, hints: tuple[bytes, ...] | None) -> None:
        prompt, halted = self._prompt, self.envelope.halted
        job = GenerateJob(
            name=name,
            tokens=prompt.tokens,
            options=self._options,
            limit=self._limit,
            reply_start=prompt.reply_start,
            opening=self._processor.opens_reply(prompt),
            hints=hints,
        )

        def remainder() -> GenerateJob:
            self._add_counts()
            return replace(job, generated=tuple(t for delta in self._output.deltas for t in delta.tokens))

        try:
            last = await binding.run(remainder, halted, self._receive)
            self._reason = last.finish_reason if last and last.finish_reason else halted.result()
        except ContextOverflow:
            if self._first_at is None:
                raise
            self._reason = "length"
        self._add_counts()
        self._finished_at = time.monotonic()

    def reply(self) -> Reply:
        """The reply as it was delivered, once no more will be."""
        output, prompt, options, sent = self._output, self._prompt, self._options, self.envelope.sent
        deltas = output.delivered()
        text = "".join(delta.text for delta in deltas)
        tokens = [token for delta in deltas for token in delta.tokens]
        schema, document = options.json_schema, None
        if schema is not None:
            written = [*prompt.tokens[prompt.reply_start :], *tokens]
            document = self._processor.tokenizer.content(written) if self._last.resumed else text
        logprobs = [each for delta in deltas for each in delta.logprobs or ()]
        return Reply(
            text=text,
            tokens=tokens,
            finish_reason=output.released.result() if output.unread else self._reason,
            usage=Usage(len(prompt.tokens), self._cached, len(tokens), self._drafted, self._accepted),
            ttft=self._first_at and self._first_at - sent,
            duration=self._finished_at - sent,
            logprobs=None if options.logprobs is None else logprobs,
            document=document,
            struct=str(schema[STRUCT_KEY]) if schema and STRUCT_KEY in schema else None,
        )

    def _receive(self, update: Update) -> None:
        self._last = update
        if update.phase == "decode":
            self._cached = min(self._cached, update.cached) if self._first_at else update.cached
            self._first_at = self._first_at or time.monotonic()
        if update.deltas:
            self._output.put(update.deltas)

    def _add_counts(self) -> None:
        """Each worker counts its own drafts from zero."""
        self._drafted += self._last.drafted
        self._accepted += self._last.accepted
        self._last = Update(resumed=self._last.resumed)
