"""/v1/chat/completions and /v1/completions give what the runtime gives, in OpenAI's shapes."""

import json
from typing import Literal

import numpy as np
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.helpers import ids
from tests.server.support import CHAT, HELLO, TEXT, strictly

# The SDK marks /v1/completions as deprecated.
pytestmark = [pytest.mark.server, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
DRAWN = {"temperature": 1, "seed": 7, "max_tokens": 24}


class Order(pydantic.BaseModel):
    cargo: Literal["salt", "grain"]
    urgent: bool


def chat(live, messages=HELLO, **body):
    return strictly(ChatCompletion, live.post(CHAT, messages=messages, **body).json())


def chunks(live, **body):
    *events, done = live.events(CHAT, messages=HELLO, **body)
    assert done == "[DONE]"
    return [strictly(ChatCompletionChunk, event) for event in events]


def text(live, **body):
    return strictly(Completion, live.post(TEXT, **body).json())


def test_a_chat_completion_is_the_runtimes_reply(live):
    expected = live.rt.complete(HELLO, **DRAWN, ignore_eos=True)
    given = {"model": live.model, "messages": HELLO, "extra_body": {"ignore_eos": True}}
    made = live.client.chat.completions.create(**given, **DRAWN)
    strictly(ChatCompletion, made.to_dict())
    assert (made.choices[0].message.content, made.choices[0].finish_reason) == (expected.text, "length")
    prompt = expected.usage.prompt_tokens
    assert (made.usage.prompt_tokens, made.usage.total_tokens) == (prompt, prompt + 24)
    assert made.usage.prompt_tokens_details.cached_tokens == prompt - 1


@pytest.mark.parametrize("n", [1, 3])
def test_a_stream_adds_up_to_the_whole_answer(live, n):
    body = DRAWN | {"n": n, "logprobs": True, "top_logprobs": 2}
    whole, (*stream, last) = chat(live, **body), chunks(live, **body, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == n
    assert len({chunk.id for chunk in [*stream, last]}) == 1
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for expected in whole.choices:
        own = [c for chunk in stream for c in chunk.choices if c.index == expected.index]
        assert own[0].delta.role == "assistant"
        assert "".join(choice.delta.content or "" for choice in own) == expected.message.content
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [expected.finish_reason]
        assert [each for c in own if c.logprobs for each in c.logprobs.content] == expected.logprobs.content


def test_usage_is_streamed_only_on_request(live):
    assert all(chunk.usage is None and chunk.choices for chunk in chunks(live, max_tokens=3))


def test_logprobs_spell_the_content_even_across_characters(live):
    (choice,) = chat(live, regex="né€😀", logprobs=True, top_logprobs=3).choices
    assert (choice.message.content, choice.finish_reason) == ("né€😀", "stop")
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == "né€😀"
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {3}


def test_text_cannot_end_an_event(live):
    stream = chunks(live, regex=r"a\n\ndata: \[DONE\]\r\n\r\n")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "a\n\ndata: [DONE]\r\n\r\n"


@pytest.mark.parametrize("stop", ["cd", ["x", "cd"]])
def test_a_stop_string_ends_the_reply(live, stop):
    (choice,) = chat(live, regex="abcdef", stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")


def test_a_reply_is_limited_by_the_context_alone_unless_told(serve):
    live = serve({"max_context": 600})
    assert chat(live, ignore_eos=True).usage.total_tokens == 600
    assert chat(live, ignore_eos=True, max_completion_tokens=5).usage.completion_tokens == 5


def test_the_sdk_parses_a_typed_answer(live):
    given = {"model": live.model, "messages": HELLO, "response_format": Order}
    assert isinstance(live.client.chat.completions.parse(**given).choices[0].message.parsed, Order)
    with live.client.chat.completions.stream(**given) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Order)


def test_a_json_object_is_an_object(live):
    closing = {str(live.rt.encode("}")[0]): 100}
    made = chat(live, response_format={"type": "json_object"}, logit_bias=closing)
    assert json.loads(made.choices[0].message.content) == {}


def test_the_defaults_that_clients_send_change_nothing(live):
    nulls = dict.fromkeys(
        ("audio", "functions", "logit_bias", "logprobs", "seed", "stop", "tools", "whatever")
    )
    defaults = {
        **{
            "n": 1,
            "stream": False,
            "store": False,
            "user": "u",
            "metadata": {"a": "b"},
            "modalities": ["text"],
        },
        **{
            "service_tier": "auto",
            "parallel_tool_calls": True,
            "response_format": {"type": "text"},
            "top_p": 1,
        },
        **{
            "tools": [],
            "tool_choice": "auto",
            "stop": [],
            "logprobs": False,
            "top_logprobs": 0,
            "logit_bias": {},
        },
        **{"presence_penalty": 0, "frequency_penalty": 0, "prompt_cache_key": "k", "verbosity": "medium"},
    }
    answers = [chat(live, max_tokens=8, **more).choices for more in ({}, nulls, defaults)]
    assert answers[0] == answers[1] == answers[2]


def test_a_body_may_start_with_a_byte_order_mark(live):
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode("utf-8-sig")
    assert live.http.post(CHAT, content=body).status_code == 200


def test_a_text_completion_continues_text_or_ids(live):
    tokens = live.rt.encode("Hello world")
    with live.rt.spawn() as direct:
        expected = direct.generate(tokens=tokens, max_tokens=16).text
    for prompt in ("Hello world", ["Hello world"], tokens, [tokens]):
        made = live.client.completions.create(model=live.model, prompt=prompt)
        assert strictly(Completion, made.to_dict()).choices[0].text == expected
    assert text(live, prompt=tokens, echo=True).choices[0].text == "Hello world" + expected


def test_prompts_and_n_multiply(live):
    prompts = [ids(20, seed=101), ids(30, seed=102)]
    whole = text(live, prompt=prompts, n=2, **DRAWN)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in whole.choices}) == 4
    assert whole.choices[2].text == text(live, prompt=prompts[1], **DRAWN).choices[0].text
    assert whole.usage.prompt_tokens == 50
    streamed = [""] * 4
    for chunk in live.client.completions.create(model=live.model, prompt=prompts, n=2, stream=True, **DRAWN):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices]


