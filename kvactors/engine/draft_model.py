"""Drafts from a small model. It draws with each reply's own noise, so it often draws the very same token."""

import math
import time
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import accumulate

from kvactors._base.sequences import common_prefix
from kvactors.backends.cost_model import MIN_GAIN, StepCostModel
from kvactors.backends.runner import Backend
from kvactors.engine.sequence import Sequence
from kvactors.kvcache.base import Logits, PageTable, Row, SequenceCache
from kvactors.sampling.ngram import MIN_CHANCE, Guess
from kvactors.sampling.sampler import describe

MAX_DEPTH = 8
"""The most tokens that are drafted for one sequence in one step."""
HORIZON = 512
"""Reading a long log must pay for itself within this many tokens of reply."""
# How often a guess is right, by the tenth in which the draft model's own probability for it lies. The last
# entry is the rate over all guesses. Both are only where the learning starts.
_PRIOR = (0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.78, 0.85, 0.95, 0.7)
_LEARNING_RATE = 0.02


@dataclass
class _Draft:
    """One sequence's drafting in one step."""

    sequence: Sequence
    slot: SequenceCache
    table: PageTable
    fed: list[int]
    """The tokens after the slot's length that have been or are being computed. None is committed yet."""
    depth: int
    """How many guesses there is room for. 0 while the draft model is still reading the log."""
    start: int
    """The log's length before the step."""
    guesses: list[Guess] = field(default_factory=list)
    confidences: list[int] = field(default_factory=list)
    """For each guess, its index in the table of rates."""

    @property
    def chance(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1.0


class DraftModel:
    """A step calls `propose`, and `settle` once the large model has drawn.

    A sequence has a slot here only while it runs. In between, its KV lies in this model's own prefix cache,
    and so follows rewinds and forks with no operation of its own. Rejected guesses are never committed.
    """

    def __init__(self, backend: Backend, cost_model: StepCostModel, vocab_size: int) -> None:
        """Both models have the tokens below `vocab_size`."""
        self.cache, self._runner = backend
        self._costs, self._vocab_size = cost_model, vocab_size
        self._slots: dict[Sequence, SequenceCache] = {}
        self._drafts: list[_Draft] = []
        self._rates = list(_PRIOR)

    def propose(
        self, limits: dict[Sequence, int], costs: StepCostModel, rows: int, tokens: int
    ) -> dict[Sequence, list[Guess]]:
        """Drafts for the sequences in `limits`, a token for each in every round, while that pays.

        `costs` are the large model's, whose step feeds `tokens` and yields `rows` without these drafts.
        """
        expected, spent = float(rows), 0.0

        def pays(chances: list[float]) -> bool:
            step, count = costs.seconds(tokens), len(chances)
            # The measured cost of any one size is noisy, so the least slope over the next few counts.
            verifying = min((costs.seconds(tokens + n * count) - step) / n for n in (1, 2, 4))
            cost = self._costs.seconds(count) + max(0.0, verifying)
            return self._rates[-1] * sum(chances) * (step + spent) > MIN_GAIN * expected * cost

        if not limits or not pays([1.0] * len(limits)):
            self._rates[-1] += _LEARNING_RATE / 32 * (_PRIOR[-1] - self._rates[-1])  # To be tried again.
            return {}
        going = self._drafts = self._begin(limits, costs)
        while going:
            spent += self._draw(going)
            drew = [draft for draft in going if draft.depth]
            expected, tokens = expected + sum(draft.chance for draft in drew), tokens + len(drew)
            going = [each for each in drew if len(each.guesses) < each.depth and each.chance > MIN_CHANCE]
            if not going or not pays([draft.chance for draft in going]):
                break
            for draft in going:
                draft.fed.append(draft.guesses[-1].token)
        return {draft.sequence: draft.guesses for draft in self._drafts if draft.guesses}

    def settle(self) -> None:
        """Keeps the KV of the guesses that came true, and learns from how many did."""
        drafts, self._drafts = self._drafts, []
        for draft in drafts:
            drawn = draft.sequence.tokens[draft.start :]
            right = common_prefix([guess.token for guess in draft.guesses], drawn)
            self.cache.commit(draft.slot, draft.fed[: draft.start - draft.slot.length + right])
            for index, confidence in enumerate(draft.confidences[: min(right + 1, len(drawn))]):
                for rate in (confidence, -1):
                    self._rates[rate] += _LEARNING_RATE * ((index < right) - self._rates[rate])

    def keep_only(self, running: Container[Sequence]) -> None:
        for sequence in [sequence for sequence in self._slots if sequence not in running]:
            self.cache.close(self._slots.pop(sequence))

    def _begin(self, limits: dict[Sequence, int], costs: StepCostModel) -> list[_Draft]:
        """Reserves room for each draft. Sequences whose logs have not been read yet share one chunk."""
        cache, chunk, drafts = self.cache, self.cache.capabilities.chunk, []
        # All slots are aligned before any reserves, as a reserved slot's state is about to be overwritten.
        slots = {sequence: slot for sequence in limits if (slot := self._slot(sequence))}
        for sequence, slot in slots.items():
            length = len(sequence.tokens)
            count = unread = length - slot.length
            if unread > 2:
                if unread * self._costs.per_token > min(sequence.remaining, HORIZON) * costs.seconds(1) / 3:
                    continue
                count = min(unread, chunk)
                chunk -= count
            depth = min(limits[sequence], MAX_DEPTH) if count == unread else 0
            if depth > 1 and not cache.reserve(slot, count, depth - 1):
                depth = 1
            if depth > 1 or (count and cache.reserve(slot, count)):
                fed = self._known(sequence.tokens[slot.length : slot.length + count])
                drafts.append(_Draft(sequence, slot, cache.locate(Row(slot, fed, 0)), fed, depth, length))
        return drafts

    def _slot(self, sequence: Sequence) -> SequenceCache | None:
        """Returns the active slot of `sequence`, or None if there is no room for it."""
        cache, length = self.cache, len(sequence.tokens)
        if length > cache.capabilities.context - MAX_DEPTH:
            return None
        new = sequence not in self._slots
        slot = cache.open(sequence.cache_key) if new else self._slots[sequence]
        if new or not 0 < length - slot.length <= 2:
            slot.boundaries = sequence.boundaries
            cache.align(slot, self._known(sequence.tokens[:-1]))
        if new and not cache.activate(slot, length, 0):
            cache.close(slot)
            return None
        self._slots[sequence] = slot
        return slot

    def _draw(self, drafts: list[_Draft]) -> float:
        """Runs one round, and returns the seconds that it took."""
        started = time.perf_counter()
        rows, tables = zip(*map(_next_row, drafts), strict=True)
        logits = self._runner.forward(rows, tables)
        for draft, row in zip([draft for draft in drafts if draft.depth], logits, strict=True):
            self._guess(draft, row[: self._vocab_size])
        self._costs.observe(sum(len(row.tokens) for row in rows), seconds := time.perf_counter() - started)
        return seconds

    def _guess(self, draft: _Draft, logits: Logits) -> None:
        token = draft.sequence.guess(logits, len(draft.guesses))
        logprob = math.nan if token is None else describe(logits, token, 0).logprob
        if token is None or math.isnan(logprob):
            draft.depth = 0
            return
        confidence = min(9, int(10 * math.exp(logprob)))
        draft.guesses.append(Guess(token, draft.chance * self._rates[confidence]))
        draft.confidences.append(confidence)

    def _known(self, tokens: list[int]) -> list[int]:
        """Replaces the tokens that only the large model has, such as the padding of its embedding."""
        size = self._vocab_size
        return tokens if max(tokens, default=0) < size else [token * (token < size) for token in tokens]


def _next_row(draft: _Draft) -> tuple[Row, PageTable]:
    """The row for what has not been computed of `draft.fed`, with its part of the reserved memory."""
    done = len(draft.fed) - 1 if draft.guesses else 0
    cursor, table, whole = SequenceCache(), PageTable(draft.table), draft.table
    cursor.length = draft.slot.length + done
    ends = accumulate(segment.length for segment in whole.segments)
    table.segments = [
        each for each, end in zip(whole.segments, ends, strict=True) if done < end <= len(draft.fed)
    ]
    table.window_pages = whole.window_pages
    return Row(cursor, draft.fed[done:], int(draft.depth > 0)), table
