"""Chooses how to round each matrix and each layer's KV, by watching the model read a text that it wrote.

Every machine must choose alike. So the products come from the kernels, and NumPy does only what IEEE 754
fixes to the bit: elementwise arithmetic, square roots and sums in a set order. BLAS and libm do neither.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvactors._base.own_threads import stop_if_closed
from kvactors.backends.native.formats import Rounding, round_matrix
from kvactors.backends.native.library import Program, Step
from kvactors.backends.native.lowering import Lowering, balance_name
from kvactors.backends.native.operations import Attend, Format, Heads, Linear, Precision, Remember
from kvactors.backends.native.pack import Choices, Key, Sample
from kvactors.backends.native.pages import PAGE, NativePages
from kvactors.backends.native.runner import NativeRunner
from kvactors.backends.native.weights import Index, PackedWeights
from kvactors.kvcache.base import PageTable, Row, Segment, SequenceCache
from kvactors.models.sources import Floats
from kvactors.models.spec import Attention, Decoder

Doubles = NDArray[np.float64]

TEXTS, LENGTH = 8, 64
MOST_REPEATS = 4
"""Of a token in a text. A model that falls into a loop would show little of itself."""
MOST_WEIGHT = 30
"""A row of inputs counts as at most this many times the median's length. A text's first is far longer."""
PRIOR_ROWS = 16
"""An expert's statistics start from this many rows of the average over all experts."""
WIDER = {Format.int4: (0.2, Format.int8), Format.int8: (0.04, Format.f16)}
"""The relative error of a matrix's outputs above which it takes the next format."""
MOST_SCORE_ERROR = 0.15
"""In nats. A layer whose attention scores would be further off in bytes keeps its KV in f16 or f32."""
MOST_VALUE_ERROR = 0.04
"""The same for the error of a value's typical channel, relative to that channel."""
_F16_NOISE = 2**-11
_BYTE_NOISE = 2.6 / 127 / 12**0.5
"""Rounding a rotated head to bytes adds this share of its root mean square to each channel."""


@np.errstate(all="ignore")  # Where the model overflows, its matrices stay unbalanced and become f16.
def calibrate(
    spec: Decoder,
    first: PackedWeights,
    samples: dict[Key, Sample],
    texts: list[list[int]],
    threads: int,
    index: Index,
) -> Choices:
    """`first` is the model, rounded without balancing. What is measured goes into `index`."""
    lowering, step, _states = prefill_step(spec, first, "f16", texts)
    choices = Choices(first)
    for place, op in enumerate(lowering.operations):
        stop_if_closed()
        origin = lowering.origins[place]
        if isinstance(op, Linear):
            if origin in samples and op.matrix.format in WIDER:
                choices.roundings[origin] = _choose_rounding(op, origin[0], samples[origin], index, threads)
            if op.y.base is lowering.logits:
                break
        elif isinstance(op, Remember):
            remembered = op
        elif isinstance(op, Attend) and origin.shares is None:
            _choose_kv(origin, remembered, op, choices, index)
        Program([op], threads).run(step)
    return choices


def prefill_step(
    spec: Decoder, weights: PackedWeights, precision: str, texts: list[list[int]], index: Index | None = None
) -> tuple[Lowering, Step, list[PageTable]]:
    """One step over all the texts. The tables own the recurrent states that it points to."""
    runner = _runner(spec, weights, precision, index)
    tables = _tables(runner, LENGTH)
    step = Step(*runner.describe([Row(SequenceCache(), text, LENGTH) for text in texts], tables))
    return runner.lowering, step, tables


def _runner(
    spec: Decoder, weights: PackedWeights, precision: str, index: Index | None = None, threads: int = 1
) -> NativeRunner:
    budget = TEXTS * LENGTH // PAGE * NativePages(spec, precision, index=index).page_bytes
    pages = NativePages(spec, precision, budget, index=index)
    return NativeRunner(spec, weights, pages, threads, rows=TEXTS * LENGTH)


