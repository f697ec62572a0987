"""Checks on a user's own hardware that rewinding, forking, parking and batching change no answer."""

import platform
import random
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import msgspec
import openvino as ov

from kvactors.api.blocking import BlockingRuntime, start
from kvactors.backends import host
from kvactors.backends.check import self_check
from kvactors.backends.check.self_check import TOLERANCE
from kvactors.backends.check.verdicts import forget_verdicts, known_verdicts
from kvactors.backends.devices import DevicePlan, describe_device
from kvactors.backends.npu_config import weight_format
from kvactors.errors import KvActorsError
from kvactors.models import Model
from kvactors.replies import Reply
from kvactors.sampling.sampler import logprobs
from kvactors.settings import Device, Settings
from kvactors.workers.local import model_for

F16_TOLERANCE = 3 * TOLERANCE
"""For a GPU or NPU, where splitting a prompt elsewhere already changes the rounding."""
WATCHDOG = 600.0
"""A driver may compile kernels during the first inferences."""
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
    limit: float = TOLERANCE
    """The most that any of `errors` may be."""
    replayed: list[str] = []
    """The checks in which no KV was reused. An NPU, and a model that cannot mask, replay by design."""
    self_checks: dict[str, self_check.Verdict] = {}
    """What the start-up check, made afresh, found for each backend that was tried."""
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        sound = not self.failure and all(verdict.passed for verdict in self.self_checks.values())
        return sound and all(error <= self.limit for error in self.errors.values())


def examine(model: Any, device: Device, **settings: Any) -> Verdict:
    """The fresh runs get a runtime of their own, where no prefix cache can answer for them."""
    started, name = time.monotonic(), device.name.upper()
    model = model_for(model, Settings.parse(settings))
    forget_verdicts(model, name, device.engine)
    settings = {"watchdog": WATCHDOG} | settings
    try:
        with start(model, devices=[device], **settings) as rt:
            firsts = random.Random(0).sample(range(rt.vocab_size), 16)
            text = rt.encode(_TEXT * 4)[:70]
            observed = {name: check(rt, lambda: [firsts.pop(), *text]) for name, check in CHECKS.items()}
            ran = rt.stats().devices[0]
        with start(model, devices=[device], **settings) as rt:
            errors = {name: max(_error(rt, *pair) for pair in pairs) for name, pairs in observed.items()}
    except KvActorsError as error:
        verdict = Verdict(device.name, device.engine or "auto", failure=str(error))
    else:
        replayed = [
            check
            for check, pairs in observed.items()
            if not all(each.usage.cached_tokens for _, each in pairs)
        ]
        verdict = Verdict(
            device.name,
            ran.engine,
            errors,
            kernels=ran.kernels,
            kernels_note=ran.kernels_note,
            replayed=replayed,
        )
    return msgspec.structs.replace(
        verdict,
        limit=TOLERANCE if name == "CPU" else F16_TOLERANCE,
        self_checks=known_verdicts(model, name, device.engine),
        seconds=round(time.monotonic() - started, 1),
    )


def hardware_report(model: Model, plans: list[DevicePlan], verdicts: list[Verdict]) -> dict[str, Any]:
    """Plain data for a bug report: the software, the devices, the model and every figure."""
    return {
        "passed": all(verdict.passed for verdict in verdicts),
        "kvactors": version("kvactors"),
        "openvino": ov.get_version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": host.cpu_count(),
        "free_memory": host.free_memory(),
        "devices": {plan.name: describe_device(plan) for plan in plans},
        "model": {
            "name": model.name,
            "weights": weight_format(model.read_graph()),
            "fingerprint": model.fingerprint,
        },
        "results": [msgspec.to_builtins(verdict) | {"passed": verdict.passed} for verdict in verdicts],
    }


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
