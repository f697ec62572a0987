"""A reply with reasoning, text and two calls, which a tiny model is made to write."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.replies.forms import CALLS, TOOLS
from tests.server.support import CHAT, HELLO, MESSAGES, RESPONSES, WRITTEN, call, strictly

pytestmark = pytest.mark.server
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.fixture
def live(thinker, say):
    say(WRITTEN, WRITTEN)
    return thinker


def called(functions):
    return [(each.name, json.loads(each.arguments)) for each in functions]


def test_a_chat_keeps_the_parts_apart(live):
    whole = strictly(ChatCompletion, live.post(CHAT, messages=HELLO, tools=TOOLS).json())
    message = whole.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (
        *["Tides turn."] * 2,
        "One moment.",
    )
    assert called(call.function for call in message.tool_calls) == CALLS
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens

    events = live.events(CHAT, messages=HELLO, tools=TOOLS)[:-1]
    choices = [strictly(ChatCompletionChunk, event).choices[0] for event in events]
    assert "".join(getattr(each.delta, "reasoning_content", "") for each in choices) == "Tides turn."
    assert "".join(each.delta.content or "" for each in choices) == "One moment."
    pieces = [piece for each in choices for piece in each.delta.tool_calls or ()]
    for number, (name, arguments) in enumerate(CALLS):
        first, *rest = own = [piece for piece in pieces if piece.index == number]
        assert (first.id, first.function.name) == (message.tool_calls[number].id, name)
        assert not any(piece.id or piece.function.name for piece in rest)
        assert json.loads("".join(piece.function.arguments for piece in own)) == arguments
    assert len(pieces) > 5
    assert choices[-1].finish_reason == "tool_calls"


def test_a_choice_of_tool_is_enforced_for_each_of_n(thinker):
    named = {"type": "function", "function": {"name": "tides"}}
    body = {
        "tools": TOOLS,
        "tool_choice": named,
        "parallel_tool_calls": False,
        "n": 2,
        "reasoning_effort": "none",
    }
    for choice in strictly(ChatCompletion, thinker.post(CHAT, messages=HELLO, **body).json()).choices:
        assert [call.function.name for call in choice.message.tool_calls] == ["tides"]


def test_a_response_has_an_item_for_each_part(live):
    whole = strictly(Response, live.post(RESPONSES, input=HELLO, tools=FLAT_TOOLS).json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.output[0].content[0].text, whole.output_text) == ("Tides turn.", "One moment.")
    assert called(whole.output[2:]) == CALLS
    assert whole.usage.output_tokens_details.reasoning_tokens > 0

    events = [strictly(ResponseStreamEvent, e) for e in live.events(RESPONSES, input=HELLO, tools=FLAT_TOOLS)]
    assert [e.item for e in events if e.type == "response.output_item.done"] == events[-1].response.output
    assert "".join(e.delta for e in events if e.type == "response.reasoning_text.delta") == "Tides turn."
    pieces = [e.delta for e in events if e.type.endswith("arguments.delta") and e.output_index == 2]
    assert (json.loads("".join(pieces)), len(pieces) > 2) == (CALLS[0][1], True)


def test_a_call_that_is_cut_off_is_never_complete(thinker, say):
    body = {"input": HELLO, "tools": FLAT_TOOLS, "max_output_tokens": 45}
    say(call("tide", port="Kingston upon Hull"))
    assert [item["type"] for item in thinker.post(RESPONSES, **body).json()["output"]] == ["message"]
    say(call("tide", port="Kingston upon Hull"))
    begun = thinker.events(RESPONSES, **body)[-1]["response"]["output"][0]
    assert (begun["type"], begun["status"]) == ("function_call", "incomplete")
    with pytest.raises(json.JSONDecodeError):
        json.loads(begun["arguments"])


BROKEN = '<tool_call>{"name": "tide", "arguments": {"port": "Hull", "days": two}}</tool_call>'
ROUTES = {
    CHAT: {"messages": HELLO, "tools": TOOLS},
    RESPONSES: {"input": HELLO, "tools": FLAT_TOOLS},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "tide", "input_schema": {}}]},
}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("written", "more"),
    [
        (BROKEN, {}),
        (BROKEN + call("tide", port="Cork"), {}),
        (BROKEN + "x" * 99, {"max_tokens": 99, "max_output_tokens": 99}),
        (BROKEN.partition(', "days"')[0], {}),
        (call("tide", port="Hull, UK"), {"stop": "UK"}),
    ],
    ids=["malformed", "before another", "before the limit", "ended", "stopped"],
)
def test_a_stream_fails_rather_than_finish_with_a_malformed_call(thinker, say, path, written, more):
    say(written)
    *events, last = thinker.events(path, **ROUTES[path], **more)
    assert "malformed tool call" in last.get("response", last)["error"]["message"]
    assert "function_call" not in json.dumps(last)
    assert not [each for each in events if each.get("type", "").endswith((".done", "_stop"))]
    assert not [each for each in events if each.get("choices", [{}])[0].get("finish_reason")]


@pytest.mark.parametrize("limit", [40, 45, 52])
def test_a_chats_call_that_runs_out_of_tokens_is_left_unfinished(thinker, say, limit):
    say(call("tide", port="Kingston upon Hull"))
    choices = [each["choices"][0] for each in thinker.events(CHAT, **ROUTES[CHAT], max_tokens=limit)[:-1]]
    pieces = [piece["function"]["arguments"] for c in choices for piece in c["delta"].get("tool_calls", ())]
    assert pieces
    assert '{"port": "Kingston upon Hull'.startswith("".join(pieces))
    assert (choices[-1]["finish_reason"], any(c["delta"].get("content") for c in choices)) == (
        "length",
        False,
    )


@pytest.mark.parametrize("text", ["High at 4.\n\nLow at 10.", "a < b, <tool and \n\n t", "né €"])
def test_a_responses_logprobs_spell_its_text_and_nothing_else(thinker, say, text):
    say(WRITTEN.replace("One moment.", text))
    made = thinker.post(RESPONSES, input=HELLO, tools=FLAT_TOOLS, top_logprobs=1).json()
    (part,) = made["output"][1]["content"]
    assert bytes(byte for each in part["logprobs"] for byte in each["bytes"]).decode() == part["text"] == text


@pytest.mark.parametrize("text", ["One moment.", ""])
def test_sending_the_items_back_equals_naming_the_response(thinker, say, text):
    say(WRITTEN.replace("One moment.", text))
    given = {"model": thinker.model, "tools": FLAT_TOOLS}
    first = thinker.client.responses.create(input=HELLO, **given)
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "High."} for c in first.output[-2:]
    ]
    forked, replayed = (
        thinker.rt.get(thinker.client.responses.create(**given, **more, max_output_tokens=1).id)
        for more in (
            {"input": results, "previous_response_id": first.id},
            {"input": [*HELLO, *first.output, *results]},
        )
    )
    assert (forked.messages, forked.tokens) == (replayed.messages, replayed.tokens)


@pytest.mark.parametrize("tools", [None, [{"type": "web_search"}]])
def test_a_response_without_functions_calls_none_of_the_earlier_ones(live, tools):
    first = live.client.responses.create(model=live.model, input=HELLO, tools=FLAT_TOOLS)
    later = live.post(
        RESPONSES, input="Again", previous_response_id=first.id, tools=tools, max_output_tokens=200
    ).json()
    assert "function_call" not in [item["type"] for item in later["output"]]


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_tool_is_held_to_its_schema(thinker, say, strict):
    say(call("moon"))
    tools = [FLAT_TOOLS[1] | {"strict": strict}]
    made = thinker.client.responses.create(
        model=thinker.model, input=HELLO, tools=tools, max_output_tokens=60
    )
    assert made.output[0].name == ("tides" if strict else "moon")


def test_a_continued_message_that_has_reasoning_is_not_repeated(thinker, say):
    say("it ebbs.")
    messages = [*HELLO, {"role": "assistant", "content": "<think>a</think>\n\nSo "}]
    answer = thinker.post(CHAT, messages=messages, continue_final_message=True).json()
    assert answer["choices"][0]["message"]["content"] == "it ebbs."
