"""The caller's connection to one Ray actor: commands out, reports in, and taking it back after a restart."""

import pickle
from collections import deque
from typing import Any, Literal

import anyio
import msgspec
from msgspec.structs import replace

from kvactors._base.threads import News
from kvactors.backends.cost_model import StepCostModel
from kvactors.cluster.launch import import_ray
from kvactors.cluster.remote import RemoteWorker
from kvactors.cluster.wire import REPORT_SECONDS, Command, Greeting, Report, take_all
from kvactors.errors import KvActorsError
from kvactors.events import DeviceChanged, EventLog
from kvactors.workers.watchdog import Watchdog

State = Literal["up", "restarting", "retired", "closed"]
Speeds = dict[tuple[str, str, str], StepCostModel]
"""A cost model for each machine, device and engine. Workers share it, so that noise moves no job."""


class WorkerInfo(msgspec.Struct, frozen=True):
    name: str
    state: State
    host: str
    pid: int
    conversations: int
    restarts: int


class Node:
    """A node changes only on the supervisor's loop, but any thread may read it and send commands."""

    def __init__(
        self, name: str, handle: Any, greeting: Greeting, events: EventLog, speeds: Speeds, patience: float
    ) -> None:
        """An actor that sends no report for `patience` seconds counts as frozen."""
        self._patience, self._watchdog = max(patience, 4 * REPORT_SECONDS), Watchdog()
        self._name, self._handle, self._greeting = name, handle, greeting
        self._events, self._speeds = events, speeds
        self._state: State = "up"
        self._restarts = 0
        self._outbox: deque[Command] = deque()
        self._news = News()
        self.workers = {d.stats.name: RemoteWorker(name, d, self._send) for d in greeting.report.devices}
        self._note(greeting.report)

    def info(self) -> WorkerInfo:
        greeting, residents = self._greeting, sum(len(worker.residents) for worker in self.workers.values())
        return WorkerInfo(self._name, self._state, greeting.host, greeting.pid, residents, self._restarts)

    async def run(self) -> None:
        while self._state == "up":
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._send_commands)
                    group.start_soon(self._watch)
                    while any(worker.alive for worker in self.workers.values()):
                        self._watchdog.allow(self._patience)
                        self._note(pickle.loads(await self._handle.report.remote(self._greeting.session)))
                    group.cancel_scope.cancel()
                self._lose("retired", "all its devices were retired")
            except ExceptionGroup as errors:
                await self._rejoin(_first_line(errors.exceptions[0]))

    def stop(self) -> None:
        self._lose("closed", "the runtime is closed")

    def _send(self, command: Command) -> None:
        self._outbox.append(command)
        self._news.announce()

    async def _send_commands(self) -> None:
        while True:
            await self._news.until(lambda: self._outbox)
            await self._handle.obey.remote(self._greeting.session, pickle.dumps(take_all(self._outbox)))

    async def _watch(self) -> None:
        """Ray itself takes over a minute to notice a process that lives but does not answer."""
        while not self._watchdog.expired():
            await anyio.sleep(0.1)
        import_ray().kill(self._handle, no_restart=False)
        raise TimeoutError(f"it did not answer for {self._patience:g} s")

    def _note(self, report: Report) -> None:
        for device in report.devices:
            hardware = self._greeting.host, device.stats.name.partition("#")[0], device.stats.engine
            shared = self._speeds.setdefault(hardware, device.cost_model)
            if report.answers:
                vars(shared).update(vars(device.cost_model))
            self.workers[device.stats.name].note(device._replace(cost_model=shared))
        for (name, seq_id), usage in report.usage.items():
            self.workers[name].note_usage(seq_id, usage)
        for event in report.events:
            self._events.emit(replace(event, device=f"{self._name}/{event.device}"))
        for ticket, answer in report.answers:
            for worker in self.workers.values():
                worker.receive(ticket, answer)

    async def _rejoin(self, reason: str) -> None:
        self._restarts += 1
        self._lose("restarting", reason)
        try:
            # Ray sends this again for as long as the actor may still come back.
            greeting = await self._handle.greet.options(max_task_retries=-1).remote()
        except import_ray().exceptions.RayError as error:
            greeting = KvActorsError(_first_line(error))
        if isinstance(greeting, KvActorsError):
            self._lose("retired", str(greeting))
        elif _identity(greeting) != _identity(self._greeting):
            self._lose("retired", "it came back with another model or other devices")
        else:
            self._greeting, self._state = greeting, "up"
            self._note(greeting.report)
            self._events.emit(DeviceChanged(device=self._name, change="restarted", reason=reason))

    def _lose(self, state: Literal["restarting", "retired", "closed"], reason: str) -> None:
        self._state = state
        self._outbox.clear()
        for worker in self.workers.values():
            worker.lose(state, reason)
        if state == "retired":
            self._events.emit(DeviceChanged(device=self._name, change="retired", reason=reason))


def _identity(greeting: Greeting) -> object:
    return greeting.model.fingerprint, [device.stats.name for device in greeting.report.devices]


def _first_line(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raised in its traceback.
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
