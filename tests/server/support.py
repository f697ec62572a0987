"""Real servers on loopback, and clients that can reach nothing else."""

import functools
import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pydantic
from prometheus_client.parser import text_string_to_metric_families

from kvactors.server import create_app
from kvactors.server.serving import Server, bind, listen
from tests.hash_engine import assert_balanced
from tests.helpers import until
from tests.replies.forms import FORMS

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
_FORM = FORMS["hermes"]
WRITTEN = _FORM.think.format("Tides turn.") + "One moment." + _FORM.joined.format(*_FORM.calls)
"""A reply of `thinker`'s with reasoning, text and two calls."""
EXTENSIONS = {"reasoning", "reasoning_content", "max_model_len", "store"}
"""The only fields that the server sends and OpenAI's types lack."""


class Live:
    def __init__(self, url, rt=None):
        assert url.startswith("http://127.0.0.1:")
        self.url, self.rt = url, rt
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60)
        self.client = self.client_for("unused")

    @property
    def model(self):
        return self.rt.model if self.rt else self.client.models.list().data[0].id

    def client_for(self, key):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic_for(self, key):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, http_client=direct)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def events(self, path, **body):
        response = self.post(path, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return parse_events(response.text)

    @contextmanager
    def raw(self, path=None, **body):
        """A socket, on which that request has been sent."""
        address = ("127.0.0.1", int(self.url.rpartition(":")[2]))
        with socket.create_connection(address, timeout=60) as connection:
            if path is not None:
                connection.sendall(head(path, len(data := json.dumps(body).encode())) + data)
            yield connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def assert_nothing_left(self):
        until(lambda: self.metric("kvactors_admitted") == 0)
        assert self.rt.conversations == []
        assert_balanced(self.rt)
        assert all(device.kv.device == device.running == 0 for device in self.rt.stats().devices)


def call(name, **arguments):
    """Returns a call as `thinker` writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def parse_events(text):
    assert text.endswith("\n\n")
    events = []
    for block in text[:-2].split("\n\n"):
        name, data = re.fullmatch(r"(?:event: (\S+)\n)?data: ([^\r\n]+)", block).groups()
        events.append(data if data == "[DONE]" else json.loads(data))
        assert name is None or name == events[-1]["type"]
    return events


_adapter = functools.cache(pydantic.TypeAdapter)


def strictly(kind, document):
    """`document` as one of an SDK's types, with nothing converted and nothing unknown."""
    value = _adapter(kind).validate_json(json.dumps(document), strict=True)
    assert set(_unknown(value)) <= EXTENSIONS
    return value


def _unknown(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    for each in value if isinstance(value, list) else ():
        yield from _unknown(each)


def refusal(response, status):
    """The error in `response`, which must have that status and OpenAI's shape."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), (
        response.text
    )
    (error,) = response.json().values()
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return strictly(openai.types.ErrorObject, error)


@contextmanager
def serving(rt, wrap=lambda app: app, client_timeout=30.0, **arguments):
    """In a thread of this process. `wrap` makes the app that is served of ours."""
    app = wrap(create_app(rt, client_timeout=client_timeout, **arguments))
    server = Server(app, rt.aio, client_timeout=client_timeout, drain_timeout=5)
    with bind("127.0.0.1", 0) as bound:
        live = Live(listen(bound), rt)
        live.server, thread = server, threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            with live.http, live.client:
                yield live
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def command(*arguments, env=None):
    """`kvactors serve` in a process of its own."""
    line = [sys.executable, "-m", "kvactors", "serve", *map(str, arguments), "--port", "0", "-d", "CPU"]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    ) as process:
        try:
            said = []
            for printed in process.stdout:
                said.append(printed)
                if found := re.search(r"at (http://\S+)/v1$", printed):
                    break
            else:
                raise AssertionError("".join(said))
            live = Live(found[1])
            live.process = process
            with live.http, live.client:
                yield live
        finally:
            process.kill()
