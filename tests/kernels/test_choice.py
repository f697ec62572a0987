"""Which kernels a runtime uses, what it caches for them, and what it says when it must do without."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest

import kvactors as kv
from kvactors.backends.native import candidate, check, library
from kvactors.models import convert_model, load_model
from tests.helpers import ids
from tests.tiny import write_tiny_model


@pytest.fixture
def warnings(caplog):
    candidate.warn_of_stock_kernels.cache_clear()
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def kernels_of(model, **settings):
    with kv.start(model, devices=["CPU"], **settings) as rt:
        assert rt.spawn().generate(tokens=ids(5), max_tokens=2).tokens
        (device,) = rt.stats().devices
        return device.kernels, device.kernels_note


def test_the_default_is_the_best_that_the_cpu_has(tiny, warnings, monkeypatch):
    monkeypatch.delenv("KVACTORS_ISA", raising=False)
    assert kernels_of(tiny) == ("native", library.library().supported[0])
    monkeypatch.setenv("KVACTORS_ISA", "plain")
    assert kernels_of(tiny) == ("native", "plain")
    assert not warnings()


def test_a_start_on_the_cpu_writes_one_copy_of_the_weights_and_no_graph(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    kernels_of(tiny)
    assert [path.name for path in tmp_path.rglob("*") if path.suffix in (".bin", ".xml")] == ["packed.bin"]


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


@pytest.mark.parametrize("reason", ["not compiled", "does not load", "this CPU has only", "self-check"])
def test_without_working_kernels_it_says_once_why(tiny, tmp_path, monkeypatch, warnings, reason):
    if reason == "self-check":
        monkeypatch.setattr(check, "KNOWN_DIGEST", "another")
    elif reason == "this CPU has only":
        monkeypatch.setenv("KVACTORS_ISA", "mmx")
    else:
        monkeypatch.setattr(library, "FOLDER", tmp_path)
        if reason == "does not load":
            (tmp_path / "kernels.so").write_bytes(b"damaged")
    for _ in range(2):
        kernels, note = kernels_of(tiny)
        assert (kernels, reason in note) == ("stock", True)
    (warning,) = warnings()
    assert reason in warning
    assert "slower" in warning
    with pytest.raises(kv.ModelError, match=reason):
        kernels_of(tiny, kernels="native")


def test_a_model_that_the_kernels_lack_runs_on_the_stock_operations(tiny, warnings):
    assert kernels_of(tiny, weights="f16") == ("stock", "the kernels need int8 or int4 weights, not f16")
    assert kernels_of(load_model(tiny).read_graph(), tokenizer=tiny)[0] == "stock"
    assert len(warnings()) == 2


def test_a_snapshot_from_the_other_kernels_loads_and_is_computed_anew(tiny, tmp_path, oracle):
    with kv.start(tiny, kernels="stock") as stock, kv.start(tiny) as native, kv.start(tiny) as fresh:
        for source, target in (stock, native), (native, stock):
            chat = source.spawn()
            chat.feed(log := ids(40, seed=target is stock))
            chat.save(tmp_path / "chat")
            loaded = target.load(tmp_path / "chat")
            assert (loaded.tokens, loaded.kv_length) == (log, 0)
            if target is native:
                assert np.array_equal(loaded.feed([5]), fresh.spawn().feed([*log, 5]))
            oracle.check(loaded)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("packed.bin", lambda data: bytes(len(data))),
        ("packed.json", lambda data: data.replace(b"[[0,", b"[[8,")),
    ],
)
def test_a_converted_folder_needs_no_packing_unless_its_own_is_damaged(
    tiny, tmp_path, monkeypatch, warnings, name, damage
):
    def logits(model):
        with kv.start(model, kernels="native") as rt:
            return rt.spawn().feed(ids(5))

    folder, expected = convert_model(tiny, output=tmp_path / "ir"), logits(tiny)
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / "cache"))
    assert np.array_equal(logits(folder), expected)
    assert not list((tmp_path / "cache").rglob("packed.bin"))
    assert not warnings()
    packed = folder / "native" / name
    packed.write_bytes(damage(packed.read_bytes()))
    np.testing.assert_allclose(logits(folder), expected, atol=1)
    assert "damaged" in warnings()[0]


def test_damaged_packed_weights_are_packed_again(tmp_path):
    folder = write_tiny_model(tmp_path / "model", vocab_size=333)

    def logits():
        with kv.start(folder) as rt:
            return rt.spawn().feed(ids(5))

    expected = logits()
    newest = max(Path(os.environ["KVACTORS_CACHE"]).rglob("packed.bin"), key=os.path.getmtime)
    newest.write_bytes(bytes(newest.stat().st_size))
    assert np.array_equal(logits(), expected)
