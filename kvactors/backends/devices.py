"""Finding devices, and dividing memory and threads among their workers."""

import re
import shutil
from collections import Counter
from dataclasses import dataclass
from typing import Any

import openvino as ov

from kvactors.backends import host
from kvactors.errors import InvalidRequest
from kvactors.models import cache_dir
from kvactors.settings import Device, EngineName, Settings, parse_size

KINDS = ("CPU", "GPU", "NPU")
MAX_DISK_BUDGET = 16 * 2**30


@dataclass(frozen=True, kw_only=True)
class DevicePlan:
    """What one worker gets."""

    label: str
    name: str
    engine: EngineName
    properties: dict[str, Any]
    kv_budget: int
    host_budget: int
    disk_budget: int
    threads: int | None
    required: bool
    """Whether the user asked for it, so that it may not be skipped."""

    @property
    def kind(self) -> str:
        return self.name[:3]


def present_devices() -> dict[str, str]:
    """The full name of each device that OpenVINO finds."""
    core = ov.Core()
    names = [name for name in core.available_devices if name[:3] in KINDS]
    return {name: str(core.get_property(name, "FULL_DEVICE_NAME")).strip() for name in names}


def plan_devices(settings: Settings) -> list[DevicePlan]:
    devices = [Device(d) if isinstance(d, str) else d for d in settings.devices or present_devices()]
    for device in devices:
        _check_present(device)
    cpus = sum(device.name.upper() == "CPU" for device in devices)
    # OpenVINO's own default follows the affinity, but knows nothing of a quota or of other workers.
    threads = settings.threads or (host.cpu_count() if cpus > 1 or host.cpu_quota() else None)
    free = host.free_memory()
    folder = next(path for path in (cache_dir(), *cache_dir().absolute().parents) if path.exists())
    disk = parse_size(settings.disk_budget, min(MAX_DISK_BUDGET, shutil.disk_usage(folder).free // 4))
    others = any(not device.name.upper().startswith("NPU") for device in devices)
    seen: Counter[str] = Counter()
    plans = []
    for device in devices:
        name = device.name.upper()
        seen[name] += 1
        budget = settings.kv_budget if device.kv_budget is None else device.kv_budget
        memory = (
            free
            if name[:3] != "GPU"
            else min(free, ov.Core().get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE"))
        )
        plans.append(
            DevicePlan(
                label=name if seen[name] == 1 else f"{name}#{seen[name]}",
                name=name,
                # An NPU has an engine of its own, so the runtime's choice is for the others, if any.
                engine=device.engine or ("auto" if name[:3] == "NPU" and others else settings.engine),
                properties=device.properties,
                kv_budget=parse_size(budget, memory // 4 // len(devices)),
                host_budget=parse_size(settings.host_budget, free // 8) // len(devices),
                disk_budget=disk // len(devices),
                threads=max(1, threads // cpus) if threads and name == "CPU" else None,
                required=settings.devices is not None,
            )
        )
    return plans


def _check_present(device: Device) -> None:
    name = device.name.upper()
    if name == "CPU" or (name == "NPU" and device.properties.get("NPUW_DEVICES") == "CPU"):
        return
    present = present_devices()
    spellings = {*present, *(f"{known}.0" for known in present), *(known[:3] for known in present)}
    if name not in spellings:
        problem = "is not present" if re.fullmatch(r"[GN]PU(\.\d+)?", name) else "is unknown"
        raise InvalidRequest(f"The device {device.name!r} {problem}. This machine has: {', '.join(present)}.")
