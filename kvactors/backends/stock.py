"""The candidates that run OpenVINO's stock operations: the paged engine, the stateful one and the NPU's."""

import logging
from functools import cached_property, partial

import openvino as ov

from kvactors.backends import graphs, npu_config
from kvactors.backends.candidate import Candidate
from kvactors.backends.compile import compile_properties, make_core
from kvactors.backends.encoder_decoder import EncoderDecoderLayout, EncoderDecoderRunner
from kvactors.backends.npu import NpuCache, NpuRunner
from kvactors.backends.paged import PagedRunner
from kvactors.backends.runner import Backend
from kvactors.backends.state import StateLayout, has_recurrent_state
from kvactors.backends.stateful import StatefulRunner
from kvactors.backends.stateful_cache import REQUEST_BYTES, StatefulCache

logger = logging.getLogger("kvactors")
PARTITIONED_LAYERS = 12
"""The NPU plugin's partitioner looks for repeated layers, and fails to compile a model with too few."""


class StockCandidate(Candidate):
    kernels = "stock"

    def obstacle(self) -> str | None:
        if self.model.built and self.model.built.spec.has_experts:
            return "it has experts, which only kvactors' CPU kernels run"
        return None

    @cached_property
    def _core(self) -> ov.Core:
        return make_core(self.plan, self.model.fingerprint)

    def _compile(self, graph: ov.Model) -> ov.CompiledModel:
        return self._core.compile_model(graph, self.plan.name, compile_properties(self.plan, self.settings))

    def _budget(self) -> int:
        """Returns the KV budget. On a GPU that is right only after compiling, which takes memory too."""
        if self.plan.kind != "GPU":
            return self.plan.kv_budget
        taken = self._core.get_property(self.plan.name, "GPU_MEMORY_STATISTICS")
        return self.plan.budget_beside(sum(taken.values()))

    def _state_obstacle(self) -> str | None:
        """Returns what the model keeps besides keys and values, which only the stateful engine can hold."""
        if self.model.encoder:
            return "it has an encoder"
        built = self.model.built
        recurrent = not built.spec.only_attends if built else has_recurrent_state(self.model.read_graph())
        return "it has recurrent layers, whose state is not keys and values" if recurrent else None


class PagedCandidate(StockCandidate):
    engine, title = "paged", "the paged engine"

    def obstacle(self) -> str | None:
        return super().obstacle() or self._state_obstacle()

    def build(self) -> Backend:
        graph, plan = self.model.read_graph(), self.plan
        graphs.to_paged(graph)
        graphs.select_rows(graph, axis=0)
        compiled = self._compile(graph)
        budget = self._budget()
        runner = PagedRunner(compiled, budget, self.settings.watchdog, self._core, plan.name)
        # A plugin is free to rearrange its pages from one release to the next.
        layout = f"{plan.kind}/{ov.get_version().split('-')[0]}/{runner.pages.layout}"
        return Backend(self._paged_cache(runner.pages, layout, budget), runner)


class StatefulCandidate(StockCandidate):
    engine, title = "stateful", "the stateful engine"

    def build(self) -> Backend:
        graph, precision, watchdog = self.model.read_graph(), self.settings.float_kv, self.settings.watchdog
        encoder, gpu = self.model.encoder, self.plan.kind == "GPU"
        layout = (
            EncoderDecoderLayout(graph, precision, self.model.max_context)
            if encoder
            else StateLayout(graph, precision)
        )
        graphs.select_rows(graph, axis=1)
        compiled = self._compile(graph)
        runner = (
            EncoderDecoderRunner(self._compile(encoder.read_graph()), compiled, watchdog, gpu=gpu)
            if encoder
            else StatefulRunner(compiled, watchdog, gpu=gpu)
        )
        self._require(budget := self._budget(), REQUEST_BYTES + layout.size(32))
        capabilities = self._capabilities(
            context=(budget - REQUEST_BYTES - layout.fixed_bytes) // max(layout.token_bytes, 1),
            budget=budget,
            bytes_per_token=layout.token_bytes,
            layout=f"{precision}/recurrent" if layout.recurrent else precision,
        )
        make_cache = partial(StatefulCache, compiled, layout, capabilities, self._offload(layout.size(32)))
        if encoder:
            # An exported decoder takes no mask of its own, and its state holds the encoder's output too.
            return Backend(make_cache(masks=False, copies=False), runner)
        prime = runner.prime if gpu else None
        return Backend(make_cache(masks=self.model.rewinds_by_mask, prime=prime), runner)


class NpuCandidate(StockCandidate):
    engine, title = "npu", "the NPU's pipeline"

    def obstacle(self) -> str | None:
        return (
            super().obstacle()
            or self._state_obstacle()
            or npu_config.format_obstacle(self.model, named=self.plan.required)
        )

    def warn_of_fallback(self, reason: str) -> None:
        logger.warning("%s will replay each turn. Keeping a prefix fails: %s.", self.plan.label, reason)

    def build(self) -> Backend:
        graph, properties = self.model.read_graph(), compile_properties(self.plan, self.settings)
        if self.plan.stands_in and len(graph.get_variables()) < 2 * PARTITIONED_LAYERS:
            properties.setdefault("NPUW_ONLINE_PIPELINE", "NONE")
        token_bytes, prompt = StateLayout(graph, "f16").token_bytes, properties[npu_config.PROMPT]
        # The pipeline refuses the token that would fill its cache.
        context = prompt + properties[npu_config.RESPONSE] - 1
        capabilities = self._capabilities(
            context=context,
            budget=context * token_bytes,
            bytes_per_token=token_bytes,
            layout="",
            active=1,
            chunk=prompt,
            chunk_beside_replies=None,
        )
        runner = NpuRunner(
            self._core.compile_model(graph, self.plan.name, properties),
            self.settings.watchdog,
            prompt=prompt,
            chunk=properties[npu_config.CHUNK] if npu_config.CONTINUOUS in properties else None,
        )
        return Backend(NpuCache(capabilities, runner), runner)
