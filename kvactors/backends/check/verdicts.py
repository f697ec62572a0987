"""The self-check's verdict on each pairing of model, engine, device and OpenVINO release: made once."""

import shutil
from base64 import b64decode, b64encode
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np
import openvino as ov

from kvactors.backends.check.isolation import Crashed, in_child, portable
from kvactors.backends.check.reference import reference_logits
from kvactors.backends.check.self_check import CEILING, Verdict, self_check
from kvactors.backends.compile import compile_properties, thread_properties
from kvactors.backends.devices import DevicePlan, describe_device
from kvactors.backends.stock import StockCandidate
from kvactors.kvcache.base import Logits
from kvactors.models import Model, cache_dir
from kvactors.models.cache import remembered
from kvactors.models.files import digest
from kvactors.settings import Settings

VERSION = 5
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
    engine, section = candidate.engine, _section(model, plan.name)
    known, key = _known.setdefault(cache_dir() / section, {}), f"{engine}-{digest(identity)[:10]}"
    if key not in known:
        judge = cache(lambda: msgspec.to_builtins(_judge(candidate)))  # Once, even if the write then fails.
        known[key] = msgspec.convert(remembered(engine, identity, VERSION, judge, section), Verdict)
    return known[key]


def known_verdicts(model: Model, device: str, engine: str = "") -> dict[str, Verdict]:
    """Returns the verdicts that this process has used, by the name of their cache entry."""
    known = _known.get(cache_dir() / _section(model, device), {})
    return {key: verdict for key, verdict in known.items() if key.startswith(engine)}


def forget_verdicts(model: Model, device: str, engine: str = "") -> None:
    """Has the next start run the trials again, for one engine or for all."""
    folder = cache_dir() / _section(model, device)
    for key in known_verdicts(model, device, engine):
        del _known[folder][key]
    for entry in folder.glob(f"{engine}*/"):
        shutil.rmtree(entry, ignore_errors=True)


def _section(model: Model, name: str) -> str:
    return f"checks/{digest(model.fingerprint)[:16]}/{name.upper()}"


def _judge(candidate: StockCandidate) -> Verdict:
    """Runs the trials. They get a backend of their own, which no small budget or batch can cut short."""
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

    def compute() -> str:
        return b64encode(reference_logits(model, plan, tokens, count).tobytes()).decode()

    identity = [ov.get_version(), tokens, count]
    text = remembered("logits", identity, VERSION, compute, _section(model, "reference"))
    return np.frombuffer(b64decode(text), np.float32).reshape(count, -1)
