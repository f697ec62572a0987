"""Compiling a model for a device, and choosing its KV cache and model runner."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import msgspec
import openvino as ov

from kvactors.backends import graphs
from kvactors.backends.compile import compile_properties, make_core
from kvactors.backends.devices import DevicePlan
from kvactors.backends.encoder_decoder import EncoderDecoderLayout, EncoderDecoderRunner
from kvactors.backends.native import NativeRunner
from kvactors.backends.npu import NpuCache, NpuRunner
from kvactors.backends.paged import OpenVinoPagedKernel
from kvactors.backends.runner import Backend, Fault, gist
from kvactors.backends.state import StateLayout
from kvactors.backends.stateful import REQUEST_BYTES, StatefulCache, StatefulRunner
from kvactors.engine.self_check import probe, self_check
from kvactors.errors import InvalidRequest, KvActorsError, ModelError
from kvactors.events import BlockChanged, Event, Kernels
from kvactors.kernels.build import Unavailable
from kvactors.kernels.graph import replace_linears
from kvactors.kernels.operations import Operations
from kvactors.kvcache.base import Capabilities
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import PagedCache
from kvactors.models import Model, cache_dir
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")


@dataclass(frozen=True)
class EngineFactory:
    """Builds one engine's backend, at start-up and again after each fault."""

    model: Model
    plan: DevicePlan
    settings: Settings
    emit: Callable[[Event], None] | None = None
    """Takes the block pool's events. The engine sets it."""
    kernels: Kernels = "stock"
    kernels_note: str = ""

    def build(self) -> Backend:
        try:
            backend = self._choose_kernels()
            if self.plan.kind == "GPU":  # An NPU neither trims nor copies KV.
                self_check(backend, self.model.vocab_size, self.plan.label)
        except KvActorsError:
            raise
        except Exception as error:
            raise ModelError(f"{self.plan.label} cannot run {self.model.name}: {gist(error)}") from error
        return backend

    @property
    def report(self) -> Callable[[BlockChanged], None] | None:
        emit, label = self.emit, self.plan.label
        if emit is None or "blocks" not in self.settings.trace:
            return None
        return lambda event: emit(msgspec.structs.replace(event, device=label))

    def _choose_kernels(self) -> Backend:
        if self.plan.kind != "CPU" or self.settings.kernels == "stock":
            return self._choose_engine()
        try:
            operations = Operations(self.model, activation_bits=16 if self.settings.exact else 8)
            return replace(self, kernels="native", kernels_note=operations.isa)._native(operations)
        except (Unavailable, RuntimeError, Fault) as error:
            reason = gist(error)
            if self.settings.kernels == "native":
                raise ModelError(f"Cannot run {self.model.name} with kernels='native': {reason}.") from error
        backend = replace(self, kernels_note=reason)._choose_engine()
        warn_of_stock_kernels(reason)
        return backend

    def _native(self, operations: Operations) -> Backend:
        if self.plan.engine == "stateful":
            if self.settings.kv_precision == "f32":
                raise Unavailable("with f32 KV, the stateful engine computes in f32 throughout")
            return self._stateful(operations)
        runner = NativeRunner(
            operations,
            self.settings,
            self._compile,
            budget=self.plan.kv_budget,
            context=self.model.max_context,
        )
        backend = self._paged_on(runner, runner.layout)
        runner.check_shared()
        return backend

    def _choose_engine(self) -> Backend:
        wanted = self.plan.engine
        if self.model.encoder is not None:
            if wanted == "paged" or self.plan.kind == "NPU":
                raise InvalidRequest(
                    "An encoder-decoder pair runs only on the stateful engine, on a CPU or GPU."
                )
            return self._stateful()
        if self.plan.kind == "NPU":
            if wanted == "paged":
                raise InvalidRequest("An NPU cannot run the paged engine. Leave its engine unset.")
            return self._npu()
        if wanted != "stateful":
            try:
                return self._paged()
            except (RuntimeError, ImportError, Fault) as error:
                if wanted == "paged":
                    raise ModelError(
                        f"The paged engine cannot run {self.model.name} on {self.plan.label}: {gist(error)}. "
                        "Use engine='stateful'."
                    ) from error
                logger.info(
                    "%s uses the stateful engine, as the paged one fails: %s", self.plan.label, gist(error)
                )
        return self._stateful()

    def _paged(self) -> Backend:
        graph, plan = self.model.read_graph(), self.plan
        graphs.to_paged(graph)
        graphs.select_rows(graph, axis=0)
        compiled = self._compile(graph)
        largest = (
            ov.Core().get_property(plan.name, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE") if plan.kind == "GPU" else None
        )
        kernel = OpenVinoPagedKernel(compiled, plan.kv_budget, self.settings.watchdog, largest)
        # A plugin is free to rearrange its pages from one release to the next.
        return self._paged_on(kernel, f"{plan.kind}/{ov.get_version().split('-')[0]}/{kernel.layout}")

    def _paged_on(self, runner: NativeRunner | OpenVinoPagedKernel, layout: str) -> Backend:
        pages = runner.pages
        self._require_budget(pages.page_bytes)
        capabilities = self._capabilities(
            "paged",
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

    def _stateful(self, operations: Operations | None = None) -> Backend:
        graph, plan, precision = self.model.read_graph(), self.plan, self.settings.kv_precision
        encoder = self.model.encoder
        layout = (
            EncoderDecoderLayout(graph, precision, self.model.max_context)
            if encoder
            else StateLayout(graph, precision)
        )
        self._require_budget(REQUEST_BYTES + layout.size(32))
        graphs.select_rows(graph, axis=1)
        if operations is not None:
            replace_linears(operations, graph)
        compiled = self._compile(graph)
        capabilities = self._capabilities(
            "stateful",
            context=(plan.kv_budget - REQUEST_BYTES - layout.fixed_bytes) // max(layout.token_bytes, 1),
            budget=plan.kv_budget,
            bytes_per_token=layout.token_bytes,
            layout=self.settings.kv_precision,
        )
        make_cache = partial(StatefulCache, compiled, layout, capabilities, self._offload(layout.size(32)))
        watchdog = self.settings.watchdog
        if encoder is None:
            return Backend(make_cache(masks=self.model.rewinds_by_mask), StatefulRunner(compiled, watchdog))
        # An exported decoder takes no mask of its own, and its state holds the encoder's output too.
        runner = EncoderDecoderRunner(self._compile(encoder.read_graph()), compiled, watchdog)
        return Backend(make_cache(masks=False, copies=False), runner)

    def _npu(self) -> Backend:
        graph, properties = self.model.read_graph(), compile_properties(self.plan, self.settings)
        token_bytes = StateLayout(graph, "f16").token_bytes
        prompt = int(str(properties["NPUW_LLM_MAX_PROMPT_LEN"]))
        # The pipeline refuses the token that would fill its cache.
        context = prompt + int(str(properties["NPUW_LLM_MIN_RESPONSE_LEN"])) - 1
        capabilities = self._capabilities(
            "npu",
            context=context,
            budget=context * token_bytes,
            bytes_per_token=token_bytes,
            layout="",
            active=1,
        )
        runner = NpuRunner(self._compile(graph), self.settings.watchdog)
        return Backend(NpuCache(replace(capabilities, chunk=prompt)), runner, runner.set_workload)

    def _capabilities(self, kind: str, *, context: int, layout: str, **given: Any) -> Capabilities:
        usual: dict[str, Any] = {
            "kernels": self.kernels,
            "kernels_note": self.kernels_note,
            "rows": 1,
            "active": self.settings.max_batch,
            "chunk": self.settings.prefill_chunk,
        }
        layout = f"{kind}/{layout}/{self.model.fingerprint}" + ("" if self.settings.exact else "/rounded")
        return Capabilities(
            kind=kind, context=min(context, self.model.max_context), layout=layout, **usual | given
        )

    def _compile(self, graph: ov.Model) -> ov.CompiledModel:
        return make_core(self.plan).compile_model(
            graph, self.plan.name, compile_properties(self.plan, self.settings)
        )

    def _offload(self, unit: int) -> OffloadStore:
        return OffloadStore(self.plan.host_budget, self.plan.disk_budget, unit, cache_dir())

    def _require_budget(self, least: int) -> None:
        if self.plan.kv_budget < least:
            raise InvalidRequest(
                f"kv_budget is {self.plan.kv_budget} bytes, but this model needs at least {least}."
            )


@cache
def warn_of_stock_kernels(reason: str) -> None:
    """Cached, so that a process hears each reason once."""
    logger.warning(
        "Using OpenVINO's stock operations, because %s. They are slower than kvactors' kernels (about half "
        "the speed on one conversation) and not exact to the bit. kernels='stock' silences this.",
        reason,
    )
