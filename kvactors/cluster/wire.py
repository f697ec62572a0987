"""What passes between the caller's process and a Ray actor. Only KV and jobs do: no conversation."""

from collections import deque
from typing import NamedTuple, TypeVar

from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.jobs import Job, KvOp, Update
from kvactors.events import DeviceStats, Event
from kvactors.kvcache.base import CacheUsage, Capabilities, KvImage
from kvactors.models import Model

T = TypeVar("T")
REPORT_SECONDS = 0.25
"""An actor reports at least this often, even in the middle of a step."""


class Submit(NamedTuple):
    ticket: int
    device: str
    seq_id: int
    job: Job


class Abort(NamedTuple):
    ticket: int


class Apply(NamedTuple):
    ticket: int
    device: str
    op: KvOp


Command = Submit | Abort | Apply


class DeviceReport(NamedTuple):
    stats: DeviceStats
    capabilities: Capabilities
    cost_model: StepCostModel
    failure: str


class Report(NamedTuple):
    """What has happened in an actor since its last report."""

    answers: list[tuple[int, Update | KvImage | None]]
    """Tickets, each with a job's update, None once the job has ended, or an operation's result."""
    usage: dict[tuple[str, int], CacheUsage]
    """The KV of the conversations that the answers concern, by device and seq_id."""
    devices: list[DeviceReport]
    events: list[Event]


class Greeting(NamedTuple):
    session: str
    """A token for every later call, so that neither side mistakes a restarted peer for the one it knew."""
    model: Model
    """The model with its tokenizer and without its graph, so that the caller needs no files."""
    host: str
    pid: int
    report: Report


def take_all(queue: deque[T]) -> list[T]:
    """Empties a queue to which other threads may be appending."""
    return [queue.popleft() for _ in range(len(queue))]
