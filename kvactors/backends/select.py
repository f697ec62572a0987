"""Choosing a device's kernels and engine: the first that can be built and that passes the self-check."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import msgspec

from kvactors.backends.builder import BackendBuilder
from kvactors.backends.check.verdicts import verdict_on
from kvactors.backends.compile import compile_properties
from kvactors.backends.devices import DevicePlan
from kvactors.backends.native.build import Unavailable
from kvactors.backends.native.operations import Operations
from kvactors.backends.npu_config import CONTINUOUS, require_format
from kvactors.backends.runner import Backend, Fault, gist
from kvactors.backends.state import has_recurrent_state
from kvactors.errors import InvalidRequest, KvActorsError, ModelError
from kvactors.events import BlockChanged, Event
from kvactors.models import Model
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")


@dataclass(frozen=True)
class BackendSelector:
    """Builds one engine's backend, at start-up and again after each fault."""

    model: Model
    plan: DevicePlan
    settings: Settings
    emit: Callable[[Event], None] | None = None
    """Takes the block pool's events. The engine sets it."""

    def build(self) -> Backend:
        try:
            if self._recurrent:
                self._require_stateful()
            return self._choose_kernels()
        except KvActorsError:
            raise
        except Exception as error:
            raise ModelError(f"{self.plan.label} cannot run {self.model.name}: {gist(error)}") from error

    @property
    def report(self) -> Callable[[BlockChanged], None] | None:
        emit, label = self.emit, self.plan.label
        if emit is None or "blocks" not in self.settings.trace:
            return None
        return lambda event: emit(msgspec.structs.replace(event, device=label))

    @cached_property
    def _recurrent(self) -> bool:
        built = self.model.built
        return not built.spec.only_attends if built else has_recurrent_state(self.model.read_graph())

    @property
    def _stateful(self) -> bool:
        return self._recurrent or self.plan.engine == "stateful"

    def _require_stateful(self) -> None:
        name, reason = self.model.name, "it has recurrent layers, whose state is not keys and values"
        if self.plan.kind == "NPU":
            raise ModelError(f"An NPU cannot run {name}: {reason}. Use a CPU or GPU.")
        if self.plan.engine == "paged":
            raise ModelError(f"The paged engine cannot run {name}: {reason}. Leave `engine` unset.")

    def _choose_kernels(self) -> Backend:
        settings = self.settings
        if self.plan.kind != "CPU" or settings.kernels == "stock":
            return self._choose_engine()
        try:
            operations = Operations(self.model, activation_bits=16 if settings.exact else 8)
            if self._stateful and settings.kv_precision == "f32":
                raise Unavailable("with f32 KV, the stateful engine computes in f32 throughout")
            builder = BackendBuilder(
                self.model,
                self.plan,
                settings,
                "stateful" if self._stateful else "paged",
                operations,
                operations.isa,
            )
            return self._checked(builder, last=settings.kernels == "native")
        except (Unavailable, RuntimeError, Fault) as error:
            reason = gist(error)
            if settings.kernels == "native":
                raise ModelError(f"Cannot run {self.model.name} with kernels='native': {reason}.") from error
        backend = self._choose_engine(kernels_note=reason)
        if not self._recurrent:
            warn_of_stock_kernels(reason)
        return backend

    def _choose_engine(self, kernels_note: str = "") -> Backend:
        plan, wanted = self.plan, self.plan.engine
        builder = partial(BackendBuilder, self.model, plan, self.settings, kernels_note=kernels_note)
        if self.model.encoder is not None:
            if wanted == "paged" or plan.kind == "NPU":
                raise InvalidRequest(
                    "An encoder-decoder pair runs only on the stateful engine, on a CPU or GPU."
                )
        elif plan.kind == "NPU":
            if wanted == "paged":
                raise InvalidRequest("An NPU cannot run the paged engine. Leave its engine unset.")
            return self._npu(builder("npu"))
        elif not self._stateful:
            try:
                return self._checked(builder("paged"), last=wanted == "paged")
            except (RuntimeError, ImportError, Fault) as error:
                if wanted == "paged":
                    raise ModelError(
                        f"The paged engine cannot run {self.model.name} on {plan.label}: {gist(error)}. "
                        "Use engine='stateful'."
                    ) from error
                logger.warning(
                    "%s turns to the stateful engine. The paged one fails: %s.", plan.label, gist(error)
                )
        return self._checked(builder("stateful"), last=True)

    def _npu(self, builder: BackendBuilder) -> Backend:
        plan = self.plan
        require_format(self.model, named=plan.required)
        if CONTINUOUS in compile_properties(plan, self.settings):
            try:
                return self._checked(builder, last=False)
            except (RuntimeError, Fault) as error:
                logger.warning(
                    "%s will replay each turn. Keeping a prefix fails: %s.", plan.label, gist(error)
                )
            builder = replace(builder, plan=replace(plan, properties=plan.properties | {CONTINUOUS: "NO"}))
        return self._checked(builder, last=True)

    def _checked(self, builder: BackendBuilder, *, last: bool) -> Backend:
        """The `last` choice is kept even if it trims or copies KV wrongly, and replays instead."""
        verdict = verdict_on(builder)
        if not (verdict.passed or (last and verdict.usable)):
            subject = "kvactors' kernels" if builder.operations else f"the {builder.engine} engine"
            raise Fault(f"the self-check rejects {subject}, as {verdict}. `kvactors doctor` checks again")
        backend = replace(builder, report=self.report).build()
        if verdict.failed:
            logger.warning("%s will replay, as %s.", self.plan.label, verdict)
            backend.cache.distrust(trims="cut" in verdict.failed, copies="copy" in verdict.failed)
        return backend


@cache
def warn_of_stock_kernels(reason: str) -> None:
    """Cached, so that a process hears each reason once."""
    logger.warning(
        "Using OpenVINO's stock operations, because %s. They are slower than kvactors' kernels (about half "
        "the speed on one conversation) and not exact to the bit. kernels='stock' silences this.",
        reason,
    )
