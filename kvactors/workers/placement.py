"""Choosing a device for a piece of work, by when it would be finished there."""

from collections.abc import Sequence
from typing import NamedTuple

from kvactors.kvcache.base import Tokens
from kvactors.workers.worker import Worker

TYPICAL_REPLY = 64
"""Most replies end long before max_tokens."""
STICKINESS = 0.7
"""A conversation moves only for an estimate below this share of the one at home."""
COPY_COST = 0.05
"""Moving or parking a token's KV, as a share of computing it."""


class Need(NamedTuple):
    tokens: Tokens
    to_generate: int
    efficient: bool
    home: Worker | None = None
    held: int = 0
    """How many of `tokens` have KV at home."""
    load: float = 0.0
    """What this work already adds to its home's load."""


def choose(workers: Sequence[Worker], need: Need, pin: Worker | None) -> Worker | None:
    """None if no live device can hold the tokens."""
    able = [worker for worker in workers if worker.alive and len(need.tokens) <= worker.capabilities.context]
    if pin in able:
        return pin
    if need.efficient:
        able = [worker for worker in able if worker.capabilities.kind == "npu"] or able
    if len(able) < 2:
        return next(iter(able), None)
    return min(able, key=lambda worker: _cost(worker, need))


def occupancy(worker: Worker, need: Need) -> float:
    """The seconds by which this work delays other work. In a batch it shares the reading of the weights."""
    steps, cost_model = min(need.to_generate, TYPICAL_REPLY) + 1, worker.cost_model
    return _prefill(worker, need) + steps * (
        cost_model.per_token + cost_model.base / min(worker.capabilities.rows, 4)
    )


def _cost(worker: Worker, need: Need) -> float:
    capabilities, cost_model, engine = worker.capabilities, worker.cost_model, worker.engine
    reply = min(need.to_generate, TYPICAL_REPLY)
    length = len(need.tokens) + reply
    seconds = worker.load + _prefill(worker, need) + (reply + 1) * cost_model.seconds(1)
    if length > capabilities.context:
        seconds += length * cost_model.per_token  # It would have to move on, and replay.
    if engine is None or engine.use().device + length * capabilities.bytes_per_token > capabilities.budget:
        seconds += length * cost_model.per_token * COPY_COST
    if need.home is None:
        return (
            seconds + len(worker.residents) * cost_model.seconds(1) * 8
        )  # Idle neighbours will not stay idle.
    return (seconds - need.load) * STICKINESS if worker is need.home else seconds


def _prefill(worker: Worker, need: Need) -> float:
    engine, total = worker.engine, len(need.tokens)
    missing = float(total - engine.match_prefix(need.tokens) if engine else total)
    if worker is need.home:
        missing = min(missing, total - need.held)
    elif need.home is not None and can_copy(need.home, worker):
        missing = min(missing, total - need.held * (1 - COPY_COST))
    return missing * worker.cost_model.per_token


def can_copy(source: Worker, target: Worker) -> bool:
    return source.capabilities.layout == target.capabilities.layout and source.capabilities.kind != "npu"
