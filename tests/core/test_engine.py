"""`Engine.step`, driven by hand."""

import dataclasses
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace

import kvactors as kv
from kvactors.backends.runner import Fault
from kvactors.engine import engine as engine_module
from kvactors.engine.jobs import Align, Export, Fork, Free, Import, Park
from kvactors.kvcache.base import CacheKey
from kvactors.kvcache.offload import SpillFile
from kvactors.models import load_model
from kvactors.options import Options
from kvactors.sampling.ngram import Drafter
from kvactors.sampling.sampler import Sampler
from tests.core.direct import Driver, feed, generate, score
from tests.hash_engine import PAGE_BYTES, audit, fresh_logits
from tests.helpers import NPU, ids, logprobs


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny)


def greedy(model, tokens, count):
    log = list(tokens)
    for _ in range(count):
        log.append(int(fresh_logits(log, model.vocab_size).argmax()))
    return log[len(tokens) :]


def fail(*_):
    raise RuntimeError("injected")


def test_a_batch_gives_each_its_own_reply_and_starts_no_thread(model, hashed):
    threads, driver = set(threading.enumerate()), Driver(model, prefill_chunk=7)
    for n in range(5):
        driver.add(n, generate(ids(10 + n, n), 6))
    driver.drain()
    assert dict(driver.tokens) == {n: greedy(model, ids(10 + n, n), 6) for n in range(5)}
    assert {update.finish_reason for update in driver.endings.values()} == {"length"}
    assert (audit(driver.engine), set(threading.enumerate()) - threads) == ([], set())


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_aborted_sequence_is_never_heard_of_again(model, hashed, steps):
    driver = Driver(model, prefill_chunk=4)
    driver.add(0, generate(ids(6), 50))
    driver.add(1, score(ids(6), [[n, n] for n in range(50)]))
    for _ in range(steps):
        driver.step()
    for seq_id in (0, 1, 1, 7):
        driver.engine.abort(seq_id)
    assert (driver.engine.busy, driver.step().updates, audit(driver.engine)) == (False, {}, [])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1, "frequency_penalty": 2, "repetition_penalty": 1.5},
        {"temperature": 1, "regex": "[a-c]{5}-[0-9]{9}"},
        {"temperature": 1, "logit_bias": {40: 9, 41: 9}, "stop_tokens": [[41, 40, 41]]},
    ],
)
def test_a_reply_resumes_on_another_engine_from_any_token(model, hashed, options):
    first, job = Driver(model), generate(ids(9), 20, **options)
    ending = first.run(0, job)
    assert len(first.tokens[0]) > 2
    for cut in range(1, len(first.tokens[0])):
        other, generated = Driver(model), first.tokens[0][:cut]
        resumed = other.run(0, pickle.loads(pickle.dumps(replace(job, generated=generated))))
        assert (generated + other.tokens[0], resumed.finish_reason) == (first.tokens[0], ending.finish_reason)


def test_a_job_that_outgrows_the_engine_says_what_it_needs(model, hashed):
    driver = Driver(model, kv_budget=8 * PAGE_BYTES)
    assert driver.run(0, generate(ids(30), 10)).outgrown == 33
    assert driver.run(1, feed(ids(40))).outgrown == 40
    assert driver.run(2, score(ids(30), [[5], [5] * 9])).outgrown == 38
    assert audit(driver.engine) == []


@pytest.mark.parametrize(("owner", "method"), [(Sampler, "draw"), (Drafter, "propose"), (Drafter, "accept")])
def test_an_error_in_one_sequence_fails_that_one(model, hashed, monkeypatch, owner, method):
    driver = Driver(model)
    sequences = [driver.add(n, replace(generate(ids(5, n), 9), hints=())) for n in range(3)]
    driver.step()
    broken = sequences[1]._sampler if owner is Sampler else sequences[1]._drafter
    monkeypatch.setattr(broken, method, fail)
    driver.drain()
    assert isinstance(driver.endings[1].error, kv.KvActorsError)
    assert "RuntimeError: injected" in str(driver.endings[1].error)
    assert [driver.tokens[n] for n in (0, 2)] == [greedy(model, ids(5, n), 9) for n in (0, 2)]
    assert audit(driver.engine) == []


