"""Starting a cluster's Ray actors. Ray places and restarts them; the usual router sends them jobs."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
from msgspec import Meta
from msgspec.structs import replace

from kvactors.cluster.host import Host
from kvactors.cluster.launch import connection, import_ray
from kvactors.cluster.node import Node, Speeds
from kvactors.cluster.wire import Greeting
from kvactors.engine.sequence import SequenceFactory
from kvactors.errors import DeviceFailed, InvalidRequest, KvActorsError, ModelError
from kvactors.events import EventLog
from kvactors.settings import Settings
from kvactors.templates.model_text import ModelText


class ClusterSpec(msgspec.Struct, frozen=True):
    """The arguments of `open_cluster` that are not a runtime's settings."""

    model: str
    workers: Annotated[int, Meta(ge=1, le=1024)]
    address: Annotated[str, Meta(min_length=1)] | None
    start_timeout: Annotated[float, Meta(gt=0, le=86400)]


class RemoteWorkers:
    def __init__(
        self, spec: ClusterSpec, ray_options: Mapping[str, Any], settings: Settings, events: EventLog
    ) -> None:
        """Blocks until every worker is ready."""
        ray = import_ray()
        local = spec.address is None and not ray.is_initialized()
        arguments = spec.model, replace(settings, on_event=None), spec.workers if local else 1
        with ExitStack() as stack:
            stack.enter_context(connection.use(spec.address, spec.workers))
            handles = [_start_host(ray, *arguments, ray_options) for _ in range(spec.workers)]
            for handle in handles:
                stack.callback(ray.kill, handle)
            greetings = _greetings(ray, handles, spec.start_timeout)
            self.model = model = greetings[0].model
            self.text = ModelText(model.tokenizer, model.eos_tokens)
            self.sequences = SequenceFactory(self.text.tokenizer, model.vocab_size, self.text.eos_tokens)
            speeds: Speeds = {}
            self.nodes = [
                Node(f"W{index}", handle, greeting, events, speeds, settings.watchdog)
                for index, (handle, greeting) in enumerate(zip(handles, greetings, strict=True))
            ]
            self.workers = [worker for node in self.nodes for worker in node.workers.values()]
            self._resources = stack.pop_all()

    def start(self) -> None:
        """Does nothing, as each worker has started in its own process."""

    async def watch(self) -> None:
        async with anyio.create_task_group() as group:
            for node in self.nodes:
                group.start_soon(node.run)

    def stop(self) -> None:
        for node in self.nodes:
            node.stop()
        self._resources.close()


def _start_host(
    ray: Any, model: str, settings: Settings, sharers: int, ray_options: Mapping[str, Any]
) -> Any:
    options = {
        "num_cpus": 1,
        "scheduling_strategy": "SPREAD",
        "max_restarts": settings.max_restarts,
        **ray_options,
    }
    try:
        actor = ray.remote(Host).options(**options)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"Invalid ray_options: {error}") from None
    settings = replace(settings, draft=settings.draft and _anchored(settings.draft))
    return actor.remote(_anchored(model), settings, sharers)


def _anchored(source: str) -> str:
    """Makes a path absolute, as a worker has a working folder of its own. A hub id stays as it is."""
    return str(Path(source).resolve()) if os.path.exists(source) else source  # noqa: PTH110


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
