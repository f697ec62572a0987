"""Estimates of when a piece of work would be finished on a worker."""

from typing import NamedTuple

from kvactors.kvcache.base import NO_KEY, CacheKey, Tokens
from kvactors.workers.base import Worker

TYPICAL_REPLY = 64
"""A reply counts as at most this many tokens, as most end long before max_tokens."""
STICKINESS = 0.7
"""A conversation moves only for an estimate below this share of the one at home."""
NEIGHBOUR_TOKENS = 32
"""To a new conversation, each one that lives on a worker counts as this many tokens of work to come."""


class Need(NamedTuple):
    """A piece of work, as far as placement cares."""

    tokens: Tokens
    to_generate: int
    efficient: bool
    context: int
    """The least context that a device must have."""
    home: Worker | None = None
    """The worker on which the conversation lives, unless it is new."""
    held: int = 0
    """How many of `tokens` have KV at home."""
    load: float = 0.0
    """The part of the home worker's load that this work would not have to wait for."""
    key: CacheKey = NO_KEY


def finish_time(worker: Worker, need: Need) -> float:
    """Returns the seconds until `worker` would be done, weighted to keep a conversation at home."""
    capabilities, costs = worker.capabilities, worker.cost_model
    reply = min(need.to_generate, TYPICAL_REPLY)
    length = len(need.tokens) + reply
    seconds = worker.load + _prefill(worker, need) + (reply + 1) * costs.seconds(1)
    if length > capabilities.context:
        seconds += length * costs.per_token  # It would have to move on, and replay.
    if worker.kv_use().device + length * capabilities.bytes_per_token > capabilities.budget:
        seconds += length * costs.per_token * Worker.copy_cost  # Other KV would have to be parked.
    if need.home is None:
        return seconds + len(worker.residents) * NEIGHBOUR_TOKENS * costs.per_token
    return (seconds - need.load) * STICKINESS if worker is need.home else seconds


def occupancy(worker: Worker, need: Need) -> float:
    """The seconds by which this work delays other work. In a batch it shares the reading of the weights."""
    steps, costs = min(need.to_generate, TYPICAL_REPLY) + 1, worker.cost_model
    return _prefill(worker, need) + steps * (costs.per_token + costs.base / min(worker.capabilities.rows, 4))


def can_copy(source: Worker, target: Worker) -> bool:
    return source.capabilities.layout == target.capabilities.layout and source.capabilities.kind != "npu"


def _prefill(worker: Worker, need: Need) -> float:
    total = len(need.tokens)
    missing = float(total - worker.match_prefix(need.tokens, need.key))
    if worker is need.home:
        missing = min(missing, total - need.held)
    elif need.home is not None and can_copy(need.home, worker):
        missing = min(missing, total - need.held * (1 - worker.copy_cost))
    return missing * worker.cost_model.per_token
