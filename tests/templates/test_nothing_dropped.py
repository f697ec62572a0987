"""What a template ignores is mapped or refused, and content is never more than text."""

import logging
import re

import pytest

import kvactors as kv
from kvactors._base.notices import log_once
from tests.templates.wearing import TOOLS, assistant, call, log, result, say, user

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("template", "message", "shown"),
    [
        ("grouped", {"role": "developer", "content": "ZEBRA"}, "<|im_start|>system\nZEBRA"),
        ("grouped", {"role": "User", "content": "ZEBRA"}, "<|im_start|>user\nZEBRA"),
        ("chatml", {"role": "narrator", "content": "ZEBRA"}, "<|im_start|>narrator\nZEBRA"),
        ("grouped", user("Hi", name="Ann"), "user\nAnn: Hi<"),
        ("grouped", {"role": "tool", "content": "4 m", "name": "tide"}, "<tool_response>tide: 4 m<"),
        ("text_only", user("Hi", name="Ann", mood="glad"), "user Ann glad\nHi<"),
        ("chatml", assistant("Yes.", reasoning_content="Hm."), "<think>\nHm.\n</think>\n\nYes."),
        (
            "channels",
            assistant("Wait.", reasoning="Hm.", tool_calls=[call()]),
            "<|message|>Hm.\n\nWait.<|end|>",
        ),
        ("text_only", assistant(tool_calls=[call()]), '<|tool_call|>[{"name": "tide", "arguments": {"port'),
    ],
)
def test_what_has_another_place_is_put_there(wearing, template, message, shown):
    with wearing(template).spawn(messages=[user("Go."), message]) as chat:
        assert shown in log(chat)


def test_a_message_that_the_model_would_not_see_is_refused(wearing):
    with wearing("grouped").spawn(messages=[SYSTEM, user("Go.")]) as chat:
        before = chat.tokens
        with pytest.raises(kv.InvalidRequest, match=r"leaves out a 'narrator' message.*ZEBRA"):
            chat.append("ZEBRA", role="narrator")
        assert (chat.tokens, len(chat.history)) == (before, 2)


@pytest.mark.parametrize("name", ["tools", "documents"])
def test_template_args_need_a_template_that_reads_them(wearing, name):
    with pytest.raises(kv.InvalidRequest, match=f"no place for {name}"):
        wearing("chatml").spawn(template_args={name: TOOLS})


def test_tools_that_cannot_be_shown_are_left_out_unless_a_call_is_required(wearing):
    rt, tools = wearing("chatml"), [*TOOLS, {"type": "web_search"}]
    plain = rt.complete([user("Hi")], max_tokens=1)
    assert rt.complete([user("Hi")], tools=tools, max_tokens=1).tokens == plain.tokens
    for choice in ("required", "tide"):
        with pytest.raises(kv.InvalidRequest, match="no place for tools"):
            rt.complete([user("Hi")], tools=tools, tool_choice=choice)


@pytest.mark.parametrize(
    ("message", "warning"),
    [
        (assistant("ZEBRA", tool_calls=[call()]), "leaves out the content of a message that has tool_calls"),
        (assistant("Yes.", mood="ZEBRA"), "ignores the field 'mood'"),
    ],
)
def test_what_the_template_drops_beside_a_message_is_logged_once(wearing, caplog, message, warning):
    log_once.cache_clear()
    with (
        caplog.at_level(logging.WARNING),
        wearing("dated").spawn(messages=[user("Go."), message] * 2) as chat,
    ):
        assert "ZEBRA" not in log(chat)
    assert caplog.text.count(warning) == 1


def test_tools_and_documents_are_none_when_there_are_none(wearing):
    with wearing("dated").spawn(messages=[user("Hi")]) as chat:
        assert "tools" not in log(chat)
        assert "documents" not in log(chat)


@pytest.mark.parametrize("template", ["grouped", "moving", "dated", "channels", "always_thinks"])
def test_markers_stay_text_in_every_place(wearing, template):
    rt = wearing(template)
    markers = rt._ctx.processor.tokenizer.markers

    def structure(text):
        messages, options = [user(text), assistant(f"a {text}".replace("</think>", "")), user(text + "?")], {}
        if template != "always_thinks":
            tool = {"name": "tide", "description": text}
            options = {"tools": [tool], "template_args": {"documents": [text]} if template == "dated" else {}}
            messages += [assistant(reasoning_content=text, tool_calls=[call(**{text: [text]})]), result(text)]
        with rt.spawn(messages=messages, **options, max_tokens=1) as chat:
            chat.generate(prefill=f"b {text}".replace("</think>", ""))
            tokens = chat.tokens[:-1]
        assert text in rt.decode(tokens)
        assert not re.search("[0-9]{20}", rt.decode(tokens))
        return [token for token in tokens if token in markers.values()]

    for marker in markers:
        assert structure(marker) == structure("plain")


def test_a_reply_that_is_rendered_again_has_the_markers_that_the_model_wrote_and_no_others(wearing):
    rt = wearing("grouped")
    [marker], spelled = rt.encode("<tool_response>"), [*rt.encode("<tool_"), *rt.encode("response>")]
    with rt.spawn(messages=[user("Hi")]) as chat:
        chat.generate(max_tokens=1, logit_bias={marker: 1e6})
        chat.feed(spelled)
        chat.generate("More", tools=TOOLS, max_tokens=1)
        reply = chat.spans[1]
        assert chat.tokens[reply.body : reply.body + 1 + len(spelled)] == [marker, *spelled]


def test_a_call_that_was_not_read_keeps_its_markers_when_its_reasoning_is_dropped(wearing):
    with wearing("grouped").spawn() as chat:
        say(chat, "Hi", "<think>\nHm.\n</think>\n\n<tool_call>tide</tool_call><|im_end|>")
        chat.append("Go on.")
        reply = chat.spans[1]
        assert chat.tokens[reply.body : reply.end] == chat.encode("<tool_call>tide</tool_call><|im_end|>\n")


def test_a_think_tag_within_a_channel_is_text(wearing):
    answer = "<|start|>assistant<|channel|>final<|message|>Yes."
    with wearing("channels").spawn() as chat:
        say(chat, "Hi", f"<|channel|>analysis<|message|>Is </think> a tag?<|end|>{answer}<|return|>")
        chat.append("Go on.")
        assert f"Hi<|end|>{answer}<|end|>" in log(chat)


def test_reasoning_at_the_start_of_given_content_is_reasoning(wearing):
    with wearing("grouped").spawn(
        messages=[user("Hi"), assistant("<think>Hm.</think>Yes."), user("And?")]
    ) as chat:
        assert "Hm." not in log(chat)


def test_a_reply_that_the_template_has_no_form_for_goes_back_as_it_was_written(wearing):
    two = '{"name": "tide", "parameters": {"port": "Cork"}}; {"name": "wind", "parameters": {"port": "Cork"}}'
    with wearing("dated").spawn(tools=TOOLS) as chat:
        say(chat, "Hi", two + "<|eot_id|>")
        before = chat.tokens
        for made in chat.messages[-1]["tool_calls"]:
            chat.append(4, role="tool", tool_call_id=made["id"])
        assert len(chat.messages) == 4
        assert chat.tokens[: len(before)] == before
