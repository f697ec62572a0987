"""The self-check's verdict on each pairing of model, engine, device and OpenVINO release: made once."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import openvino as ov

from kvactors.backends.check.isolation import Crashed, in_child, portable
from kvactors.backends.check.reference import reference_logits
from kvactors.backends.check.self_check import CEILING, Verdict, self_check
from kvactors.backends.compile import compile_properties, thread_properties
from kvactors.backends.devices import DevicePlan, describe_device
from kvactors.backends.stock import StockCandidate
from kvactors.errors import ModelError
from kvactors.kvcache.base import Logits
from kvactors.models import Model, cache_dir
from kvactors.models.cache import cached
from kvactors.models.files import digest
from kvactors.settings import Settings

VERSION = 4
"""Raise VERSION with any change to the trials or to how a backend runs, so that all is checked anew."""
TRIAL_BUDGET = 256 * 2**20
ROUNDED_CEILING = 1.0
"""The limit for a backend that may round to 8 bits, which costs SmolLM2-135M 0.3."""
_ROUNDING = {"INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"}
_LONGEST_TRIAL = 4096
_known: dict[Path, dict[str, Verdict]] = {}
"""This process's verdicts, by the folder in which they are kept if it can be written."""


def verdict_on(candidate: StockCandidate) -> Verdict:
    """Returns the kept verdict, or runs the trials. An error in building or running is raised, not kept."""
    model, plan, settings = candidate.model, candidate.plan, candidate.settings
    properties = compile_properties(plan, settings)
    identity = [
        VERSION,
        ov.get_version(),
        describe_device(plan),
        settings.exact,
        portable({key: value for key, value in properties.items() if key not in thread_properties(plan)}),
        candidate.engine == "stateful" and model.rewinds_by_mask,
        min(model.max_context, _LONGEST_TRIAL),
    ]
    label, section = candidate.engine, _section(model, plan.name)
    known, key = _known.setdefault(cache_dir() / section, {}), f"{label}-{digest(identity)[:10]}"
    if key not in known:
        data = _kept(section, label, identity, lambda: msgspec.json.encode(_judge(candidate)))
        known[key] = msgspec.json.decode(data, type=Verdict)
    return known[key]


def known_verdicts(model: Model, device: str, engine: str | None = None) -> dict[str, Verdict]:
    """Returns the verdicts that this process has used, by the name of their cache entry."""
    known = _known.get(cache_dir() / _section(model, device), {})
    return {key: verdict for key, verdict in known.items() if key.startswith(_prefix(engine))}


def forget_verdicts(model: Model, device: str, engine: str | None = None) -> None:
    folder = cache_dir() / _section(model, device)
    for key in known_verdicts(model, device, engine):
        del _known[folder][key]
    for entry in folder.glob(f"{_prefix(engine)}*/"):
        shutil.rmtree(entry, ignore_errors=True)


def _prefix(engine: str | None) -> str:
    return engine if engine in ("paged", "stateful") else ""


def _section(model: Model, name: str) -> str:
    return f"checks/{digest(model.fingerprint)[:16]}/{name.upper()}"


def _kept(section: str, label: str, identity: Any, make: Callable[[], bytes]) -> bytes:
    make = cache(make)
    try:
        folder = cached(label, identity, VERSION, lambda at: _write(at, make()), section)
    except ModelError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        return make()  # The cache cannot be written.
    return (folder / "result").read_bytes()


def _write(folder: Path, data: bytes) -> None:
    (folder / "result").write_bytes(data)


def _judge(candidate: StockCandidate) -> Verdict:
    """The trials get a backend of their own, so that no small budget or batch can cut them short."""
    plan, given = candidate.plan, candidate.settings
    plan = replace(plan, kv_budget=max(plan.kv_budget, TRIAL_BUDGET), kv_share=0.0)
    settings = Settings(
        kv_precision=given.kv_precision,
        exact=given.exact,
        workload_type=given.workload_type,
        watchdog=max(given.watchdog, Settings().watchdog),
    )
    candidate = replace(candidate, plan=plan, settings=settings)
    if plan.kind == "CPU":
        return _run_trials(candidate)
    try:
        return in_child(_run_trials, candidate)
    except Crashed as crash:
        return Verdict(crash=str(crash))


def _run_trials(candidate: StockCandidate) -> Verdict:
    model, plan, backend = candidate.model, candidate.plan, candidate.build()
    reference = None if model.encoder else partial(_reference, model, plan)
    real_npu = plan.kind == "NPU" and not plan.stands_in  # Its compiler decides for itself.
    rounds = not candidate.settings.exact or _ROUNDING & plan.properties.keys() or real_npu
    try:
        return self_check(backend, model.vocab_size, reference, ROUNDED_CEILING if rounds else CEILING)
    finally:
        backend.cache.shutdown()


def _reference(model: Model, plan: DevicePlan, tokens: list[int], count: int) -> Logits:
    """Returns the reference logits. They are cached too, since all of a model's engines need them."""

    def compute() -> bytes:
        return reference_logits(model, plan, tokens, count).tobytes()

    data = _kept(_section(model, "reference"), "logits", [ov.get_version(), tokens, count], compute)
    return np.frombuffer(data, np.float32).reshape(count, -1)
