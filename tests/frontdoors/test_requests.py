"""Enqueueing, awaiting, cancelling and shutting down."""

import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

import kvactors as kv
from kvactors.events import Replied
from tests.frontdoors.support import ENDLESS, config, in_threads, output, request, results, run
from tests.helpers import NPU, ids, until


def test_the_output_is_the_new_tokens(executor, alone):
    request_id = executor.enqueue_request(request(np.array(ids(40)), 9, client_id=77, logprobs=2))
    (response,) = executor.await_responses(request_id)
    result = response.result
    assert (response.request_id, response.client_id, response.has_error()) == (request_id, 77, False)
    assert (result.output_token_ids, result.is_final, result.finish_reason) == (
        alone(ids(40), 9),
        True,
        "length",
    )
    assert [each.token for each in result.logprobs] == result.output_token_ids
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (40, 9)
    until(lambda: not executor.runtime.conversations)


def test_it_runs_on_the_npu_engine(tiny, alone):
    with kv.Executor(tiny, config(devices=[NPU])) as executor:
        assert run(executor, *(request(ids(9, s), 5) for s in range(3))) == [
            alone(ids(9, s), 5) for s in range(3)
        ]


def test_a_stream_adds_up_to_the_whole(executor, alone):
    sampling = {"temperature": 0.9, "seed": 4}
    whole, streamed = (
        results(executor, executor.enqueue_request(request(ids(8), 30, streaming, **sampling)))
        for streaming in (False, True)
    )
    assert len(streamed) > 10
    assert output(streamed) == output(whole) == alone(ids(8), 30, **sampling)
    assert "".join(result.text for result in streamed) == whole[0].text
    assert [result.finish_reason for result in streamed] == [None] * (len(streamed) - 1) + ["length"]


def test_what_ends_a_reply(executor, alone):
    prompt = ids(10, 1)
    reply = alone(prompt, 12)
    assert reply[5] not in reply[:5]

    def ending(**more):
        (result,) = results(executor, executor.enqueue_request(kv.Request(prompt, 12, **more)))
        return result.output_token_ids, result.finish_reason

    assert ending(end_id=reply[5]) == (reply[:6], "eos")
    assert ending(end_id=-1, stop_words=[reply[4:6]]) == (reply[:6], "stop")
    assert ending(end_id=-1, stop_words=[[prompt[-1], reply[0]]]) == (reply, "length")
    assert ending(logit_bias={2: 100}) == ([2], "eos")
    assert ending(logit_bias={2: 100}, end_id=-1) == ([2] * 12, "length")
    (letter,) = executor.runtime.encode("x")
    assert ending(logit_bias={letter: 100}, stop=["xx"]) == ([], "stop")


def test_a_request_continues_a_conversation(executor, alone):
    first, second = run(executor, *(request(ids(35, seed), 4, conversation="story") for seed in (5, 6)))
    (chat,) = (chat for chat in executor.runtime.conversations if chat.name == "story")
    assert chat.tokens == ids(35, 5) + first + ids(35, 6) + second
    assert second == alone(chat.tokens[:-4], 4)
    chat.rewind(to=37)
    (result,) = results(executor, executor.enqueue_request(request([], 2, conversation=chat)))
    assert (result.output_token_ids, result.usage.cached_tokens) == (first[2:], 36)
    chat.close()
    with pytest.raises(kv.Closed, match="story"):
        executor.enqueue_request(request([5], 1, conversation=chat))


