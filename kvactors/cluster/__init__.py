"""Conversations spread over Ray actors, each of which runs a runtime of its own."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from kvactors._threads import off_loop
from kvactors._validation import checked
from kvactors.cluster.coordinator import Coordinator, Layout
from kvactors.cluster.node import WorkerInfo
from kvactors.runtime import Runtime
from kvactors.settings import Settings

__all__ = ["Cluster", "WorkerInfo", "open_cluster"]


class Cluster(Runtime):
    """A runtime whose devices belong to Ray workers, from `open_cluster`."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self._coordinator = coordinator

    @property
    def workers(self) -> list[WorkerInfo]:
        return [node.info() for node in self._coordinator.nodes]


@asynccontextmanager
async def open_cluster(
    model: str | os.PathLike[str],
    *,
    workers: int = 2,
    address: str | None = None,
    ray_options: Mapping[str, Any] | None = None,
    start_timeout: float = 600.0,
    **settings: Any,
) -> AsyncIterator[Cluster]:
    """Run `model` on `workers` Ray actors until the block ends. Without `address`, Ray is started here.

    `ray_options` go to each actor's `.options()`. The settings are `open_runtime`'s, for each worker.
    """
    given = {"model": model, "workers": workers, "address": address, "start_timeout": start_timeout}
    layout = checked(given, Layout, "argument")
    start = partial(Coordinator, layout, Settings.parse(settings), ray_options or {})
    cluster = Cluster(await off_loop(start, Coordinator.begin_closing))
    try:
        yield cluster
    finally:
        await cluster.close()
