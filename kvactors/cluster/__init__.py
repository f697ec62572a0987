"""Conversations spread over Ray actors, whose devices are workers like any other."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Unpack, cast

from kvactors._base.help import lists_keywords
from kvactors._base.validation import checked
from kvactors.api.runtime import Runtime, running
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cluster.coordinator import ClusterSpec, RemoteWorkers
from kvactors.cluster.node import WorkerInfo

__all__ = ["Cluster", "WorkerInfo", "open_cluster"]


class Cluster(Runtime):
    """A runtime whose devices belong to Ray workers, from `open_cluster`."""

    @property
    def workers(self) -> list[WorkerInfo]:
        return [node.info() for node in cast(RemoteWorkers, self._supervisor.group).nodes]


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
    make_workers = partial(RemoteWorkers, checked(given, ClusterSpec, "argument"), ray_options or {})
    async with running(Cluster, make_workers, settings) as cluster:
        yield cluster
