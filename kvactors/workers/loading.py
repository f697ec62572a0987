"""Getting a model ready for one device's engine."""

from collections.abc import Callable
from dataclasses import dataclass

from kvactors.backends.check.self_check import warm_up
from kvactors.backends.devices import DevicePlan
from kvactors.backends.select import BackendSelector
from kvactors.engine.engine import Loaded
from kvactors.events import Event
from kvactors.models import Model
from kvactors.settings import Settings


@dataclass(frozen=True)
class BackendLoader:
    model: Model
    plan: DevicePlan
    settings: Settings

    def load(self, emit: Callable[[Event], None]) -> Loaded:
        """Chooses, builds and times a backend. `emit` takes its cache's events."""
        backend = BackendSelector(self.model, self.plan, self.settings, emit).build()
        return Loaded(backend, warm_up(backend, self.model.vocab_size))
