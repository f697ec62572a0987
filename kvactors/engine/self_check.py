"""Short trials of a new engine: how fast it is, and whether its shortcuts give a fresh run's logits."""

import logging
import time
from typing import Any

import numpy as np

from kvactors.engine.cost_model import StepCostModel
from kvactors.kvcache.base import Engine, Fault, Logits, Row, SequenceCache
from kvactors.sampling.sampler import logprobs

logger = logging.getLogger("kvactors")
TOLERANCE = 0.05


def probe(engine: Engine[Any]) -> None:
    """Raises if the engine cannot compute."""
    _feed(engine, slot := engine.open(), [0, 1])
    engine.close(slot)
    engine.reset_prefix_cache()


def warm_up(engine: Engine[Any], vocab_size: int) -> StepCostModel:
    """A first estimate of its speed. Raises if it cannot compute."""
    tokens = _tokens(min(27, engine.capabilities.context), vocab_size, 1)
    prompt = max(len(tokens) - 3, 1)
    slot, seconds = engine.open(), []
    for length in range(prompt, len(tokens) + 1):
        started = time.perf_counter()
        _feed(engine, slot, tokens[:length])
        seconds.append(time.perf_counter() - started)
    engine.close(slot)
    engine.reset_prefix_cache()
    # The prompt's step also pays for first use, so it only bounds the cost of a token.
    return StepCostModel(min(seconds), min(seconds[0] / prompt, min(seconds) / 6))


def self_check(engine: Engine[Any], vocab_size: int, name: str) -> None:
    """Make the engine replay wherever cutting or copying KV does not match a fresh run."""
    tokens = _tokens(min(40, engine.capabilities.context), vocab_size, 2)
    half = len(tokens) // 2

    def trial(*logs: list[int], copy: bool = False) -> Logits:
        engine.reset_prefix_cache()  # Or the prefix cache would answer.
        slot = engine.open()
        try:
            for log in logs:
                _feed(engine, slot, log)
            if copy and (image := engine.export(slot)) is not None:
                engine.close(slot)
                engine.reset_prefix_cache()
                engine.import_kv(slot := engine.open(), logs[-1], image)
            return logprobs(_feed(engine, slot, tokens))
        finally:
            engine.close(slot)

    def differs(*logs: list[int], copy: bool = False) -> bool:
        try:
            return not np.abs(trial(*logs, copy=copy) - fresh)[top].max() <= tolerance
        except (RuntimeError, Fault) as error:
            logger.debug("The self-check of %s failed: %s", name, error)
            return True

    fresh = trial()
    top = np.argsort(fresh)[-5:]
    # Splitting a prompt already changes the rounding, and more so on a device that computes in f16.
    tolerance = max(TOLERANCE, 3 * float(np.abs(trial(tokens[:half]) - fresh)[top].max()))
    trims = differs(tokens[:half] + _tokens(len(tokens) - half, vocab_size, 3))
    copies = differs(tokens[:half], copy=True)
    if trims or copies:
        logger.warning(
            "%s gives wrong results after %s KV, so it will replay.", name, "cutting" if trims else "copying"
        )
        engine.distrust(trims=trims, copies=copies)


def _feed(engine: Engine[Any], slot: SequenceCache, tokens: list[int]) -> Logits:
    engine.align(slot, tokens[:-1])
    if not engine.activate(slot, len(tokens), 0):
        raise Fault("there is no room for a trial")
    while slot.length < len(tokens):
        part = tokens[slot.length : slot.length + engine.capabilities.chunk]
        if not engine.reserve(slot, len(part)):
            raise Fault("there is no room for a trial")
        logits: Logits = engine.run([Row(slot, part, 1)])[0].copy()
        engine.commit(slot, part)
    engine.deactivate(slot)
    if not np.isfinite(logits.max()):
        raise Fault("a trial inference returned NaN or infinity")
    return logits


def _tokens(count: int, vocab_size: int, seed: int) -> list[int]:
    return [
        (seed * 7919 + index * index * 31 + index * 101) % min(vocab_size, 5000) for index in range(count)
    ]
