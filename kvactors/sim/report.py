"""What a simulation found. These structs are also the `--json` output. Times are seconds, sizes bytes."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
import numpy as np

from kvactors.sim.load import Load


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p95: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles | None":
        return cls(*np.percentile(values, [50, 95, 99]).tolist()) if len(values) else None


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """One moment of a run. The counts of users done, requests and tokens are running totals."""

    time: float
    users_active: int
    users_done: int
    requests: int
    failed: int
    tokens: int
    running: int
    queued: int
    kv_device: int
    kv_host: int
    kv_disk: int
    memory: int
    """The resident size, summed over this process and its children."""


class DeviceUse(msgspec.Struct, kw_only=True):
    name: str
    engine: str
    kv_budget: int
    busy_seconds: float = 0.0
    computed_tokens: int = 0
    generated_tokens: int = 0
    restarts: int = 0
    peak_kv_device: int = 0
    peak_kv_host: int = 0
    peak_kv_disk: int = 0


class Report(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    load: Load
    duration: float
    users_finished: int
    """The users who reached the end of their script or chose to leave. The rest met an error."""
    peak_users: int
    requests: int
    errors: dict[str, int]
    """How many requests failed, for each kind of error, named by its first message."""
    actions: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    ttft: Percentiles | None
    itl: Percentiles | None
    tokens_per_second: float
    requests_per_second: float
    goodput: float
    """Requests a second that met the goal."""
    good_share: float
    cache_hit_rate: float
    start_memory: int
    peak_memory: int
    devices: list[DeviceUse]
    timeline: list[Sample]
    started: datetime | None = None
    machine: str = ""
    """Where the users ran: on a cluster, the devices may be elsewhere."""

    @property
    def held(self) -> bool:
        return self.good_share >= self.load.goal.share


class Sweep(msgspec.Struct, frozen=True):
    runs: list[Report]
    """The runs, by rising number of users."""
    capacity: int
    """The most users present at once in the runs before the first that was not held. It may be 0."""
    unfinished: list[int] = []
    """The numbers of users that have no run, because the sweep was cut short."""

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Sweep":
        runs, capacity = sorted(reports, key=lambda report: report.load.users), 0
        for run in runs:
            if not run.held:
                break
            capacity = max(capacity, run.peak_users)
        return cls(runs, capacity)
