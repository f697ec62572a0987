"""Compiling a model for a device and putting the right engine on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import openvino as ov

from kvactors.backends import graphs
from kvactors.backends.compile import compile_properties, make_core
from kvactors.backends.devices import DevicePlan
from kvactors.backends.encoder_decoder import PairEngine, PairLayout
from kvactors.backends.npu import NpuEngine
from kvactors.backends.paged import OpenVinoPagedKernel
from kvactors.backends.state import StateLayout
from kvactors.backends.stateful import REQUEST_BYTES, StatefulEngine
from kvactors.engine.self_check import probe, self_check
from kvactors.errors import InvalidRequest, KvActorsError, ModelError
from kvactors.events import BlockChanged
from kvactors.kvcache.base import Capabilities, Engine, Fault
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import PagedEngine
from kvactors.models import Model, cache_dir
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")


@dataclass(frozen=True)
class EngineFactory:
    """Builds one worker's engine, at start-up and again after each fault."""

    model: Model
    plan: DevicePlan
    settings: Settings
    report: Callable[[BlockChanged], None] | None = None

    def build(self) -> Engine[Any]:
        try:
            engine = self._choose()
            if self.plan.kind == "GPU":  # The NPU engine takes no shortcuts to check.
                self_check(engine, self.model.vocab_size, self.plan.label)
        except KvActorsError:
            raise
        except Exception as error:
            raise ModelError(f"{self.plan.label} cannot run {self.model.name}: {gist(error)}") from error
        return engine

    def _choose(self) -> Engine[Any]:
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

    def _paged(self) -> PagedEngine:
        graph, plan = self.model.read_graph(), self.plan
        graphs.to_paged(graph)
        graphs.select_rows(graph, axis=0)
        compiled = self._compile(graph)
        largest = (
            ov.Core().get_property(plan.name, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE") if plan.kind == "GPU" else None
        )
        kernel = OpenVinoPagedKernel(compiled, plan.kv_budget, self.settings.watchdog, largest)
        pages = kernel.pages
        self._require_budget(pages.page_bytes)
        capabilities = self._capabilities(
            "paged",
            context=pages.capacity * pages.page_tokens,
            budget=pages.capacity * pages.page_bytes,
            bytes_per_token=pages.page_bytes // pages.page_tokens,
            # A plugin is free to rearrange its pages from one release to the next.
            layout=f"{plan.kind}/{ov.get_version().split('-')[0]}/{kernel.layout}",
            rows=self.settings.max_batch,
            shares=True,
        )
        engine = PagedEngine(kernel, capabilities, self._offload(pages.page_bytes), self.report)
        probe(engine)  # Some shapes compile, and fail only when they run.
        return engine

    def _stateful(self) -> StatefulEngine:
        graph, plan, precision = self.model.read_graph(), self.plan, self.settings.kv_precision
        encoder = self.model.encoder
        layout = (
            PairLayout(graph, precision, self.model.max_context) if encoder else StateLayout(graph, precision)
        )
        self._require_budget(REQUEST_BYTES + layout.size(32))
        graphs.select_rows(graph, axis=1)
        compiled = self._compile(graph)
        capabilities = self._capabilities(
            "stateful",
            context=(plan.kv_budget - REQUEST_BYTES - layout.fixed_bytes) // max(layout.token_bytes, 1),
            budget=plan.kv_budget,
            bytes_per_token=layout.token_bytes,
            layout=self.settings.kv_precision,
        )
        offload = self._offload(layout.size(32))
        if encoder is not None:
            encodes = self._compile(encoder.read_graph())
            return PairEngine(encodes, compiled, layout, capabilities, offload, self.settings.watchdog)
        return StatefulEngine(
            compiled, layout, capabilities, offload, self.settings.watchdog, self.model.rewinds_by_mask
        )

    def _npu(self) -> NpuEngine:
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
        return NpuEngine(self._compile(graph), replace(capabilities, chunk=prompt), self.settings.watchdog)

    def _capabilities(self, kind: str, *, context: int, layout: str, **given: Any) -> Capabilities:
        usual: dict[str, Any] = {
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


def gist(error: BaseException) -> str:
    """An OpenVINO error without the source locations that it passed through."""
    lines = [line.strip() for line in str(error).splitlines()]
    told = [line for line in lines if line and not line.startswith(("Exception from ", "Check '"))]
    return " ".join(told)[:400].rstrip(".") or type(error).__name__
