"""The candidate that runs the paged engine on kvactors' own CPU kernels."""

from dataclasses import replace
from functools import cache

import openvino as ov

from kvactors.backends.candidate import Candidate, logger
from kvactors.backends.check.self_check import probe
from kvactors.backends.compile import compile_properties
from kvactors.backends.native.build import Unavailable
from kvactors.backends.native.operations import Operations
from kvactors.backends.native.runner import NativeRunner
from kvactors.backends.runner import Backend, Fault


class NativeCandidate(Candidate):
    engine, kernels, title = "paged", "native", "kvactors' kernels"

    def obstacle(self) -> str | None:
        built = self.model.built
        return "it has recurrent layers" if built and not built.spec.only_attends else None

    def build(self) -> Backend:
        budget, properties = self.plan.kv_budget, compile_properties(self.plan, self.settings)
        try:
            operations = Operations(self.model, activation_bits=16 if self.settings.exact else 8)
            runner = NativeRunner(
                operations,
                self.settings,
                lambda graph: ov.Core().compile_model(graph, "CPU", properties),
                budget=budget,
                context=self.model.max_context,
            )
            noted = replace(self, kernels_note=operations.isa)
            probe(backend := Backend(noted._paged_cache(runner.pages, runner.layout, budget), runner))
            runner.check_shared()
        except Unavailable as reason:
            raise Fault(str(reason)) from reason
        return backend

    def warn_of_fallback(self, reason: str) -> None:
        warn_of_stock_kernels(reason)


@cache
def warn_of_stock_kernels(reason: str) -> None:
    """Cached, so that a process hears each reason once."""
    logger.warning(
        "Using OpenVINO's stock operations, because %s. They are slower than kvactors' kernels and not exact "
        "to the bit. kernels='stock' silences this.",
        reason,
    )
