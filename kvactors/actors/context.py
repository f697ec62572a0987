"""What all of a runtime's actors share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvactors.actors.binding import Router
from kvactors.actors.input_processor import InputProcessor
from kvactors.events import EventLog
from kvactors.settings import Settings


@dataclass(frozen=True)
class RuntimeContext:
    settings: Settings
    processor: InputProcessor
    router: Router
    events: EventLog
    start_task: Callable[[Callable[[], Awaitable[None]]], None]
    """Runs a task under the supervisor. Safe from any thread."""
