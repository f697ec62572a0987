"""The kernels compute what the spec says, with the same bits on every path, and refuse bad input."""

import threading
import time

import gguf
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

from kvactors.backends.native import convert
from kvactors.backends.native import operations as ops
from kvactors.backends.native.check import known_answer
from kvactors.backends.native.formats import GGML, Rounding, input_factors, rearrange, round_matrix
from kvactors.backends.native.library import Program, Step, library
from kvactors.backends.native.operations import Format, Precision
from kvactors.backends.native.pages import block_layout
from kvactors.backends.runner import Fault
from kvactors.kvcache.base import Row, SequenceCache
from kvactors.models import load_model
from kvactors.models.sources import Blocks
from tests.kernels.conftest import NAMES
from tests.kernels.drive import Log, Native
from tests.kernels.reference import Reference, attend
from tests.models.drive import some_tokens

pytestmark = pytest.mark.usefixtures("narrow")

TOKENS = some_tokens(600)
"""More than one call takes, and than one segment of attention."""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def tokens_at(positions):
    return [field for at in positions for field in (at, at, 1, 0, 0, 0, 0)]


@pytest.mark.parametrize("name", NAMES)
def test_with_wide_weights_a_program_computes_its_spec(name, folder_of, monkeypatch, tmp_path):
    """Rounding to bytes would hide a small mistake, so every matrix is f16 here."""
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(convert, "_FORMATS", {"int8": Format.f16})
    model = load_model(folder_of(name))
    found, expected = Native(model, "f32").feed(TOKENS[:80]), Reference(model.built).logits(TOKENS[:80])
    # Now and then, rounding makes the router choose another expert.
    assert np.quantile(np.abs(found - expected).max(axis=1), 0.9) < 0.04


@pytest.mark.parametrize(
    ("name", "weights", "precision"),
    [
        ("awkward-sizes", "int4", "int8"),
        ("gemma4", "int8", "int8"),
        ("lfm2", "int8", "f16"),
        ("qwen3_5_moe", "int4", "f32"),
    ],
)
def test_bits_depend_on_no_chunking_batch_threads_or_instruction_set(
    name, weights, precision, folder_of, monkeypatch
):
    model = load_model(folder_of(name), weights=weights)
    expected = Native(model, precision, context=0).feed(TOKENS)
    for threads, isa in enumerate(library().supported, 1):
        monkeypatch.setenv("KVACTORS_ISA", isa)
        native, log, other = Native(model, precision, threads), Log(), Log()
        for size, wanted in (1, 1), (2, 1), (61, 61), (13, 0), (430, 3), (8, 8), (1, 1), (32, 32):
            end = log.length + size
            found = native.step((other, [7, 8, 9], 1), (log, TOKENS[log.length : end], wanted))
            assert np.array_equal(found[1:], expected[end - wanted : end]), isa


def test_every_instruction_set_gives_the_known_answer(monkeypatch):
    for isa in library().supported:
        monkeypatch.setenv("KVACTORS_ISA", isa)
        known_answer()


def multiply(matrix, x):
    y = np.full((len(x), matrix.rows + 1), 7, np.float32)
    Program([ops.Linear(x, y, matrix, matrix.rows)]).run(Step.of_rows(len(x)))
    assert (y[:, -1] == 7).all()
    return y[:, :-1]


def rows_of(matrix):
    y = np.empty((matrix.rows, matrix.inputs), np.float32)
    Program([ops.Embed(y, matrix)]).run(Step(tokens_at(range(matrix.rows))))
    return y


@pytest.mark.parametrize(("kind", "error"), [("f16", 4e-4), ("int8", 0.012), ("int4", 0.085)])
@pytest.mark.parametrize(("rows", "inputs"), [(33, 70), (100, 1536)])
def test_a_rounded_matrix_is_as_close_as_its_bits_allow(kind, error, rows, inputs):
    weights, bias, x = normal(rows, inputs), normal(rows, seed=1), normal(29, inputs, seed=2)
    factors = np.exp(normal(inputs, seed=3) / 20)
    matrix = round_matrix(weights, bias, Rounding(Format[kind], factors))
    assert relative_error(rows_of(matrix), weights) < error
    assert relative_error(multiply(matrix, x), x @ weights.T + bias) < error