def _tables(runner: NativeRunner, length: int) -> list[PageTable]:
    """For steps of `length` tokens of each text, from its start."""
    tables = [PageTable(range(text * LENGTH // PAGE, (text + 1) * LENGTH // PAGE)) for text in range(TEXTS)]
    for table in tables:
        state = np.zeros(runner.pages.state_bytes, np.uint8)
        table.segments = [Segment(length, state, state)]
    return tables


@np.errstate(all="ignore")
def write_texts(
    spec: Decoder, weights: PackedWeights, openings: Sequence[int], threads: int
) -> list[list[int]]:
    """Samples at temperature 1. Most texts start from one of `openings`, and two from arbitrary tokens."""
    runner, vocabulary = _runner(spec, weights, "f16", threads=threads), spec.vocab_size
    draws = _draws(vocabulary + TEXTS * LENGTH)
    # Rounding to 1/64 hides the last bits of the logarithms.
    noise = (np.rint(-64 * np.log(-np.log((draws + 0.5) / 2**32))) / 64).astype(np.float32)
    starts = [*(list(openings) * TEXTS)[: TEXTS - 2], *(int(draw) % vocabulary for draw in draws[:TEXTS])]
    texts, tables, slot = [[start] for start in starts[:TEXTS]], _tables(runner, 1), SequenceCache()
    for position in range(LENGTH - 1):
        stop_if_closed()
        slot.length = position
        logits = runner.forward([Row(slot, text[-1:], 1) for text in texts], tables)
        for at, (text, row) in enumerate(zip(texts, logits, strict=True), position * TEXTS):
            scores = row + noise[at : at + vocabulary]
            scores[[token for token in text if text.count(token) >= MOST_REPEATS]] = -np.inf
            text.append(int(scores.argmax()))
    return texts


def scrambled(texts: list[list[int]], vocabulary: int) -> list[list[int]]:
    """Arbitrary tokens after each text's first."""
    others = (_draws(len(texts) * LENGTH) % vocabulary).reshape(-1, LENGTH).tolist()
    return [text[:1] + other[1:] for text, other in zip(texts, others, strict=True)]


def _draws(count: int) -> NDArray[np.uint32]:
    """Unlike NumPy's random numbers, these are the same in every version."""
    return np.frombuffer(hashlib.shake_128().digest(4 * count), "<u4")


def _choose_rounding(op: Linear, name: str, sample: Sample, index: Index, threads: int) -> list[Rounding]:
    """Balances each input against its weights, and takes the narrowest format that rounds well enough."""
    x = op.x[: TEXTS * LENGTH * op.chosen // op.repeats]
    if op.gain is not None:
        x = _normed(x, op.epsilon) * op.gain
    lengths = np.square(x).sum(axis=1) + np.float32(1e-30)
    weighed = x * np.sqrt(np.minimum(MOST_WEIGHT**2 * np.median(lengths) / lengths, 1))[:, None]
    squares, typical = np.square(weighed), x[lengths <= 4 * np.median(lengths)]
    average, mean = squares.mean(axis=0), typical.mean(axis=0)
    roundings = []
    for expert, columns in enumerate(sample.columns):
        energy = average
        if op.choices is not None:
            routed = np.flatnonzero(op.choices == expert) // op.repeats
            energy = (squares[routed].sum(axis=0) + PRIOR_ROWS * average) / (len(routed) + PRIOR_ROWS)
            typical = x[routed] if not expert else typical
        factors = _balance(columns, energy).astype(np.float32)
        # The experts of a `down` have unrelated inputs, and so no common mean.
        roundings.append(Rounding(op.matrix.format, factors, mean if op.repeats == op.chosen else None))
    probed, kind = x if op.choices is None else typical, op.matrix.format
    while len(probed) and kind in WIDER:
        error = _error(probed, sample.rows, roundings[0]._replace(format=kind), threads)
        if error <= WIDER[kind][0]:
            index.errors[name] = error
            break
        index.widened.setdefault(name, f"outputs would be off by {error:.1%}")
        kind = WIDER[kind][1]
    return [each.to(kind) for each in roundings]


def _error(x: Floats, weights: Floats, rounding: Rounding, threads: int) -> float:
    """The root mean square, over the rows of `x`, of the outputs' error relative to their length."""
    bias, results = np.zeros(len(weights), np.float32), np.empty((2, len(x), len(weights)), np.float32)
    products = [
        Linear(x, y, round_matrix(weights, bias, how), len(weights))
        for y, how in zip(results, (Rounding(Format.f16), rounding), strict=True)
    ]
    Program(products, threads).run(Step.of_rows(len(x)))
    exact, rounded = results.astype(np.float64)
    lengths = np.square(exact).sum(axis=1)
    # A padding token's embedding may be zero, and so may all that follows from it.
    shares = np.square(rounded - exact).sum(axis=1) / (lengths + np.median(lengths) / 100 + 1e-300)
    return float(np.sqrt(shares.mean()))


def _choose_kv(layer: Attention, remember: Remember, attend: Attend, choices: Choices, index: Index) -> None:
    """Balances the keys against the queries, and widens the KV if bytes will not do even so."""
    heads, size = layer.kv_heads, layer.head_size
    keys, values = _energy(remember.keys, heads, size), _energy(remember.values, heads, size)
    queries = _energy(attend.queries, layer.heads, size).reshape(heads, -1, size).mean(axis=1)
    factors = _balance(queries, keys)
    lengths = (queries / np.square(factors)).sum(axis=1) * (keys * np.square(factors)).sum(axis=1)
    # A cache of bytes spreads its noise over a head. The QKV matrix's noise, and f16's, follow each channel.
    by_channel = abs(layer.scale) * np.sqrt((queries * keys).sum(axis=1).mean())
    score_error = _BYTE_NOISE * max(abs(layer.scale) * np.sqrt(2 * lengths.mean() / size), by_channel)
    value_error = _BYTE_NOISE * np.sqrt((values.mean(axis=1) / (np.median(values, axis=1) + 1e-300)).mean())
    choices.vectors[balance_name(layer)], name = factors.astype(np.float32), layer.qkv.name
    if score_error > MOST_SCORE_ERROR:
        kind = Precision.f32 if _F16_NOISE * by_channel > MOST_SCORE_ERROR else Precision.f16
        index.wide_kv[name] = kind, f"scores would be off by {score_error:.2f} nats"
        # Scores that are so sensitive feel the rounding of the queries' and keys' own matrix as much.
        for key, (rounding, *_) in choices.roundings.items():
            if key[0] == name and rounding.format in WIDER:
                choices.roundings[key] = [rounding.to(WIDER[rounding.format][1])]
                index.widened.setdefault(name, "rounding would move its attention scores too far")
                index.errors.pop(name, None)
    elif value_error > MOST_VALUE_ERROR:
        index.wide_kv[name] = Precision.f16, f"values would be off by {value_error:.1%}"


def _energy(heads: Heads, count: int, size: int) -> Doubles:
    """The mean square of each head's channels. RoPE mixes the two of a pair, so they get the same."""
    x = heads.x[: TEXTS * LENGTH, : count * heads.stride].reshape(-1, count, heads.stride)[..., :size]
    x = _normed(x, heads.epsilon) if heads.epsilon >= 0 else x
    energy: Doubles = np.square(x).mean(axis=0, dtype=np.float64)
    if heads.gains is not None:
        energy *= np.square(heads.gains.reshape(count, size))
    pairs = heads.pairs
    energy[:, :pairs] = energy[:, pairs : 2 * pairs] = (energy[:, :pairs] + energy[:, pairs : 2 * pairs]) / 2
    return energy


def _balance(others: Floats | Doubles, own: Floats | Doubles) -> Doubles:
    """Factors, near 1, for channels with the mean squares `own` that are multiplied with `others`.

    Rounding noise is even over the channels of both. These factors make the product's noise the least.
    """
    floored = []
    for energy in others.astype(np.float64), own.astype(np.float64):
        floor = np.median(energy, axis=-1, keepdims=True) + energy.mean(axis=-1, keepdims=True) / 1e4 + 1e-300
        floored.append(energy / floor + 0.1)
    factors: Doubles = np.sqrt(np.sqrt(floored[0] / floored[1]))
    return np.where(np.isfinite(factors), factors, 1)


def _normed(x: Floats, epsilon: float) -> Floats:
    normed: Floats = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(epsilon + 1e-30))
    return normed
