"""Recurrent state and sliding windows in the paged cache, on the hash engine, which checks every byte."""

import random

import pytest
from msgspec.structs import replace

import kvactors as kv
from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.jobs import Align, Fork, Free, Import, Park
from kvactors.models import load_model
from kvactors.sampling.ngram import pack
from tests.core.direct import Driver, feed, generate, score
from tests.core.test_engine import greedy
from tests.hash_engine import PAGE_BYTES, assert_balanced, audit, install_hash_engine
from tests.helpers import computed, exactly, ids

KINDS = {"recurrent": {"recurrent": True}, "window": {"window": 9}, "both": {"recurrent": True, "window": 6}}


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny)


@pytest.fixture(params=KINDS)
def hybrid(request, monkeypatch):
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 + tokens / 100)
    return install_hash_engine(monkeypatch, **KINDS[request.param])


def test_each_turn_of_a_stateless_chat_computes_only_its_new_messages(model, hybrid):
    with kv.start(model, devices=["CPU"], kv_budget=600 * PAGE_BYTES, speculate=False) as rt:
        messages, known = [("system", "Be brief.")], 0
        for turn in range(20):
            messages.append(("user", f"Question {turn}"))
            usage = rt.complete(messages, **exactly(3)).usage
            assert usage.cached_tokens >= known - 16  # The reply's header comes again.
            known = usage.prompt_tokens
            messages.append(("assistant", "As the client wrote it."))
        assert_balanced(rt)


@pytest.mark.parametrize("together", [True, False])
def test_16_users_compute_their_system_prompt_once(model, hybrid, together):
    with kv.start(model, devices=["CPU"]) as rt:
        chats, pending = [rt.spawn("The harbour is busy. " * 30, **exactly(1)) for _ in range(16)], []
        system = len(chats[0].tokens)
        for n, chat in enumerate(chats):
            pending.append(chat.submit(chr(97 + n) * 5))
            assert together or pending[-1].result()
        total = sum(each.result().usage.prompt_tokens for each in pending)
        assert computed(rt) <= total - 15 * (system - 1)


def test_a_branch_inside_a_message_is_replayed_once(model, hybrid):
    driver = Driver(model)
    cached = [driver.run(n, generate(ids(100) + ids(30, 1 + n), 1)).cached for n in range(3)]
    assert cached[2] == 100


def test_an_image_brings_the_last_turn_and_the_kept_logits(model, hybrid):
    source, target = Driver(model), Driver(model)
    source.run(0, replace(feed(ids(90)), starts=(0, 20, 50, 70)))
    target.engine.apply(Import(0, source.export(0)))
    target.engine.apply(Fork(0, 1, ids(90)))
    assert target.run(1, generate(ids(90))).cached == 90
    assert target.run(0, generate([*ids(50), 7, 7])).cached >= 49
    assert (target.tokens[1], audit(target.engine)) == (greedy(model, ids(90), 4), [])


def test_windows_that_were_passed_make_room_for_a_longer_log(model, monkeypatch):
    install_hash_engine(monkeypatch, window=8)
    driver = Driver(model, kv_budget=60 * PAGE_BYTES, prefill_chunk=8)
    assert driver.engine.capabilities.context == 216  # With every window page kept, it would be 120.
    driver.run(0, generate(ids(200), 16))
    assert (driver.tokens[0], driver.engine.totals.computed) == (greedy(model, ids(200), 16), 215)


def test_a_budget_too_small_for_the_state_is_refused(model, hybrid):
    with pytest.raises(kv.InvalidRequest, match="this model needs"):
        Driver(model, kv_budget=2 * PAGE_BYTES)


@pytest.mark.parametrize("seed", range(6))
def test_random_work_in_tight_budgets_gives_right_replies_and_leaks_nothing(model, hybrid, seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([0, 10, 100]) * PAGE_BYTES for name in ("host_budget", "disk_budget")}
    driver = Driver(model, kv_budget=rng.choice([30, 50, 200]) * PAGE_BYTES, prefill_chunk=5, **sizes)
    engine, logs = driver.engine, [[] for _ in range(5)]
    for _ in range(25):
        expected = {}
        for n in rng.sample(range(5), 3):
            log = rng.choice([logs[n], logs[n], rng.choice(logs)])
            log = log[: rng.choice([99, rng.randint(0, len(log))])][: engine.capabilities.context - 20]
            log = logs[n] = log + rng.choices([5, 6], k=rng.randint(not log, 9))
            starts, reply = sorted(rng.sample(range(len(log)), len(log) // 8)), greedy(model, log, 7)
            hint = pack([*log[-12:], *reply[: rng.randint(0, 7)], 9, 9])
            job = rng.choice([feed(log), score(log, [[5, 6], [6], [5, 5, 5]]), None, None, None])
            driver.add(n, replace(job or replace(generate(log, 7), hints=(hint,)), starts=starts))
            if job is None:
                expected[n], logs[n] = reply, log + reply
            driver.step()
        driver.drain()
        assert {n: driver.tokens[n] for n in expected} == expected
        n, other = rng.sample(range(5), 2)
        image = driver.export(other)
        for op in rng.sample(
            [
                Park(n),
                Park(other),
                Free(other),
                Align(n, logs[n][:9]),
                Fork(other, n, logs[other]),
                image and Import(n, image),
            ],
            3,
        ):
            op and engine.apply(op)
        assert audit(engine) == []
