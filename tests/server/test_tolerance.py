"""What real clients send is answered, unless an answer would mislead."""

import json

import pytest
from openai.types.responses import Response

from tests.server.support import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, call, refusal, serving, strictly
from tests.server.test_completions import chat, text

pytestmark = pytest.mark.server
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
SEARCH = {"type": "web_search"}


def respond(live, input="Hello", **body):
    return strictly(Response, live.post(RESPONSES, input=input, **{"max_output_tokens": 200} | body).json())


def test_hints_and_unknown_fields_change_nothing_and_are_logged_once(live, caplog):
    hints = {"verbosity": "low", "store": True, "web_search_options": {}, "priority": 9, "odd\x1bname": [1]}
    answers = [chat(live, max_tokens=4, **more).choices for more in ({}, hints, hints)]
    assert answers[0] == answers[1] == answers[2]
    assert caplog.text.count(r"'odd\x1bname'") == 1
    hints = {
        "text": {"verbosity": "low"},
        "reasoning": {"summary": "detailed"},
        "include": ["x"],
        "extra": {},
    }
    assert respond(live, max_output_tokens=4, **hints).output_text == answers[0][0].message.content
    assert "'reasoning.summary'" in caplog.text


def test_tools_that_cannot_be_used_are_left_out_unless_required(live, thinker):
    unshown = {"messages": HELLO, "tools": [{"type": "function", "function": CLOCK}], "max_tokens": 4}
    assert chat(live, **unshown).choices == chat(live, max_tokens=4).choices
    assert "tool" in refusal(live.post(CHAT, **unshown, tool_choice="required"), 400).message
    clock = {"type": "function", **CLOCK}
    sizes = {
        respond(thinker, tools=each, max_output_tokens=1).usage.input_tokens
        for each in ([clock], [SEARCH, clock])
    }
    assert len(sizes) == 1
    for tools, choice in (([SEARCH], "required"), ([SEARCH, clock], "required"), ([SEARCH, clock], SEARCH)):
        refused = thinker.post(RESPONSES, input="Hello", tools=tools, tool_choice=choice)
        assert "web_search" in refusal(refused, 400).message
    named = {"type": "function", "name": "clock"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        respond(thinker, tools=[SEARCH, clock], tool_choice=choice, max_output_tokens=1)
    tools = [{"type": "web_search_20250305", "name": "search"}, {"name": "clock", "input_schema": {}}]
    refused = thinker.post(MESSAGES, messages=HELLO, tools=tools, tool_choice={"type": "any"})
    assert (refused.status_code, "web_search" in refused.text) == (400, True)


def test_only_a_strict_format_is_refused_for_what_cannot_be_enforced(live):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    form = {"name": "ones", "schema": schema}
    loose, strict = ({"type": "json_schema", "json_schema": form | {"strict": s}} for s in (False, True))
    assert json.loads(chat(live, response_format=loose).choices[0].message.content) == [1]
    assert json.loads(respond(live, text={"format": {"type": "json_schema", **form}}).output_text) == [1]
    assert "uniqueItems" in refusal(live.post(CHAT, messages=HELLO, response_format=strict), 400).message


def test_allowed_tools_are_the_only_ones_offered(thinker):
    tools = [{"type": "function", **CLOCK, "name": name} for name in ("clock", "dial")]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "dial"}]}
    made = respond(
        thinker, tools=tools, tool_choice=choice, parallel_tool_calls=False, reasoning={"effort": "none"}
    )
    assert made.output[-1].name == "dial"


