"""Who runs when. The engine is stepped by hand, so nothing here depends on timing."""

import sys
from collections import Counter

import pytest

from kvactors.backends.native.runner import NativeRunner
from kvactors.engine.queues import PRIORITY_STEPS, TIME_SLICE
from kvactors.models import load_model
from tests.core.direct import Driver, feed, generate, score
from tests.hash_engine import PAGE_BYTES, audit
from tests.helpers import ids


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny)


def order(driver):
    """The seq_ids, by their first token."""
    driver.drain()
    return list(dict.fromkeys(seq_id for batch in driver.batches for seq_id in batch))


def test_priority_orders_the_queue_and_ties_go_by_arrival(model, hashed):
    driver = Driver(model, max_batch=1)
    for n, priority in enumerate([-1, 0, 0, 3]):
        driver.add(n, generate(ids(5, n), priority=priority))
    assert order(driver) == [3, 1, 2, 0]


def test_a_stream_of_urgent_work_starves_nobody(model, hashed):
    driver = Driver(model, max_batch=1)
    driver.add(0, generate([5], 1))
    for n in range(1, 2 * PRIORITY_STEPS + 3):
        driver.add(n, generate([5], 1, priority=2))
        driver.step()
    assert driver.batches.index([0]) == 2 * PRIORITY_STEPS


def test_a_long_reply_is_preempted_after_its_time_slice(model, hashed):
    driver = Driver(model, max_batch=1)
    driver.add(0, generate([5], TIME_SLICE + 50))
    driver.add(1, generate([6], 2))
    driver.drain()
    assert (driver.batches.index([1]), len(driver.tokens[0])) == (TIME_SLICE + 1, TIME_SLICE + 50)


def test_stateful_conversations_take_turns_by_weight(model):
    driver = Driver(model, engine="stateful")
    for n, priority in enumerate([0, 0, 1]):
        driver.add(n, generate(ids(5, n), 60, priority=priority))
    driver.drain()
    assert Counter(n for (n,) in driver.batches[:80]) == pytest.approx({0: 20, 1: 20, 2: 40}, abs=2)


def test_efficient_work_yields_to_default_work(model, hashed):
    driver = Driver(model)
    driver.add(0, generate([5], 40, workload_type="Efficient"))
    driver.add(1, generate([6], 40))
    driver.drain()
    assert sum(0 in batch for batch in driver.batches[:40]) == 5


def test_a_long_prompt_goes_in_chunks_beside_every_running_reply(model, hashed):
    driver, sizes = Driver(model, prefill_chunk=8), []
    hashed.hook = lambda _, rows: sizes.append(sorted(len(row.tokens) for row in rows))
    driver.add(0, generate([5], 10))
    driver.add(1, generate(ids(36), 1))
    driver.drain()
    assert sizes == [[1, 8]] * 4 + [[1, 4]] + [[1]] * 5


@pytest.mark.parametrize("max_batch", [1, 4, 64])
def test_a_choice_of_1000_takes_one_conversations_share(model, hashed, max_batch):
    driver = Driver(model, max_batch=max_batch, prefill_chunk=16)
    driver.add(0, score(ids(20), [ids(6, n) for n in range(1000)]))
    for n in range(1, 6):
        for _ in range(n):
            driver.step()
        start = len(driver.batches)
        driver.add(n, generate(ids(12, 5000 + n), 1))
        while n not in driver.endings:
            driver.step()
        assert len(driver.batches) - start <= 3
    assert (0 in driver.endings, driver.engine.running <= 1) == (False, True)


def test_choices_are_scored_many_to_a_step(model, hashed):
    driver = Driver(model)
    driver.run(0, score(ids(20), [ids(2, n) for n in range(160)]))
    assert driver.engine.totals.steps <= 12


@pytest.mark.parametrize(
    ("policy", "most", "late_joins"),
    [("max_utilization", 3, True), ("no_evict", 2, True), ("static_batch", 2, False)],
)
def test_the_capacity_policy_decides_who_is_admitted(model, hashed, policy, most, late_joins):
    driver = Driver(model, kv_budget=32 * PAGE_BYTES, capacity_policy=policy)
    for n, count in enumerate([50, 30, 50]):
        driver.add(n, generate(ids(4, n), count))
    driver.drain()
    assert (max(map(len, driver.batches)), [0, 2] in map(sorted, driver.batches)) == (most, late_joins)
    assert ([len(driver.tokens[n]) for n in range(3)], audit(driver.engine)) == ([50, 30, 50], [])


def test_when_kv_runs_out_the_last_in_rank_is_preempted(model, hashed):
    driver = Driver(model, kv_budget=24 * PAGE_BYTES)
    for n, priority in enumerate([0, 1]):
        driver.add(n, generate(ids(4, n), 80, priority=priority))
    driver.drain()
    assert (list(driver.endings), all(1 in batch for batch in driver.batches[:80])) == ([1, 0], True)


def test_the_work_of_scheduling_does_not_grow_with_the_queue(model, hashed):
    def lines_run(queued):
        driver, count = Driver(model, max_batch=4), 0
        for n in range(queued):
            driver.add(n, generate(ids(6, n), 2))

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace if "kvactors" in frame.f_globals.get("__name__", "") else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for n in range(20):
                driver.step()
                driver.engine.abort(queued - 1 - n)
        finally:
            sys.settrace(previous)
        return count

    lines_run(100)  # Fills the test engine's own table of logits.
    assert lines_run(2000) < 1.1 * lines_run(100)


