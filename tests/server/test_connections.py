"""Clients that leave, stall or crowd, and devices that fail under them."""

import http.client
import itertools
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import openai
import pytest
from openai.types.responses import ResponseStreamEvent

import kvactors as kv
from kvactors._base.threads import Promise, until_done
from kvactors.server import exchange
from tests.helpers import until
from tests.server.support import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, head, parse_events, refusal, strictly

pytestmark = pytest.mark.server
ENDLESS = {"logit_bias": {"70": 100}}
"""The same letter, until the context is full."""
BODIES = {CHAT: {"messages": HELLO, "n": 2}, TEXT: {"prompt": ["a", "b"]}, RESPONSES: {"input": "Hello"}}


@pytest.fixture
def held(hashed, serve):
    """As `serve`. Each of the device's steps then needs a permit, until `open` is called."""

    class Steps(threading.Semaphore):
        def open(self):
            hashed.hook = lambda *_: None
            self.release()

    def start(*settings, **arguments):
        live = serve(*settings, **arguments)
        hashed.hook = lambda *_: steps.acquire(timeout=60)
        return live, steps

    steps = Steps(0)
    yield start
    steps.open()


def closed_by_server(connection):
    with suppress(ConnectionResetError):
        while connection.recv(2**20):
            pass
    return True


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_what_runs_and_what_is_queued(held, stream):
    live, steps = held({"max_batch": 2, "speculate": False})
    with ExitStack() as stack:
        for path, body in BODIES.items():
            limit = {"max_tokens": 5000} if path == TEXT else {}
            stack.enter_context(live.raw(path, **body, **ENDLESS, **limit, stream=stream))
        until(lambda: sum(each.running + each.queued for each in live.rt.stats().devices) == 4)
        steps.release(20)
        until(lambda: live.metric("kvactors_steps_total") == 20)
        assert live.metric("kvactors_sequences_queued") > 0
    until(lambda: live.metric("kvactors_requests_total", status="499") == 3)
    steps.open()
    live.assert_nothing_left()
    assert live.metric("kvactors_steps_total") <= 21


def test_past_the_admission_limit_is_a_429_at_once(held):
    live, steps = held(max_requests=4)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(live.post, CHAT, messages=HELLO, n=3, max_tokens=2)
        until(lambda: live.metric("kvactors_admitted") == 3)
        for path in (CHAT, TEXT):
            assert refusal(response := live.post(path, **BODIES[path]), 429).code == "rate_limit_exceeded"
            assert response.headers["retry-after"] == "1"
        with live.raw(TEXT, prompt="a"):
            until(lambda: live.metric("kvactors_admitted") == 4)
            with pytest.raises(openai.RateLimitError):
                live.client.responses.create(model=live.model, input="Hello")
            assert live.http.get("/health").json() == {"status": "ok"}
        steps.open()
        assert first.result().status_code == 200
    live.assert_nothing_left()
    assert live.post(TEXT, prompt=["a", "b", "c"], n=2).headers["x-should-retry"] == "false"
    assert [live.post(TEXT, prompt=["a", "b"], n=2, max_tokens=1).status_code for _ in range(5)] == [200] * 5


def test_a_key_gets_its_share_when_another_has_taken_all_the_room(held):
    live, steps = held(api_keys=["many", "few"], max_requests=4)

    def ask(key, n):
        return live.http.post(TEXT, json={"prompt": "a", "n": n}, headers={"x-api-key": key}).status_code

    live.http.headers["x-api-key"] = "few"
    with ThreadPoolExecutor(2) as pool:
        admitted = [pool.submit(ask, "many", 4)]
        until(lambda: live.metric("kvactors_admitted") == 4)
        admitted.append(pool.submit(ask, "few", 2))
        until(lambda: live.metric("kvactors_admitted") == 6)
        assert ask("many", 1) == ask("few", 1) == 429
        steps.open()
    assert [each.result() for each in admitted] == [200, 200]


@pytest.mark.parametrize("padding", [0, 20_000])
def test_a_keys_queued_preparations_hold_up_no_other_and_leave_with_their_clients(
    serve, monkeypatch, padding
):
    live, begun, release = serve(api_keys=["many", "few"]), [], Promise()
    spawn = kv.Runtime.spawn

    async def slow_for_many(rt, **given):
        if given["max_tokens"] == 7:
            begun.append(given)
            await until_done(release)
        return await spawn(rt, **given)

    monkeypatch.setattr(kv.Runtime, "spawn", slow_for_many)
    live.http.headers["x-api-key"], body = "few", {"messages": HELLO, "user": "x" * padding}
    with ExitStack() as stack:
        stack.callback(release.set, None)
        data = json.dumps(body | {"max_tokens": 7}).encode()
        connections = [stack.enter_context(live.raw()) for _ in range(10)]
        for each in connections:
            each.sendall(head(CHAT, len(data)).replace(b"Host", b"x-api-key: many\r\nHost") + data)
        until(lambda: live.metric("kvactors_admitted") == 10 and len(begun) == 2)
        assert live.post(CHAT, **body, max_tokens=1).status_code == 200
        assert len(begun) == 2
        for each in connections[::-1]:
            each.close()
        until(lambda: live.metric("kvactors_requests_total", status="499") >= 8)
    live.assert_nothing_left()


