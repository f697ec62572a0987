"""Bad requests get OpenAI's errors, and leave nothing behind."""

import openai
import pytest

from tests.helpers import ids
from tests.server.support import CHAT, HELLO, RESPONSES, TEXT, refusal

pytestmark = pytest.mark.server
LEAST = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hello"}, RESPONSES: {"input": "Hello"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *((CHAT, "messages", each) for each in (None, [], "Hello", [{"role": "user"}], IMAGE)),
        *((CHAT, "n", each) for each in (0, 129, "2", True, 1.5)),
        (CHAT, "stream", "yes"),
        (CHAT, "temperature", -1),
        (CHAT, "temperature", "hot"),
        (CHAT, "max_tokens", 0),
        (CHAT, "top_logprobs", 21),
        (CHAT, "logit_bias", {"99999": 1}),
        (CHAT, "response_format", {"type": "yaml"}),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "audio", {"voice": "alloy", "format": "wav"}),
        (CHAT, "functions", [{"name": "f"}]),
        (CHAT, "guided_json", {"type": "object"}),
        (CHAT, "add_generation_prompt", False),
        *((TEXT, "prompt", each) for each in (None, "", [], [[]], [1, "a"], {"a": 1})),
        (TEXT, "suffix", "the end"),
        (TEXT, "best_of", 3),
        *((RESPONSES, "input", each) for each in (None, [], [{"type": "item_reference"}], IMAGE)),
        (RESPONSES, "input", [{"type": ["message"]}]),
        (RESPONSES, "background", True),
        (RESPONSES, "conversation", "conv_1"),
        (RESPONSES, "prompt", {"id": "pmpt_1"}),
        (RESPONSES, "text", {"format": {"type": "json_schema"}}),
        (RESPONSES, "max_output_tokens", 0),
        (RESPONSES, "metadata", {"a": 1}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_refused_by_name(live, path, name, value):
    error = refusal(live.post(path, **LEAST[path] | {name: value}), 400)
    assert (error.type, error.param) == ("invalid_request_error", name)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT, {"prompt": [[5], [99999]]}, "outside the vocabulary"),
        (TEXT, {"prompt": ["a"] * 8, "n": 128, "logprobs": 20, "max_tokens": 500}, "at most"),
        (CHAT, {"regex": "("}, "regex"),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "schema",
        ),
    ],
)
def test_a_refusal_comes_before_the_stream(live, path, body, words):
    assert words in refusal(live.post(path, **LEAST[path] | body, stream=True), 400).message


@pytest.mark.parametrize("path", LEAST)
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"null",
        b"{",
        b'{"user": "\xff"}',
        b'{"seed": NaN}',
        b'{"seed": 1e999}',
    ]
    + [b'{"user": %b}' % nested for nested in (b"[" * 100_000, b"9" * 5000)],
    ids=lambda body: str(body[:14]) + str(len(body)),
)
def test_a_malformed_body_is_a_400(live, path, body):
    assert "body" in refusal(live.http.post(path, content=body), 400).message


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400(serve, stream):
    live = serve({"max_context": 64})
    room = 64 - live.rt.complete([{"role": "user", "content": ""}], max_tokens=1).usage.prompt_tokens
    bodies = [(TEXT, {"prompt": [ids(3), ids(64)]}), (TEXT, {"prompt": "x" * 100_000})]
    for size in (room, 200, 100_000):  # The first fits until the reply is opened.
        bodies += [
            (CHAT, {"messages": [{"role": "user", "content": "x" * size}]}),
            (RESPONSES, {"input": "x" * size}),
        ]
    for path, body in bodies:
        error = refusal(live.post(path, **body, stream=stream), 400)
        assert error.code == "context_length_exceeded"
        assert error.message.startswith("This model's maximum context length is 64 tokens")
    live.assert_nothing_left()


def test_what_would_take_far_more_memory_than_its_body_is_a_413(live):
    assert "arrays" in refusal(live.post(CHAT, messages=HELLO, prediction=[[]] * 200_000), 413).message
    assert live.post(CHAT, messages=HELLO, max_tokens=1, user='[{"\\' * 200_000).status_code == 200
    refusal(live.post(TEXT, prompt=["a"] * 8, n=128, stop=["x" * 1000] * 60), 413)


def test_unknown_routes_methods_and_models(live):
    refusal(live.http.get("/v1/embeddings"), 404)
    refusal(live.http.get("/v1/models/other"), 404)
    refusal(wrong_method := live.http.get(CHAT), 405)
    assert wrong_method.headers["allow"] == "POST"
    with pytest.raises(openai.NotFoundError, match=live.model) as raised:
        live.client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert raised.value.code == "model_not_found"