def test_namespaces_keep_namesakes_apart(thinker, say):
    groups = [
        {"type": "namespace", "name": name, "description": name, "tools": [{"type": "function", **CLOCK}]}
        for name in ("ship", "shore")
    ]
    say(call("shore.clock"), "Noon.")
    first = respond(thinker, tools=groups)
    (made,) = first.output
    assert (made.namespace, made.name) == ("shore", "clock")
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "12"}
    later = respond(thinker, [*HELLO, made.to_dict(), result], tools=groups)
    assert later.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_an_item_reference_stands_for_an_item_of_the_same_key(live):
    with serving(live.rt, api_keys=["alice", "bob"], max_body=2000) as locked:
        locked.http.headers["authorization"] = "Bearer alice"
        first = respond(locked, regex="[a-z]{8}")
        item = first.output[0].to_dict()
        inputs = [
            [*HELLO, each, *HELLO]
            for each in (item, {"type": "item_reference", "id": item["id"]}, {"id": item["id"]})
        ]
        logs = [live.rt.get(respond(locked, each, max_output_tokens=1).id).tokens for each in inputs]
        assert logs[0] == logs[1] == logs[2]
        refusal(locked.post(RESPONSES, input=[{"id": item["id"]}] * 20), 413)
        refusal(
            locked.http.post(RESPONSES, json={"input": inputs[1]}, headers={"authorization": "Bearer bob"}),
            404,
        )
        locked.http.delete(f"{RESPONSES}/{first.id}")
        assert item["id"] in refusal(locked.post(RESPONSES, input=inputs[1]), 404).message


def test_a_last_message_of_the_assistants_is_answered_or_continued(live):
    messages = [*HELLO, {"role": "assistant", "content": "Once upon"}]
    with live.rt.spawn(messages=messages) as direct:
        answer = direct.generate(max_tokens=4).text
    assert chat(live, messages, max_tokens=4).choices[0].message.content == answer
    assert respond(live, messages, max_output_tokens=4, store=False).output_text == answer
    rest = live.rt.complete(HELLO, prefill="Once upon", max_tokens=4).text.removeprefix("Once upon")
    body = {
        "messages": messages,
        "max_tokens": 4,
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    assert [choice.message.content for choice in chat(live, **body, n=2).choices] == [rest, rest]
    assert (
        "".join(e["choices"][0]["delta"].get("content", "") for e in live.events(CHAT, **body)[:-1]) == rest
    )
    refusal(live.post(CHAT, messages=HELLO, continue_final_message=True), 400)


def test_minus_one_means_no_seed_and_no_limit(live):
    drawn = {"seed": -1, "temperature": 1, "ignore_eos": True}
    assert len({text(live, prompt="a", **drawn).choices[0].text for _ in range(3)}) > 1
    assert len({chat(live, max_tokens=16, **drawn).choices[0].message.content for _ in range(3)}) > 1
    assert text(live, prompt="a" * 490, max_tokens=-1, **drawn).usage.total_tokens == 512
    assert (
        chat(live, [{"role": "user", "content": "a" * 470}], max_tokens=-1, **drawn).usage.total_tokens == 512
    )
    assert chat(live, max_completion_tokens=-1, stop=["", "b"], regex="abc").choices[0].message.content == "a"
    assert respond(live, "a" * 470, max_output_tokens=-1, store=False, **drawn).usage.total_tokens == 512


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("a\ud83c", "a\ufffd"),
        ("\udf0a\ud83c🌊\udf0a", "\ufffd\ufffd🌊\ufffd"),
        ("\\ud83c \\\ud83c", "\\ud83c \\\ufffd"),
    ],
    ids=ascii,
)
def test_half_an_emoji_is_a_replacement_character(live, sent, read):
    answer = live.http.post(TEXT, content=json.dumps({"prompt": sent, "echo": True, "max_tokens": 0}))
    assert answer.json()["choices"][0]["text"] == read


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_bound_beyond_64_bits_does_not_fail_the_tools(thinker, say, choice):
    days = {"type": "integer", "minimum": -9223372036854776000, "maximum": 18446744073709552000}
    tool = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"days": days}}}}
    say(call("tide", days=2))
    answer = thinker.post(CHAT, messages=HELLO, tools=[tool], tool_choice=choice).json()
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == '{"days":2}'


def test_a_schema_that_admits_nothing_is_refused(thinker):
    assert thinker.post(CHAT, messages=HELLO, json_schema={"not": {}}).status_code == 400