@pytest.mark.parametrize("path", [*BODIES, MESSAGES])
def test_a_stream_has_heartbeats_before_its_first_token(held, monkeypatch, path):
    monkeypatch.setattr(exchange, "HEARTBEAT", 0.02)
    live, steps = held()
    body = BODIES.get(path, {"messages": HELLO}) | {"max_tokens": 2, "max_output_tokens": 2, "stream": True}
    with live.http.stream("POST", path, json=body) as answer:
        chunks, text = answer.iter_text(), ""
        while text.count("data: ") < 6:
            text += next(chunks)
        assert live.metric("kvactors_steps_total") == 0
        steps.open()
        last = parse_events(text + "".join(chunks))[-1]
    assert last == "[DONE]" or last["type"] in ("response.incomplete", "message_stop")


def test_an_idle_connection_is_no_stall(hashed, serve):
    live = serve(client_timeout=0.1)
    with closing(http.client.HTTPConnection(live.url.removeprefix("http://"))) as connection:
        for pause in (0.4, 0):
            connection.request("GET", "/health")
            (answer := connection.getresponse()).read()
            time.sleep(pause)
    assert answer.getheader("keep-alive") == "timeout=120"


def test_past_the_body_limit_is_a_413(hashed, serve):
    live = serve(max_body=1000)
    body = b'{"prompt": "a"}'.ljust(1000)
    for content, status in ((body, 200), (body + b" ", 413), (body * 5000, 413)):
        assert live.http.post(TEXT, content=content).status_code == status
        assert live.http.post(TEXT, content=iter([content[:600], content[600:]])).status_code == status
    assert refusal(live.http.post(TEXT, content=body * 2), 413).code == "request_too_large"
    with live.raw() as connection:
        connection.sendall(head(TEXT, 10**12))
        assert connection.recv(12) == b"HTTP/1.1 413"
    live.assert_nothing_left()


def test_a_stalled_sender_is_dropped(hashed, serve):
    live = serve(client_timeout=0.3)
    with live.raw() as silent, live.raw() as in_headers, live.raw() as in_body:
        in_headers.sendall(head(TEXT, 10)[:30])
        in_body.sendall(head(TEXT, 10) + b"{")
        assert in_body.recv(12) == b"HTTP/1.1 408"
        assert all(map(closed_by_server, (silent, in_headers, in_body)))
    live.assert_nothing_left()


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_is_dropped(hashed, serve, stream):
    live = serve(client_timeout=0.3)
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": stream}
    connections = live.server.server_state.connections
    with live.raw() as connection:
        until(lambda: connections)
        for each in list(connections):  # Otherwise the system's buffers would take megabytes.
            each.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        data = json.dumps(body | {"max_tokens": 8000 if stream else 500}).encode()
        connection.sendall(head(CHAT, len(data)) + data)
        until(lambda: not connections)
        assert live.metric("kvactors_generated_tokens_total") > 100
        live.assert_nothing_left()


def test_a_slow_reply_is_no_stall(held):
    live, steps = held(client_timeout=0.1)
    threading.Timer(0.5, steps.open).start()
    assert live.events(CHAT, messages=HELLO, max_tokens=3)[-1] == "[DONE]"


def test_a_failure_in_mid_stream_is_an_error_event(hashed, serve, caplog):
    live, draws = serve({"speculate": False}), itertools.count(1)

    def fail_later():
        if next(draws) % 3 == 0:
            assert begun.acquire(timeout=60)
            raise RuntimeError("a private detail")

    hashed.sample_hook, begun = fail_later, threading.Semaphore(0)
    given = {"model": live.model, "stream": True, "extra_body": ENDLESS}
    stream = live.client.chat.completions.create(messages=HELLO, **given)
    begun.release()
    with pytest.raises(openai.APIError, match="log has the cause"):
        list(stream)
    stream = live.client.responses.create(input="Hello", **given)
    begun.release(2)
    last = [strictly(ResponseStreamEvent, event.to_dict()) for event in stream][-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert "private" not in refusal(live.post(CHAT, messages=HELLO, **ENDLESS), 500).message
    assert "a private detail" in caplog.text
    live.assert_nothing_left()


@pytest.mark.parametrize("cause", ["retired", "closed"])
def test_without_a_device_it_is_unhealthy(hashed, serve, cause):
    live = serve({"max_restarts": 0})
    hashed.hook = lambda *_: "nan"
    if cause == "closed":
        live.rt.close()
    for path, body in BODIES.items():
        assert refusal(live.post(path, **body, stream=True), 503).type == "server_error"
    refusal(live.http.get("/health"), 503)
    assert live.metric("kvactors_device_up") == live.metric("kvactors_admitted") == 0


def test_clients_that_leave_at_any_moment_leave_only_whole_responses(hashed, serve, tmp_path):
    live, pauses = serve({"store": tmp_path}, max_responses=20), random.Random(0)
    first = live.post(RESPONSES, input="Hello", max_output_tokens=2).json()["id"]

    def leave(number, pause):
        path, body = list(BODIES.items())[min(number % 5, 2)]
        more = {"previous_response_id": first, "input": HELLO * 3} if number % 5 == 4 else {}
        limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 4}
        with live.raw(path, **body | more | limit, stream=number % 2 == 0):
            time.sleep(pause)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(leave, range(150), [pauses.expovariate(30) for _ in range(150)]))
    until(lambda: sum(live.metric("kvactors_requests_total", route=path) for path in BODIES) == 151)
    assert live.metric("kvactors_requests_total", status="499") > 0
    assert live.metric("kvactors_requests_total", status="500") == 0
    for name in live.rt.stored():
        assert live.http.delete(f"{RESPONSES}/{name}").status_code == 200
    assert live.rt.stored() == []
    live.assert_nothing_left()
