"""Finding devices, and dividing memory and threads among their workers."""

import re
import shutil
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import openvino as ov

from kvactors.backends import host
from kvactors.errors import InvalidRequest
from kvactors.models import cache_dir
from kvactors.settings import Device, EngineName, Settings, parse_size

KINDS = ("CPU", "GPU", "NPU")
INTEL = 0x8086
"""Intel's PCI vendor id."""
MAX_DISK_BUDGET = 16 * 2**30
_FACTS = (
    "FULL_DEVICE_NAME",
    "DEVICE_ARCHITECTURE",
    "DEVICE_TYPE",
    "OPTIMIZATION_CAPABILITIES",
    "GPU_DEVICE_TOTAL_MEM_SIZE",
    "GPU_EXECUTION_UNITS_COUNT",
    "NPU_DRIVER_VERSION",
    "NPU_COMPILER_VERSION",
)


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
    """Whether the user asked for the device, so that it may not be skipped."""
    device_memory: int | None = None
    """The worker's part of a GPU's memory, for weights and KV together."""
    kv_share: float = 0.0
    """If `kv_budget` is the default, the fraction of the memory that it is."""

    @property
    def kind(self) -> str:
        return self.name[:3]

    @property
    def stands_in(self) -> bool:
        """Whether the NPU's pipeline runs on the CPU, for tests."""
        return self.kind == "NPU" and self.properties.get("NPUW_DEVICES") == "CPU"

    def budget_beside(self, weights: int) -> int:
        """The KV budget, once the compiled model has taken that many bytes of a GPU's memory."""
        if self.device_memory is None:
            return self.kv_budget
        return max(0, min(self.kv_budget - int(weights * self.kv_share), self.device_memory - weights))


def present_devices() -> dict[str, str]:
    """The full name of each device that OpenVINO finds."""
    core = ov.Core()
    names = [name for name in core.available_devices if name[:3] in KINDS]
    return {name: str(core.get_property(name, "FULL_DEVICE_NAME")).strip() for name in names}


def default_devices(settings: Settings) -> list[str]:
    """Returns the devices that serve unless the user names some.

    Devices round differently, so a seeded runtime keeps to the CPU. OpenVINO lists other makers' GPUs too,
    but its kernels are written for Intel's.
    """
    if settings.seed is not None:
        return ["CPU"]
    return [name for name in present_devices() if name[:3] != "GPU" or _is_intel(name)]


def _is_intel(gpu: str) -> bool:
    return f"vendor={INTEL:#x}" in str(ov.Core().get_property(gpu, "DEVICE_ARCHITECTURE"))


def describe_device(plan: DevicePlan) -> dict[str, str]:
    """Returns what the plugin tells of the hardware and its driver."""
    core, name = ov.Core(), "CPU" if plan.stands_in else plan.name
    known = core.get_property(name, "SUPPORTED_PROPERTIES")
    return {key: str(core.get_property(name, key)).strip() for key in _FACTS if key in known}


def plan_devices(settings: Settings, sharers: int = 1, skipped: Collection[str] = ()) -> list[DevicePlan]:
    """Divides the machine's memory and threads among the workers.

    `sharers` is how many runtimes with these settings divide the machine. `skipped` names the default
    devices that will not serve, and so get no share.
    """
    wanted = settings.devices or [name for name in default_devices(settings) if name not in skipped]
    devices = [Device(each) if isinstance(each, str) else each for each in wanted]
    for device in devices:
        _check_present(device)
    cpus = sum(device.name.upper() == "CPU" for device in devices)
    # OpenVINO's own default follows the affinity, but knows nothing of a quota or of other workers.
    divided = cpus > 1 or sharers > 1 or host.cpu_quota()
    threads = settings.threads or (max(1, host.cpu_count() // sharers) if divided else None)
    free = host.free_memory() // sharers
    folder = next(path for path in (cache_dir(), *cache_dir().absolute().parents) if path.exists())
    disk = parse_size(settings.disk_budget, min(MAX_DISK_BUDGET, shutil.disk_usage(folder).free // 4))
    others = any(not device.name.upper().startswith("NPU") for device in devices)
    seen: Counter[str] = Counter()
    plans = []
    for device in devices:
        name = device.name.upper()
        seen[name] += 1
        budget = settings.kv_budget if device.kv_budget is None else device.kv_budget
        memory, device_memory = free, None
        if name[:3] == "GPU":
            core = ov.Core()
            memory = core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE") // sharers
            device_memory = memory // sum(other.name.upper() == name for other in devices)
            if core.get_property(name, "DEVICE_TYPE") == ov.properties.device.Type.INTEGRATED:
                memory = min(memory, free)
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
                device_memory=device_memory,
                kv_share=0.25 / len(devices) if budget is None else 0.0,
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
