"""Short trials of a new backend: how fast it is, and whether its shortcuts give a fresh run's logits."""

import logging
import time

import numpy as np

from kvactors.backends.runner import Backend, Fault
from kvactors.engine.cost_model import StepCostModel
from kvactors.kvcache.base import Logits, Row, SequenceCache, copy_now
from kvactors.sampling.sampler import logprobs

logger = logging.getLogger("kvactors")
TOLERANCE = 0.05


def probe(backend: Backend) -> None:
    """Raises if the backend cannot compute."""
    _feed(backend, slot := backend.cache.open(), [0, 1])
    backend.cache.close(slot)
    backend.cache.reset_prefix_cache()


def warm_up(backend: Backend, vocab_size: int) -> StepCostModel:
    """A first estimate of its speed. Raises if it cannot compute."""
    tokens = _tokens(min(27, backend.cache.capabilities.context), vocab_size, 1)
    prompt = max(len(tokens) - 3, 1)
    slot, seconds = backend.cache.open(), []
    for length in range(prompt, len(tokens) + 1):
        started = time.perf_counter()
        _feed(backend, slot, tokens[:length])
        seconds.append(time.perf_counter() - started)
    backend.cache.close(slot)
    backend.cache.reset_prefix_cache()
    # The prompt's step also pays for first use, so it only bounds the cost of a token.
    return StepCostModel(min(seconds), min(seconds[0] / prompt, min(seconds) / 6))


def self_check(backend: Backend, vocab_size: int, name: str) -> None:
    """Make the cache replay wherever trimming or copying KV does not match a fresh run."""
    tokens = _tokens(min(40, backend.cache.capabilities.context), vocab_size, 2)
    half = len(tokens) // 2

    def trial(*logs: list[int], copy: bool = False) -> Logits:
        backend.cache.reset_prefix_cache()  # Or the prefix cache would answer.
        slot = backend.cache.open()
        try:
            for log in logs:
                _feed(backend, slot, log)
            if copy and (image := copy_now(backend.cache.export_kv(slot))) is not None:
                backend.cache.close(slot)
                backend.cache.reset_prefix_cache()
                backend.cache.import_kv(slot := backend.cache.open(), image)
            return logprobs(_feed(backend, slot, tokens))
        finally:
            backend.cache.close(slot)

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
            "%s gives wrong results after %s KV, so it will replay.", name, "trimming" if trims else "copying"
        )
        backend.cache.distrust(trims=trims, copies=copies)


def _feed(backend: Backend, slot: SequenceCache, tokens: list[int]) -> Logits:
    backend.cache.align(slot, tokens[:-1])
    if not backend.cache.activate(slot, len(tokens), 0):
        raise Fault("there is no room for a trial")
    while slot.length < len(tokens):
        part = tokens[slot.length : slot.length + backend.cache.capabilities.chunk]
        if not backend.cache.reserve(slot, len(part)):
            raise Fault("there is no room for a trial")
        logits: Logits = backend.run([Row(slot, part, 1)])[0].copy()
        backend.cache.commit(slot, part)
    backend.cache.deactivate(slot)
    if not np.isfinite(logits.max()):
        raise Fault("a trial inference returned NaN or infinity")
    return logits


def _tokens(count: int, vocab_size: int, seed: int) -> list[int]:
    return [
        (seed * 7919 + index * index * 31 + index * 101) % min(vocab_size, 5000) for index in range(count)
    ]
