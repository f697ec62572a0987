"""The caller's view of one worker: whether it is there, what it holds, and requests to it."""

from collections.abc import Callable
from typing import Any, Literal

import anyio
import msgspec
from msgspec.structs import replace

from kvactors.actors.mailbox import Envelope
from kvactors.cluster.launch import import_ray
from kvactors.cluster.prefixes import Prefixes
from kvactors.cluster.wire import Greeting, Outcome, Progress, Pulse, Request
from kvactors.errors import KvActorsError
from kvactors.events import DeviceChanged, DeviceStats, EventLog, KvUse

PULSE_SECONDS = 0.25
State = Literal["up", "restarting", "retired", "closed"]


class WorkerInfo(msgspec.Struct, frozen=True):
    name: str
    state: State
    host: str
    pid: int
    conversations: int
    restarts: int


class Lost(Exception):
    """The worker went away before it answered."""


class Node:
    """It changes only on the coordinator's loop, but any thread may read it."""

    def __init__(self, name: str, handle: Any, greeting: Greeting, events: EventLog) -> None:
        self.name, self._handle, self._events = name, handle, events
        self._errors = import_ray().exceptions
        self._fingerprint = greeting.model.fingerprint
        self.state: State = "up"
        self.failure = ""
        self.epoch = 0
        self.residents: set[str] = set()
        self._meet(greeting)

    @property
    def context(self) -> int:
        return max(device.max_context for device in self._pulse.devices)

    def info(self) -> WorkerInfo:
        return WorkerInfo(self.name, self.state, self._host, self._pid, len(self.residents), self.epoch)

    def label(self, device: str) -> str:
        return f"{self.name}/{device}"

    def devices(self) -> list[DeviceStats]:
        absent: dict[str, Any] = {}
        if self.state != "up":
            nothing = dict.fromkeys(("conversations", "running", "queued", "tokens_per_second"), 0)
            absent = {"state": self.state, "kv": KvUse(), **nothing}
        return [
            replace(device, name=self.label(device.name), restarts=device.restarts + self.epoch, **absent)
            for device in self._pulse.devices
        ]

    async def serve(
        self, request: Request, envelope: Envelope | None, on_progress: Callable[[Progress], None] | None
    ) -> Outcome:
        """Halting `envelope` cancels the request."""
        waiting = True
        if envelope is not None:
            envelope.halted.add_done_callback(
                lambda _: waiting and self._handle.cancel.remote(request.ticket)
            )
        try:
            async for reference in self._handle.serve.remote(request):
                frame = await reference
                if self.epoch != request.epoch:
                    break
                if on_progress is not None:
                    on_progress(frame.rest if isinstance(frame, Outcome) else frame)
                if isinstance(frame, Outcome):
                    self._note(frame.pulse)
                    return frame
        except self._errors.RayError as error:
            self._lose(request.epoch, error)
        finally:
            waiting = False
        raise Lost

    async def watch(self) -> None:
        """Keeps the statistics fresh, and takes the worker back when Ray has restarted it."""
        while self.state != "retired":
            await anyio.sleep(PULSE_SECONDS)
            if self.state == "restarting":
                await self._rejoin()
                continue
            epoch = self.epoch
            try:
                self._note(await self._handle.pulse.remote(epoch))
            except self._errors.RayError as error:
                self._lose(epoch, error)

    def stop(self) -> None:
        self.state = "closed"

    def _meet(self, greeting: Greeting) -> None:
        self._host, self._pid, self._pulse = greeting.host, greeting.pid, greeting.pulse
        self.prefixes = Prefixes(sum(d.kv_budget // max(1, d.bytes_per_token) for d in self._pulse.devices))

    def _note(self, pulse: Pulse) -> None:
        if pulse.number > self._pulse.number:
            self._pulse = pulse
        for event in pulse.events:
            self._events.emit(replace(event, device=self.label(event.device)))
        if self.state == "up" and all(device.state == "retired" for device in pulse.devices):
            self._retire("all its devices were retired")

    def _lose(self, epoch: int, error: Exception) -> None:
        if epoch == self.epoch and self.state == "up":
            self.state, self.failure = "restarting", _first_line(error)
            self.epoch += 1
            self.residents.clear()

    async def _rejoin(self) -> None:
        try:
            # Ray sends this again for as long as the actor may still come back.
            greeting = await self._handle.greet.options(max_task_retries=-1).remote()
        except self._errors.RayError as error:
            greeting = KvActorsError(_first_line(error))
        if isinstance(greeting, KvActorsError):
            self._retire(str(greeting))
        elif greeting.model.fingerprint != self._fingerprint:
            self._retire("it came back with another model")
        else:
            self._meet(greeting)
            self.state = "up"
            self._events.emit(DeviceChanged(device=self.name, change="restarted", reason=self.failure))

    def _retire(self, reason: str) -> None:
        self.state, self.failure = "retired", reason
        self.residents.clear()
        self._events.emit(DeviceChanged(device=self.name, change="retired", reason=reason))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