def test_a_failure_after_enqueueing_is_an_error_response(executor):
    with executor.runtime.spawn() as chat:
        chat.feed(ids(5))
        too_long = request([5] * (executor.runtime.max_context - 2), 1, conversation=chat, client_id=3)
        (response,) = executor.await_responses(executor.enqueue_request(too_long))
        assert (response.result, response.has_error(), response.client_id) == (None, True, 3)
        assert response.error_msg.startswith("ContextOverflow: The context is full")
        assert chat.tokens == ids(5)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (kv.Request([], 1), "empty"),
        (kv.Request("text", 1), "input_token_ids"),
        (kv.Request([10**6], 1), "outside the vocabulary"),
        (kv.Request([5] * 9000, 1), "context is full"),
        (kv.Request([5], 0), "max_tokens"),
        (kv.Request([5], 1, "yes"), "streaming"),
        (kv.Request([5], 1, temperature=float("nan")), "temperature"),
        (kv.Request([5], 1, beam_width=2), "Unknown option 'beam_width'"),
        (kv.Request([5], 1, end_id=10**6), "end_id"),
        (kv.Request([5], 1, stop_words=["."]), "stop_words"),
        (kv.Request([5], 1, regex="("), "regex"),
        (kv.Request([5], 1, encoder_input_token_ids=[5]), "no encoder"),
        (kv.Request([5], 1, conversation=""), "A name is"),
        (kv.Request([5], 1, conversation=3), "conversation"),
        ([5], "takes a Request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_request_enqueues_none(executor, bad, cause):
    before = executor.enqueue_request(request([5], 1))
    results(executor, before)
    with pytest.raises(kv.InvalidRequest, match=cause):
        executor.enqueue_requests([request([5], 1), request([5], 1, conversation="new"), bad])
    assert "new" not in [chat.name for chat in executor.runtime.conversations]
    assert "unknown" in executor.await_responses(before + 1)[0].error


def test_past_a_queue_limit_none_is_enqueued(tiny, gate):
    with kv.Executor(tiny, config(max_queue_size=4, mailbox_size=2, on_event=gate)) as executor:
        first = gate.hold(executor, request([5], 2))
        with pytest.raises(kv.Overloaded, match="max_queue_size"):
            executor.enqueue_requests([request([5], 1)] * 4)
        with pytest.raises(kv.Overloaded, match="mailbox_size"):
            executor.enqueue_requests([request([5], 1, conversation="a")] * 3)
        others = executor.enqueue_requests([request([5], 1)] * 3)
        assert others == [first + 1, first + 2, first + 3]
        with pytest.raises(kv.Overloaded):
            executor.enqueue_request(request([5], 1))
        gate.release()
        until(lambda: executor.get_num_responses_ready() == 4)
        assert len(run(executor, *[request([5], 1)] * 4)) == 4


def test_awaiting_any_one_or_several(tiny, gate):
    with kv.Executor(tiny, config(on_event=gate)) as executor:
        assert executor.await_responses(timeout=0.01) == executor.await_responses(timedelta(0)) == []
        a = gate.hold(executor, request(ids(3), 2))
        b, c, d = executor.enqueue_requests([request(ids(3), 2)] * 3)
        assert executor.await_responses(0.01) == executor.await_responses(timeout_ms=10) == []
        assert executor.await_responses(id=a, timeout=timedelta(milliseconds=10)) == []
        assert executor.await_responses(a, 0.01) == executor.await_responses([]) == []
        waiting, unknown = executor.await_responses([a, 99], 0.01)
        assert (waiting, unknown[0].request_id, unknown[0].result) == ([], 99, None)
        assert executor.get_num_responses_ready() == executor.get_num_responses_ready(99) == 0
        gate.release()
        assert [[r.request_id for r in each] for each in executor.await_responses([c, a])] == [[c], [a]]
        until(lambda: executor.get_num_responses_ready() == 2)
        assert [executor.get_num_responses_ready(each) for each in (a, b)] == [0, 1]
        assert sorted(response.request_id for response in executor.await_responses()) == [b, d]
        assert "finished" in executor.await_responses(a)[0].error
        for bad in (
            {"ids": 0.5, "timeout": 1},
            {"ids": -0.5},
            {"ids": ["1"]},
            {"ids": a, "id": a},
            {"timeout": -1},
            {"timeout": float("nan")},
            {"timeout_ms": -1},
            {"timeout": 1, "timeout_ms": 1},
        ):
            with pytest.raises(kv.InvalidRequest):
                executor.await_responses(**bad)


def test_of_two_who_await_one_request_neither_hangs(executor):
    request_id = executor.enqueue_request(request(ids(3), 50))
    responses = in_threads(*[partial(executor.await_responses, request_id)] * 2)
    assert sorted(response.has_error() for (response,) in responses) == [False, True]


def test_cancelling_ends_with_a_final_result(executor, alone):
    running, queued = executor.enqueue_requests([request(ids(6), ENDLESS, True, conversation="long")] * 2)
    seen = [response.result for response in executor.await_responses(running)]
    executor.cancel_request(queued)
    executor.cancel_request(running)
    seen += results(executor, running)
    (nothing,) = results(executor, queued)
    assert (seen[-1].finish_reason, nothing.finish_reason, nothing.output_token_ids) == (
        "cancelled",
        "cancelled",
        [],
    )
    (chat,) = (chat for chat in executor.runtime.conversations if chat.name == "long")
    assert chat.tokens == ids(6) + output(seen)
    assert output(seen)[:20] == alone(ids(6), min(len(output(seen)), 20))
    chat.close()
    executor.cancel_request(running)
    executor.cancel_request(10**6)
    assert executor.get_num_responses_ready() == 0


@pytest.mark.parametrize("awaits", ["own", "any"])
def test_eight_threads_lose_and_duplicate_nothing(executor, alone, awaits):
    expected = [alone(ids(5 + 9 * seed, seed), 12) for seed in range(6)]
    sent, taken, lock = {}, defaultdict(list), threading.Lock()

    def finished(request_id):
        with lock:
            return any(response.result.is_final for response in taken[request_id])

    def take(wanted):
        if awaits == "any":
            with lock:  # So that the order in which they were handed out is kept.
                for response in executor.await_responses(timeout=0.001):
                    taken[response.request_id].append(response)
        else:
            for request_id, responses in zip(wanted, executor.await_responses(wanted, 60), strict=True):
                taken[request_id] += responses

    def client(seed):
        generator = random.Random(seed)
        for _ in range(6):
            prompts = generator.choices(range(6), k=3)
            mine = executor.enqueue_requests(
                [request(ids(5 + 9 * p, p), 12, generator.random() < 0.7) for p in prompts]
            )
            doomed = generator.choice(mine)
            sent.update({each: (p, each == doomed) for each, p in zip(mine, prompts, strict=True)})
            if generator.random() < 0.5:
                take(mine[:1])
            executor.cancel_request(doomed)
            while wanted := [each for each in mine if not finished(each)]:
                take(wanted)

    in_threads(*(partial(client, seed) for seed in range(8)))
    assert len(sent) == 8 * 6 * 3
    assert (sorted(taken), executor.get_num_responses_ready()) == (sorted(sent), 0)
    reasons = set()
    for request_id, (prompt, doomed) in sent.items():
        *parts, last = found = [response.result for response in taken[request_id]]
        assert (any(part.is_final for part in parts), last.is_final) == (False, True)
        assert last.finish_reason == "length" or (doomed and last.finish_reason == "cancelled")
        count = 12 if last.finish_reason == "length" else last.usage.completion_tokens
        assert output(found) == expected[prompt][:count]
        reasons.add(last.finish_reason)
    assert reasons == {"length", "cancelled"}
    until(lambda: not executor.runtime.conversations)
    assert executor.runtime.stats().devices[0].kv.device == 0


def test_shutdown_lets_requests_finish_and_then_all_is_closed(tiny, gate, alone):
    threads = set(threading.enumerate())
    executor = kv.Executor(tiny, config(on_event=gate))
    assert (executor.can_enqueue_requests(), executor.is_participant()) == (True, True)
    request_id = gate.hold(executor, request(ids(4), 6))
    with ThreadPoolExecutor(3) as pool:
        waiter = pool.submit(executor.await_responses, request_id)
        until(lambda: executor._responses._unfinished[request_id]._waiting)
        stoppers = [pool.submit(executor.shutdown) for _ in range(2)]
        until(lambda: not executor.can_enqueue_requests())
        with pytest.raises(kv.Closed):
            executor.enqueue_request(request([5], 1))
        assert executor.await_responses(request_id, 0.05) == []
        assert not any(stopper.done() for stopper in stoppers)
        gate.release()
        assert waiter.result()[0].result.output_token_ids == alone(ids(4), 6)
    executor.shutdown()
    for call in (
        partial(executor.enqueue_request, request([5], 1)),
        partial(executor.cancel_request, request_id),
        executor.await_responses,
        executor.get_num_responses_ready,
        executor.get_latest_iteration_stats,
        executor.get_latest_request_stats,
        executor.get_latest_debug_tensors,
        executor.get_kv_cache_event_manager,
    ):
        with pytest.raises(kv.Closed):
            call()
    assert set(threading.enumerate()) <= threads


def test_leaving_the_block_with_an_error_cancels(tiny):
    with pytest.raises(KeyError), kv.Executor(tiny, config()) as executor:
        executor.await_responses(executor.enqueue_request(request(ids(4), ENDLESS, True)))
        raise KeyError
    reasons = [event.finish_reason for event in executor.runtime.events() if isinstance(event, Replied)]
    assert (reasons, executor.runtime.closed) == (["cancelled"], True)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"max_batch": 2}, "must be a kvactors.ExecutorConfig"),
        (config(max_queue_size=0), "max_queue_size"),
        (config(capacity_policy="fair"), "capacity_policy"),
        (config(debug_tensor_names=["hidden"]), "debug_tensor_names"),
        (config(engine="stateful", event_buffer_max_size=8), "paged engine"),
    ],
)
def test_a_bad_config_is_refused(tiny, bad, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        kv.Executor(tiny, bad)