@pytest.mark.parametrize("where", ["inference", "nan", "copy", "commit"])
def test_after_a_fault_and_a_failed_rebuild_every_reply_goes_on(model, hashed, monkeypatch, where):
    driver = Driver(model)
    driver.run(0, feed(ids(10)))
    sequences = [driver.add(n, generate([*ids(9), 50 + n], 1 + 5 * n)) for n in range(3)]
    if where == "commit":
        monkeypatch.setattr(hashed.caches["CPU"], "commit", fail)
    hashed.hook = {"inference": fail, "nan": lambda *_: "nan"}.get(where, hashed.hook)
    hashed.copy_hook = fail if where == "copy" else hashed.copy_hook
    with pytest.raises(Fault) as caught:
        driver.drain()
    assert caught.value.sequences == ([] if where == "copy" else sequences)
    hashed.hook = hashed.copy_hook = lambda *_: None
    hashed.build_hook = fail
    with pytest.raises(RuntimeError, match="injected"):
        driver.engine.rebuild()
    driver.engine.apply(Align(9, ids(5)))
    assert (driver.engine.cache_usage(0).length, driver.engine.match_prefix(ids(9))) == (0, 0)
    hashed.build_hook = lambda _: None
    driver.engine.rebuild()
    driver.drain()
    assert dict(driver.tokens) == {n: greedy(model, [*ids(9), 50 + n], 1 + 5 * n) for n in range(3)}


def test_scores_are_each_continuations_own(model, hashed):
    driver, context = Driver(model, prefill_chunk=8), ids(21)
    continuations = [ids(1 + n % 11, n) for n in range(40)]
    expected = [
        sum(logprobs(fresh_logits(context + each[:at], model.vocab_size))[t] for at, t in enumerate(each))
        for each in continuations
    ]
    scores = driver.run(0, score(context, continuations)).scores
    assert [sum(each.logprob for each in part) for part in scores] == pytest.approx(expected)
    assert driver.engine.totals.computed <= len(context) + sum(map(len, continuations))
    assert audit(driver.engine) == []


def test_logits_for_every_position_take_their_own_size_and_little_more(model, hashed):
    driver, tokens = Driver(model, prefill_chunk=16), ids(600)
    expected = np.array([fresh_logits(tokens[: n + 1], model.vocab_size) for n in (0, 17, 599)])
    Driver(model).run(0, feed(tokens, 600))  # Fills the test engine's own table of logits.
    tracemalloc.start()
    logits = driver.run(0, feed(tokens, 600)).result
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(logits[[0, 17, 599]], expected)
    assert peak < 1.5 * logits.nbytes


def test_an_image_brings_its_own_tokens(model, engine):
    source, target, fresh = (Driver(model, engine=engine) for _ in range(3))
    source.run(0, feed(ids(70)))
    image = source.export(0)
    assert image.tokens == ids(70)
    other = ids(40) + ids(35, 1)
    target.engine.apply(Import(0, image))
    update = target.run(0, feed(other, 1))
    assert update.cached == 40
    np.testing.assert_allclose(update.result, fresh.run(0, feed(other, 1)).result, atol=0.05)
    for unfit in (image._replace(layout="other"), image._replace(tokens=ids(30, 2))):
        target.engine.apply(Import(1, unfit))
        assert target.engine.cache_usage(1).length == 0


def test_an_export_is_spread_over_steps_in_which_replies_go_on(model, engine, monkeypatch):
    monkeypatch.setattr(engine_module, "EXPORT_BYTES", 1)
    driver = Driver(model, engine=engine)
    driver.run(0, feed(ids(200)))
    driver.add(1, generate(ids(3, 1), 100))
    driver.engine.apply(Export(0))
    driver.engine.apply(Align(0, ids(10)))
    while not driver.exported:
        assert driver.step().updates
    assert (driver.exported[0].tokens, len(driver.tokens[1]) > 2) == (ids(200), True)


def test_an_export_ends_where_its_blocks_were_evicted(model, hashed, monkeypatch):
    monkeypatch.setattr(engine_module, "EXPORT_BYTES", 1)
    driver, other = Driver(model, kv_budget=10 * PAGE_BYTES), Driver(model)
    driver.run(0, feed(ids(40)))
    driver.engine.apply(Export(0))
    driver.engine.apply(Free(0))
    driver.run(1, feed(ids(28, 1)))
    other.engine.apply(Import(0, driver.exported[0]))
    assert other.run(0, generate(ids(40))).cached == 12
    assert other.tokens[0] == greedy(model, ids(40), 4)


