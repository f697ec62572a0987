"""Checks on a user's own hardware that rewinding, forking, parking and batching change no answer."""

import platform
import random
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import openvino as ov

from kvactors.api.blocking import BlockingConversation, BlockingRuntime, start
from kvactors.backends import host
from kvactors.backends.check import self_check
from kvactors.backends.check.measure import logprob_error
from kvactors.backends.check.self_check import TOLERANCE
from kvactors.backends.check.verdicts import forget_verdicts, known_verdicts
from kvactors.backends.devices import DevicePlan, DevicePlanner, describe_device
from kvactors.backends.npu_config import format_of
from kvactors.backends.select import candidates, skip_unable
from kvactors.errors import KvActorsError
from kvactors.kvcache.base import Logits
from kvactors.replies import Reply
from kvactors.settings import Device, Settings
from kvactors.workers.local import model_for

F16_TOLERANCE = 3 * TOLERANCE
"""The limit for a GPU or NPU, where splitting a prompt elsewhere already changes the rounding."""
WATCHDOG = 600.0
"""A driver may compile kernels during the first inferences."""
_PROBE: dict[str, Any] = {"max_tokens": 1, "temperature": 0, "ignore_eos": True}
_SHORT: dict[str, Any] = {"max_tokens": 6, "ignore_eos": True}
_TEXT = "The tide came in twice a day, and twice a day the keeper wrote its height in a green book. "


class _Observation(NamedTuple):
    """A log and its last logits, as a conversation that was rewound, forked, parked or batched gave them."""

    log: list[int]
    logits: Logits
    reused_kv: bool


Observed = list[_Observation]


class Diagnosis(msgspec.Struct, frozen=True):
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


class Examination:
    """The doctor's work for one model: each device with each engine that suits the model."""

    def __init__(self, source: str, **settings: Any) -> None:
        parsed = Settings.parse(settings)
        planner = DevicePlanner(parsed)
        self._model = model_for(source, parsed)
        self._settings = {name: value for name, value in settings.items() if name != "devices"}
        skip_unable(planner, self._model)
        self._plans = planner.plans()
        self.subjects = [
            Device(plan.name, engine=engine) for plan in self._plans for engine in self._engines(plan, parsed)
        ]

    def _engines(self, plan: DevicePlan, settings: Settings) -> list[Any]:
        """A device that no engine suits is still examined once, so that its diagnosis says why."""
        ways = candidates(self._model, plan, settings)
        suited = dict.fromkeys(each.engine for each in ways if each.engine != "npu" and not each.obstacle())
        return list(suited) or [None]

    def examine(self, subject: Device) -> Diagnosis:
        return examine(self._model, subject, **self._settings)

    def report(self, diagnoses: list[Diagnosis]) -> dict[str, Any]:
        """Returns plain data for a bug report: the software, the devices, the model and every figure."""
        model = self._model
        return {
            "passed": all(each.passed for each in diagnoses),
            "kvactors": version("kvactors"),
            "openvino": ov.get_version(),
            "python": platform.python_version(),
            "system": platform.platform(),
            "cores": host.cpu_count(),
            "free_memory": host.free_memory(),
            "devices": {plan.name: describe_device(plan) for plan in self._plans},
            "model": {"name": model.name, "weights": format_of(model), "fingerprint": model.fingerprint},
            "results": [msgspec.to_builtins(each) | {"passed": each.passed} for each in diagnoses],
        }


def examine(model: Any, device: Device, **settings: Any) -> Diagnosis:
    """Runs the checks. The fresh runs get a runtime of their own, where no prefix cache can answer them."""
    started, name = time.monotonic(), device.name.upper()
    model = model_for(model, Settings.parse(settings))
    forget_verdicts(model, name, device.engine or "")
    settings = {"watchdog": WATCHDOG} | settings
    try:
        with start(model, devices=[device], **settings) as rt:
            # Each log starts with a token of its own, so that none finds another's KV.
            firsts = random.Random(0).sample(range(rt.vocab_size), 16)
            text = rt.encode(_TEXT * 4)[:70]
            observed = {name: check(rt, lambda: [firsts.pop(), *text]) for name, check in CHECKS.items()}
            ran = rt.stats().devices[0]
        with start(model, devices=[device], **settings) as rt:
            errors = {name: max(_error(rt, each) for each in seen) for name, seen in observed.items()}
    except KvActorsError as error:
        found = Diagnosis(device.name, device.engine or "auto", failure=str(error))
    else:
        replayed = [check for check, seen in observed.items() if not all(each.reused_kv for each in seen)]
        found = Diagnosis(
            device.name,
            ran.engine,
            errors,
            kernels=ran.kernels,
            kernels_note=ran.kernels_note,
            replayed=replayed,
        )
    return msgspec.structs.replace(
        found,
        limit=TOLERANCE if name == "CPU" else F16_TOLERANCE,
        self_checks=known_verdicts(model, name, device.engine or ""),
        seconds=round(time.monotonic() - started, 1),
    )


def _observe(chat: BlockingConversation, reply: Reply) -> _Observation:
    logits = chat.feed([0])
    return _Observation(chat.tokens, logits, reply.usage.cached_tokens > 0)


def _error(rt: BlockingRuntime, seen: _Observation) -> float:
    with rt.spawn() as fresh:
        return logprob_error(seen.logits, fresh.feed(seen.log))


def _rewind(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    for _ in range(3):
        chat.generate(**_SHORT)
        chat.rewind(to=len(chat.tokens) - 11)
    return [_observe(chat, chat.generate(**_PROBE))]


def _fork(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    twin = chat.fork(to=45)
    chat.generate(max_tokens=4, ignore_eos=True)
    twin.feed(log()[:9])
    return [_observe(twin, twin.generate(**_PROBE))]


def _park(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chat = rt.spawn()
    chat.feed(log())
    chat.park()
    rt.spawn().feed(log())  # The newcomer takes over the memory that was freed.
    return [_observe(chat, chat.generate(**_PROBE))]


def _batch(rt: BlockingRuntime, log: Callable[[], list[int]]) -> Observed:
    chats = [rt.spawn() for _ in range(4)]
    logs = [log()[: 20 + 9 * index] for index in range(len(chats))]
    for pending in [chat.submit(tokens=each, **_SHORT) for chat, each in zip(chats, logs, strict=True)]:
        pending.result()
    probes = [chat.submit(**_PROBE) for chat in chats]
    return [_observe(chat, probe.result()) for chat, probe in zip(chats, probes, strict=True)]


CHECKS = {"rewind": _rewind, "fork": _fork, "park": _park, "batch": _batch}
