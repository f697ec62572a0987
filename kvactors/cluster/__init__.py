"""Conversations spread over Ray actors, whose devices are workers like any other."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Unpack

from kvactors._base.help import lists_keywords
from kvactors._base.threads import in_new_thread
from kvactors._base.validation import checked
from kvactors.actors.supervisor import Supervisor
from kvactors.api.runtime import Runtime
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cluster.coordinator import ClusterSpec, RemoteWorkers
from kvactors.cluster.node import WorkerInfo
from kvactors.events import EventLog
from kvactors.settings import Settings

__all__ = ["Cluster", "WorkerInfo", "open_cluster"]


class Cluster(Runtime):
    """A runtime whose devices belong to Ray workers, from `open_cluster`."""

    def __init__(self, group: RemoteWorkers, settings: Settings, events: EventLog) -> None:
        super().__init__(Supervisor(group, settings, events))
        self._nodes = group.nodes

    @property
    def workers(self) -> list[WorkerInfo]:
        return [node.info() for node in self._nodes]


@asynccontextmanager
@lists_keywords
async def open_cluster(
    model: str | os.PathLike[str],
    *,
    workers: int = 2,
    address: str | None = None,
    ray_options: Mapping[str, Any] | None = None,
    start_timeout: float = 600.0,
    **settings: Unpack[SettingKeywords],
) -> AsyncIterator[Cluster]:
    """Run `model` on `workers` Ray actors until the block ends. Without `address`, Ray is started here.

    `ray_options` go to each actor's `.options()`. The settings are `open_runtime`'s, for each worker.
    """
    given = {"model": model, "workers": workers, "address": address, "start_timeout": start_timeout}
    spec, parsed = checked(given, ClusterSpec, "argument"), Settings.parse(settings)
    events = EventLog(parsed.on_event)
    cluster = await in_new_thread(
        lambda: Cluster(RemoteWorkers(spec, parsed, ray_options or {}, events), parsed, events),
        lambda started: started._supervisor.begin_closing(),
    )
    try:
        yield cluster
    finally:
        await cluster.close()
