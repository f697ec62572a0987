"""One way to run a model on a device. `select.py` tries a device's candidates in order."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from kvactors.backends.devices import DevicePlan
from kvactors.backends.runner import Backend
from kvactors.errors import InvalidRequest, ModelError
from kvactors.events import Kernels
from kvactors.kvcache.base import Capabilities
from kvactors.kvcache.block_pool import Pages
from kvactors.kvcache.hybrid import paged_cache
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import PagedCache
from kvactors.models import Model, cache_dir
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")
CHUNK = 256
"""The default `prefill_chunk`. A larger one reads the weights less often, and holds replies up longer."""


@dataclass(frozen=True)
class Candidate(ABC):
    """Making a candidate costs nothing. `build` compiles or packs the model, and pairs it with a KV cache."""

    model: Model
    plan: DevicePlan
    settings: Settings
    kernels_note: str = ""
    """For statistics: the instruction set of the native kernels, or why they are not in use."""

    engine: ClassVar[Literal["paged", "stateful", "npu"]]
    kernels: ClassVar[Kernels]
    title: ClassVar[str]
    """What messages call the candidate."""

    def obstacle(self) -> str | None:
        """Returns why the candidate cannot run the model, if that is known without building anything."""
        return None

    @abstractmethod
    def build(self) -> Backend:
        """Raises RuntimeError or Fault if the next candidate should be tried."""

    def warn_of_fallback(self, reason: str) -> None:
        """Tells the user that a later candidate serves in place of this one."""
        logger.warning("%s does without %s, because %s.", self.plan.label, self.title, reason)

    def _paged_cache(self, pages: Pages, layout: str, budget: int) -> PagedCache:
        self._require(budget, pages.page_bytes)
        capabilities = self._capabilities(
            context=pages.capacity * pages.page_tokens,
            budget=pages.capacity * pages.page_bytes,
            bytes_per_token=pages.page_bytes // pages.page_tokens,
            layout=layout,
            rows=self.settings.max_batch,
            shares=True,
        )
        return paged_cache(pages, capabilities, self._offload(pages.page_bytes))

    def _capabilities(self, *, context: int, layout: str, **given: Any) -> Capabilities:
        usual: dict[str, Any] = {
            "kernels": self.kernels,
            "kernels_note": self.kernels_note,
            "rows": 1,
            "active": self.settings.max_batch,
            "chunk": self.settings.prefill_chunk or CHUNK,
            "chunk_beside_replies": self.settings.prefill_chunk or CHUNK // 2,
        }
        kind, rounded = self.engine, self.kernels == "stock" and not self.settings.exact
        layout = f"{kind}/{layout}/{self.model.fingerprint}" + "/rounded" * rounded
        return Capabilities(
            kind=kind, context=min(context, self.model.max_context), layout=layout, **usual | given
        )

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
