"""Short trials of a new backend: whether it computes what the model's graph says, and how fast."""

import logging
import time
from collections.abc import Callable

import msgspec
import numpy as np

from kvactors.backends.check.measure import logprob_error
from kvactors.backends.cost_model import StepCostModel
from kvactors.backends.runner import Backend, Fault, gist
from kvactors.kvcache.base import Logits, Row, SequenceCache, copy_now

logger = logging.getLogger("kvactors")
TOLERANCE = 0.05
"""In nats. A cut or a copy may always be off by this much."""
CEILING = 0.3
"""No error may be larger, however noisy the device. Rounding to f16 costs a small model a tenth of it."""
_COMPARED = 4
"""How many of the last positions are compared."""
_FAULTS = {
    "prompt": "a prompt",
    "continuation": "a continued prompt",
    "batch": "a batch",
    "turns": "conversations that take turns",
    "cut": "trimmed KV",
    "copy": "copied KV",
}


class Verdict(msgspec.Struct, frozen=True):
    errors: dict[str, float] = {}
    """For each trial that ran to its end, the error in the top log-probabilities."""
    failed: list[str] = []
    crash: str = ""
    """How the process that ran the trials died, if it did."""

    @property
    def passed(self) -> bool:
        return not self.failed and not self.crash

    @property
    def usable(self) -> bool:
        """Whether the backend is right as long as it replays, rather than trim or copy KV."""
        return not self.crash and set(self.failed) <= {"cut", "copy"}

    def __str__(self) -> str:
        faults = (
            _FAULTS[name] + (f" (off by {self.errors[name]:.2f} nats)" if name in self.errors else "")
            for name in self.failed
        )
        return self.crash or f"it gives wrong results for {', '.join(faults)}"


def warm_up(backend: Backend, vocab_size: int) -> StepCostModel:
    """Returns a first estimate of the backend's speed. Raises if the backend cannot compute."""
    tokens = _tokens(min(27, backend.cache.capabilities.context), vocab_size, 1)
    prompt = max(len(tokens) - 3, 1)
    slot, seconds = backend.cache.open(), []
    for length in range(prompt, len(tokens) + 1):
        started = time.perf_counter()
        _feed(backend, slot, tokens[:length])
        seconds.append(time.perf_counter() - started)
    _forget(backend, slot)
    # The prompt's step also pays for first use, so it only bounds the cost of a token.
    return StepCostModel(min(seconds), min(seconds[0] / prompt, min(seconds) / 6))


def self_check(
    backend: Backend, vocab_size: int, reference: Callable[[list[int], int], Logits] | None, ceiling: float
) -> Verdict:
    """Runs the trials. `reference` gives the right logits of a log's last positions; else a fresh run does.

    A backend that ignores positions can agree with itself, so the prompt, the continuation and the batch or
    the turns are held to the reference. A cut and a copy are held, more tightly, to that continuation.
    """
    trials = _Trials(backend, vocab_size)
    prompt = trials.prompt()
    right = reference(trials.tokens, len(prompt)) if reference else prompt
    continued = trials.continuation()
    errors = {"prompt": logprob_error(prompt, right), "continuation": logprob_error(continued, right)}
    if backend.cache.capabilities.rows > 1:
        errors["batch"] = logprob_error(trials.batch(), right)
    elif backend.cache.capabilities.active > 1:
        errors["turns"] = logprob_error(trials.turns(), right)
    if failed := [name for name, error in errors.items() if error > ceiling]:
        return Verdict(errors, failed)
    tolerance = min(max(TOLERANCE, 3 * max(errors.values())), ceiling)
    for name, trial in ("cut", trials.cut), ("copy", trials.copy):
        try:
            errors[name] = logprob_error(trial(), continued)
        except (RuntimeError, Fault) as error:
            logger.debug("The trial of a %s failed: %s", name, gist(error))
        if errors.get(name, np.inf) > tolerance:
            failed.append(name)
    return Verdict(errors, failed)


