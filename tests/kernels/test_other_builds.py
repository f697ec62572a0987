"""Other compilers and processors give the same bits, and sanitizers find nothing: `make test-kernels`."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvactors.backends.native import operations as ops
from kvactors.backends.native.formats import GGML, Rounding, input_factors, rearrange, round_matrix
from kvactors.backends.native.library import Program, Step, library
from kvactors.backends.native.operations import Format
from kvactors.models import load_model
from kvactors.models.sources import Blocks
from scripts import build_kernels
from tests.kernels.drive import Log, Native
from tests.models.drive import some_tokens

pytestmark = [
    pytest.mark.usefixtures("narrow"),
    pytest.mark.kernels,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="they cross-compile"
    ),
]

ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-target"]
SANITIZED = ["g++", "-fsanitize=address,undefined", "-fno-sanitize=alignment", "-fno-sanitize-recover=all"]


def arrays_in(value):
    if isinstance(value, tuple | list):
        for each in value:
            yield from arrays_in(each)
    elif isinstance(value, np.ndarray) and value.size:
        while isinstance(value.base, np.ndarray):
            value = value.base
        yield value


class Recording:
    """The input of replay.cpp for the programs that have run, and the output that it must give."""

    def __init__(self):
        self.input, self.regions, self.kernels, self.states = [], [], [], []

    def record(self, run, program, step):
        arrays = {each.ctypes.data: each.nbytes for each in arrays_in([program.operations, self.states])}
        tables = [*program._structs, *step._arrays]
        plain = {each.buffer_info()[0]: len(each) * each.itemsize for each in tables if each}
        plain[ctypes.addressof(step)] = ctypes.sizeof(step)
        spans = [*arrays.items(), *plain.items()]

        def find(address):
            places = (
                (at, address - start) for at, (start, size) in enumerate(spans) if 0 <= address - start < size
            )
            return next(places, None)

        pointers = [
            (*find(start + 8 * at), *target)
            for start, size in plain.items()
            for at, word in enumerate(np.frombuffer(ctypes.string_at(start, size), np.int64).tolist())
            if word > 2**16 and (target := find(word))
        ]
        names = [type(op).__name__ for op in program.operations]
        self.kernels = list(dict.fromkeys(self.kernels + names))
        calls = [
            (self.kernels.index(name), *find(fields.buffer_info()[0]))
            for name, fields in zip(names, program._structs, strict=True)
        ]
        parts = [len(spans), *(each for span in spans for each in (span[1], ctypes.string_at(*span)))]
        parts += [len(pointers), pointers, find(ctypes.addressof(step)), len(calls), calls]
        self.input += [part if isinstance(part, bytes) else np.int64(part).tobytes() for part in parts]
        run(program, step)
        self.regions += [
            (size, ctypes.string_at(start, size) if start in arrays else None) for start, size in spans
        ]


@pytest.fixture(scope="module")
def recording(folder_of):
    cases = [("awkward-sizes", "int4", "int8"), ("gemma4", "int8", "f16"), ("qwen3_5_moe", "int8", "f32")]
    natives = [
        Native(load_model(folder_of(name), weights=weights), precision, context=0, budget=2**22)
        for name, weights, precision in cases
    ]
    found, run, rng = Recording(), Program.run, np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "run", lambda program, step: found.record(run, program, step))
        x, bias = rng.standard_normal((60, 256), np.float32), np.ones(45, np.float32)
        for kind in Format:
            if kind.name in GGML:
                size = GGML[kind.name][0] * (1 if kind.name.endswith("K") else 8)
                blocks = Blocks(kind.name, rng.integers(0, 256, (45, size), np.uint8) & 0xBF)
                data = np.concatenate([input_factors(Rounding(kind), 256), rearrange(blocks, bias)])
                matrix = ops.Matrix(data, len(data), kind, 256, 45)
            else:
                matrix = round_matrix(x[:45, :250].copy(), bias, Rounding(kind, None, x[50, :250].copy()))
            for rows in 1, 60:
                Program([ops.Linear(x, np.zeros((rows, 45), np.float32), matrix, 45)]).run(Step.of_rows(rows))
        for native in natives:
            log, table = Log(), Log.table

            def keep_states(*arguments, table=table):
                made = table(*arguments)
                found.states = list(made.segments[0])
                return made

            with pytest.MonkeyPatch.context() as inner:
                inner.setattr(Log, "table", keep_states)
                for count in 70, 1:
                    native.step((log, some_tokens(count), min(count, 3)))
    return found


@pytest.mark.parametrize(
    ("compiler", "machine", "isas", "runner"),
    [
        ([*ZIG, "aarch64-linux-musl"], "aarch64", ["neondot", "neon", "plain"], ["qemu-aarch64"]),
        ([*ZIG, "x86_64-linux-musl"], "x86_64", None, []),
        (SANITIZED, "x86_64", None, []),
    ],
    ids=["arm", "clang", "sanitizers"],
)
def test_a_build_gives_the_same_bits(compiler, machine, isas, runner, recording, tmp_path, monkeypatch):
    if compiler is SANITIZED:  # Unrolled and instrumented, the kernels would take many minutes to compile.
        monkeypatch.setattr(build_kernels, "FLAGS", [*build_kernels.FLAGS, "-O0"])
    objects = build_kernels.compile_all(compiler, machine)
    for isa in isas or library().supported:
        names = [f"kv_{name}_{isa}" for name in recording.kernels]
        listed = ", ".join(names)
        (tmp_path / "kernels.inc").write_text(
            f'extern "C" Kernel {listed};\nKernel* KERNELS[] = {{{listed}}};\n'
        )
        sources = [
            f"-I{build_kernels.SOURCES}",
            f"-I{tmp_path}",
            Path(__file__).with_name("replay.cpp"),
            *objects,
        ]
        subprocess.run(
            [*compiler, *build_kernels.FLAGS, *sources, "-pthread", "-o", tmp_path / isa], check=True
        )
        done = subprocess.run([*runner, tmp_path / isa], input=b"".join(recording.input), capture_output=True)
        assert (done.returncode, isa.encode() in done.stderr.split()) == (0, True), done.stderr.decode()
        at = 0
        for number, (size, expected) in enumerate(recording.regions):
            assert (expected is None or done.stdout[at : at + size] == expected) is True, (isa, number)
            at += size
        assert at == len(done.stdout)