def test_aborted_sequences_do_not_pile_up_behind_one_that_waits(model, hashed):
    driver = Driver(model, max_batch=1, capacity_policy="no_evict")
    for n in range(1000):
        driver.add(min(n, 2), generate([5], 2000))
        if n % 100 == 0:
            driver.step()
    assert len(driver.engine._queues._tenants[""]._heap) < 100


@pytest.mark.parametrize(("prompt", "reply", "pages"), [(300, 1, 80), (150, 400, 140), (8, 400, 150)])
def test_jobs_that_do_not_fit_together_all_finish_and_replay_little(
    model, hashed, monkeypatch, prompt, reply, pages
):
    monkeypatch.setattr("kvactors.engine.queues.TIME_SLICE", 16)
    driver = Driver(model, kv_budget=pages * PAGE_BYTES, host_budget=0, disk_budget=0, prefill_chunk=4)
    for n in range(4):
        driver.add(n, generate(ids(prompt, n), reply, cache_salt="ab"[n % 2]))
    driver.drain()
    assert [len(driver.tokens[n]) for n in range(4)] == [reply] * 4
    assert driver.engine.totals.computed <= 4 * (prompt + reply) * (1 if reply == 1 else 3)


def test_long_prompts_on_the_stateful_engine_are_computed_once(model, monkeypatch):
    monkeypatch.setattr("kvactors.engine.queues.TIME_SLICE", 2)
    driver = Driver(
        model, engine="stateful", kv_budget=400_000, host_budget=0, disk_budget=0, prefill_chunk=8
    )
    for n in range(3):
        driver.add(n, generate(ids(64, n), 1))
    driver.drain()
    assert driver.engine.totals.computed == 3 * 64


def test_choices_do_not_each_replay_a_prompt_that_others_evict(model, hashed):
    driver = Driver(model, kv_budget=30 * PAGE_BYTES, host_budget=0, disk_budget=0, max_batch=4)
    for n in range(2):
        driver.add(n, score(ids(100, n), [ids(2, choice) for choice in range(30)]))
    driver.drain()
    assert driver.engine.totals.computed <= 2 * (2 * 100 + 30 * 2)


@pytest.mark.parametrize(
    ("flood", "settings"),
    [
        (lambda n: generate([5], 4000, cache_salt="a"), {}),
        (lambda n: generate([5], 4000, cache_salt=f"a/{n}", priority=4), {}),
        (lambda n: feed(ids(900, n), cache_salt="a"), {}),
        (lambda n: generate(ids(40, n), 100, cache_salt="a"), {"kv_budget": 100 * PAGE_BYTES}),
    ],
    ids=["samples", "urgent-with-many-salts", "long-prompts", "full-budget"],
)
def test_beside_a_flood_another_tenant_gets_its_first_token_at_once(model, hashed, flood, settings):
    driver = Driver(model, max_batch=8, **settings)
    for n in range(1, 33):
        driver.add(n, flood(n))
    for _ in range(10):
        driver.step()
    driver.add(0, generate(ids(70), 1, cache_salt="b"))
    for _ in range(2):
        driver.step()
    assert 0 in driver.endings


@pytest.mark.parametrize("engine", ["paged", "stateful"])
def test_tenants_get_equal_shares_however_many_jobs_they_have(model, engine):
    driver = Driver(model, engine=engine, max_batch=6)
    for n in range(20):
        driver.add(n, generate([5 + n], 50, cache_salt="a" if n < 17 else "b"))
        driver.step()
    for _ in range(20):
        driver.step()
    served = Counter(n < 17 for batch in driver.batches[-20:] for n in batch)
    assert served[True] == served[False]


@pytest.mark.parametrize("seats", [1, 2])
def test_tenants_that_outnumber_the_seats_start_at_once_and_share_equally(model, hashed, seats):
    driver = Driver(model, max_batch=seats)
    for n in range(1, 33):
        driver.add(n, generate([5 + n], 1000, cache_salt=str(n % seats)))
    for _ in range(10):
        driver.step()
    driver.add(0, generate(ids(70), 1000, cache_salt="new"))
    for _ in range(120):
        driver.step()
    served = [0 in batch for batch in driver.batches[10:]]
    assert served.index(True) < 5
    assert sum(served) == pytest.approx(120 * seats / (seats + 1), rel=0.1)
    assert len({n for batch in driver.batches for n in batch}) == seats + 1


def test_by_default_a_prompt_takes_smaller_chunks_beside_a_reply(model, monkeypatch):
    driver, sizes, forward = Driver(model), [], NativeRunner.forward

    def watched(self, rows, tables):
        sizes.append(sorted(len(row.tokens) for row in rows))
        return forward(self, rows, tables)

    monkeypatch.setattr(NativeRunner, "forward", watched)
    driver.add(0, generate([5], 3))
    driver.add(1, generate(ids(768), 1))
    driver.drain()
    assert sizes == [[1, 256], [1, 128], [1, 128], [256]]
