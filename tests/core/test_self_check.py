"""The self-check on real engines into which faults are put, and what becomes of its verdicts."""

import ctypes
import logging
import os
import time

import numpy as np
import pytest

import kvactors as kv
from kvactors.api.doctor import examine
from kvactors.backends import compiled_cache, pages, state
from kvactors.backends.check import verdicts
from kvactors.backends.check.measure import logprob_error
from kvactors.backends.inference import Caller
from kvactors.backends.stateful import StatefulRunner
from kvactors.kvcache.paged import PagedCache
from kvactors.models import cache_dir, convert_model, load_model
from tests.helpers import exactly, ids

STOCK = {"devices": ["CPU"], "kernels": "stock"}


@pytest.fixture(autouse=True)
def unchecked(tiny, oracle):
    """No verdict hides a test's fault, and none of that fault outlasts the test."""
    model = load_model(tiny)
    verdicts.forget_verdicts(model, "CPU")
    yield
    verdicts.forget_verdicts(model, "CPU")


def spoil_inputs(monkeypatch, spoil):
    """In the paged engine on the stock operations."""
    call = Caller.__call__

    def spoilt(self, request, inputs):
        return call(self, request, inputs | spoil(inputs) if "past_lens" in inputs else inputs)

    monkeypatch.setattr(Caller, "__call__", spoilt)


def ignore_positions(monkeypatch):
    """Such an engine agrees with itself, however a log is split."""
    spoil_inputs(monkeypatch, lambda inputs: {"position_ids": np.zeros_like(inputs["position_ids"])})


def restart_positions(monkeypatch):
    spoil_inputs(monkeypatch, lambda inputs: {"position_ids": np.arange(len(inputs["position_ids"]))})


def share_the_first_position(monkeypatch):
    def spoil(inputs):
        return {"position_ids": inputs["position_ids"][0] + np.arange(len(inputs["position_ids"]))}

    spoil_inputs(monkeypatch, spoil)


def break_cutting(monkeypatch):
    inputs, copy_tip = StatefulRunner._inputs, PagedCache._copy_tip

    def unmasked(self, slot, tokens, wanted):
        return inputs(self, slot, tokens, wanted) | {"attention_mask": [[1] * len(slot.mask)]}

    def blank(self, slot):
        copy_tip(self, slot)
        self.pool.pages.write(slot.blocks[-1].page, self._scratch * 0)

    monkeypatch.setattr(StatefulRunner, "_inputs", unmasked)
    monkeypatch.setattr(PagedCache, "_copy_tip", blank)


def write_nothing(monkeypatch):
    monkeypatch.setattr(pages.HostPages, "write", lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (ignore_positions, "for a prompt"),
        (restart_positions, "for a continued prompt"),
        (share_the_first_position, "for a batch"),
        (write_nothing, "copied KV"),
    ],
)
def test_an_engine_that_is_wrong_gives_way_with_a_warning(tiny, oracle, monkeypatch, caplog, fault, found):
    fault(monkeypatch)
    with kv.start(tiny, **STOCK) as rt:
        oracle.check(chat := rt.spawn(), tokens=ids(50))
        assert chat.engine == "stateful"
    (record,) = caplog.records
    assert (record.levelno, found in record.getMessage()) == (logging.WARNING, True)


def test_a_wrong_engine_that_was_asked_for_is_refused(tiny, monkeypatch):
    ignore_positions(monkeypatch)
    with pytest.raises(kv.ModelError, match=r"wrong results for a prompt \(off by"):
        kv.start(tiny, engine="paged", **STOCK)


def test_requests_that_share_their_kv_are_found(tiny, monkeypatch):
    forward, by_length = StatefulRunner.forward, {}

    def stale(self, rows, requests):
        logits = forward(self, rows, requests).copy()
        shape = len(rows[0].slot.mask), len(rows[0].tokens)
        previous = by_length.pop(shape, logits)
        by_length.clear()
        by_length[shape] = logits
        return previous

    monkeypatch.setattr(StatefulRunner, "forward", stale)
    with pytest.raises(kv.ModelError, match="conversations that take turns"):
        kv.start(tiny, engine="stateful", **STOCK)


def test_an_error_at_the_last_position_alone_is_found(tiny, monkeypatch):
    call = Caller.__call__

    def negated_at_the_end(self, request, inputs):
        logits = call(self, request, inputs).copy()
        if "past_lens" in inputs and max(inputs["position_ids"]) == 71:
            logits[-1] *= -1
        return logits

    monkeypatch.setattr(Caller, "__call__", negated_at_the_end)
    with pytest.raises(kv.ModelError, match="wrong results for a prompt"):
        kv.start(tiny, engine="paged", **STOCK)


