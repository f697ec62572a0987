"""Checks on a user's own hardware that rewinding, forking, parking and batching change no answer."""

import random
from collections.abc import Callable
from typing import Any

import msgspec

from kvactors.blocking import BlockingRuntime, start
from kvactors.engine.self_check import TOLERANCE
from kvactors.errors import KvActorsError
from kvactors.replies import Reply
from kvactors.sampling.sampler import logprobs
from kvactors.settings import Device

_PROBE: dict[str, Any] = {"max_tokens": 1, "temperature": 0, "logprobs": 5}
_TEXT = "The tide came in twice a day, and twice a day the keeper wrote its height in a green book. "
Observed = list[tuple[list[int], Reply]]
"""Logs, each with the one-token reply that followed it."""


class Verdict(msgspec.Struct, frozen=True):
    device: str
    engine: str
    errors: dict[str, float] = {}
    """For each check, the largest difference from a fresh run in a top log-probability."""
    failure: str = ""
    kernels: str = ""
    kernels_note: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure and all(error <= TOLERANCE for error in self.errors.values())


def examine(model: Any, device: Device, **settings: Any) -> Verdict:
    """The fresh runs get a runtime of their own, where no prefix cache can answer for them."""
    try:
        with start(model, devices=[device], **settings) as rt:
            firsts = random.Random(0).sample(range(rt.vocab_size), 16)
            text = rt.encode(_TEXT * 4)[:70]
            observed = {name: check(rt, lambda: [firsts.pop(), *text]) for name, check in CHECKS.items()}
            ran = rt.stats().devices[0]
        with start(model, devices=[device], **settings) as rt:
            errors = {name: max(_error(rt, *pair) for pair in pairs) for name, pairs in observed.items()}
    except KvActorsError as error:
        return Verdict(device.name, device.engine or "auto", failure=str(error))
    return Verdict(device.name, ran.engine, errors, kernels=ran.kernels, kernels_note=ran.kernels_note)


def _error(rt: BlockingRuntime, log: list[int], reply: Reply) -> float:
    with rt.spawn() as fresh:
        logits = fresh.feed(log)
    expected = logprobs(logits)
    return max(
        abs(float(expected[token]) - value) for each in reply.logprobs or () for token, value in each.top
    )


def _rewind(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    for _ in range(3):
        chat.generate(max_tokens=6, ignore_eos=True)
        chat.rewind(to=len(chat.tokens) - 11)
    return [(chat.tokens, chat.generate(**_PROBE))]


def _fork(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    twin = chat.fork(to=45)
    chat.generate(max_tokens=4, ignore_eos=True)
    twin.feed(log()[:9])
    return [(twin.tokens, twin.generate(**_PROBE))]


def _park(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    chat.park()
    rt.spawn().feed(log())  # It takes over the memory that was freed.
    return [(chat.tokens, chat.generate(**_PROBE))]


def _batch(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chats = [rt.spawn() for _ in range(4)]
    for pending in [
        c.submit(tokens=log()[: 20 + 9 * i], max_tokens=6, ignore_eos=True) for i, c in enumerate(chats)
    ]:
        pending.result()
    return [(tokens, pending.result()) for tokens, pending in [(c.tokens, c.submit(**_PROBE)) for c in chats]]


CHECKS = {"rewind": _rewind, "fork": _fork, "park": _park, "batch": _batch}
