"""Every vector path against the reference, outside OpenVINO. `make test-kernels` runs these."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvactors.backends.native.build import (
    EXTENSION_FLAGS,
    FLAGS,
    NEON,
    SOURCES,
    VECTOR_SOURCES,
    X86,
    cpu_isas,
)

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.timeout(900),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="they cross-compile from x86-64"),
]

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX2 = X86[-1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def compare(tmp_path):
    """Builds and runs compare.cpp, which fails on any difference, and returns the hash of its results."""
    return lambda *args, **options: build_and_compare(tmp_path, *args, **options)


def build_and_compare(folder, compiler, flags, runner=()):
    sources = [HERE / "compare.cpp", *(SOURCES / name for name in (*VECTOR_SOURCES, "reference.cpp"))]
    command = [compiler, *FLAGS, *STRICT, *flags, f"-I{SOURCES}", "-pthread"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: run(*command, "-c", source, cwd=folder), sources))
    run(*command, *(f"{source.stem}.o" for source in sources), "-o", "compare", cwd=folder)
    return run(*runner, folder / "compare")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return build_and_compare(tmp_path_factory.mktemp("avx2"), "g++", ["-O3", *AVX2.flags])


@pytest.mark.parametrize("isa", X86[:-1], ids=lambda isa: isa.name)
def test_the_vnni_paths_on_this_cpu_or_emulated(isa, compare, expected, tmp_path):
    if isa in cpu_isas():
        assert compare("g++", ["-O3", *isa.flags]) == expected
        return
    for name in VECTOR_SOURCES:
        run("g++", *FLAGS, *STRICT, "-O3", *isa.flags, "-c", SOURCES / name, cwd=tmp_path)
    emulated = isa._replace(features=AVX2.features)
    assert compare("g++", ["-O1", "-Wno-psabi", f"-I{HERE / 'emulated'}", *emulated.flags]) == expected


def test_neon_under_qemu(compare, expected):
    assert compare("aarch64-linux-gnu-g++", ["-O3", "-static", *NEON.flags], ["qemu-aarch64"]) == expected


def test_clang_gives_the_same_bits(compare, expected):
    assert compare("clang++-16", ["-O3", *cpu_isas()[0].flags]) == expected


def test_the_arithmetic_under_sanitizers(compare, expected):
    assert compare("g++", ["-O1", *SANITIZERS, *cpu_isas()[0].flags]) == expected


def test_the_operations_under_sanitizers(tmp_path):
    """The library is built with them, and the tests that feed it wrong shapes and tables run again."""
    run("g++", *FLAGS, *STRICT, *EXTENSION_FLAGS, "-fsyntax-only", SOURCES / "extension.cpp")
    runtimes = [run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = {
        # The last -O counts, and this one compiles quickest.
        "CXX": f"sh -c 'g++ \"$@\" -O0 {' '.join(SANITIZERS)}' sh",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
        "TBB_ENABLE_SANITIZERS": "1",  # Or it loads its parts in a way that ASan refuses.
    }
    options = ["-q", "-s", "-o", f"cache_dir={tmp_path}", "--timeout=800"]
    run(sys.executable, "-m", "pytest", *options, HERE / "test_operations.py", env=os.environ | environment)
    (library,) = tmp_path.rglob("kernels.so")
    assert b"__asan_report" in library.read_bytes()