class _Trials:
    """Ways to reach the logits of one log's last positions. Each starts with an empty cache."""

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend, self._cache = backend, backend.cache
        # The cut falls inside a page, and leaves something of a cache that is cut in whole chunks.
        length = min(max(72, self._cache.cut_tokens + 32), self._cache.capabilities.context)
        self._head = max(length - 27, length // 2)
        self._stepped = min(_COMPARED, length - self._head)
        self.tokens, self._other = _tokens(length, vocab_size, 2), _tokens(length, vocab_size, 3)
        # Recurrent state fades, so a fault in it shows best in the very next positions.
        self._kept = self.tokens[: length - self._stepped if self._cache.saves_state else self._head]

    def prompt(self) -> Logits:
        logits = _feed(self._backend, slot := self._cache.open(), self.tokens, self._stepped)
        _forget(self._backend, slot)
        return logits

    def continuation(self) -> Logits:
        return self._finish(self._holding(self.tokens[: self._head]))

    def batch(self) -> Logits:
        """Continues the log as the second row of each step, behind a shorter log."""
        slots = self._holding(self._other[: self._stepped]), self._holding(self.tokens[: -self._stepped])
        if not all(self._cache.activate(slot, len(self.tokens), 0) for slot in slots):
            raise Fault("there is no room for a trial")
        logits = []
        for at in range(-self._stepped, 0):
            rows = [Row(slots[0], [self._other[at]], 1), Row(slots[1], [self.tokens[at]], 1)]
            logits.append(_step(self._backend, rows)[1])
        _forget(self._backend, *slots)
        return np.stack(logits)

    def turns(self) -> Logits:
        """Continues the log in steps that alternate with those of another log of the same length."""
        slots, logits = (self._cache.open(), self._cache.open()), []
        for end in range(len(self.tokens) - self._stepped + 1, len(self.tokens) + 1):
            _feed(self._backend, slots[0], self._other[:end])
            logits.append(_feed(self._backend, slots[1], self.tokens[:end]))
        _forget(self._backend, *slots)
        return np.concatenate(logits)

    def cut(self) -> Logits:
        slot = self._holding(self._kept)
        _feed(self._backend, slot, self._kept + self._other[len(self._kept) :])
        return self._finish(slot)

    def copy(self) -> Logits:
        slot = self._holding(self._kept)
        image = copy_now(self._cache.export_kv(slot))
        _forget(self._backend, slot)
        slot = self._cache.open()
        if image is not None:
            # Otherwise a copy that writes nothing would find the right KV still in its pages.
            _forget(self._backend, self._holding(self._other))
            self._cache.import_kv(slot, image)
        return self._finish(slot)

    def _holding(self, tokens: list[int]) -> SequenceCache:
        slot: SequenceCache = self._cache.open()
        _feed(self._backend, slot, tokens)
        return slot

    def _finish(self, slot: SequenceCache) -> Logits:
        """Continues the log: most of it at once, and the end a token at a time."""
        ends = range(len(self.tokens) - self._stepped + 1, len(self.tokens) + 1)
        logits = np.concatenate([_feed(self._backend, slot, self.tokens[:end]) for end in ends])
        _forget(self._backend, slot)
        return logits


def _feed(backend: Backend, slot: SequenceCache, tokens: list[int], wanted: int = 1) -> Logits:
    """Makes `slot` hold `tokens`, and returns the logits of the last `wanted`."""
    backend.cache.align(slot, tokens[:-wanted])
    if not backend.cache.activate(slot, len(tokens), 0):
        raise Fault("there is no room for a trial")
    logits = []
    while slot.length < len(tokens):
        part = tokens[slot.length : slot.length + backend.cache.capabilities.chunk]
        logits.append(_step(backend, [Row(slot, part, min(wanted, len(part)))]))
    backend.cache.deactivate(slot)
    return np.concatenate(logits)[-wanted:]


def _step(backend: Backend, rows: list[Row]) -> Logits:
    """Runs and commits one step on slots that are active."""
    cache = backend.cache
    if not all(cache.reserve(row.slot, len(row.tokens)) for row in rows):
        raise Fault("there is no room for a trial")
    logits = backend.run(rows).copy()
    for slot, tokens, _ in rows:
        cache.commit(slot, tokens)
    if not np.isfinite(logits.max()):
        raise Fault("a trial inference returned NaN or infinity")
    return logits


def _forget(backend: Backend, *slots: SequenceCache) -> None:
    for slot in slots:
        backend.cache.close(slot)
    backend.cache.reset_prefix_cache()


def _tokens(count: int, vocab_size: int, seed: int) -> list[int]:
    return [
        (seed * 7919 + index * index * 31 + index * 101) % min(vocab_size, 5000) for index in range(count)
    ]
