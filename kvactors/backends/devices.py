"""Finding devices, and dividing memory and threads among their workers."""

import logging
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import openvino as ov

from kvactors.backends import host
from kvactors.errors import InvalidRequest
from kvactors.models import cache_dir
from kvactors.settings import Device, EngineName, Settings, parse_size

logger = logging.getLogger("kvactors")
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
    """One worker's device, and its share of the machine."""

    label: str
    """The worker's name, such as "CPU#2". `name` is OpenVINO's for the device."""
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


def describe_device(plan: DevicePlan) -> dict[str, str]:
    """Returns what the plugin tells of the hardware and its driver."""
    core, name = ov.Core(), "CPU" if plan.stands_in else plan.name
    known = core.get_property(name, "SUPPORTED_PROPERTIES")
    return {key: str(core.get_property(name, key)).strip() for key in _FACTS if key in known}


class DevicePlanner:
    """Finds the devices once, and divides memory and threads among those that are not skipped."""

    def __init__(self, settings: Settings, sharers: int = 1) -> None:
        """`sharers` is how many runtimes with these settings divide the machine."""
        self.settings, self._sharers = settings, sharers
        wanted = settings.devices or self._defaults()
        self._devices = [Device(each) if isinstance(each, str) else each for each in wanted]
        for device in self._devices:
            self._check_present(device)

    def skip(self, plan: DevicePlan, reason: str) -> None:
        """Leaves a detected device out of later plans, so that it takes no share of the budget."""
        logger.warning("Skipping %s: %s", plan.label, reason)
        self._devices = [device for device in self._devices if device.name != plan.name]

    def plans(self) -> list[DevicePlan]:
        settings, sharers = self.settings, self._sharers
        names = [device.name.upper().replace("CPU.0", "CPU") for device in self._devices]
        # OpenVINO's own default follows the affinity, but knows nothing of a quota or of other workers.
        divided = names.count("CPU") > 1 or sharers > 1 or host.cpu_quota()
        threads = settings.threads or (max(1, host.cpu_count() // sharers) if divided else None)
        free = host.free_memory() // sharers
        folder = next(path for path in (cache_dir(), *cache_dir().absolute().parents) if path.exists())
        disk = parse_size(settings.disk_budget, min(MAX_DISK_BUDGET, shutil.disk_usage(folder).free // 4))
        others = any(name[:3] != "NPU" for name in names)
        plans = []
        for index, (name, device) in enumerate(zip(names, self._devices, strict=True)):
            budget = settings.kv_budget if device.kv_budget is None else device.kv_budget
            memory, device_memory = free, None
            if name[:3] == "GPU":
                memory = self._core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE") // sharers
                device_memory = memory // names.count(name)
                if self._core.get_property(name, "DEVICE_TYPE") == ov.properties.device.Type.INTEGRATED:
                    memory = min(memory, free)
            earlier = names[:index].count(name)
            plans.append(
                DevicePlan(
                    label=f"{name}#{earlier + 1}" if earlier else name,
                    name=name,
                    # An NPU has an engine of its own, so the runtime's choice is for the others, if any.
                    engine=device.engine or ("auto" if name[:3] == "NPU" and others else settings.engine),
                    properties=device.properties,
                    kv_budget=parse_size(budget, memory // 4 // len(names)),
                    host_budget=parse_size(settings.host_budget, free // 8) // len(names),
                    disk_budget=disk // len(names),
                    threads=max(1, threads // names.count(name)) if threads and name == "CPU" else None,
                    required=settings.devices is not None,
                    device_memory=device_memory,
                    kv_share=0.25 / len(names) if budget is None else 0.0,
                )
            )
        return plans

    @cached_property
    def _core(self) -> ov.Core:
        """One Core answers every question, as each new one loads the plugins and their drivers again."""
        return ov.Core()

    @cached_property
    def _present(self) -> list[str]:
        return [name for name in self._core.available_devices if name[:3] in KINDS]

    def _defaults(self) -> list[str]:
        """Returns the devices that serve unless the user names some.

        Devices round differently, so a seeded runtime keeps to the CPU. OpenVINO lists other makers' GPUs
        too, but its kernels are written for Intel's.
        """
        if self.settings.seed is not None:
            return ["CPU"]
        return [name for name in self._present if name[:3] != "GPU" or self._is_intel(name)]

    def _is_intel(self, gpu: str) -> bool:
        return f"vendor={INTEL:#x}" in str(self._core.get_property(gpu, "DEVICE_ARCHITECTURE"))

    def _check_present(self, device: Device) -> None:
        name = device.name.upper()
        if name == "CPU" or (name == "NPU" and device.properties.get("NPUW_DEVICES") == "CPU"):
            return
        if not any(name in (known, f"{known}.0", known[:3]) for known in self._present):
            problem = "is not present" if re.fullmatch(r"[GN]PU(\.\d+)?", name) else "is unknown"
            present = ", ".join(self._present)
            raise InvalidRequest(f"The device {device.name!r} {problem}. This machine has: {present}.")


def plan_devices(settings: Settings) -> list[DevicePlan]:
    """Plans all devices, for a caller that has no model by which to skip any."""
    return DevicePlanner(settings).plans()
