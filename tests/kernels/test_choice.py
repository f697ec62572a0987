"""Which kernels a runtime uses, how they are built and cached, and what it says when it must do without."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

import kvactors as kv
from kvactors.backends.native import build, graph
from kvactors.backends.native import candidate as factory
from kvactors.models import convert_model, load_model
from tests.helpers import Oracle, ids
from tests.tiny import write_tiny_model


@pytest.fixture
def warnings(caplog):
    factory.warn_of_stock_kernels.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def uncompiled(tmp_path, monkeypatch):
    """An empty cache, in a process that has not yet tried to compile."""
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "_best_library", build.cache(build._best_library.__wrapped__))
    return tmp_path / "cache"


def kernels_of(model, **settings):
    with kv.start(model, devices=["CPU"], **settings) as rt:
        assert rt.spawn().generate(tokens=ids(5), max_tokens=2).tokens
        (device,) = rt.stats().devices
        return device.kernels, device.kernels_note


def test_the_default_is_the_best_that_the_cpu_has(tiny, engine, warnings):
    assert kernels_of(tiny, engine=engine) == ("native", build.cpu_isas()[0].name)
    assert not warnings()


def test_a_cache_that_openvino_copied_is_noticed_in_spite_of_a_good_verdict(tiny, monkeypatch):
    assert kernels_of(tiny, kv_budget="4MiB")[0] == "native"
    monkeypatch.setattr(graph, "shared_constant", lambda array: ov.op.Constant(array.copy()).output(0))
    kernels, note = kernels_of(tiny, kv_budget="4MiB")
    assert (kernels, "copy of the KV cache" in note) == ("stock", True)


def test_the_stock_operations_can_be_asked_for(tiny, engine, oracle, warnings):
    with kv.start(tiny, engine=engine, kernels="stock") as rt:
        assert rt.stats().devices[0].kernels == "stock"
        chat = rt.spawn()
        oracle.check(chat, tokens=ids(70))
        twin = chat.fork(to=40)
        chat.rewind(to=50)
        chat.park()
        oracle.check(twin, tokens=ids(3, 1))
        oracle.check(chat, tokens=ids(9, 2))
    assert not warnings()


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"PATH": "", "CXX": ""}, "no C++ compiler was found"),
        ({"CXX": "no-such-compiler"}, "CXX names no-such-compiler"),
        ({"CXX": "'g++"}, "CXX is not a command"),
        ({"CXX": "g++ --no-such-flag"}, "--no-such-flag"),
    ],
)
def test_without_a_working_compiler_it_says_once_why(
    tiny, uncompiled, monkeypatch, warnings, environment, reason
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for _ in range(2):
        kernels, note = kernels_of(tiny)
        assert (kernels, reason in note) == ("stock", True)
    (warning,) = warnings()
    assert reason in warning
    assert "slower" in warning
    assert not list(uncompiled.glob("kernels/*/*"))
    with pytest.raises(kv.ModelError, match="kernels='native'") as raised:
        kernels_of(tiny, kernels="native")
    assert reason in str(raised.value)


def test_a_model_that_the_kernels_lack_runs_on_the_stock_operations(tiny, tmp_path, warnings):
    assert kernels_of(tiny, weights="f16") == ("stock", "the kernels need int8 or int4 weights, not f16")
    assert kernels_of(load_model(tiny).read_graph(), tokenizer=tiny)[0] == "stock"
    assert len(warnings()) == 2

    folder = convert_model(tiny, output=tmp_path / "ir")
    assert kernels_of(folder)[0] == "native"
    # The record of what was built no longer describes this graph.
    other = load_model(write_tiny_model(tmp_path / "other", rope_theta=100.0)).read_graph()
    ov.save_model(other, folder / "openvino_model.xml", compress_to_fp16=False)
    assert kernels_of(folder)[0] == "stock"
    (folder / "kvactors.json").unlink()  # As the first release converted it.
    assert kernels_of(folder)[0] == "stock"


def test_a_snapshot_from_the_other_kernels_loads_and_is_computed_anew(tiny, tmp_path):
    with kv.start(tiny, kernels="stock") as stock, kv.start(tiny) as native, kv.start(tiny) as fresh:
        for source, target in (stock, native), (native, stock):
            chat = source.spawn()
            chat.feed(log := ids(40, seed=target is stock))
            chat.save(tmp_path / "chat")
            loaded = target.load(tmp_path / "chat")
            assert (loaded.tokens, loaded.kv_length) == (log, 0)
            if target is native:
                assert np.array_equal(loaded.feed([5]), fresh.spawn().feed([*log, 5]))
            Oracle(fresh).check(loaded)


@pytest.mark.kernels
def test_after_convert_a_start_needs_no_compiler(tiny, tmp_path):
    def run(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment, check=True
        )

    def built():
        return sorted([*cache.glob("kernels/*/*/*"), *cache.glob("models/*/*/*")])

    run("-m", "kvactors", "convert", tiny, "-o", tmp_path / "ir")
    cache = Path(os.environ["KVACTORS_CACHE"])
    assert len(list(cache.glob("kernels/*/*/kernels.so"))) >= len(build.platform_isas())
    before = built()
    program = "import sys, kvactors as kv; kv.start(sys.argv[1], kernels='native').close()"
    assert not run("-c", program, tmp_path / "ir", PATH="", CXX="").stderr
    assert built() == before


def test_damaged_packed_weights_are_packed_again(tmp_path):
    folder = write_tiny_model(tmp_path / "model", vocab_size=333)

    def logits():
        with kv.start(folder) as rt:
            return rt.spawn().feed(ids(5))

    expected = logits()
    newest = max(Path(os.environ["KVACTORS_CACHE"]).rglob("packed.bin"), key=os.path.getmtime)
    newest.write_bytes(bytes(newest.stat().st_size))
    assert np.array_equal(logits(), expected)
