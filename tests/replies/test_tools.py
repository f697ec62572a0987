"""Calls and reasoning through a conversation, on tiny models whose sampler follows a script."""

import json
import re

import pytest

import kvactors as kv
from tests.helpers import LONG, until
from tests.replies.forms import CALLS, FORMS, TOOLS, Form, chat_template, one_call, write_model

END = "<|im_end|>"
CALL = FORMS["hermes"].calls[0]
THOUGHT_AND_CALL = f"<think>\nHm.\n</think>\n\nI look.\n{CALL}"


def named(calls):
    return [(call.name, call.arguments) for call in calls]


def in_message(calls):
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]


def assert_sums(deltas, reply):
    for part in ("text", "content", "reasoning"):
        assert "".join(getattr(delta, part) for delta in deltas) == getattr(reply, part)
    for call in reply.tool_calls:
        pieces = [piece.arguments for delta in deltas for piece in delta.call_pieces if piece.id == call.id]
        assert json.loads("".join(pieces)) == call.arguments
    for part in ("tokens", "tool_calls"):
        assert [each for delta in deltas for each in getattr(delta, part)] == getattr(reply, part)


@pytest.mark.parametrize("name", FORMS)
def test_a_call_its_result_and_the_answer(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    chat, text = rt.spawn(tools=TOOLS), form.think.format("Hm.") + one_call(form)
    script(rt, text + END)
    with chat.stream("How high?") as turn:
        deltas = list(turn)
    reply, thought = turn.reply, "Hm." * bool(form.think)
    assert_sums(deltas, reply)
    assert (reply.text, reply.content, reply.reasoning) == (text, "", thought)
    assert (reply.finish_reason, named(reply.tool_calls)) == ("tool_calls", CALLS[:1])
    assert (reply.usage.reasoning_tokens > 0) == bool(thought)
    (call,) = reply.tool_calls
    assert re.fullmatch("abcdefgh0" if "abcdefgh0" in text else "[a-zA-Z0-9]{9}", call.id)
    assert reply.to_dict()["tool_calls"] == [{"id": call.id, "name": "tide", "arguments": CALLS[0][1]}]
    message = {"role": "assistant", "content": "", "tool_calls": in_message([call])}
    assert chat.messages[-1] == message | ({"reasoning_content": thought} if thought else {})

    chat.append("4 m", role="tool", tool_call_id=call.id)
    script(rt, form.think.format("So.") + form.answer + "High." + END)
    answer = chat.generate()
    assert (answer.content, answer.finish_reason, answer.tool_calls) == ("High.", "eos", [])
    assert answer.usage.cached_tokens >= reply.usage.prompt_tokens + len(reply.tokens) - 1
    assert rt.decode(chat.tokens).count(one_call(form)) == 1


@pytest.mark.parametrize("name", ["hermes, spelled", "xml", "mistral", "gpt-oss"])
def test_a_reply_that_is_cut_and_continued_ends_as_the_whole_one(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    text = form.think.format("Hm, a b.") + one_call(form) + END
    script(rt, text)
    whole = (chat := rt.spawn(tools=TOOLS)).generate("How high?")
    for size in range(1, len(whole.tokens), 11):
        script(rt, text)
        with rt.spawn(tools=TOOLS) as other:
            pending = other.submit("How high?", max_tokens=size)
            first = pending.result()
            assert_sums(pending.deltas(), first)
            assert (first.finish_reason, other.spans[-1].open) == ("length", True)
            pending = other.submit()
            assert_sums(pending.deltas() if (rest := pending.result()) else [], rest)
            assert (first.text + rest.text, rest.tool_calls) == (whole.text, whole.tool_calls)
            assert (rest.finish_reason, rest.content, other.messages) == ("tool_calls", "", chat.messages)


def test_a_reader_that_leaves_within_a_call_finds_it_in_content(wearing, script):
    rt = wearing("hermes")
    script(rt, f"Look.\n{CALL}{END}")
    with (chat := rt.spawn(tools=TOOLS)).stream("How high?") as turn:
        seen = [next(turn) for _ in range(12)]
    assert "".join(delta.content for delta in seen) == "Look."
    assert turn.reply.content == turn.reply.text == chat.messages[-1]["content"] == 'Look.\n<tool_call>\n{"na'
    assert (turn.reply.finish_reason, turn.reply.tool_calls) == ("cancelled", [])


def test_a_cancel_within_a_call_gives_the_rest_in_a_last_delta(wearing, script):
    script(rt := wearing("hermes"), '<tool_call>{"')
    pending = rt.spawn(tools=TOOLS).submit("How high?", logit_bias={67: 100}, **LONG)
    until(lambda: len(pending.deltas()) > 4)
    pending.cancel()
    reply = pending.result()
    assert_sums(pending.deltas(), reply)
    assert (reply.finish_reason, reply.content) == ("cancelled", reply.text)
    assert (pending.deltas()[-1].tokens, pending.deltas()[-1].content) == ([], reply.text)


def test_a_rewind_keeps_the_calls_before_it(wearing, script):
    rt, calls = wearing("xml"), FORMS["xml"].calls
    script(rt, f"Hm.</think>{calls[0]}\n{calls[1]}{END}")
    reply = (chat := rt.spawn()).generate("How high?", tools=TOOLS)
    assert named(reply.tool_calls) == CALLS
    assert reply.tool_calls[0].id != reply.tool_calls[1].id
    chat.rewind(to=len(chat.tokens) - 4)
    assert chat.messages[-1]["tool_calls"] == in_message(reply.tool_calls[:1])
    assert calls[1].startswith(chat.messages[-1]["content"])
    chat.rewind(to=reply.usage.prompt_tokens + 2)
    assert chat.messages[-1] == {"role": "assistant", "content": "", "reasoning_content": "Hm"}


@pytest.mark.parametrize("name", ["hermes", "xml", "mistral", "gpt-oss"])
def test_a_call_that_was_given_as_history_can_be_cut_and_written_anew(wearing, script, name):
    rt, call = wearing(name), kv.ToolCall("abcdefghi", *CALLS[0])
    given = {"role": "assistant", "content": "", "tool_calls": in_message([call])}
    chat = rt.spawn(messages=[{"role": "user", "content": "How high?"}, given], tools=TOOLS)
    text = rt.decode(chat.tokens)
    kept, _, rest = text.partition("Hull")
    chat.rewind(to=len(rt.encode(kept)))
    assert "tool_calls" not in chat.messages[-1]
    chat.feed(rt.encode("Ry"), logits=None)
    script(rt, "e" + rest)
    reply = chat.generate()
    assert named(reply.tool_calls) == [("tide", {"port": "Rye", "days": 2})]
    assert chat.messages[-1] == given | {"tool_calls": in_message(reply.tool_calls)}


def test_parts_give_their_places_in_any_message(wearing, script):
    rt = wearing("hermes")
    script(rt, THOUGHT_AND_CALL + END)
    reply = (chat := rt.spawn(tools=TOOLS)).generate("How high?")
    for each in (chat, rt.spawn(messages=chat.messages, tools=TOOLS)):
        span = each.spans[-1]
        text, parts = each.decode(each.tokens[span.start : span.end]), each.parts(span)
        assert [(part.kind, text[part.start : part.end], part.call) for part in parts] == [
            ("reasoning", "Hm.", None),
            ("content", "I look.", None),
            ("tool_call", CALL, reply.tool_calls[0]),
        ]
        assert [part.text for part in each.parts(each.spans[0])] == ["How high?"]
    span = chat.spans[-1]
    chat.rewind(to=span.body + 4)
    assert [(part.kind, part.text) for part in chat.parts(chat.spans[-1])] == [("reasoning", "Hm")]
    chat.rewind()
    with pytest.raises(kv.InvalidRequest, match="has changed"):
        chat.parts(span)


def test_calls_survive_snapshots_the_store_and_the_tree(model_of, script, tmp_path):
    with kv.start(model_of("hermes"), store=tmp_path / "store", kv_budget="8MiB") as rt:
        script(rt, THOUGHT_AND_CALL + END)
        reply = (chat := rt.open("a", tools=TOOLS)).generate("How high?")
        message = chat.messages[-1]
        reply.tool_calls[0].arguments.clear()
        chat.save(tmp_path / "a.kva")
        script(rt, "No." + END)
        chat.regenerate()
        assert chat.messages[-1] == {"role": "assistant", "content": "No."}
        chat.select(-1, 0)
        chat.close()
        for again in (rt.open("a"), rt.load(tmp_path / "a.kva", name="b")):
            assert again.messages[-1] == message
            again.append("4 m", role="tool", tool_call_id=reply.tool_calls[0].id)
            again.edit(1, "I see.")
            assert again.messages[-1] == message | {"content": "I see."}
            assert rt.decode(again.tokens).endswith(f"Hm.\n</think>\n\nI see.{CALL}{END}")


def test_ids_repeat_with_a_seed_and_never_within_a_conversation(wearing):
    def ids(chat):
        found = []
        for _ in range(3):
            (call,) = chat.generate("Again.").tool_calls
            chat.append("4 m", role="tool", tool_call_id=call.id)
            found.append(call.id)
        return found

    for name, options in (("granite 3", {}), ("mistral, ids", {"logit_bias": {67: 100}})):
        options |= {"tools": TOOLS, "tool_choice": "tides", "seed": 1, "temperature": 1}
        first, second = (ids(wearing(name).spawn(**options)) for _ in range(2))
        assert first == second
        assert len(set(first)) == 3


def test_each_of_a_sample_is_read_by_itself(wearing):
    chat = wearing("xml").spawn(tools=TOOLS, tool_choice="tide", temperature=1, seed=0, max_tokens=500)
    pending = chat.submit(kv.Sample("How high?", n=3))
    replies = pending.result()
    for index, (reply, version) in enumerate(zip(replies, chat.alternatives(-1), strict=True)):
        assert_sums([delta for delta in pending.deltas() if delta.index == index], reply)
        assert version.fields == {
            "reasoning_content": reply.reasoning,
            "tool_calls": in_message(reply.tool_calls),
        }


def test_channel_names_stay_out_of_the_answer_and_the_next_prompt(wearing, script):
    rt, form = wearing("gpt-oss"), FORMS["gpt-oss"]
    script(rt, form.think.format("A greeting.") + form.answer + "Hello." + END)
    chat, replies = rt.spawn(), []
    while not replies or replies[-1].finish_reason == "length":
        replies.append(chat.generate(None if replies else "Hi", max_tokens=1))
    assert "".join(reply.content for reply in replies) == "Hello."
    assert "".join(reply.reasoning for reply in replies) == "A greeting."
    chat.generate("Go on.", max_tokens=1)
    assert f"Hi<|end|><|start|>assistant{form.answer}Hello.<|end|>" in rt.decode(chat.tokens)


def test_tool_choice_none_gives_no_calls(wearing, script):
    for name in ("hermes", "hermes, spelled", "mistral"):
        rt = wearing(name)
        script(rt, one_call(FORMS[name]) + END)
        reply = rt.spawn(tools=TOOLS).generate("How high?", tool_choice="none", max_tokens=100)
        assert (reply.tool_calls, reply.content) == ([], reply.text)
        assert (one_call(FORMS[name]) in reply.text) == (name == "hermes, spelled")


@pytest.mark.parametrize("name", ["hermes", "hermes, spelled", "mistral, list", "llama"])
def test_parallel_calls_can_be_turned_off(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    script(rt, form.joined.format(*form.calls) + END)
    reply = rt.spawn(tools=TOOLS).generate("How high?", parallel_tool_calls=False)
    assert (named(reply.tool_calls), reply.finish_reason) == (CALLS[:1], "tool_calls")
    assert ("tides" in reply.content) == (name in ("hermes, spelled", "llama"))


def test_only_a_strict_tool_needs_a_schema_that_a_grammar_can_hold(wearing, script):
    script(rt := wearing("hermes"), CALL + END)
    tool = {"name": "tide", "parameters": {"type": "object", "not": {"required": ["wind"]}}}
    assert named(rt.spawn(tools=[tool]).generate("Hi", parallel_tool_calls=False).tool_calls) == CALLS[:1]
    script(rt, CALL + END)
    assert named(rt.spawn(tools=[tool]).generate("Hi", tool_choice="required").tool_calls) == CALLS[:1]
    with pytest.raises(kv.InvalidRequest, match="strict tool 'tide' cannot be enforced"):
        rt.spawn(tools=[TOOLS[1], tool | {"strict": True}]).generate("Hi")


def test_what_follows_bare_ids_is_plain_text(wearing, script):
    chat = (rt := wearing("hermes")).spawn(tools=TOOLS)
    script(rt, CALL + END)
    reply = chat.generate(tokens=[5])
    assert (reply.content, reply.tool_calls, reply.finish_reason) == (CALL, [], "eos")


def test_a_form_of_call_that_cannot_be_read_is_refused_if_required(tmp_path):
    with kv.start(write_model(tmp_path, Form(chat_template("{{ m.content }}"), [])), kv_budget="8MiB") as rt:
        chat = rt.spawn(max_tokens=1)
        with pytest.raises(kv.InvalidRequest, match="cannot read"):
            chat.generate("How high?", tools=TOOLS, tool_choice="required")
        assert chat.tokens == []
        chat.generate("How high?", tools=TOOLS)
        assert "tide" not in rt.decode(chat.tokens)
        chat.generate("How high?", template_args={"tools": TOOLS})
        assert "tide tides" in rt.decode(chat.tokens)


def test_a_choice_of_tool_needs_that_tool(wearing):
    chat = wearing("hermes").spawn()
    for options in ({"tool_choice": "required"}, {"tool_choice": "wind", "tools": TOOLS}):
        with pytest.raises(kv.InvalidRequest, match="tool_choice"):
            chat.generate("How high?", **options)
    with pytest.raises(kv.InvalidRequest, match="bare token ids"):
        chat.generate(tokens=[5], tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("name", "text", "stop", "kept"),
    [
        ("hermes", "a<|im_start|>b", "<|im_start|>", "a"),
        ("hermes", "a<|im_start|>b\n<|im_start|>user", "\n<|im_start|>user", "ab"),
        ("hermes", "<think>a</think>b", "</think>", "<think>a"),
        ("mistral", "a[TOOL_CALLS]b", "[TOOL_CALLS]", "a"),
    ],
)
def test_a_stop_string_may_be_a_marker(wearing, script, name, text, stop, kept):
    script(rt := wearing(name), text)
    reply = rt.spawn().generate("Hi", stop=["zzz", stop])
    assert (reply.text, reply.finish_reason, reply.stop) == (kept, "stop", stop)


def test_stopping_at_the_end_of_a_call_or_a_turn_loses_nothing(wearing, script):
    script(rt := wearing("hermes"), CALL)
    reply = (chat := rt.spawn(tools=TOOLS)).generate("Hi", stop="</tool_call>")
    assert (reply.finish_reason, reply.stop, named(reply.tool_calls)) == (
        "tool_calls",
        "</tool_call>",
        CALLS[:1],
    )
    assert chat.messages[-1]["tool_calls"] == in_message(reply.tool_calls)
    script(rt, "a" + END)
    reply = (chat := rt.spawn()).generate("Hi", stop=END)
    assert (reply.finish_reason, reply.stop, chat.spans[-1].open) == ("eos", None, False)


def test_the_template_completes_no_marker_in_a_calls_name_or_key(wearing):
    rt = wearing("xml")

    def prompt(word):
        calls = [{"id": "a", "function": {"name": word, "arguments": {word: 1}}}]
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": calls}]
        with rt.spawn(messages=messages, tools=TOOLS) as chat:
            return list(chat.tokens)

    (end,), pasted = rt.encode("<|im_end|>"), prompt("<|im_end|")
    assert pasted.count(end) == prompt("plain").count(end)
    assert "<parameter=<|im_end|>" in rt.decode(pasted)
