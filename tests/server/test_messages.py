"""Anthropic's Messages API, through the `anthropic` client."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.replies.forms import CALLS, TIDE
from tests.server.support import HELLO, MESSAGES, WRITTEN, serving, strictly
from tests.server.test_completions import Order

pytestmark = pytest.mark.server
TOOLS = [{"name": "tide", "input_schema": TIDE["parameters"]}, {"name": "tides", "input_schema": {}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def create(live, messages=HELLO, key="unused", **given):
    with live.anthropic_for(key) as client:
        made = client.messages.create(**{"model": live.model, "max_tokens": 300} | given, messages=messages)
    return strictly(Message, made.to_dict())


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_runtimes_reply(live):
    expected = live.rt.complete([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=9)
    for system in (
        "Be brief.",
        [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    ):
        made = create(live, system=system, max_tokens=9)
        assert (made.content[0].text, made.stop_reason) == (expected.text, "max_tokens")
        assert (prompt_tokens(made), made.usage.input_tokens) == (expected.usage.prompt_tokens, 1)


def test_thinking_text_and_calls_are_blocks_whole_or_streamed(thinker, say):
    say(WRITTEN, WRITTEN, WRITTEN, "High.")
    given = {"tools": TOOLS, "thinking": THINKING}
    whole = create(thinker, **given)
    thought, text, *uses = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == ("Tides turn.", "One moment.", "tool_use")
    assert [(use.name, use.input) for use in uses] == CALLS

    events = [
        strictly(RawMessageStreamEvent, each) for each in thinker.events(MESSAGES, messages=HELLO, **given)
    ]
    assert events[0].message.usage.input_tokens == prompt_tokens(whole)
    assert [each.index for each in events if each.type == "content_block_stop"] == [0, 1, 2, 3]
    assert sum(each.type == "content_block_delta" and each.index == 2 for each in events) > 2
    with (
        thinker.anthropic_for("unused") as client,
        client.messages.stream(model=thinker.model, max_tokens=300, messages=HELLO, **given) as stream,
    ):
        streamed = stream.get_final_message()
    assert [each.to_dict() for each in streamed.content] == [each.to_dict() for each in whole.content]
    assert (streamed.stop_reason, prompt_tokens(streamed)) == ("tool_use", prompt_tokens(whole))

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "4 m"} for use in uses]
    history = [
        *HELLO,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    last = create(thinker, history, **given)
    assert (last.content[0].text, last.stop_reason) == ("High.", "end_turn")
    assert last.usage.cache_read_input_tokens > prompt_tokens(whole) + len("Tides turn.One moment.")


def test_a_choice_of_tool_is_enforced(thinker, say):
    say("<think>\nHm.\n</think>\n\nNo call.")
    choice = {"type": "tool", "name": "tides", "disable_parallel_tool_use": True}
    assert create(thinker, tools=TOOLS, tool_choice=choice).content[-1].name == "tides"


def test_a_stop_sequence_is_named(live):
    made = create(live, stop_sequences=["x", "cd"], extra_body={"regex": "abcdef"})
    assert (made.content[0].text, made.stop_reason, made.stop_sequence) == ("ab", "stop_sequence", "cd")


def test_a_last_message_of_the_assistants_is_continued(live):
    expected = live.rt.complete(HELLO, prefill="Once upon", max_tokens=5)
    made = create(live, [*HELLO, {"role": "assistant", "content": "Once upon"}], max_tokens=5)
    assert ("Once upon" + made.content[0].text, prompt_tokens(made)) == (
        expected.text,
        expected.usage.prompt_tokens,
    )


def test_the_sdk_parses_a_typed_answer(live):
    with live.anthropic_for("unused") as client:
        made = client.messages.parse(model=live.model, max_tokens=99, messages=HELLO, output_format=Order)
    assert isinstance(made.parsed_output, Order)


def test_a_changing_billing_line_costs_no_cache(live):
    line, rules = "x-anthropic-billing-header: cc_version=2; cch={};", "Follow these rules."
    plain = create(live, system=rules, max_tokens=1)
    blocks = [{"type": "text", "text": text} for text in (line.format("a1"), rules)]
    for system in (blocks, f"{line.format('b2')}\n{rules}"):
        made = create(live, system=system, max_tokens=1)
        assert (prompt_tokens(made), made.usage.input_tokens) == (prompt_tokens(plain), 1)


def test_count_tokens_agrees_with_the_usage_and_counts_past_the_context(thinker):
    given = {"system": "Be brief.", "tools": TOOLS}
    with thinker.anthropic_for("unused") as client:
        short, long = (
            client.messages.count_tokens(
                model=thinker.model, messages=[{"role": "user", "content": text}], **given
            )
            for text in ("x", "x" * 10_001)
        )
    made = create(thinker, [{"role": "user", "content": "x"}], max_tokens=1, **given)
    assert (short.input_tokens, long.input_tokens) == (prompt_tokens(made), prompt_tokens(made) + 10_000)


def test_errors_keys_and_models_have_anthropics_shapes(live):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, words in (([image], "image"), ("x" * 600, r"prompt is too long: \d+ tokens > 512 maximum")):
        with pytest.raises(anthropic.BadRequestError, match=words) as raised:
            create(live, [{"role": "user", "content": content}])
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
    with serving(live.rt, api_keys=["carol", "dan"]) as locked:
        with pytest.raises(anthropic.AuthenticationError):
            create(locked, key="eve")
        cached = [
            create(locked, key=key, max_tokens=1).usage.cache_read_input_tokens
            for key in ("carol", "dan") * 2
        ]
        assert list(map(bool, cached)) == [False, False, True, True]
        with locked.anthropic_for("dan") as client:
            (model,) = client.models.list()
        assert strictly(anthropic.types.ModelInfo, model.to_dict(mode="json")).max_input_tokens == 512


def test_the_blocks_of_tools_that_anthropic_ran_are_left_out(live):
    said = {"type": "text", "text": "High."}
    use = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "a", "content": []}
    plain, searched = (
        create(live, [*HELLO, {"role": "assistant", "content": blocks}, *HELLO], max_tokens=1)
        for blocks in ([said], [use, result, said])
    )
    assert prompt_tokens(searched) == prompt_tokens(plain)


def test_a_streamed_call_that_proves_malformed_is_never_handed_to_the_client(thinker, say):
    def streamed(limit):
        say('<tool_call>{"name": "tide", "arguments": {"port": "Hull", "days": two}}</tool_call>')
        given = {"model": thinker.model, "max_tokens": limit, "messages": HELLO, "tools": TOOLS}
        with thinker.anthropic_for("unused") as client, client.messages.stream(**given) as stream:
            return stream.get_final_message()

    with pytest.raises(anthropic.APIStatusError, match="malformed tool call"):
        streamed(300)
    assert streamed(45).stop_reason == "max_tokens"
