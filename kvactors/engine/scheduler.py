"""Batch planning: what each running sequence feeds in the next step."""

from collections.abc import Callable
from typing import NamedTuple

from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.queues import Queues
from kvactors.engine.sequence import Sequence
from kvactors.kvcache.base import Row, common_prefix
from kvactors.kvcache.checkpoints import next_checkpoint
from kvactors.sampling.ngram import MAX_DRAFT, Guess

EFFICIENT_SHARE = 8
"""While there is Default work, Efficient work takes part in one step of this many."""
Shares = dict[Sequence, int]


class Planned(NamedTuple):
    sequence: Sequence
    row: Row
    draft: list[int]
    """The row's last tokens, which are only guesses."""

    @property
    def checkpoint_due(self) -> bool:
        """Before the row is fed. Where a job starts to add a run of tokens is a boundary of its own."""
        sequence, length = self.sequence, self.row.slot.length
        starts_a_run = not sequence.steps and sequence.pending > 1
        return starts_a_run or next_checkpoint(length, sequence.boundaries) == length


def plan_step(
    queues: Queues, cost_model: StepCostModel, propose: Callable[[Sequence, int], list[Guess]]
) -> list[Planned]:
    """Rows for the running sequences, with room reserved. `propose` gives a sequence's draft."""
    shares = _share_out(queues)
    plan: list[Planned] = []
    for (sequence, count), draft in zip(
        shares.items(), _drafts(queues, shares, cost_model, propose), strict=True
    ):
        start, ends = sequence.slot.length, count == sequence.pending
        if sequence in queues.running and _reserve(queues, sequence, count + len(draft), plan):
            # A cache that cannot trim gets the last position's logits, wanted or not, to keep them.
            logits = max(int(ends and not queues.cache.can_trim), start + count - sequence.wanted)
            row = Row(sequence.slot, sequence.tokens[start : start + count] + draft, logits + len(draft))
            plan.append(Planned(sequence, row, draft))
    return plan


def _eligible(queues: Queues) -> list[Sequence]:
    running = queues.least_served_first()
    # A sequence that was present at a fault runs alone until it is cleared or shown to be the cause.
    if suspects := [sequence for sequence in running if sequence.root.strikes]:
        return [max(suspects, key=lambda sequence: (sequence.root.strikes, -sequence.rank))]
    if queues.now % EFFICIENT_SHARE:
        return [sequence for sequence in running if not sequence.efficient] or running
    return running


def _share_out(queues: Queues) -> Shares:
    """Chunked prefill: each decoding sequence feeds its one token, and the prompts share one chunk."""
    capabilities = queues.cache.capabilities
    shares: Shares = {}
    chunk = capabilities.chunk
    for sequence in _eligible(queues):
        if len(shares) == capabilities.rows:
            break
        if sequence.pending > 1 and not (chunk and _catch_up(queues, sequence, shares)):
            continue
        if sequence.pending > 1:
            shares[sequence] = min(sequence.pending, chunk)
            if queues.cache.can_checkpoint:  # State can be copied only between steps.
                length = sequence.slot.length
                due = next_checkpoint(length + 1, sequence.boundaries)
                shares[sequence] = min(shares[sequence], due - length)
            chunk -= shares[sequence]
        elif sequence.pending:
            shares[sequence] = 1
        else:  # It wants no logits, and all its KV was cached.
            sequence.done = True
            queues.changed[sequence] = None
    return shares


def _catch_up(queues: Queues, sequence: Sequence, shares: Shares) -> bool:
    """Take what others have computed of this prompt. False if one of them computes more of it now."""
    if not (queues.cache.capabilities.shares and queues.cache.can_trim):
        return True
    queues.cache.align(sequence.slot, sequence.tokens[: sequence.wanted])
    upto = sequence.slot.length + 1
    return upto > sequence.wanted or not any(
        other.slot.length < upto <= other.slot.length + count
        and other.cache_key == sequence.cache_key
        and common_prefix(other.tokens, sequence.tokens[:upto]) == upto
        for other, count in shares.items()
    )


def _drafts(
    queues: Queues, shares: Shares, cost_model: StepCostModel, propose: Callable[[Sequence, int], list[Guess]]
) -> list[list[int]]:
    """For each sequence, its part of the likeliest guesses, as many in all as pay for themselves."""
    cache = queues.cache
    drafts: list[list[int]] = [[] for _ in shares]
    if not (cache.can_trim and cache.can_copy):  # Rejected drafts are trimmed, and compacted by copying.
        return drafts
    ranked = [
        (guess, owner)
        for owner, (sequence, count) in enumerate(shares.items())
        if count == sequence.pending
        for guess in propose(sequence, min(MAX_DRAFT, cache.capabilities.context - len(sequence.tokens)))
    ]
    if ranked:
        ranked.sort(key=lambda pair: -pair[0].chance)
        chances = [guess.chance for guess, _ in ranked]
        for guess, owner in ranked[: cost_model.worth_drafting(chances, len(shares), sum(shares.values()))]:
            drafts[owner].append(guess.token)
    return drafts


def _reserve(queues: Queues, sequence: Sequence, count: int, plan: list[Planned]) -> bool:
    """Preempts the sequences that rank last until there is room, even if that comes to this one."""
    length = sequence.slot.length
    while not queues.cache.reserve(sequence.slot, count):
        planned = {planned.sequence for planned in plan}
        others = (other for other in reversed(queues.running) if other not in planned)
        victim = sequence if sequence.slot.length < length else max(others, key=lambda other: other.rank)
        queues.preempt(victim)
        if victim is sequence:
            return False
    return True