def test_a_text_completions_logprobs_say_where_each_token_is(live):
    body = {"prompt": "Hello", "regex": "[a-z]{3}é!", "logprobs": 2}
    (choice,) = text(live, **body).choices
    logprobs = choice.logprobs
    assert logprobs.text_offset[0] == 5
    assert (logprobs.tokens[-1], ("Hello" + choice.text)[logprobs.text_offset[-1]]) == ("!", "!")
    for token, logprob, top in zip(
        logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True
    ):
        assert top[token] == logprob
    parts = [event["choices"][0]["logprobs"] for event in live.events(TEXT, **body)[:-2]]
    assert [offset for part in parts for offset in part["text_offset"]] == logprobs.text_offset


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_a_logprob_for_every_token_of_the_prompt(live, max_tokens):
    """The reply is an end token, which lm-evaluation-harness cuts off as the last entry."""
    prompts, end = [ids(200, seed=5), ids(1)], live.rt.encode("<|im_end|>")[0]
    body = {
        "prompt": prompts,
        "echo": True,
        "logprobs": 2,
        "max_tokens": max_tokens,
        "logit_bias": {end: 100},
    }
    whole = live.post(TEXT, **body).json()
    for tokens, choice in zip(prompts, whole["choices"], strict=True):
        with live.rt.spawn() as direct:
            logits = direct.feed(tokens, logits="all")
        logits = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (choice["text"], len(scores)) == (live.rt.decode(tokens), len(tokens) + max_tokens)
        assert scores[0] is tops[0] is None
        assert scores[1 : len(tokens)] == pytest.approx(
            [row[t] for row, t in zip(logits, tokens[1:], strict=False)], abs=1e-4
        )
        assert [max(top.values()) for top in tops[1 : len(tokens)]] == pytest.approx(
            logits.max(1)[:-1], abs=1e-4
        )
    assert whole["usage"]["total_tokens"] == 201 + 2 * max_tokens
    parts = [each for event in live.events(TEXT, **body)[:-1] if (each := event["choices"][0])["index"] == 0]
    streamed = [score for part in parts if part["logprobs"] for score in part["logprobs"]["token_logprobs"]]
    assert streamed == whole["choices"][0]["logprobs"]["token_logprobs"]


def test_an_echos_offsets_point_into_its_text(live):
    (choice,) = live.post(TEXT, prompt="né<|im_end|>b", regex="cd", echo=True, logprobs=0).json()["choices"]
    places = zip(choice["logprobs"]["tokens"][:-1], choice["logprobs"]["text_offset"], strict=False)
    assert all(choice["text"].startswith(token, at) for token, at in places if "\\" not in token)


def test_models_are_listed_under_each_name(serve):
    live = serve(model_names=["org/alias"])
    assert [strictly(Model, m.to_dict()).id for m in live.client.models.list()] == ["org/alias", live.model]
    assert live.client.models.retrieve("org/alias").max_model_len == live.rt.max_context
    assert chat(live, model=live.model, max_tokens=1).model == live.model


def test_metrics_count_requests_and_tokens(live):
    def read():
        requests = live.metric("kvactors_requests_total", route=CHAT, status="200")
        return (
            requests,
            live.metric("kvactors_generated_tokens_total"),
            live.metric("kvactors_first_token_seconds_count"),
        )

    before = read()
    chat(live, max_tokens=5, n=2, ignore_eos=True)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [1, 10, 2]