def test_kv_is_shared_only_under_one_cache_key(model, hashed):
    driver = Driver(model, kv_budget=40 * PAGE_BYTES)
    salts = ["a", "b", "", "a"]
    for n, salt in enumerate(salts):
        driver.add(n, generate(ids(20), cache_salt=salt or None))
    driver.drain()
    assert [driver.endings[n].cached for n in range(4)] == [0, 0, 0, 19]
    assert [driver.engine.match_prefix(ids(20), CacheKey(salt)) for salt in "bc"] == [20, 0]
    driver.engine.apply(Import(5, driver.export(1)._replace(cache_key=CacheKey("c"))))
    assert driver.engine.match_prefix(ids(20), CacheKey("c")) == 20
    for n in range(100):
        driver.run(0, replace(feed(ids(8)), options=Options(cache_salt=f"tenant {n}")))
    assert (len(hashed.caches["CPU"].pool.roots) < 30, audit(driver.engine)) == (True, [])


@pytest.mark.parametrize("how", ["park", "eviction"])
def test_a_cache_that_copies_wrongly_replays_and_never_copies(model, hashed, how):
    driver = Driver(model, kv_budget=8 * PAGE_BYTES)
    hashed.caches["CPU"].distrust(trims=False, copies=True)
    hashed.copy_hook = fail
    driver.run(0, feed(ids(20)))
    driver.engine.apply(Park(0)) if how == "park" else driver.run(1, feed(ids(32, 1)))
    assert driver.export(0) is None
    assert driver.run(0, generate(ids(21))).cached == 0
    assert (driver.tokens[0], audit(driver.engine)) == (greedy(model, ids(21), 4), [])


@pytest.mark.parametrize("device", [kv.Device("CPU", engine="stateful"), NPU], ids=["stateful", "npu"])
def test_on_a_model_that_replays_feed_then_generate_computes_nothing_twice(model, device):
    driver = Driver(dataclasses.replace(model, rewinds_by_mask=False), devices=[device])
    driver.run(9, generate(ids(30)))
    for logits in (0, 1):
        before = driver.engine.totals.computed
        fed = driver.run(logits, feed(ids(30), logits))
        if device is not NPU:
            driver.engine.apply(Fork(logits, 5, ids(30)))
            driver.engine.apply(Park(logits))
            assert driver.run(5, generate(ids(30), 1)).cached == 30
        again = driver.run(logits, feed(ids(30), 1))
        assert logits == 0 or np.array_equal(again.result, fed.result)
        assert (driver.run(logits, generate(ids(30))).cached, driver.tokens[logits]) == (30, driver.tokens[9])
        assert driver.engine.totals.computed - before == 33
    driver.run(0, feed(ids(30)))
    assert driver.run(0, generate(ids(30, 1))).cached == 0


def test_a_slow_disk_holds_up_no_step(model, hashed, monkeypatch):
    disk, transfer = threading.Event(), SpillFile._transfer
    monkeypatch.setattr(SpillFile, "_transfer", lambda *args: disk.wait(60) and transfer(*args))
    driver = Driver(model, host_budget=0)
    for n in range(2):
        driver.run(n, feed(ids(40, n)))
        driver.engine.apply(Park(n))
    assert driver.run(0, generate(ids(41))).cached == 40
    assert hashed.caches["CPU"].pool.offload.file._queue
    disk.set()
    hashed.caches["CPU"].pool.offload.file.flush()
    assert driver.run(1, generate(ids(41, 1))).cached == 40
    assert dict(driver.tokens) == {n: greedy(model, ids(41, n), 4) for n in range(2)}


def test_a_disk_that_was_full_is_used_again(model, hashed, monkeypatch, caplog):
    driver = Driver(model, host_budget=0)

    def parked(n):
        driver.run(n, feed(ids(40, n)))
        driver.engine.apply(Park(n))
        hashed.caches["CPU"].pool.offload.file.flush()
        return driver.engine.cache_usage(n).parked

    with monkeypatch.context() as full:
        full.setattr(SpillFile, "_transfer", lambda *_: (_ for _ in ()).throw(OSError("no space left")))
        assert (parked(0), parked(1)) == (0, 0)
    assert (parked(2), caplog.text.count("no space left")) == (40, 1)
    assert [driver.run(n, generate(ids(41, n))).cached for n in range(3)] == [0, 0, 40]
    assert dict(driver.tokens) == {n: greedy(model, ids(41, n), 4) for n in range(3)}
    assert audit(driver.engine) == []


@pytest.mark.parametrize("vocab_size", [320, 333])
def test_a_steps_grammar_masks_come_from_one_call(model, hashed, monkeypatch, vocab_size):
    monkeypatch.setattr("llguidance.LLMatcher.compute_bitmask", fail)
    driver = Driver(dataclasses.replace(model, vocab_size=vocab_size))
    for n in range(3):
        driver.add(n, generate(ids(3, n), 5, regex="[a-c]{9}"))
    driver.drain()
    assert [(update.error, update.finish_reason) for update in driver.endings.values()] == [
        (None, "length")
    ] * 3
