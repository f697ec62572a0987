"""`rt.complete` as a stream, and with OpenAI's names."""

import gc

import pytest

import kvactors as kv
from kvactors.api.openai_options import from_openai
from tests.helpers import LONG, exactly, until

HI = [{"role": "user", "content": "Hi"}]


def test_a_stream_gives_the_same_reply_and_keeps_no_conversation(quick):
    whole = quick.complete(HI, **exactly(9))
    turn = quick.complete(HI, stream=True, **exactly(9))
    assert "".join(delta.text for delta in turn) == turn.reply.text == whole.text
    assert quick.conversations == []


async def test_leaving_a_streams_block_cancels_it(tiny, hashed):
    async with kv.open_runtime(tiny, devices=["CPU"]) as rt:
        async with await rt.complete(HI, stream=True, **LONG) as turn:
            first = await anext(turn)
        assert (turn.reply.finish_reason, turn.reply.tokens) == ("cancelled", first.tokens)
        assert rt.conversations == []


@pytest.mark.parametrize("read", [0, 1])
def test_a_dropped_stream_leaves_nothing(quick, read):
    turn = quick.complete(HI, stream=True, **LONG)
    for _ in range(read):
        next(turn)
    del turn
    gc.collect()
    until(lambda: not quick.conversations)


def test_a_stream_is_refused_before_it_starts(quick):
    with pytest.raises(kv.ContextOverflow):
        quick.complete([{"role": "user", "content": "x" * 999}], stream=True)
    assert quick.conversations == []


def test_a_request_body_is_taken_as_it_is(quick):
    body = {"model": "m", "messages": HI, "stream": None, "n": 1, "temperature": None, "user": "u"}
    reply = quick.complete(
        **body, max_completion_tokens=3, logprobs=True, top_logprobs=2, logit_bias={"40": 1e6}
    )
    assert (reply.tokens, len(reply.logprobs[0].top)) == ([40] * 3, 2)
    wrapper = {"type": "json_schema", "json_schema": {"name": "f", "schema": {"type": "boolean"}}}
    assert quick.complete(HI, response_format=wrapper).value in (True, False)


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ({"max_tokens": 9, "max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": 1}, {"logprobs": 1}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}),
        ({"response_format": {"type": "text"}, "regex": "a"}, {"regex": "a"}),
        (
            {"reasoning_effort": "none", "template_args": {"a": 1}},
            {"template_args": {"reasoning_effort": "none", "enable_thinking": False, "a": 1}},
        ),
    ],
)
def test_openais_names_become_ours(given, ours):
    assert from_openai(given) == ours


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"n": 2}, "n must be 1"),
        ({"max_completion_token": None}, "Did you mean 'max_completion_tokens'"),
        ({"audio": {}}, "Unknown option 'audio'"),
        ({"logprobs": False, "top_logprobs": 2}, "needs logprobs=True"),
        ({"response_format": {"type": "xml"}}, "json_object"),
        ({"response_format": bool, "json_schema": bool}, "not both"),
        ({"top_k": "all"}, "top_k"),
        ({"stream": "yes"}, "stream"),
    ],
)
def test_what_cannot_be_honoured_is_refused(quick, given, words):
    with pytest.raises(kv.InvalidRequest, match=words):
        quick.complete(HI, **given)
