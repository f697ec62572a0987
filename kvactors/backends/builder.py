"""Compiling a model for one engine on one device, and pairing it with a KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import openvino as ov

from kvactors.backends import graphs, npu_config
from kvactors.backends.check.self_check import probe
from kvactors.backends.compile import compile_properties, make_core
from kvactors.backends.devices import DevicePlan
from kvactors.backends.encoder_decoder import EncoderDecoderLayout, EncoderDecoderRunner
from kvactors.backends.native.graph import replace_linears
from kvactors.backends.native.operations import Operations
from kvactors.backends.native.runner import NativeRunner
from kvactors.backends.npu import NpuCache, NpuRunner
from kvactors.backends.paged import OpenVinoPagedKernel
from kvactors.backends.runner import Backend
from kvactors.backends.state import StateLayout
from kvactors.backends.stateful import StatefulRunner
from kvactors.backends.stateful_cache import REQUEST_BYTES, StatefulCache
from kvactors.errors import InvalidRequest, ModelError
from kvactors.events import BlockChanged
from kvactors.kvcache.base import Capabilities
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import PagedCache
from kvactors.models import Model, cache_dir
from kvactors.settings import Settings

EngineKind = Literal["paged", "stateful", "npu"]
PARTITIONED_LAYERS = 12
"""The NPU plugin's partitioner looks for repeated layers, and fails to compile a model with too few."""


@dataclass(frozen=True)
class BackendBuilder:
    model: Model
    plan: DevicePlan
    settings: Settings
    engine: EngineKind
    operations: Operations | None = None
    """kvactors' own kernels, if it is to use them."""
    kernels_note: str = ""
    report: Callable[[BlockChanged], None] | None = None

    def build(self) -> Backend:
        if self.engine == "paged":
            return self._native(self.operations) if self.operations else self._paged()
        return self._npu() if self.engine == "npu" else self._stateful()

    def _native(self, operations: Operations) -> Backend:
        budget, context = self.plan.kv_budget, self.model.max_context
        runner = NativeRunner(operations, self.settings, self._compile, budget=budget, context=context)
        backend = self._paged_on(runner, runner.layout, budget)
        runner.check_shared()
        return backend

    def _paged(self) -> Backend:
        graph, plan = self.model.read_graph(), self.plan
        graphs.to_paged(graph)
        graphs.select_rows(graph, axis=0)
        compiled = self._compile(graph)
        budget = self._budget()
        kernel = OpenVinoPagedKernel(compiled, budget, self.settings.watchdog, self._core, plan.name)
        # A plugin is free to rearrange its pages from one release to the next.
        return self._paged_on(kernel, f"{plan.kind}/{ov.get_version().split('-')[0]}/{kernel.layout}", budget)

    def _paged_on(self, runner: NativeRunner | OpenVinoPagedKernel, layout: str, budget: int) -> Backend:
        pages = runner.pages
        self._require(budget, pages.page_bytes)
        capabilities = self._capabilities(
            context=pages.capacity * pages.page_tokens,
            budget=pages.capacity * pages.page_bytes,
            bytes_per_token=pages.page_bytes // pages.page_tokens,
            layout=layout,
            rows=self.settings.max_batch,
            shares=True,
        )
        paged = PagedCache(pages, capabilities, self._offload(pages.page_bytes), self.report)
        probe(backend := Backend(paged, runner))  # Some shapes compile, and fail only when they run.
        return backend

    def _stateful(self) -> Backend:
        graph, precision, watchdog = (
            self.model.read_graph(),
            self.settings.kv_precision,
            self.settings.watchdog,
        )
        encoder, gpu = self.model.encoder, self.plan.kind == "GPU"
        layout = (
            EncoderDecoderLayout(graph, precision, self.model.max_context)
            if encoder
            else StateLayout(graph, precision)
        )
        graphs.select_rows(graph, axis=1)
        if self.operations is not None:
            replace_linears(self.operations, graph)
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
            layout=precision,
        )
        make_cache = partial(StatefulCache, compiled, layout, capabilities, self._offload(layout.size(32)))
        if encoder:
            # An exported decoder takes no mask of its own, and its state holds the encoder's output too.
            return Backend(make_cache(masks=False, copies=False), runner)
        prime = runner.prime if gpu else None
        return Backend(make_cache(masks=self.model.rewinds_by_mask, prime=prime), runner)

    def _npu(self) -> Backend:
        graph, properties = self.model.read_graph(), compile_properties(self.plan, self.settings)
        if self.plan.stands_in and len(graph.get_variables()) < 2 * PARTITIONED_LAYERS:
            properties.setdefault("NPUW_ONLINE_PIPELINE", "NONE")
        token_bytes, prompt = StateLayout(graph, "f16").token_bytes, properties[npu_config.PROMPT]
        # The pipeline refuses the token that would fill its cache.
        context = prompt + properties[npu_config.RESPONSE] - 1
        capabilities = self._capabilities(
            context=context, budget=context * token_bytes, bytes_per_token=token_bytes, layout="", active=1
        )
        runner = NpuRunner(
            self._core.compile_model(graph, self.plan.name, properties),
            self.settings.watchdog,
            prompt=prompt,
            chunk=properties[npu_config.CHUNK] if npu_config.CONTINUOUS in properties else None,
        )
        return Backend(NpuCache(replace(capabilities, chunk=prompt), runner), runner)

    def _capabilities(self, *, context: int, layout: str, **given: Any) -> Capabilities:
        usual: dict[str, Any] = {
            "kernels": "native" if self.operations else "stock",
            "kernels_note": self.kernels_note,
            "rows": 1,
            "active": self.settings.max_batch,
            "chunk": self.settings.prefill_chunk,
        }
        kind = self.engine
        layout = f"{kind}/{layout}/{self.model.fingerprint}" + ("" if self.settings.exact else "/rounded")
        return Capabilities(
            kind=kind, context=min(context, self.model.max_context), layout=layout, **usual | given
        )

    @cached_property
    def _core(self) -> ov.Core:
        return make_core(self.plan, self.model.fingerprint)

    def _compile(self, graph: ov.Model) -> ov.CompiledModel:
        return self._core.compile_model(graph, self.plan.name, compile_properties(self.plan, self.settings))

    def _budget(self) -> int:
        """Call it after compiling."""
        if self.plan.kind != "GPU":
            return self.plan.kv_budget
        taken = self._core.get_property(self.plan.name, "GPU_MEMORY_STATISTICS")
        return self.plan.budget_beside(sum(taken.values()))

    def _offload(self, unit: int) -> OffloadStore:
        return OffloadStore(self.plan.host_budget, self.plan.disk_budget, unit, cache_dir())

    def _require(self, budget: int, least: int) -> None:
        if self.plan.kv_budget < least:
            raise InvalidRequest(
                f"kv_budget is {self.plan.kv_budget} bytes, but this model needs at least {least}."
            )
        if budget < least:
            raise ModelError(
                f"The weights of {self.model.name} leave no room for KV on {self.plan.label}. "
                "Use smaller weights, fewer workers or another device."
            )
