"""Compiles the CPU kernels into one library that holds every instruction set of its architecture.

    python scripts/build_kernels.py [--target ZIG_TRIPLE] [--output FOLDER]

The wheel's build hook imports this file, so it uses the standard library only.
"""

import argparse
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NATIVE = ROOT / "kvactors" / "backends" / "native"
SOURCES, OBJECTS = NATIVE / "src", ROOT / "build" / "kernels"

# A contracted multiply-add would round differently from one compiler to the next.
FLAGS = [
    *("-std=c++17", "-O2", "-g0", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-Wall", "-Wextra"),
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mprfchw", *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))]


class BuildError(Exception):
    """No compiler could build the library."""


def build(output_folder: Path, target: str | None = None) -> Path:
    """Returns the library's path. `target` is a zig triple, or None for this machine."""
    output_folder.mkdir(parents=True, exist_ok=True)
    system = target or sys.platform
    suffix = ".dll" if "windows" in system or system == "win32" else ".so"
    library = output_folder / f"kernels{'.dylib' if 'macos' in system or system == 'darwin' else suffix}"
    machine = (target or platform.machine()).split("-")[0].lower()
    failures = []
    for compiler in _compilers(target):
        try:
            link(compiler, compile_all(compiler, machine), library)
            return library
        except BuildError as error:
            failures.append(str(error))
    raise BuildError(
        "\n".join(failures) or "There is no C++ compiler. Install one, or `pip install ziglang`."
    )


def compile_all(compiler: Sequence[str], machine: str) -> list[Path]:
    """Returns the object files. Those whose sources and command are unchanged are reused."""
    jobs: list[tuple[Path, list[str]]] = [(source, []) for source in sorted(SOURCES.glob("*.cpp"))]
    for name, (header, flags) in _instruction_sets(machine, zig="ziglang" in compiler).items():
        defines = [f"-DKV_ISA={name}", f'-DKV_HEADER="isa/{header}.h"', *flags]
        jobs += [(source, defines) for source in sorted(SOURCES.glob("kernels/*.cpp"))]
    headers = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.h")))
    OBJECTS.mkdir(parents=True, exist_ok=True)

    def compile_one(source: Path, flags: list[str]) -> Path:
        command = [*compiler, *FLAGS, *flags]
        digest = hashlib.sha256(repr(command).encode() + headers + source.read_bytes()).hexdigest()
        path = OBJECTS / f"{source.stem}-{digest[:16]}.o"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}.o")
            _run([*command, "-c", str(source), "-o", str(partial)])
            partial.replace(path)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, *zip(*jobs, strict=True)))


def link(compiler: Sequence[str], objects: Sequence[Path], library: Path) -> None:
    # The library is replaced and not overwritten, as a running process may have it mapped.
    staging = OBJECTS / f"link-{os.getpid()}"
    staging.mkdir(exist_ok=True)
    try:
        threads = [] if library.suffix == ".dll" else ["-pthread", "-lm"]
        _run([*compiler, "-shared", "-s", *map(str, objects), *threads, "-o", str(staging / library.name)])
        library.unlink(missing_ok=True)
        shutil.move(staging / library.name, library)
    finally:
        shutil.rmtree(staging)


def _compilers(target: str | None) -> list[list[str]]:
    """The system's compiler, and then zig. `zig cc` takes C++ too, and links no C++ run-time library."""
    found = []
    named = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if target is None and sys.platform != "win32" and shutil.which(named[0]):
        found.append(named)
    if importlib.util.find_spec("ziglang"):
        # Zig would otherwise use all that this machine's processor has, in every file.
        found.append([sys.executable, "-m", "ziglang", "cc", "-target", target or "native", "-mcpu=baseline"])
    return found


def _instruction_sets(machine: str, *, zig: bool) -> dict[str, tuple[str, list[str]]]:
    """Each one's header in src/isa and its flags. src/cpu.cpp detects them by these names."""
    plain: dict[str, tuple[str, list[str]]] = {"plain": ("plain", [])}
    if machine in ("x86_64", "amd64"):
        return {
            "avx512": ("avx512", ["-mcpu=cascadelake"] if zig else _AVX512),
            "avxvnni": ("avx2", [*_AVX2, "-mavxvnni", "-DKV_VNNI"]),
            "avx2": ("avx2", _AVX2),
        } | plain
    if machine in ("aarch64", "arm64"):
        dot_product = "-mcpu=baseline+dotprod" if zig else "-march=armv8.2-a+dotprod"
        return {"neondot": ("neon", [dot_product]), "neon": ("neon", [])} | plain
    return plain


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{done.stderr}")
    sys.stderr.write(done.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compiles the CPU kernels.")
    parser.add_argument("--target", help="a zig triple, such as x86_64-windows-gnu")
    parser.add_argument("--output", type=Path, default=NATIVE / "lib")
    arguments = parser.parse_args()
    try:
        build(arguments.output, arguments.target)
    except BuildError as error:
        sys.exit(str(error))
