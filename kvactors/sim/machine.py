"""The machine that a report names."""

import platform
from collections.abc import Iterable

import openvino as ov
import psutil

from kvactors.api.machine import cpu_count, present_devices


def describe_machine(used: Iterable[str]) -> str:
    """Names this machine with its CPU, and those other devices whose kind is among the labels `used`."""
    kinds, cores = {"CPU", *(label[:3] for label in used)}, cpu_count()
    parts = [
        *(full_name for name, full_name in present_devices().items() if name[:3] in kinds),
        f"{cores} core{'s' * (cores != 1)}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"{platform.system()} {platform.machine()}",
        f"OpenVINO {ov.get_version().partition('-')[0]}",
    ]
    return f"{platform.node()} ({', '.join(parts)})"
