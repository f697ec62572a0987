"""`kvactors serve --ray`, which starts a Ray of its own on loopback."""

import signal

import psutil
import pytest

pytestmark = pytest.mark.cluster


def test_the_command_serves_from_a_cluster(tiny, tmp_path):
    from tests.server.support import CHAT, HELLO, command  # Only here, as it needs the server's extras.

    with command(
        tiny, "--ray", "--workers", 2, "--threads", 1, "--kv-budget", "64MiB", "--store", tmp_path
    ) as live:
        assert live.metric("kvactors_device_up") == 2
        *_, last, done = live.events(
            CHAT, messages=HELLO, n=2, max_tokens=8, ignore_eos=True, stream_options={"include_usage": True}
        )
        assert (last["usage"]["completion_tokens"], done) == (16, "[DONE]")
        given = {"model": live.model, "input": "Hello", "max_output_tokens": 8}
        first = live.client.responses.create(**given)
        later = live.client.responses.create(**given, previous_response_id=first.id)
        assert later.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
        children = psutil.Process(live.process.pid).children(recursive=True)
        live.process.send_signal(signal.SIGTERM)
        assert live.process.wait(60) == 0
    assert psutil.wait_procs(children, timeout=30)[1] == []