def test_a_token_that_only_the_device_finds_likely_is_an_error():
    right = np.array([[9.0, 8, 8, 8, 8, -20]], np.float32)
    assert logprob_error(right + 3, right) == 0
    assert logprob_error(np.array([[9.0, 8, 8, 8, 7.9, 8.1]], np.float32), right) > 20


def test_the_last_choice_replays_if_only_its_cuts_are_wrong(tiny, engine, oracle, monkeypatch, caplog):
    break_cutting(monkeypatch)
    with kv.start(tiny, engine=engine, **STOCK) as rt:
        chat = rt.spawn()
        chat.generate(tokens=ids(50), **exactly(10))
        assert oracle.check(chat.fork(to=55), tokens=[1]).usage.cached_tokens == 0
        chat.rewind(to=40)
        assert oracle.check(chat, tokens=[1]).usage.cached_tokens == 0
    assert "will replay" in caplog.text


def test_state_that_cannot_be_read_is_replayed(tiny, oracle, monkeypatch):
    def unreadable(*_):
        raise RuntimeError("compressed")

    monkeypatch.setattr(state.StateLayout, "read", unreadable)
    with kv.start(tiny, engine="stateful", **STOCK) as rt:
        chat = rt.spawn()
        chat.feed(ids(50))
        chat.park()
        assert oracle.check(chat).usage.cached_tokens == 0
        assert rt.stats().devices[0].restarts == 0


def test_a_kept_verdict_costs_no_trial(tiny, monkeypatch):
    kv.start(tiny, **STOCK).close()
    monkeypatch.setattr(verdicts, "_known", {})  # As in a new process.
    monkeypatch.setattr(verdicts, "_judge", None)
    kv.start(tiny, kv_budget="1MiB", threads=1, max_batch=2, **STOCK).close()
    with pytest.raises(kv.ModelError, match="NoneType"):
        kv.start(tiny, kv_precision="f32", **STOCK)


def test_it_checks_where_the_cache_cannot_be_written(tiny, tmp_path, monkeypatch):
    model = load_model(convert_model(tiny, output=tmp_path / "converted"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path / "file" / "cache"))
    ignore_positions(monkeypatch)
    with kv.start(model, **STOCK) as rt:
        assert rt.stats().devices[0].engine == "stateful"
    assert compiled_cache.compiled_folder("GPU", model.fingerprint) is None


def test_the_doctor_checks_afresh(tiny, monkeypatch):
    kv.start(tiny, **STOCK).close()
    break_cutting(monkeypatch)
    verdict = examine(tiny, kv.Device("CPU", engine="paged"), kernels="stock")
    (check,) = verdict.self_checks.values()
    assert (verdict.passed, check.failed, "rewind" in verdict.replayed) == (False, ["cut"], True)


def crash(candidate):
    ctypes.string_at(1)


@pytest.mark.skipif(os.name != "posix", reason="ctypes turns the crash into an exception on Windows")
def test_a_native_crash_is_a_verdict_and_is_kept(tiny, monkeypatch):
    graph = load_model(tiny).read_graph()  # One in memory has to reach the child too.
    device = kv.Device(
        "NPU", properties={"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 64, "MIN_RESPONSE_LEN": 65}
    )
    for trials in (crash, None):
        monkeypatch.setattr(verdicts, "_run_trials", trials)
        monkeypatch.setattr(verdicts, "_known", {})
        with pytest.raises(kv.ModelError, match=r"NPU cannot run.*crashed.*SIGSEGV"):
            kv.start(graph, tokenizer=tiny, devices=[device])


def hang(candidate):
    time.sleep(600)


def test_a_check_that_hangs_is_ended(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(verdicts, "_run_trials", hang)
    monkeypatch.setattr("kvactors.backends.check.isolation._TIME_LIMIT_FACTOR", 0.002)
    device = kv.Device("NPU", properties={"NPUW_DEVICES": "CPU", "MAX_PROMPT_LEN": 128})
    with pytest.raises(kv.ModelError, match=r"NPU cannot run.*hung"):
        kv.start(tiny, devices=[device])


def test_compiled_models_are_evicted_by_age_and_size(tmp_path, monkeypatch):
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled_cache, "MAX_BYTES", 2_500_000)
    days = {"reused": 50, "recent": 1, "over the size": 2, "old": 40}
    folders = {name: compiled_cache.compiled_folder("GPU", name) for name in days}
    for name, folder in folders.items():
        (folder / "1.blob").write_bytes(bytes(10 if name == "old" else 1_000_000))
        os.utime(folder, (time.time() - days[name] * 86400,) * 2)
    compiled_cache.compiled_folder("GPU", "reused")
    assert set((cache_dir() / "compiled").iterdir()) == {folders["reused"], folders["recent"]}
