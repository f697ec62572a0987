"""A reply's deltas, with stop strings that apply to its answer and not to its reasoning."""

from collections.abc import Collection
from functools import partial

from kvactors.engine.jobs import GenerateJob
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.parsers.reply_parser import ReplyParser
from kvactors.replies import Delta, TokenLogprob
from kvactors.tokenizer.detokenizer import DeltaStream


class ReplyText:
    """Until the answer begins, only a stop string that holds the reasoning's closing marker counts."""

    def __init__(self, job: GenerateJob, form: ReplyFormat, eos: Collection[int]) -> None:
        log, stops, reasoning = [*job.tokens, *job.generated], job.options.stop, form.reasoning
        self.deltas: list[Delta] = []
        """Deltas that are safe to show, until the caller takes them."""
        self._open = partial(DeltaStream, form.tokenizer, shown=form.markers, eos=eos)
        self._stops, self._closers = stops, [stop for stop in stops if reasoning and reasoning.closer in stop]
        self._parser: ReplyParser | None = None
        if reasoning and len(self._closers) < len(stops):
            self._parser = ReplyParser(form, log[job.lead_start : job.reply_start])
            self._parser.feed(log[job.reply_start :])
        self._reasoning = self._is_reasoning()
        opening = job.opening and all(token in form.tokenizer.control_ids for token in job.generated)
        self._stream = self._open(self._closers if self._reasoning else stops, log, opening)

    @property
    def stopped(self) -> str | None:
        """The stop string that has been found."""
        return self._stream.stopped

    def push(self, log: list[int], logprob: TokenLogprob | None) -> None:
        """Adds the last token of `log`."""
        if self._parser:
            self._parser.feed(log[-1:])
            if self._reasoning != self._is_reasoning():
                self.flush()
                self._reasoning = not self._reasoning
                self._stream = self._open(self._closers if self._reasoning else self._stops, log[:-1], False)
        if delta := self._stream.push(log[-1], logprob):
            self.deltas.append(delta)

    def flush(self) -> None:
        """Releases the text that was held back in case it began a stop string."""
        if delta := self._stream.flush():
            self.deltas.append(delta)

    def _is_reasoning(self) -> bool:
        """The gap between the closing marker and the answer counts as reasoning."""
        parser = self._parser
        return parser is not None and (parser.thinking or parser.before_answer)
