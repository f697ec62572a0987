"""A job's progress on one engine: the tokens to compute, and what becomes of their logits."""

from collections import deque
from typing import Self

import numpy as np

from kvactors.engine.jobs import FeedJob, GenerateJob, Job, Phase, ScoreJob, Update
from kvactors.engine.stops import ReplyText
from kvactors.errors import KvActorsError
from kvactors.kvcache.base import Logits, SequenceCache, copy_bytes
from kvactors.options import Options
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.replies import FinishReason, TokenLogprob
from kvactors.sampling.constraint import Constraint, Opened
from kvactors.sampling.grammar import Grammars
from kvactors.sampling.ngram import Drafter, Guess
from kvactors.sampling.sampler import Sampler, describe
from kvactors.tokenizer.tokenizer import Tokenizer


class Sequence:
    """Computes the KV of `tokens`, and takes the logits of the positions from `wanted` on."""

    def __init__(self, job: Job, wanted: int) -> None:
        self.name, self.options, self.cache_key = job.name, job.options, job.cache_key
        self.tokens, self.wanted = list(job.tokens), wanted
        self.prompt_length, self.boundaries = len(job.tokens), job.boundaries
        self.computed = 0
        """How many tokens of the prompt this engine has computed."""
        self.reached = self.replayed = 0
        """The slot's greatest length on leaving the batch, and how many tokens were then computed again."""
        self.prefilled = False
        """Whether the whole prompt has had KV at some time."""
        self.constraint: Constraint | None = None
        self.phase: Phase = "queued"
        self.done = False
        self.error: KvActorsError | None = None
        self.drafted = self.accepted = 0
        self.strikes = 0
        """Faults in the job's steps since it last made progress."""

        self.seq_id = -1
        self.slot = SequenceCache()
        """The sequence's KV, while it is running."""
        self.rank = 0
        """The sequence's place in its tenant's queue. Lower goes first."""
        self.efficient = job.options.workload_type == "Efficient"
        self.weight = 2.0 ** max(-4, min(job.options.priority, 4))
        """The sequence's share of its tenant's service, by its priority."""
        self.decoded = 0
        """Decoding steps in the sequence's present time slice."""
        self.served = 0.0
        """The job's virtual time, kept on the `root`: the service received, divided by `weight`."""
        self._parent: Sequence | None = None

    @property
    def root(self) -> "Sequence":
        """The sequence that was added to the engine: itself, unless it is a helper of that one."""
        return self._parent or self

    @property
    def debt(self) -> int:
        """How many more new tokens the sequence must compute to make up for those that it has replayed."""
        return self.replayed and max(0, self.replayed - max(0, self.slot.length - self.reached))

    @property
    def pending(self) -> int:
        """Tokens that have no KV yet."""
        return len(self.tokens) - self.slot.length

    @property
    def cached(self) -> int:
        return max(0, self.prompt_length - self.computed)

    @property
    def remaining(self) -> int:
        """The most tokens that the sequence may yet add."""
        return 0

    def helpers(self, limit: int) -> list[Self]:
        """Up to `limit` more sequences that work on the same job in parallel."""
        return []

    def next_part(self) -> bool:
        """Starts a finished sequence on its job's next part, if one is left. That rewrites `tokens`."""
        return False

    def draft(self, limit: int) -> list[Guess]:
        """Up to `limit` guesses at the next tokens, from text that is already known."""
        return []

    def guess(self, logits: Logits, ahead: int) -> int | None:
        """The token that a draft model's `logits` give with this reply's noise, `ahead` tokens from now."""
        return None

    def take(self, logits: Logits, draft: list[int]) -> int:
        """Use the logits of the positions from `wanted` on. Returns how much of `draft` was right."""
        self.wanted += len(logits)
        self.done = self.wanted == len(self.tokens)
        return 0

    def report(self, finished: bool) -> Update:
        """Returns the progress since the last report."""
        return Update(
            phase=self.phase,
            cached=self.cached,
            drafted=self.drafted,
            accepted=self.accepted,
            finished=finished,
            error=self.error,
        )


class Feeding(Sequence):
    def __init__(self, job: FeedJob, vocab_size: int) -> None:
        super().__init__(job, job.wanted)
        self._first = job.wanted
        self._logits = np.empty((len(job.tokens) - job.wanted, vocab_size), np.float32)

    def take(self, logits: Logits, draft: list[int]) -> int:
        at = self.wanted - self._first
        copy_bytes(self._logits[at : at + len(logits)], np.ascontiguousarray(logits, np.float32))
        return super().take(logits, draft)

    def report(self, finished: bool) -> Update:
        update = super().report(finished)
        update.result = self._logits if self.done else None
        return update


