"""What the router knows of a worker, whether its device is in this process or on another machine."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvactors._base.threads import Promise
from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.jobs import Job, KvOp, Phase, Update
from kvactors.engine.sequence import Sequence
from kvactors.events import DeviceState, DeviceStats, KvUse
from kvactors.kvcache.base import CacheKey, CacheUsage, Capabilities, KvImage, Tokens

Call = Promise[KvImage | None]
"""The outcome of a KV operation: an image for an Export, and otherwise None."""


class Assignment:
    """One job on one worker. If it ends before the job is finished, the job can go on anywhere."""

    def __init__(self, seq_id: int, job: Job, deliver: Callable[[Update], None]) -> None:
        """`deliver` runs in the worker's thread, so it must be quick and call no user code."""
        self.seq_id, self.job, self._deliver = seq_id, job, deliver
        self.last = Update()
        self.sequence: Sequence | None = None
        """The job's progress, if it runs in this process."""
        self.ended: Promise[None] = Promise()
        self.lost = False
        """Whether the assignment ended because its worker's process died."""
        self._lock = threading.Lock()

    @property
    def phase(self) -> Phase:
        return (self.sequence or self.last).phase

    def receive(self, update: Update) -> None:
        with self._lock:
            if not self.ended.done():
                self.last = update
                self._deliver(update)
        if update.finished or self.ended.done():
            self.ended.set(None)

    def end(self) -> None:
        """Ends the assignment at once, and has the device drop the job after the step that it is in.

        On return nothing more is delivered, even by a thread that was given up for hung.
        """
        with self._lock:
            self.ended.set(None)


class Worker(ABC):
    """Runs jobs and KV operations in the order given. No method waits for the device."""

    capabilities: Capabilities
    cost_model: StepCostModel
    copy_cost = 0.05
    """The cost of moving a token's KV to or from this worker, as a share of computing that KV."""
    reachable = True
    """False while the worker's process is being replaced. Jobs are still taken, and wait."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.state: DeviceState = "idle"
        self.failure = ""
        self.load = 0.0
        """An estimate of the seconds of work that the worker has been given."""
        self.residents: set[int] = set()
        """The seq_id of each conversation that lives here."""
        self.moves = 0
        self._ttft: float | None = None
        self._assigned: set[Assignment] = set()
        self._calls: set[Call] = set()
        """Both sets hold what has not ended. Any thread may change them, so a loop takes a copy."""

    @property
    def alive(self) -> bool:
        return self.state not in ("retired", "closed")

    @property
    def backlog(self) -> int:
        return len(self._assigned)

    def submit(self, assignment: Assignment) -> None:
        """Starts a job. A worker that is retired or closed ends the assignment at once."""
        self._assigned.add(assignment)
        assignment.ended.listen(partial(self._assigned.discard, assignment))
        if self.alive:
            self._start(assignment)
        else:
            assignment.end()

    def call(self, op: KvOp) -> Call:
        """Starts a KV operation. A device that has failed or is restarting answers None at once."""
        call: Call = Promise()
        self._calls.add(call)
        call.listen(partial(self._calls.discard, call))
        if self.alive:
            self._apply(op, call)
        if self.state != "idle":
            call.set(None)
        return call

    def note_ttft(self, seconds: float) -> None:
        self._ttft = seconds if self._ttft is None else 0.8 * self._ttft + 0.2 * seconds

    def stats(self) -> DeviceStats:
        device, backlog = self._device_stats(), self.backlog
        running = min(device.running, backlog)
        return replace(
            device,
            name=self.label,
            state="busy" if self.state == "idle" and backlog else self.state,
            kv=self.kv_use(),
            conversations=len(self.residents),
            running=running,
            queued=backlog - running,
            ttft=self._ttft,
            moves=self.moves,
        )

    @abstractmethod
    def cache_usage(self, seq_id: int) -> CacheUsage: ...

    @abstractmethod
    def kv_use(self) -> KvUse: ...

    @abstractmethod
    def match_prefix(self, tokens: Tokens, key: CacheKey) -> int:
        """How much of `tokens` a new conversation with that key would get from the prefix cache."""

    @abstractmethod
    def _device_stats(self) -> DeviceStats:
        """Returns the device's statistics, apart from the fields that `stats` fills in."""

    @abstractmethod
    def _start(self, assignment: Assignment) -> None:
        """Sends the job to the device, and arranges for it to be dropped there when the assignment ends."""

    @abstractmethod
    def _apply(self, op: KvOp, call: Call) -> None: ...

    def _drop_calls(self) -> None:
        for call in self._calls.copy():
            call.set(None)

    def _drop_work(self, *, lost: bool = False) -> None:
        """Hands every job back, for the router to place elsewhere."""
        for assignment in self._assigned.copy():
            assignment.lost = lost
            assignment.end()
        self._drop_calls()
