"""Compiles the C++ sources for this CPU and the installed OpenVINO, whose extensions fit one release only."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import openvino as ov

from kvactors.errors import ModelError
from kvactors.models.cache import cached
from kvactors.models.files import file_digest

SOURCES = Path(__file__).parent / "src"
VECTOR_SOURCES = ("linear.cpp", "attention.cpp")
"""Compiled for each instruction set."""
# A fused multiply-add rounds differently, so the compiler may use one only where the source says so.
FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
OPENVINO = Path(ov.__file__).parent
EXTENSION_FLAGS = ("-isystem", str(OPENVINO / "include"), "-DIMPLEMENT_OPENVINO_EXTENSION_API")
_LIBRARY = "kernels.so"
_TIMEOUT = 300


class Unavailable(Exception):
    """The kernels cannot be used. Its message is the reason, as a clause."""


class Isa(NamedTuple):
    """An instruction set that the kernels are written for."""

    name: str
    header: str
    features: tuple[str, ...] = ()
    """As Linux names them. Without the underscore, each is also the compiler's flag."""

    @property
    def flags(self) -> list[str]:
        return [f'-DKV_ISA="isa/{self.header}"', *(f"-m{name.replace('_', '')}" for name in self.features)]


_AVX2 = ("avx2", "fma", "f16c")
X86 = (
    Isa("avx512-vnni", "avx512.h", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")),
    Isa("avx-vnni", "avx2.h", (*_AVX2, "avx_vnni")),
    Isa("avx2", "avx2.h", _AVX2),
)
NEON = Isa("neon", "neon.h")


class Library(NamedTuple):
    path: Path
    isa: str


def platform_isas() -> Sequence[Isa]:
    """Those that some CPU under this operating system and architecture may have, fastest first."""
    if sys.platform in ("linux", "darwin") and platform.machine() in ("aarch64", "arm64"):
        return [NEON]
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return X86
    raise Unavailable(f"the kernels have no build for {platform.system()} on {platform.machine()}")


def cpu_isas() -> list[Isa]:
    """Those that this CPU has, fastest first."""
    isas = platform_isas()
    if isas is not X86:
        return list(isas)
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        features = set(next(line for line in lines if line.startswith("flags")).split())
    if not features.issuperset(_AVX2):
        raise Unavailable("this CPU lacks AVX2")
    return [isa for isa in isas if features.issuperset(isa.features)]


def library() -> Library:
    """The fastest that is cached or can be compiled. A process tries only once."""
    outcome = _best_library()
    if isinstance(outcome, str):
        raise Unavailable(outcome)
    return outcome


@cache
def _best_library() -> Library | str:
    try:
        *faster, plainest = cpu_isas()
        for isa in faster:
            with contextlib.suppress(Unavailable):  # An old compiler lacks the newer instructions.
                return build(isa)
        return build(plainest)
    except (Unavailable, OSError) as reason:
        return str(reason)


def build_all() -> None:
    """For a cache that goes to other machines, as in a container image. Skips what the compiler cannot do."""
    for isa in platform_isas():
        with contextlib.suppress(Unavailable):
            build(isa)


def build(isa: Isa) -> Library:
    """The key leaves the compiler out, so that a cache that was filled elsewhere serves without one."""
    version = [FLAGS, isa.flags, [file_digest(path) for path in sorted(SOURCES.rglob("*.*"))]]
    try:
        folder = cached(
            isa.name, [sys.platform, ov.get_version()], version, partial(_compile, isa), "kernels"
        )
    except ModelError as error:
        raise Unavailable(f"the cache cannot be written ({error.__cause__})") from error
    return Library(folder / _LIBRARY, isa.name)


def compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Unavailable(f"CXX is not a command ({error})") from error
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise Unavailable(
        f"CXX names {named[0]}, which was not found" if named else "no C++ compiler was found (install g++)"
    )


def _compile(isa: Isa, folder: Path) -> None:
    command = [*compiler(), *FLAGS, "-fPIC", "-fvisibility=hidden"]
    libraries = [next(OPENVINO.glob(f"libs/lib{name}.*"), None) for name in ("openvino", "tbb")]
    if None in libraries or not (OPENVINO / "include").is_dir():
        raise Unavailable("this OpenVINO lacks the headers and libraries that its wheel has")
    print(
        f"kvactors: compiling the {isa.name} kernels. Later starts reuse them.", file=sys.stderr, flush=True
    )
    units = {"extension.cpp": ["-O1", *EXTENSION_FLAGS]} | {
        name: ["-O3", *isa.flags] for name in VECTOR_SOURCES
    }
    steps = [
        [*command, *flags, "-c", str(SOURCES / name), "-o", f"{name}.o"] for name, flags in units.items()
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_run, folder), steps))
    objects = [f"{name}.o" for name in units]
    _run(folder, [*command, "-shared", *objects, *map(str, libraries), "-o", _LIBRARY])
    for name in objects:
        (folder / name).unlink()


def _run(folder: Path, command: list[str]) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{command[0]} did not run to its end ({type(error).__name__})") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{command[0]} failed to compile the kernels ({cause.strip()[:300]})")
