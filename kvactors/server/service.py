"""The state that all of an app's requests share."""

from dataclasses import dataclass

from kvactors.api.runtime import Runtime
from kvactors.server.access import ApiKeys
from kvactors.server.admission import Admission
from kvactors.server.errors import ApiError
from kvactors.server.metrics import Metrics
from kvactors.server.response_store import ResponseStore


@dataclass(frozen=True, kw_only=True)
class Service:
    rt: Runtime
    model_names: list[str]
    created: int
    keys: ApiKeys
    admission: Admission
    max_body: int
    client_timeout: float
    metrics: Metrics
    responses: ResponseStore

    def served(self, name: str) -> str:
        """Returns `name`, or raises a 404 if it is not one of the model's."""
        if name not in self.model_names:
            message = f"The model {name!r:.200} is not served here. Ask for {self.model_names[0]!r}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return name
