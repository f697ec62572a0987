"""The coordinator owns a cluster's workers and its conversations' logs. Ray places and restarts workers."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
import psutil
from msgspec import Meta
from msgspec.structs import replace

from kvactors._threads import settle, wait
from kvactors.actors.history import History
from kvactors.actors.input_processor import InputProcessor
from kvactors.actors.mailbox import Envelope
from kvactors.actors.registry import Registry
from kvactors.cluster.host import Host
from kvactors.cluster.launch import connection, import_ray
from kvactors.cluster.node import Node
from kvactors.cluster.placement import Place, Placement
from kvactors.cluster.proxy import Proxy
from kvactors.cluster.seat import NOTHING, Seat
from kvactors.cluster.wire import Greeting
from kvactors.errors import DeviceFailed, InvalidRequest, KvActorsError, ModelError
from kvactors.events import DeviceStats, EventLog
from kvactors.kvcache.base import KvImage
from kvactors.options import Options
from kvactors.settings import Settings
from kvactors.text.transcript import Transcript

MAX_REQUESTS = 100_000
"""In progress on one worker. At Ray's default of 1,000, a cancel could wait behind the replies."""


class Layout(msgspec.Struct, frozen=True):
    model: str
    workers: Annotated[int, Meta(ge=1, le=1024)]
    address: Annotated[str, Meta(min_length=1)] | None
    start_timeout: Annotated[float, Meta(gt=0, le=86400)]


class Coordinator(Registry[Proxy]):
    def __init__(self, layout: Layout, settings: Settings, ray_options: Mapping[str, Any]) -> None:
        """Blocks until every worker is ready."""
        super().__init__(EventLog(settings.on_event))
        self.settings = settings
        ray = import_ray()
        local = layout.address is None and not ray.is_initialized()
        theirs = replace(_shared(settings, layout.workers) if local else settings, on_event=None)
        with ExitStack() as stack:
            stack.enter_context(connection.use(layout.address, layout.workers))
            handles = [_start_host(ray, layout.model, theirs, ray_options) for _ in range(layout.workers)]
            for handle in handles:
                stack.callback(ray.kill, handle)
            greetings = _greetings(ray, handles, layout.start_timeout)
            self.processor = InputProcessor(greetings[0].model)
            self.nodes = [
                Node(f"W{index}", handle, greeting, self.events)
                for index, (handle, greeting) in enumerate(zip(handles, greetings, strict=True))
            ]
            self._resources = stack.pop_all()
        self.placement = Placement(self.nodes)
        self.start_task = self._start_loop()

    @property
    def context(self) -> int:
        """What every worker can serve, as a conversation may have to go to any of them."""
        return min(node.context for node in self.nodes)

    def device_stats(self) -> list[DeviceStats]:
        return [device for node in self.nodes for device in node.devices()]

    async def admit(
        self, name: str | None, log: Transcript, options: Options, device: str | None, image: KvImage | None
    ) -> Proxy:
        place = None if device is None else self.placement.named(device)
        proxy = self.enrol(name, History(log), options, place, image)
        envelope = Envelope(NOTHING)
        try:
            proxy.ready.set_result(None)
            proxy.mailbox.post(envelope, waits=True)
            await wait(envelope.outcome)
        except BaseException:
            await settle(proxy.mailbox.close().outcome)
            raise
        return proxy

    def enrol(
        self, name: str | None, history: History, options: Options, place: Place | None, image: KvImage | None
    ) -> Proxy:
        def make(free: str) -> Proxy:
            return Proxy(self, free, history, options, Seat(self.placement, free, place, image))

        return self.register(name, make)

    async def _watch(self) -> None:
        async with anyio.create_task_group() as group:
            for node in self.nodes:
                group.start_soon(node.watch)

    def _stop(self) -> None:
        for node in self.nodes:
            node.stop()
        self._resources.close()


def _shared(settings: Settings, workers: int) -> Settings:
    """Workers on one machine divide what a runtime alone there would take."""
    free, cores = psutil.virtual_memory().available, psutil.cpu_count(logical=False) or 1
    devices = len(settings.devices or "1")
    defaults = {
        "threads": max(1, cores // workers),
        "kv_budget": free // 4 // workers // devices,
        "host_budget": free // 8 // workers,
    }
    return replace(settings, **{k: value for k, value in defaults.items() if getattr(settings, k) is None})


def _start_host(ray: Any, model: str, settings: Settings, ray_options: Mapping[str, Any]) -> Any:
    options = {
        "num_cpus": 1,
        "scheduling_strategy": "SPREAD",
        "max_restarts": settings.max_restarts,
        "max_concurrency": MAX_REQUESTS,
        **ray_options,
    }
    try:
        actor = ray.remote(Host).options(**options)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"Invalid ray_options: {error}") from None
    # A worker has a working folder of its own.
    return actor.remote(str(Path(model).resolve()) if os.path.isdir(model) else model, settings)  # noqa: PTH112


def _greetings(ray: Any, handles: list[Any], timeout: float) -> list[Greeting]:
    try:
        greetings: list[Greeting] = ray.get([handle.greet.remote() for handle in handles], timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise DeviceFailed(
            f"The workers were not ready after {timeout:g} s. Ray has {ray.available_resources()} free. "
            "Ask for fewer workers or other ray_options, or raise start_timeout."
        ) from None
    except ray.exceptions.RayError as error:
        raise DeviceFailed(f"A worker did not start. Is kvactors installed there? {error}") from None
    for greeting in greetings:
        if isinstance(greeting, KvActorsError):
            raise greeting
        if greeting.model.fingerprint != greetings[0].model.fingerprint:
            raise ModelError(f"{greeting.host} and {greetings[0].host} have different weights for the model.")
    return greetings
