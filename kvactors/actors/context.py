"""What all of a runtime's actors share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvactors._base.threads import ThreadPool
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.name_queue import NameQueue
from kvactors.actors.registry import Registry
from kvactors.events import EventLog
from kvactors.settings import Settings
from kvactors.workers.router import Router

if TYPE_CHECKING:
    from kvactors.actors.actor import Actor, Outcome
    from kvactors.actors.mailbox import Envelope
    from kvactors.actors.persistence import Persistence


@dataclass(frozen=True, kw_only=True)
class RuntimeContext:
    settings: Settings
    processor: InputProcessor
    verbs: "Mapping[type, Callable[[Actor, Any, Envelope], Awaitable[Outcome]]]"
    """The function that serves each type of message."""
    router: Router
    registry: Registry
    names: NameQueue
    persistence: "Persistence | None"
    """None if the runtime has no store."""
    events: EventLog
    files: ThreadPool
    callbacks: ThreadPool
    start_task: Callable[[Callable[[], Awaitable[None]]], None]
    """Runs a task on the supervisor's loop. Safe from any thread."""
    lease: Callable[[], object]
    """Returns the object that keeps the runtime open. Handles and unanswered messages hold it."""
