"""The candidate that runs the paged engine on kvactors' own CPU kernels."""

import logging
from dataclasses import replace
from functools import cache

import openvino as ov

from kvactors.backends import host
from kvactors.backends.candidate import Candidate
from kvactors.backends.native.check import known_answer
from kvactors.backends.native.convert import VERSION, built_for_kernels, packed_weights
from kvactors.backends.native.library import Unavailable, library
from kvactors.backends.native.pages import NativePages
from kvactors.backends.native.runner import NativeRunner
from kvactors.backends.runner import Backend

logger = logging.getLogger("kvactors")


class NativeCandidate(Candidate):
    engine, kernels, title = "paged", "native", "kvactors' kernels"

    def obstacle(self) -> str | None:
        try:
            spec = built_for_kernels(self.model).spec
        except Unavailable as reason:
            return str(reason)
        # Plain C++ is many times slower than OpenVINO, so it serves only for experts, or on request.
        if library().supported == ["plain"] and self.settings.kernels == "auto" and not spec.has_experts:
            return "this CPU has neither AVX2 nor NEON"
        return None

    def build(self) -> Backend:
        known_answer()
        spec = built_for_kernels(self.model).spec
        budget, precision = self.plan.kv_budget, self.settings.kv_precision
        if properties := self.plan.properties:
            ov.Core().set_property("CPU", properties)  # The kernels need none, but a wrong one is refused.
        threads = int(properties.get("INFERENCE_NUM_THREADS", 0)) or self.plan.threads or host.cpu_count()
        weights = packed_weights(self.model, threads)
        pages = NativePages(spec, precision, budget, self.model.max_context, weights.index)
        runner = NativeRunner(spec, weights, pages, threads, self.settings.watchdog)
        layout = f"native{VERSION}/{weights.index.digest}/{precision}/{pages.window_bytes}"
        return Backend(replace(self, kernels_note=library().isa)._paged_cache(pages, layout, budget), runner)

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
