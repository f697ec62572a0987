"""Compiles the CPU kernels when the package is installed or a wheel is built.

KVACTORS_TARGET names one of TARGETS, to build a wheel for another platform.
"""

import os
import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
LIBRARY_FOLDER = "kvactors/backends/native/lib"
ZIG = "ziglang>=0.15"
TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_13_0_arm64": "aarch64-macos.13.0",
}
"""Wheels' platform tags, each with zig's name for the platform."""
_kernels = runpy.run_path(str(ROOT / "scripts" / "build_kernels.py"))


class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        """Asks for zig, a large download, only if the system has no compiler that builds the kernels."""
        if _target():
            return [ZIG]
        try:
            _compile(None)  # The real build reuses its object files.
        except _kernels["BuildError"]:
            return [ZIG]
        return []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            _kernels["build"](ROOT / LIBRARY_FOLDER)
            return
        library = _compile(_target())
        platform = _target() or sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["force_include"][str(library)] = f"{LIBRARY_FOLDER}/{library.name}"
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")


def _target() -> str | None:
    target = os.environ.get("KVACTORS_TARGET") or None
    if target and target not in TARGETS:
        raise ValueError(f"KVACTORS_TARGET is {target!r}, and must be one of: {', '.join(TARGETS)}.")
    return target


def _compile(target: str | None) -> Path:
    library: Path = _kernels["build"](ROOT / "build" / "lib" / (target or "here"), target and TARGETS[target])
    return library