@pytest.mark.parametrize("kind", GGML)
def test_a_gguf_matrix_keeps_its_values_and_about_its_size(kind):
    kind_id, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    span, size = gguf.GGML_QUANT_SIZES[kind_id]
    data = rng.integers(0, 256, (45 * 512 // span, size), np.uint8)
    halves = slice(208, 210) if kind == "Q6_K" else slice(0, 2 if kind.endswith("0") else 4)
    data[:, halves] = normal(len(data), (halves.stop - halves.start) // 2).astype(np.float16).view(np.uint8)
    data, bias, x = data.reshape(45, -1), normal(45), normal(13, 512)
    packed = np.concatenate(
        [input_factors(Rounding(Format[kind]), 512), rearrange(Blocks(kind, data, 0.5), bias)]
    )
    matrix, weights = (
        ops.Matrix(packed, len(packed), Format[kind], 512, 45),
        gguf.dequantize(data, kind_id) / 2,
    )
    assert np.array_equal(rows_of(matrix), weights)
    assert relative_error(multiply(matrix, x), x @ weights.T + bias) < 0.007
    assert len(packed) - 4 * 512 - 8 * 64 <= 1.03 * 64 * data.shape[1]


def attention(precision, size, window, count):
    """Returns the program, its result and the right one."""
    x, y = normal(count, 10 * size), np.empty((count, 6 * size), np.float32)
    block = block_layout(size, precision).itemsize
    cache = ops.Cache(np.zeros(40 * block, np.uint8), 20, 2 * block, 0, block, precision, 2, size, window)
    q, k, v = np.split(x, [6 * size, 8 * size], axis=1)
    remember = ops.Remember(cache, ops.Heads(k, size), ops.Heads(v, size))
    program = Program([remember, ops.Attend(cache, ops.Heads(q, size), 6, size**-0.5, y)])
    return program, y, attend(*(each.reshape(count, -1, size) for each in (q, k, v)), size**-0.5, window)


@pytest.mark.parametrize(("precision", "error"), [("f32", 1e-5), ("f16", 5e-4), ("int8", 0.015)])
@pytest.mark.parametrize(("size", "window"), [(6, 0), (80, 100), (512, 0)])
def test_attention_is_as_close_as_its_cache_allows(precision, error, size, window):
    program, y, expected = attention(Precision[precision], size, window, 530)
    program.run(Step(tokens_at(range(530)), range(19, 2, -1)))
    assert relative_error(y, expected.reshape(530, -1)) < error


@pytest.mark.parametrize(
    ("positions", "table", "cause"),
    [
        ([32], [0], "outside its block table"),
        ([-1], [0], "outside its block table"),
        ([32], [20, 0], "outside the cache"),
        ([31, 32], [0, -1], "outside the cache"),
    ],
)
def test_a_table_that_leads_outside_the_cache_is_refused(positions, table, cause):
    program, *_ = attention(Precision.int8, 32, 0, 2)
    with pytest.raises(Fault, match=cause):
        program.run(Step(tokens_at(positions), table))
    assert not program.operations[0].cache.memory.any()


def test_wrong_shapes_and_tokens_are_refused(folder_of):
    matrix = round_matrix(normal(32, 64), normal(32), Rounding(Format.int8))
    for wrong in {"inputs": 128}, {"rows": 33}, {"format": Format.int4}, {"experts": 2}:
        with pytest.raises(Fault, match="wrong size"):
            multiply(matrix._replace(**wrong), normal(1, 128))
    native = Native(load_model(folder_of("llama")))
    for token in -1, 10**6:
        with pytest.raises(Fault, match="outside the vocabulary"):
            native.feed([token])
    with pytest.raises(Fault, match="outside its block table"):
        native.runner.forward(
            [Row(SequenceCache(), TOKENS[:33], 1), Row(SequenceCache(), [5], 1)], [[0], [1]]
        )


def test_the_watchdog_ends_a_step_but_forgives_one_pause():
    scale = ops.Scale(normal(64, 4096), 4096, 1)
    Program([scale] * 3).run(Step(tokens_at(range(64)), watchdog=1e-9))
    with pytest.raises(Fault, match="hung"):
        Program([scale] * 9).run(Step(tokens_at(range(64)), watchdog=1e-9))


@pytest.mark.parametrize("precision", ["int8", "f16"])
def test_erasing_leaves_just_the_first_tokens_of_a_page(precision, folder_of):
    model = load_model(folder_of("llama"))
    long, short = Native(model, precision), Native(model, precision)
    long.feed(TOKENS[:30]), short.feed(TOKENS[:13])
    long.pages.erase(long.pages.arrays[0][0], 13)
    assert np.array_equal(long.pages.arrays[0][0], short.pages.arrays[0][0])


def test_a_threads_helpers_sleep_when_idle_and_end_with_it():
    def threads():
        return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}

    def work():
        before, x = threads(), normal(64, 4096)
        Program([ops.Scale(x, 4096, 2)], threads=4).run(Step.of_rows(64))
        assert_allclose(x, 2 * normal(64, 4096))
        time.sleep(0.2)
        helpers.update({key: spent for key, spent in threads().items() if key not in before})

    helpers = {}
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert len(helpers) >= 3
    assert sum(helpers.values()) < 0.05
    deadline = time.monotonic() + 10
    while helpers.keys() & threads().keys() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not helpers.keys() & threads().keys()
