"""What all of a runtime's actors share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvactors._base.threads import ThreadPool
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.name_queue import NameQueue
from kvactors.actors.registry import Registry
from kvactors.events import EventLog
from kvactors.settings import Settings
from kvactors.workers.router import Router

if TYPE_CHECKING:
    from kvactors.actors.actor import Actor
    from kvactors.actors.persistence import Persistence


@dataclass(frozen=True, kw_only=True)
class RuntimeContext:
    settings: Settings
    processor: InputProcessor
    router: Router
    registry: "Registry[Actor]"
    names: NameQueue
    persistence: "Persistence | None"
    """None without a store."""
    events: EventLog
    files: ThreadPool
    callbacks: ThreadPool
    start_task: Callable[[Callable[[], Awaitable[None]]], None]
    """Runs a task on the supervisor's loop. Safe from any thread."""
    lease: Callable[[], object]
    """Gives what keeps the runtime open. Handles and unanswered messages hold it; actors do not."""
