"""Batch planning: what each running sequence feeds in the next step."""

from collections.abc import Callable
from typing import NamedTuple

from kvactors._base.sequences import common_prefix
from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.queues import Queues
from kvactors.engine.sequence import Sequence
from kvactors.kvcache.base import Row
from kvactors.sampling.ngram import MAX_DRAFT, Guess

EFFICIENT_SHARE = 8
"""While there is Default work, Efficient work takes part in one step of this many."""
Shares = dict[Sequence, int]
Drafts = dict[Sequence, list[int]]
Proposer = Callable[[Shares, int, int], dict[Sequence, list[Guess]]]
"""Returns guesses, given how many each sequence may have, and the rows and tokens of the step so far."""


class Planned(NamedTuple):
    sequence: Sequence
    row: Row
    draft: list[int]
    """The row's last tokens, which are only guesses."""


def plan_step(queues: Queues, cost_model: StepCostModel, propose: Proposer) -> list[Planned]:
    """Returns rows for the running sequences, with room reserved."""
    shares, cache = _share_out(queues), queues.cache
    drafts = _drafts(queues, shares, cost_model, propose)
    plan: list[Planned] = []
    for sequence, count in shares.items():
        draft = drafts.get(sequence, [])
        start, ends = sequence.slot.length, count == sequence.pending
        if sequence not in queues.running:
            continue
        if draft and not cache.reserve(sequence.slot, count, len(draft)):
            draft = []  # Nobody is preempted for a guess.
        if draft or _reserve(queues, sequence, start, count, plan):
            logits = max(int(ends and cache.capabilities.keeps_logits), start + count - sequence.wanted)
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
    if any(sequence.phase == "decode" and sequence.remaining for sequence in queues.running):
        chunk = capabilities.chunk_beside_replies or chunk
    for sequence in _eligible(queues):
        if len(shares) == capabilities.rows:
            break
        if sequence.pending == 1:
            shares[sequence] = 1
        elif sequence.pending and not (chunk and _catch_up(queues, sequence, shares)):
            continue
        elif sequence.pending > 1:
            shares[sequence] = min(sequence.pending, chunk, queues.cache.longest_row(sequence.slot))
            chunk -= shares[sequence]
        elif sequence.pending:
            shares[sequence] = 1
        else:  # The job wants no logits, and all its KV was cached.
            sequence.done = True
            queues.changed[sequence] = None
    return shares


def _catch_up(queues: Queues, sequence: Sequence, shares: Shares) -> bool:
    """Takes what others have computed of the prompt. False if one of them is about to compute more."""
    if not queues.cache.capabilities.shares:
        return True
    queues.cache.align(sequence.slot, sequence.tokens[: sequence.wanted])
    upto = sequence.slot.length + 1
    return upto > sequence.wanted or not any(
        other.slot.length < upto <= other.slot.length + count
        and other.cache_key == sequence.cache_key
        and common_prefix(other.tokens, sequence.tokens[:upto]) == upto
        for other, count in shares.items()
    )


def _drafts(queues: Queues, shares: Shares, cost_model: StepCostModel, propose: Proposer) -> Drafts:
    """Picks the likeliest guesses of all sequences, as many as pay for themselves."""
    capabilities, rows, tokens = queues.cache.capabilities, len(shares), sum(shares.values())
    limits = {
        sequence: limit
        for sequence, count in shares.items()
        if capabilities.drafts
        and count == sequence.pending
        and (limit := min(MAX_DRAFT, sequence.remaining - 1, capabilities.context - len(sequence.tokens))) > 0
    }
    ranked = [(guess, owner) for owner, guesses in propose(limits, rows, tokens).items() for guess in guesses]
    drafts: Drafts = {}
    if ranked:
        ranked.sort(key=lambda pair: -pair[0].chance)
        worth = cost_model.worth_drafting([guess.chance for guess, _ in ranked], rows, tokens)
        for guess, owner in ranked[:worth]:
            drafts.setdefault(owner, []).append(guess.token)
    return drafts


def _reserve(queues: Queues, sequence: Sequence, start: int, count: int, plan: list[Planned]) -> bool:
    """Preempts sequences until `count` tokens fit after `start`. False if `sequence` itself was preempted."""
    slot = sequence.slot
    while slot.length < start or not queues.cache.reserve(slot, count):
        planned = {planned.sequence for planned in plan}
        others = (other for other in reversed(queues.running) if other not in planned)
        victim = sequence if slot.length < start else max(others, key=queues.expendability)
        queues.preempt(victim)
        if victim is sequence:
            return False
    return True