class Scoring(Sequence):
    """Scores one continuation after another, from a queue that it shares with its helpers."""

    def __init__(self, job: ScoreJob, parent: "Scoring | None" = None) -> None:
        super().__init__(job, len(job.tokens))
        self._job, self._parent = job, parent
        self._todo: deque[int] = parent._todo if parent else deque(range(len(job.continuations)))
        self._scores: list[list[TokenLogprob]] = parent._scores if parent else [[] for _ in job.continuations]
        self._cached: list[int] = parent._cached if parent else []
        self.next_part()

    def helpers(self, limit: int) -> list[Self]:
        return [type(self)(self._job, self) for _ in range(min(limit, len(self._todo)))]

    def next_part(self) -> bool:
        if not self._todo:
            return False
        self._part = self._todo.popleft()
        self.tokens[self.prompt_length :] = self._job.continuations[self._part][:-1]
        self.wanted, self.computed, self.done = self.prompt_length - 1, 0, False
        self.reached = min(self.reached, self.wanted)
        return True

    def take(self, logits: Logits, draft: list[int]) -> int:
        at = self.wanted + 1 - self.prompt_length
        for row, target in zip(logits, self._job.continuations[self._part][at:], strict=False):
            self._scores[self._part].append(describe(row, target, self._job.top or 0))
        super().take(logits, draft)
        if self.done:
            self._cached.append(self.cached)
        return 0

    def report(self, finished: bool) -> Update:
        update = super().report(finished)
        if finished:
            update.scores, update.cached = self._scores, min(self._cached, default=0)
        return update


class Generation(Sequence):
    """Samples a reply, detokenises it, and watches for its end."""

    def __init__(
        self,
        job: GenerateJob,
        form: ReplyFormat,
        eos_tokens: frozenset[int],
        constraint: Constraint | None,
    ) -> None:
        options = job.options
        super().__init__(job, len(job.tokens) + len(job.generated) - 1)
        self.tokens += job.generated
        self._limit = self.prompt_length + job.room
        self._eos = frozenset() if options.ignore_eos and not options.constrained else eos_tokens
        self._sampler = Sampler(options, self.tokens, job.reply_start)
        self._noise_start = job.reply_start if job.noise_start is None else job.noise_start
        self._text = ReplyText(job, form, self._eos)
        self._drafter = None if job.hints is None else Drafter(self.tokens, job.hints)
        self.constraint = constraint
        self._finish_reason: FinishReason | None = None

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def draft(self, limit: int) -> list[Guess]:
        return self._drafter.propose(limit) if self._drafter else []

    def guess(self, logits: Logits, ahead: int) -> int | None:
        return self._sampler.peek(logits, len(self.tokens) + ahead - self._noise_start)

    def take(self, logits: Logits, draft: list[int]) -> int:
        """Each token is drawn as it would be without a draft; the draft only says which logits are valid."""
        right = 0
        while self._next(logits[right]) and right < len(draft) and self.tokens[-1] == draft[right]:
            right += 1
        return right

    def report(self, finished: bool) -> Update:
        update = super().report(finished)
        update.deltas, self._text.deltas = self._text.deltas, []
        update.finish_reason, update.stop = self._finish_reason, self._text.stopped
        update.resumed = self.constraint is not None and self.constraint.resumed
        return update

    def _next(self, logits: Logits) -> bool:
        """Draw one token. Returns whether the reply goes on."""
        banned = self.constraint.banned() if self.constraint else None
        token = self._sampler.draw(logits, len(self.tokens) - self._noise_start, banned)
        self.tokens.append(token)
        self.wanted += 1
        if self.constraint:
            self.constraint.accept(token)
        if self._drafter:
            self._drafter.accept(token)
        top = self.options.logprobs
        self._text.push(self.tokens, None if top is None else describe(logits, token, top))
        if reason := self._ending(token):
            self._finish_reason, self.done = reason, True
            self._text.flush()
        return not self.done

    def _ending(self, token: int) -> FinishReason | None:
        if self._text.stopped:
            return "stop"
        if token in self._eos:
            return "eos"
        for stop in self.options.stop_tokens:
            if len(self.tokens) - len(stop) >= self.prompt_length and self.tokens[-len(stop) :] == stop:
                return "stop"
        return None if self.remaining > 0 else "length"


class SequenceFactory:
    """Makes sequences of jobs, in any thread. A grammar that is not yet cached takes a while to compile."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self._vocab_size, self._eos = vocab_size, eos_tokens
        self._chat, self._bare = ReplyFormat(tokenizer), ReplyFormat(tokenizer, chat=False)
        self._grammars = Grammars(self._chat, vocab_size, eos_tokens)

    def check(self, options: Options) -> None:
        """Raises if the options have a grammar that cannot be used."""
        if options.constrained:
            self._grammars.rules(options, self._chat)

    def build(self, job: Job) -> Sequence:
        if isinstance(job, FeedJob):
            return Feeding(job, self._vocab_size)
        if isinstance(job, ScoreJob):
            return Scoring(job)
        assert isinstance(job, GenerateJob)
        form, constraint = self._bare if job.lead_start is None else self._chat, None
        if job.options.constrained or job.options.tool_choice == "none":
            lead = () if job.lead_start is None else job.tokens[job.lead_start : job.reply_start]
            opened = Opened(lead, job.tokens[job.reply_start :], job.room)
            rules = self._grammars.rules(job.options, form)
            constraint = Constraint(rules, form, sorted(self._eos), self._vocab_size, opened)
            for token in job.generated:
                constraint.accept(token)
        return Generation(job, form, self._eos, constraint)
