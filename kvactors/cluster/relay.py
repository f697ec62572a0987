"""One reply on its way from a worker to its reader, across as many workers as that takes."""

import time

from msgspec.structs import replace

from kvactors._threads import off_loop
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.mailbox import Envelope
from kvactors.cluster.wire import Progress
from kvactors.messages import Generate
from kvactors.options import Options
from kvactors.replies import Reply, Usage
from kvactors.text.transcript import Entry, Transcript


class Relay:
    def __init__(
        self,
        processor: InputProcessor,
        envelope: Envelope,
        message: Generate,
        before: Transcript,
        options: Options,
    ) -> None:
        self._processor, self._envelope, self._before, self._options = processor, envelope, before, options
        # The caller's clock times the reply, as it runs on while a worker is replaced.
        self._message = replace(message, timeout=None)
        self._prompt: Transcript | None = None
        self._received: list[int] = []
        self._first_at: float | None = None

    @property
    def started(self) -> bool:
        return self._prompt is not None

    def log(self) -> Transcript:
        """With the reply as far as it has been delivered. Safe from any thread."""
        if self._prompt is None or not (deltas := self._envelope.output.delivered()):
            return self._before
        return self._processor.answered(self._prompt, deltas)

    def take(self, progress: Progress) -> None:
        if progress.deltas and self._prompt is None:
            self._prompt, self._first_at = progress.prompt, time.monotonic()
        for delta in progress.deltas:
            self._received += delta.tokens
            self._envelope.output.put(delta)

    async def remainder(self) -> tuple[Transcript, Generate]:
        """What to ask of a worker so that it writes only the tokens that have not arrived."""
        prompt, options = self._prompt, self._options
        if prompt is None:
            return self._before, self._message
        # Penalties and grammars count from the start of an open reply, so the worker is shown one that
        # starts where they did. The log that is kept is made here, from the real prompt.
        start = prompt.reply_start
        if options.constrained:
            grammar = await off_loop(lambda: self._processor.grammars.compile(options, prompt.tokens[start:]))
            start = start if grammar.resumed else len(prompt.tokens)
        tokens = (*prompt.tokens, *self._received)
        entry = Entry(role="assistant", start=0, body=start, stop=len(tokens), open=True)
        left = options.max_tokens - len(self._received)
        message = replace(self._message, prompt=None, tokens=None, max_tokens=left, on_overflow="error")
        return Transcript(tokens, (entry,)), message

    def reply(self, last: Reply | None, finished: float) -> Reply:
        """The reply as its reader has it. `last` is the last worker's, if one saw it through."""
        envelope, deltas = self._envelope, self._envelope.output.delivered()
        last = last or Reply(text="", tokens=[], finish_reason="cancelled", usage=Usage(0, 0, 0))
        text, tokens = "".join(d.text for d in deltas), [token for d in deltas for token in d.tokens]
        reason = last.finish_reason if envelope.output.complete else "cancelled"
        if reason == "cancelled" and envelope.output.complete and envelope.halted.done():
            reason = envelope.halted.result()
        prompt = last.usage.prompt_tokens if self._prompt is None else len(self._prompt.tokens)
        unread = last.document is not None and not envelope.output.complete
        return replace(
            last,
            text=text,
            tokens=tokens,
            finish_reason=reason,
            usage=replace(
                last.usage,
                prompt_tokens=prompt,
                cached_tokens=min(prompt, last.usage.cached_tokens),
                completion_tokens=len(tokens),
            ),
            ttft=last.ttft if self._first_at is None else self._first_at - envelope.sent,
            duration=finished - envelope.sent,
            logprobs=None
            if self._options.logprobs is None
            else [p for d in deltas for p in d.logprobs or ()],
            document=text if unread else last.document,
        )
