"""The operations of a program. Each mirrors the struct of its name in src/kernels, which documents it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvactors.kvcache.base import Bytes
from kvactors.models.sources import Floats

Indices = NDArray[np.int32]
Activation = IntEnum("Activation", "identity silu gelu sigmoid", start=0)
Format = IntEnum("Format", "int4 int8 f16 Q4_0 Q4_1 Q8_0 Q4_K Q5_K Q6_K", start=0)
"""The first three are what the kernels round to, from the narrowest."""
Precision = IntEnum("Precision", "int8 f16 f32", start=0)


class Matrix(NamedTuple):
    data: Bytes
    bytes: int
    format: Format
    inputs: int
    rows: int
    experts: int = 1


class Pack(NamedTuple):
    matrix: Matrix
    weights: Floats
    mean: Floats


class Embed(NamedTuple):
    y: Floats
    matrix: Matrix
    scale: float = 1
    adds: bool = False


class Linear(NamedTuple):
    x: Floats
    y: Floats
    matrix: Matrix
    outputs: int
    gain: Floats | None = None
    epsilon: float = 0
    gate: Activation = Activation.identity
    adds: bool = False
    choices: Indices | None = None
    chosen: int = 1
    repeats: int = 1


class Cache(NamedTuple):
    memory: Bytes | None
    pages: int
    page_bytes: int
    offset: int
    block_bytes: int
    precision: Precision
    heads: int
    head_size: int
    window: int


class Heads(NamedTuple):
    x: Floats
    stride: int
    epsilon: float = -1
    gains: Floats | None = None
    waves: Floats = np.empty((0, 0), np.float32)
    pairs: int = 0


class Remember(NamedTuple):
    cache: Cache
    keys: Heads
    values: Heads


class Attend(NamedTuple):
    cache: Cache
    queries: Heads
    heads: int
    scale: float
    y: Floats


class Convolve(NamedTuple):
    x: Floats
    channels: int
    taps: int
    offset: int
    weights: Floats
    activation: Activation


class Delta(NamedTuple):
    queries: Floats
    keys: Floats
    values: Floats
    controls: Floats
    y: Floats
    heads: int
    key_size: int
    value_size: int
    offset: int
    log_decays: Floats
    step_biases: Floats
    key_heads: Indices


class Normalise(NamedTuple):
    x: Floats
    y: Floats
    width: int
    size: int
    gain: Floats
    epsilon: float
    adds: bool = False


class Gate(NamedTuple):
    gates: Floats
    x: Floats
    y: Floats
    activation: Activation
    size: int
    runs: int = 1
    stride: int = 0


class Scale(NamedTuple):
    x: Floats
    width: int
    factor: float
    caps: bool = False


class Waves(NamedTuple):
    y: Floats
    frequencies: Floats
    pairs: int
    amplitude: float


class Route(NamedTuple):
    scores: Floats
    weights: Floats
    choices: Indices
    experts: int
    chosen: int
    normalised: bool


class Combine(NamedTuple):
    x: Floats
    weights: Floats
    y: Floats
    width: int
    terms: int
    activation: Activation


class KeepWanted(NamedTuple):
    x: Floats
    width: int
    last: bool
