"""Tools, calls and results in the prompt."""

import json

import pytest

import kvactors as kv
from kvactors.history.transcript import Transcript
from kvactors.models import convert_model
from kvactors.models.hub import choose_files
from kvactors.templates.log_writer import LogWriter
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.templates.wearing import (
    OWN,
    TOOLS,
    assistant,
    call,
    log,
    result,
    say,
    start,
    user,
    write_tokenizer,
)
from tests.tiny import CHATML, tiny_tokenizer, write_tiny_model

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call><|im_end|>'
WRITTEN = {
    "grouped": f"<think>\nHm.\n</think>\n\n{CALL}",
    "moving": '[TOOL_CALLS]tide[CALL_ID]abc123XYZ[ARGS]{"port": "Cork"}</s>',
    "dated": '{"name": "tide", "parameters": {"port": "Cork"}}<|eot_id|>',
    "channels": ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Cork"}<|call|>',
    "text_only": '<|tool_call|>[{"name": "tide", "arguments": {"port": "Cork"}}]<|im_end|>',
}


def as_if_given(rt, chat, **options):
    """The prompt of a new conversation that is given all but the last of `chat`'s messages at once."""
    with rt.spawn(messages=chat.messages[:-1], **options) as fresh:
        fresh.generate(max_tokens=1)
        return fresh.tokens[:-1]


@pytest.mark.parametrize("way", ["tools", "default tools", "template_args"])
@pytest.mark.parametrize("template", WRITTEN)
def test_a_call_and_its_result_keep_the_kv(wearing, template, way):
    rt, offered = (
        wearing(template),
        {"template_args": {"tools": TOOLS}} if way == "template_args" else {"tools": TOOLS},
    )
    with rt.spawn(max_tokens=1, **({} if way == "tools" else offered)) as chat:
        say(chat, "How high?", WRITTEN[template], **(offered if way == "tools" else {}))
        before, [made] = chat.tokens, chat.messages[-1]["tool_calls"]
        chat.append({"metres": 4}, role="tool", tool_call_id=made["id"])
        assert chat.generate().usage.cached_tokens >= len(before) - 1
        assert chat.tokens[: len(before)] == before
        assert chat.tokens[:-1] == as_if_given(rt, chat, **offered)
        chat.edit(-1, "4 m.")
        chat.generate("Thanks.")
        assert chat.tokens[:-1] == as_if_given(rt, chat, **offered)


def test_a_call_in_another_spelling_is_written_as_the_template_has_it(wearing):
    with wearing("grouped").spawn(tools=TOOLS) as chat:
        say(chat, "Hi", CALL.replace(": ", ":"))
        chat.append("4 m", role="tool")
        assert CALL in log(chat)


def test_the_tools_of_one_call_stay_only_once_one_was_called(wearing, tmp_path):
    rt = wearing("grouped")
    with rt.spawn(max_tokens=1) as chat:
        say(chat, "Hi", "Hello.<|im_end|>", tools=TOOLS)
        chat.regenerate()
        assert "wind" in log(chat)
        chat.generate("Go on.")
        assert "wind" not in log(chat)
        say(chat, "How high?", CALL, tools=TOOLS)
        chat.append("4 m", role="tool")
        chat.save(tmp_path / "chat")
    with rt.load(tmp_path / "chat") as chat:
        say(chat, None, CALL.replace("tide", "wind"))
        assert chat.messages[-1]["tool_calls"][0]["function"]["name"] == "wind"
        assert chat.options.tools is None
        for options in ({"tools": []}, {}):
            chat.generate("Enough.", **options)
            assert "<|im_start|>tools" not in log(chat)


def test_a_conversations_own_tools_are_back_with_the_next_question(wearing):
    with wearing("grouped").spawn(tools=TOOLS[1:], max_tokens=1) as chat:
        say(chat, "How high?", CALL, tools=TOOLS[:1])
        chat.append("4 m", role="tool")
        chat.generate()
        assert "wind" not in log(chat)
        chat.generate("And the wind?")
        assert "The wind at" in log(chat)
        assert "The tide at" not in log(chat)


def test_tool_choice_none_lists_no_tools_unless_there_are_calls(wearing):
    rt = wearing("grouped")
    for messages, listed in (([], False), ([assistant(tool_calls=[call()]), result("4 m")], True)):
        with rt.spawn(messages=[user("Hi"), *messages], tools=TOOLS) as chat:
            chat.generate(tool_choice="none", max_tokens=1)
            assert ("wind" in log(chat)) == listed
            chat.regenerate(max_tokens=1)
            assert "wind" in log(chat)


