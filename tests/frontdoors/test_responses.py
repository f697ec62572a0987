"""The executor's queue of responses, with many waiters or with none."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import kvactors as kv
from kvactors.executor.response_queue import ResponseQueue
from kvactors.executor.timeouts import deadline_of
from tests.frontdoors.support import config, output, request, results, run
from tests.helpers import ids, until


def test_a_response_wakes_only_the_thread_that_waits_for_it(monkeypatch):
    queue, looks = ResponseQueue(100), []
    answered = queue._answered
    monkeypatch.setattr(queue, "_answered", lambda i: looks.append(i) or answered(i))
    with ThreadPoolExecutor(8) as pool:
        for request_id in range(1, 9):
            queue.open(request_id)
        waiters = {i: pool.submit(queue.take, [i], time.monotonic() + 60) for i in range(1, 9)}
        until(lambda: len(looks) == 16)  # Each looks before and after it has signed up.
        for request_id, waiter in waiters.items():
            looks.clear()
            queue.post(response := kv.Response(request_id, error="done"))
            assert (waiter.result(), set(looks)) == ([[response]], {request_id})


def test_timeout_ms_counts_milliseconds(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    assert deadline_of(None, 1500) == deadline_of(1.5) == deadline_of(timedelta(seconds=1.5)) == 101.5


def test_untaken_responses_are_bounded_and_no_token_is_lost(tiny):
    with kv.Executor(tiny, config(max_untaken_responses=5)) as executor:
        request_id = executor.enqueue_request(request(ids(4), 60, streaming=True, logprobs=1))
        until(lambda: not executor._responses.unfinished)
        assert executor.get_num_responses_ready() == 6
        with pytest.raises(kv.Overloaded, match="untaken"):
            executor.enqueue_request(request(ids(4), 1))
        found = results(executor, request_id)
        assert [output(found)] == run(executor, request(ids(4), 60))
        assert [each.token for result in found for each in result.logprobs or ()] == output(found)
