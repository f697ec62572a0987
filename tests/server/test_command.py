"""`kvactors serve`, as a process."""

import os
import signal
import socket
import sys

import httpx
import openai
import pytest

from tests.cli.test_commands import run
from tests.helpers import until
from tests.server.support import CHAT, HELLO, command

pytestmark = pytest.mark.server
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle.")


def stream(live, n):
    given = {"model": live.model, "messages": HELLO, "stream_options": {"include_usage": True}}
    return live.client.chat.completions.create(**given, n=n, stream=True, extra_body={"ignore_eos": True})


def refuses_connections(live):
    try:
        live.http.get("/health")
    except httpx.TransportError:
        return True
    return False


@posix
def test_sigterm_lets_replies_finish(tiny):
    with command(tiny, "--max-context", 2000) as live:
        begun = stream(live, 1)
        live.process.send_signal(signal.SIGTERM)
        until(lambda: refuses_connections(live))
        assert list(begun)[-1].usage.total_tokens == 2000
        assert (live.process.wait(60), live.process.stdout.read()) == (0, "")


@posix
def test_replies_that_outlast_the_drain_end_in_an_error(tiny):
    with command(tiny, "--drain-timeout", 0.1) as live:
        begun = stream(live, 32)
        live.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(begun)
        assert (live.process.wait(60), live.process.stdout.read()) == (0, "")


@posix
def test_ids_survive_a_restart_and_a_kill_and_keys_stay_secret(tiny, tmp_path):
    keys = ["sk-first-secret", "sk-second-secret", "sk-third-secret"]
    env = os.environ | {"KVACTORS_API_KEYS": f"{keys[0]}, {keys[1]}"}
    given, made, seen = {"model": "alias", "input": "Hello", "max_output_tokens": 4}, [], ""
    for ending in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        flags = ("--store", tmp_path, "--name", "alias", "--api-key", keys[2], "--log-requests")
        with command(tiny, *flags, env=env) as live:
            own = live.client_for(keys[0]).responses
            made.append(own.create(**given, previous_response_id=made[-1].id if made else None))
            assert [own.retrieve(each.id) for each in made] == made
            for key in keys[1:]:
                with pytest.raises(openai.NotFoundError):
                    live.client_for(key).responses.retrieve(made[0].id)
            seen += live.http.get(
                f"/metrics?key={keys[0]}", headers={"authorization": f"Bearer {keys[1]}"}
            ).text
            live.process.send_signal(ending)
            seen += live.process.stdout.read()
            keys[1:], env["KVACTORS_API_KEYS"] = keys[:0:-1], f"{keys[2]} {keys[0]}"
    assert made[1].usage.input_tokens_details.cached_tokens >= made[0].usage.total_tokens - 1
    assert made[2].usage.input_tokens > made[1].usage.total_tokens
    assert "POST /v1/responses 200" in seen
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(key in seen or key.encode() in stored for key in keys)


@posix
def test_a_chats_prefix_survives_a_restart_for_its_key_alone(tiny, tmp_path):
    messages, cached = [{"role": "user", "content": "The cargo is salt. " * 30}], []
    for keys in (["alice"], ["bob", "alice"]):
        with command(tiny, "--store", tmp_path, "--api-key", "alice", "--api-key", "bob") as live:
            for key in keys:
                answer = live.http.post(
                    CHAT, json={"messages": messages, "max_tokens": 2}, headers={"x-api-key": key}
                )
                cached.append(answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
            live.process.terminate()
            assert live.process.wait(60) == 0
    assert (cached[:2], cached[2] > 500) == ([0, 0], True)


def test_mistakes_are_reported_before_the_model_is_looked_for(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("serve", tmp_path, "--port", taken.getsockname()[1])
    assert (done.returncode, "Cannot listen on 127.0.0.1" in done.stderr) == (1, True)
    monkeypatch.setenv("KVACTORS_API_KEYS", "")
    done = run("serve", tmp_path, "--port", 0)
    assert (done.returncode, "at least one API key" in done.stderr) == (1, True)