def test_required_tools_that_would_have_to_go_before_bare_ids_are_refused(wearing):
    with wearing("grouped").spawn("Be brief.") as chat:
        chat.feed([5, 6])
        with pytest.raises(kv.InvalidRequest, match=r"would not see the tool 'tide'.*bare token ids"):
            chat.generate("Hi", tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("template", WRITTEN)
def test_arguments_as_json_text_and_ids_of_any_length(wearing, template):
    logs = []
    for arguments in ({"port": "Cork"}, '{"port":"Cork"}'):
        made = {"id": "call_Zq81kLm0Pw2", "function": {"name": "tide", "arguments": arguments}}
        messages = [user("Hi"), assistant(None, tool_calls=[made]), result("4 m", made["id"])]
        with wearing(template).spawn(messages=messages, tools=[{"name": "tide"}]) as chat:
            logs.append(log(chat))
            assert chat.messages[2]["tool_call_id"] == made["id"]
    assert logs[0] == logs[1]
    assert '{"port": "Cork"}' in logs[0]


def test_results_without_ids_answer_the_calls_in_order(wearing):
    calls = [call(), call("wind", "def456UVW")]
    with wearing("moving").spawn(messages=[user("Hi"), assistant(tool_calls=calls)]) as chat:
        chat.append("4 m", role="tool")
        chat.append("Force 6", role="tool")
        assert log(chat).endswith(
            "abc123XYZ: 4 m[/TOOL_RESULTS][TOOL_RESULTS]def456UVW: Force 6[/TOOL_RESULTS]"
        )


@pytest.mark.parametrize(("template", "sorted_"), [("grouped", True), ("moving", False)])
def test_results_that_come_in_another_order_still_answer_their_calls(wearing, template, sorted_):
    rt, calls = wearing(template), [call(), call("wind", "def456UVW")]
    asked, results = (
        [user("Hi"), assistant(tool_calls=calls)],
        [result("Force 6", "def456UVW"), result("4 m")],
    )
    with rt.spawn(messages=asked) as chat, rt.spawn(messages=asked + results[::-1]) as in_order:
        for message in results:
            chat.append(**message)
        assert chat.messages == asked + results
        for each in (chat, in_order):
            each.generate(max_tokens=1)
        assert (chat.tokens[:-1] == in_order.tokens[:-1]) == sorted_


@pytest.mark.parametrize("template", ["dated", "channels"])
def test_where_a_message_holds_one_call_each_gets_its_own(wearing, template):
    rt, calls = wearing(template), [call(), call("wind", "def456UVW")]
    results = [result("4 m"), result("Force 6", "def456UVW")]
    pairs = [
        each for made, got in zip(calls, results, strict=True) for each in (assistant(tool_calls=[made]), got)
    ]
    with rt.spawn(messages=[user("Hi"), *pairs]) as paired, rt.spawn(messages=[user("Hi")]) as chat:
        for message in (assistant(tool_calls=calls), *results[::-1]):
            chat.append(**message)
        for each in (chat, paired):
            each.generate(max_tokens=1)
        assert chat.tokens[:-1] == paired.tokens[:-1]


EACH = "{% for m in messages %}<|im_start|>{{ m.role }} BODY<|im_end|>{% endfor %}"
CALLS_IF_NO_CONTENT = "{{ m.tool_calls | tojson if m.content is none else m.content }}"
NAMES_ITS_RESULT = (
    "{% if m.role == 'tool' and m.tool_call_id != 'abcdefghi' %}{{ m.get('name') + ': ' }}{% endif %}"
    "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
)


@pytest.mark.parametrize("body", [CALLS_IF_NO_CONTENT, NAMES_ITS_RESULT])
def test_text_beside_a_call_and_a_result_with_a_wrong_id_reach_the_model(body):
    source = EACH.replace("BODY", body)
    tokenizer = Tokenizer(tiny_tokenizer(), {"chat_template": source})
    messages = [user("Hi"), assistant("I look.", tool_calls=[call()]), result("4 m", "other")]
    prompt = tokenizer.decode(LogWriter(source, tokenizer).add(Transcript(), messages, reply=True).tokens)
    assert all(text in prompt for text in ("I look.", "Cork", "4 m"))


def test_a_calls_span_covers_it_and_a_rewind_into_it_removes_it(wearing):
    with wearing("grouped").spawn(
        messages=[user("Hi"), assistant(tool_calls=[call()]), result("4 m")]
    ) as chat:
        span = chat.spans[1]
        assert chat.decode(chat.tokens[span.body : span.end]) == CALL + "\n"
        chat.rewind(to=span.body + 5)
        assert "tool_calls" not in chat.messages[-1]


@pytest.mark.parametrize("place", ["file", "config"])
def test_a_template_for_tools_is_used_with_tools(weights, tmp_path, place):
    source = (OWN / "grouped.jinja").read_text("utf-8")
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": source}]
    folder = write_tokenizer(tmp_path, named if place == "config" else CHATML)
    if place == "file":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(source, "utf-8-sig")
    with start(weights, folder) as rt:
        chat = rt.spawn(max_tokens=1)
        chat.generate("Hi")
        assert log(chat).startswith("<|im_start|>user")
        chat.generate("How high?", tools=TOOLS)
        assert log(chat).startswith(f"<|im_start|>tools\n{json.dumps(TOOLS)}")


def test_the_template_for_tools_is_fetched_and_copied(tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    assert name in choose_files(["tokenizer.json", name], "tokenizer")
    folder = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    (folder / name).parent.mkdir()
    (folder / name).write_text(CHATML)
    assert (convert_model(folder, output=tmp_path / "converted") / name).read_text() == CHATML


def test_tools_that_could_never_fit_are_refused_unread(wearing):
    with pytest.raises(kv.ContextOverflow, match="unread"):
        wearing("grouped").spawn(tools=[{"name": "tide", "description": "x" * 10**6}])
