"""What this machine offers a runtime, for the commands and reports that describe it."""

from typing import NamedTuple

from kvactors.backends.devices import KINDS as KINDS
from kvactors.backends.devices import plan_devices
from kvactors.backends.devices import present_devices as present_devices
from kvactors.backends.host import cpu_count as cpu_count
from kvactors.backends.native.library import Unavailable, library
from kvactors.backends.select import PREFERENCE
from kvactors.settings import Settings


class Offer(NamedTuple):
    """What a runtime with default settings can do with one device."""

    device: str
    name: str
    engines: list[str]
    kernels: str
    kernels_note: str
    kv_budget: int | None
    """None if the device is used only when it is named."""


def offers() -> list[Offer]:
    budgets = {plan.name: plan.kv_budget for plan in plan_devices(Settings())}
    return [
        Offer(
            device,
            name,
            list(dict.fromkeys(kind.engine for kind in PREFERENCE[device[:3]])),
            *(_cpu_kernels() if device == "CPU" else ("stock", "")),
            budgets.get(device),
        )
        for device, name in present_devices().items()
    ]


def _cpu_kernels() -> tuple[str, str]:
    try:
        return "native", library().isa
    except Unavailable as reason:
        return "stock", str(reason)
