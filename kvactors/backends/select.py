"""Choosing a device's backend: the first of its candidates that can be built and passes its check."""

import logging
from dataclasses import replace
from typing import NamedTuple

from kvactors._base.own_threads import stop_if_closed
from kvactors.backends.candidate import Candidate
from kvactors.backends.check.verdicts import verdict_on
from kvactors.backends.compile import compile_properties
from kvactors.backends.devices import DevicePlan, DevicePlanner
from kvactors.backends.native.candidate import NativeCandidate
from kvactors.backends.npu_config import CONTINUOUS, may_continue
from kvactors.backends.runner import Backend, Fault, gist
from kvactors.backends.stock import NpuCandidate, PagedCandidate, StatefulCandidate, StockCandidate
from kvactors.errors import InvalidRequest, KvActorsError, ModelError
from kvactors.models import Model
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")
PREFERENCE = {
    "CPU": (NativeCandidate, PagedCandidate, StatefulCandidate),
    "GPU": (PagedCandidate, StatefulCandidate),
    "NPU": (NpuCandidate,),
}


class _PassedOver(NamedTuple):
    candidate: Candidate
    reason: str
    tried: bool
    """False if an obstacle ruled the candidate out before it was built."""


def candidates(model: Model, plan: DevicePlan, settings: Settings) -> list[Candidate]:
    """Returns the ways to run a model on a device that the settings allow, best first."""
    if model.encoder and (plan.engine == "paged" or (plan.kind == "NPU" and plan.required)):
        raise InvalidRequest("An encoder-decoder pair runs only on the stateful engine, on a CPU or GPU.")
    found: list[Candidate] = [kind(model, plan, settings) for kind in PREFERENCE[plan.kind]]
    if plan.kind == "NPU":
        if plan.engine == "paged":
            raise InvalidRequest("An NPU cannot run the paged engine. Leave its engine unset.")
        if CONTINUOUS not in compile_properties(plan, settings):
            return found
        replaying = replace(found[0], plan=replace(plan, properties=plan.properties | {CONTINUOUS: "NO"}))
        return [*found, replaying] if may_continue(plan.name, plan.properties) else [replaying]
    kernels = settings.kernels if plan.kind == "CPU" else "auto"
    found = [
        each for each in found if plan.engine in ("auto", each.engine) and kernels in ("auto", each.kernels)
    ]
    if not found:
        raise InvalidRequest("The stateful engine runs on OpenVINO's operations. Leave `kernels` unset.")
    return found


def skip_unable(planner: DevicePlanner, model: Model) -> None:
    """Skips each detected GPU or NPU that is known to be unable to run the model, before any is built."""
    for plan in planner.plans():
        if plan.kind != "CPU" and not plan.required:
            ways = candidates(model, plan, planner.settings)
            if all(each.obstacle() for each in ways):
                planner.skip(plan, f"it cannot run {model.name}: {ways[-1].obstacle()}.")


def build_backend(model: Model, plan: DevicePlan, settings: Settings) -> Backend:
    """Builds the best backend that works on the planned device. Raises a KvActorsError if none does."""
    try:
        return _first_that_works(model, plan, settings)
    except KvActorsError:
        raise
    except Exception as error:
        raise ModelError(f"{plan.label} cannot run {model.name}: {gist(error)}") from error


def _first_that_works(model: Model, plan: DevicePlan, settings: Settings) -> Backend:
    ways = candidates(model, plan, settings)
    passed_over: list[_PassedOver] = []
    for candidate in ways:
        stop_if_closed()
        if obstacle := candidate.obstacle():
            passed_over.append(_PassedOver(candidate, obstacle, tried=False))
            continue
        note = next((each.reason for each in passed_over if each.candidate.kernels == "native"), "")
        try:
            backend = _checked(replace(candidate, kernels_note=note), last=candidate is ways[-1])
        except (RuntimeError, ImportError, Fault) as error:
            logger.debug("%s fails on %s.", candidate.title, plan.label, exc_info=True)
            passed_over.append(_PassedOver(candidate, gist(error), tried=True))
            continue
        for other, reason, tried in passed_over:
            # A stock engine that does not suit the model is no news. Losing the native kernels always is.
            if tried or other.kernels == "native":
                other.warn_of_fallback(reason)
        return backend
    reasons = "; nor ".join(dict.fromkeys(f"with {each.title}: {why}" for each, why, _ in passed_over))
    pinned = len(ways) < len(PREFERENCE[plan.kind])
    advice = " Leave `engine` and `kernels` unset to try the others." * pinned
    raise ModelError(f"{plan.label} cannot run {model.name} {reasons}.{advice}")


def _checked(candidate: Candidate, *, last: bool) -> Backend:
    """Builds a candidate that passes the self-check. The `last` may replay where it cuts wrongly.

    The native kernels are the same on every machine, so their `build` checks a known answer instead.
    """
    if not isinstance(candidate, StockCandidate):
        return candidate.build()
    verdict = verdict_on(candidate)
    if not (verdict.passed or (last and verdict.usable)):
        raise Fault(f"the self-check rejects it, as {verdict}. `kvactors doctor` checks again")
    stop_if_closed()
    backend = candidate.build()
    if verdict.failed:
        logger.warning("%s will replay, as %s.", candidate.plan.label, verdict)
        backend.cache.distrust(trims="cut" in verdict.failed, copies="copy" in verdict.failed)
    return backend
