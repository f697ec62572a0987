"""The kernels' self-check: a built-in computation must give the same digest on every machine."""

import hashlib
from functools import cache

import numpy as np

from kvactors.backends.native import operations as ops
from kvactors.backends.native.formats import GGML, Rounding, input_factors, rearrange, round_matrix
from kvactors.backends.native.library import Library, Operation, Program, Step, Unavailable, library
from kvactors.backends.native.operations import Activation, Format, Precision
from kvactors.backends.native.pages import block_layout
from kvactors.models.sources import Blocks, Floats

KNOWN_DIGEST = "bc93080fba1958ae"
_ROWS, _WIDTH = 70, 256


def known_answer() -> None:
    """Raises Unavailable unless the kernels compute what they do everywhere else."""
    if (found := _digest(library())) != KNOWN_DIGEST:
        raise Unavailable(f"the {library().isa} kernels fail their self-check, with the digest {found}")


@cache
def _digest(_: Library) -> str:
    """Takes one sequence through every format of weights and of KV, and through both recurrent mixers."""
    noise = np.frombuffer(hashlib.shake_128().digest(_WIDTH * (_WIDTH + 64)), np.uint8)
    weights: Floats = (noise[: _WIDTH * _WIDTH].astype(np.float32).reshape(_WIDTH, _WIDTH) - 127.5) / 1024
    x, y = np.zeros((2, _ROWS, _WIDTH), np.float32)
    waves, gain, ones = np.zeros((_ROWS, 32), np.float32), weights[1] + 1, np.ones(_WIDTH, np.float32)
    program: list[Operation] = [ops.Embed(x, round_matrix(weights, ones, Rounding(Format.int8, gain)))]
    for kind in Format:
        if kind.name in GGML:
            size = GGML[kind.name][0] * (1 if kind.name.endswith("K") else 8)
            # Without the top bits of their exponents, all scales are small and finite.
            blocks = Blocks(kind.name, noise[: 64 * size].reshape(64, size) & np.uint8(0x9F), 0.02)
            data = np.concatenate([input_factors(Rounding(kind), _WIDTH), rearrange(blocks, weights[2, :64])])
            matrix = ops.Matrix(data, len(data), kind, _WIDTH, 64)
        else:
            matrix = round_matrix(weights[:64], weights[2, :64], Rounding(kind, gain, weights[3]))
        program.append(
            ops.Linear(x, x[:, 32 * (kind % 8) :], matrix, 32, gain, 1e-6, Activation.gelu, adds=True)
        )
    program.append(ops.Waves(waves, gain, 16, 1))
    for precision in Precision:
        size = block_layout(64, precision).itemsize
        pages = ops.Cache(np.zeros(3 * size, np.uint8), 3, size, 0, size, precision, 1, 64, 50)
        keys, queries = (ops.Heads(part, 64, 1e-6, gain, waves, 16) for part in (x[:, 128:], x))
        program += [
            ops.Remember(pages, keys, ops.Heads(x[:, 192:], 64)),
            ops.Attend(pages, queries, 4, 0.3, y),
        ]
        program.append(ops.Normalise(y, x, _WIDTH, 128, gain, 1e-6, adds=True))
    program.append(ops.Convolve(x, _WIDTH, 2, 0, weights.reshape(-1), Activation.silu))
    vectors = weights[4], weights[5], np.zeros(1, np.int32)
    program.append(ops.Delta(x, x[:, 16:], x[:, 32:], x[:, 96:], y, 1, 16, 64, 4 * _WIDTH, *vectors))
    state = np.zeros(_WIDTH + 16 * 64, np.float32)
    tokens = [each for at in range(_ROWS) for each in (at, at, 1, 0, 0, state.ctypes.data, state.ctypes.data)]
    Program(program).run(Step(tokens, [2, 0, 1]))
    return hashlib.sha256(x.tobytes() + y.tobytes()).hexdigest()[:16]
