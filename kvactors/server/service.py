"""What all of an app's requests share."""

from dataclasses import dataclass

from kvactors.api.runtime import Runtime
from kvactors.server.access import ApiKeys, Sites
from kvactors.server.admission import Admission
from kvactors.server.metrics import Metrics
from kvactors.server.response_store import ResponseStore


@dataclass(frozen=True, kw_only=True)
class Service:
    rt: Runtime
    model_names: list[str]
    created: int
    sites: Sites
    keys: ApiKeys
    admission: Admission
    max_body: int
    client_timeout: float
    metrics: Metrics
    responses: ResponseStore
