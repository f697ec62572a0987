"""The memory and cores that this process may use, which in a container are fewer than the machine's."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def free_memory() -> int:
    """Returns the free bytes. File pages that have not been used lately count as free, as in the kernel."""
    free: int = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        if limit := _number(folder, "memory.max", "memory.limit_in_bytes"):
            words = _words(folder, "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            reclaimable = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
            used = _number(folder, "memory.current", "memory.usage_in_bytes") - reclaimable
            free = min(free, max(0, limit - used))
    return free


def cpu_count() -> int:
    """Physical cores, within the process's affinity and CPU quota."""
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(process, "cpu_affinity"):  # macOS has none.
        cores = min(cores, len(process.cpu_affinity() or ()) or cores)
    return min(cores, cpu_quota() or cores)


def cpu_quota() -> int | None:
    """The cgroup's CPU limit in cores, rounded up, if it has one."""
    quotas = []
    for folder in _cgroups("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's cgroup and its ancestors, whose limits all apply, as v2 and as v1 mounts them."""
    for line in _words(OWN_CGROUPS.parent, OWN_CGROUPS.name):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / each for each in (own, *own.parents))


def _number(folder: Path, *names: str) -> int:
    """Returns the number in a cgroup's file, or 0 if there is no such file, or it says "max"."""
    return next((int(word) for word in _words(folder, *names) if word.isdigit()), 0)


def _words(folder: Path, *names: str) -> list[str]:
    words = []
    for name in names:
        try:
            words += (folder / name).read_text("utf-8").split()
        except OSError:
            continue
    return words
