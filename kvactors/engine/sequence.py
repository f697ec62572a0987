"""Work for a device. A job holds all its own progress, so any device can take it up from any point."""

import time
from collections.abc import Callable
from typing import Literal

import numpy as np

from kvactors.kvcache.base import Logits, Tokens
from kvactors.options import Options
from kvactors.replies import Delta, FinishReason
from kvactors.sampling.grammar import Constraint
from kvactors.sampling.ngram import Drafter, Guess
from kvactors.sampling.sampler import Sampler, describe, logprobs
from kvactors.text.detokenizer import DeltaStream


class Sequence:
    """Compute the KV of `tokens`, and take logits from position `wanted` on."""

    def __init__(self, name: str, tokens: Tokens, wanted: int, options: Options) -> None:
        self.name, self.options = name, options
        self.tokens = list(tokens)
        self.wanted = wanted
        self.prompt_length = len(tokens)
        self.computed = 0
        """Prompt tokens that a device computed for it."""
        self.phase: Literal["queued", "prefill", "decode"] = "queued"
        self.done = False
        self.strikes = 0
        """Faults in steps that it took part in, since it last made progress."""

    @property
    def cached(self) -> int:
        return max(0, self.prompt_length - self.computed)

    @property
    def remaining(self) -> int:
        """The most tokens that it may yet add."""
        return 0

    def draft(self, limit: int) -> list[Guess]:
        return []

    def take(self, logits: Logits, draft: list[int]) -> int:
        """Use the logits of the positions from `wanted` on. Returns how much of `draft` was right."""
        self.wanted += len(logits)
        self.done = self.wanted == len(self.tokens)
        return 0


class Feeding(Sequence):
    """Collects raw logits."""

    def __init__(self, name: str, tokens: Tokens, wanted: int, options: Options) -> None:
        super().__init__(name, tokens, wanted, options)
        self.logits: list[Logits] = []

    def take(self, logits: Logits, draft: list[int]) -> int:
        self.logits.append(logits.copy())
        return super().take(logits, draft)


class Scoring(Sequence):
    """Sums the log-probabilities of `continuation` after `context`."""

    def __init__(self, name: str, context: Tokens, continuation: Tokens, options: Options) -> None:
        super().__init__(name, [*context, *continuation[:-1]], len(context) - 1, options)
        self._targets = list(continuation)
        self.total = 0.0

    def take(self, logits: Logits, draft: list[int]) -> int:
        targets, self._targets = self._targets[: len(logits)], self._targets[len(logits) :]
        self.total += float(logprobs(logits)[np.arange(len(targets)), targets].sum())
        return super().take(logits, draft)


class Generation(Sequence):
    """Draws a reply and hands it to `deliver` in deltas."""

    def __init__(
        self,
        name: str,
        tokens: Tokens,
        options: Options,
        *,
        limit: int,
        eos_tokens: frozenset[int],
        sampler: Sampler,
        stream: DeltaStream,
        constraint: Constraint | None,
        drafter: Drafter | None,
        deliver: Callable[[Delta], None],
    ) -> None:
        """`limit` is the most tokens that the log may have."""
        super().__init__(name, tokens, len(tokens) - 1, options)
        self._limit = min(limit, len(tokens) + options.max_tokens)
        self._eos = frozenset() if options.ignore_eos and constraint is None else eos_tokens
        self._sampler, self._stream, self._constraint, self._drafter = sampler, stream, constraint, drafter
        self._deliver = deliver
        self.finish_reason: FinishReason | None = None
        self.first_token_at: float | None = None
        self.drafted = self.accepted = 0

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def draft(self, limit: int) -> list[Guess]:
        return self._drafter.propose(min(limit, self.remaining - 1)) if self._drafter else []

    def take(self, logits: Logits, draft: list[int]) -> int:
        """Each token is drawn as it would be without a draft; the draft only says which logits are valid."""
        self.first_token_at = self.first_token_at or time.monotonic()
        right = 0
        while self._next(logits[right]) and right < len(draft) and self.tokens[-1] == draft[right]:
            right += 1
        self.drafted += len(draft)
        self.accepted += right
        return right

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.done = reason, True
        if delta := self._stream.flush():
            self._deliver(delta)

    def _next(self, logits: Logits) -> bool:
        """Draw one token. Returns whether the reply goes on."""
        token = self._sampler.draw(
            logits, len(self.tokens), self._constraint.banned() if self._constraint else None
        )
        self.tokens.append(token)
        self.wanted += 1
        if self._constraint:
            self._constraint.accept(token)
        if self._drafter:
            self._drafter.accept(token)
        alternatives = self.options.logprobs
        if delta := self._stream.push(
            token, None if alternatives is None else describe(logits, token, alternatives)
        ):
            self._deliver(delta)
        if self._stream.stopped:
            self.finish("stop")
        elif token in self._eos:
            self.finish("eos")
        elif any(map(self._ends_with, self.options.stop_tokens)):
            self.finish("stop")
        elif not self.remaining:
            self.finish("length")
        return not self.done

    def _ends_with(self, stop: list[int]) -> bool:
        return len(self.tokens) - len(stop) >= self.prompt_length and self.tokens[-len(stop) :] == stop
