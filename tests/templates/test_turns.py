"""Where a reply starts, and what stays fixed as a conversation goes on."""

from datetime import datetime

import pytest

import kvactors as kv
from tests.templates.wearing import OWN, TOOLS, assistant, log, say, start, user, write_tokenizer


@pytest.mark.parametrize("given", [True, False], ids=["given", "written"])
def test_after_a_whole_reply_generate_opens_another(wearing, given):
    with wearing("chatml").spawn(messages=[user("Hi"), assistant("Yes")] if given else []) as chat:
        if not given:
            say(chat, "Hi", "Yes<|im_end|>")
        chat.generate(regex="No")
        assert chat.messages == [user("Hi"), assistant("Yes"), assistant("No")]
        assert log(chat).endswith("Yes<|im_end|>\n<|im_start|>assistant\nNo" + chat.decode(chat.tokens[-1:]))


def test_after_a_rewind_to_anywhere_between_question_and_reply_generate_replies(wearing):
    with wearing("chatml").spawn(messages=[user("Hi"), assistant("Yes")]) as chat:
        question, reply = chat.spans
        for length in range(question.end - 1, reply.body + 1):
            with chat.fork(to=length) as twin:
                twin.generate(regex="No")
                assert twin.messages == [user("Hi"), assistant("No")]
                assert twin.tokens[: reply.body] == chat.tokens[: reply.body]


@pytest.mark.parametrize(
    ("template", "prefill", "prompt"),
    [
        ("chatml", "The port of", "assistant\nThe port of"),
        ("grouped", "The port of", "assistant\n<think>\n\n</think>\n\nThe port of"),
        ("always_thinks", "The port of", "<think>\n\n</think>\n\nThe port of"),
        ("channels", "The port of", "<|start|>assistant<|channel|>final<|message|>The port of"),
        ("grouped", "<think>\nFirst,", "assistant\n<think>\nFirst,"),
        ("always_thinks", "<think>First,", "\uff5c><think>First,"),
        ("always_thinks", "Easy.</think>The", "\uff5c><think>\nEasy.</think>The"),
    ],
)
def test_a_prefill_starts_the_answer_unless_it_is_reasoning(wearing, template, prefill, prompt):
    rt = wearing(template)
    [letter] = rt.encode("x")
    with rt.spawn(max_tokens=1, logit_bias={letter: 1e6}) as chat:
        with chat.stream("Hi", prefill=prefill) as turn:
            streamed = "".join(delta.text for delta in turn)
        assert streamed == turn.reply.text == prefill + "x"
        assert log(chat).endswith(prompt + "x")
        assert chat.tokens == rt.encode(log(chat))
        assert (turn.reply.content == "") == prefill.startswith("<think>")


def test_a_default_prefill_starts_each_reply_once(wearing):
    with wearing("chatml").spawn(prefill="Aye,", regex="Aye,[ a-z]{4}", max_tokens=1) as chat:
        texts = [chat.generate("Hi").text, chat.generate().text, chat.generate(prefill=" ").text]
        assert "".join(texts) == chat.messages[-1]["content"]
        assert [text[:1] == "A" for text in texts] == [True, False, False]
        assert chat.regenerate().text.startswith("Aye,")
        with pytest.raises(kv.InvalidRequest, match="prefill or tokens"):
            chat.generate(tokens=[5], prefill="a")


def test_score_takes_a_replys_markers_as_the_model_writes_them(wearing):
    rt = wearing("grouped")
    with rt.spawn(messages=[user("Hi")]) as chat, chat.fork() as twin:
        reply = twin.generate(max_tokens=1, logit_bias={rt.encode("<think>")[0]: 1e6}, logprobs=0)
        assert chat.score(reply.text) == pytest.approx(reply.logprobs[0].logprob, abs=0.05)


def test_a_reply_that_is_reopened_gets_back_what_the_template_had_moved(wearing):
    with wearing("moving").spawn("Be brief.", tools=TOOLS, max_tokens=1) as chat:
        say(chat, "One", "abc</s>")
        first = chat.tokens[:-2]
        chat.generate("Two")
        chat.rewind(to=chat.spans[2].body + 2)
        assert "Be brief." not in log(chat)
        chat.generate()
        assert chat.tokens[:-1] == first


def test_a_reply_is_continued_under_the_arguments_that_it_began_with(wearing):
    with wearing("dated").spawn(regex="abc", max_tokens=1) as chat:
        chat.generate("Hi", template_args={"documents": ["Almanac"]})
        before = chat.tokens
        chat.generate()
        assert chat.tokens[:-1] == before


@pytest.mark.parametrize("template", ["moving", "dated", "grouped", "always_thinks"])
def test_after_an_overflow_the_log_is_the_templates(wearing, template):
    rt, options = (
        wearing(template),
        {"max_tokens": 1, "tools": None if template == "always_thinks" else TOOLS[:1]},
    )
    past = [m for n in range(8) for m in (user(f"Question {n}"), assistant("x" * 60))]
    with rt.spawn("Be brief.", messages=past, on_overflow="drop_oldest", **options) as chat:
        chat.generate("y" * (2000 - len(chat.tokens) + 60), prefill="So")
        assert len(chat.messages) < len(chat.history)
        with rt.spawn(messages=chat.messages[:-1], **options) as fresh:
            fresh.generate(prefill="So")
            assert chat.tokens[:-1] == fresh.tokens[:-1]


def test_a_conversation_keeps_the_date_of_its_first_message(weights, tmp_path, monkeypatch):
    def move_to(day):
        clock = type("Clock", (datetime,), {"now": classmethod(lambda _: datetime(2030, 1, day))})
        monkeypatch.setattr("kvactors.templates.prompt_builder.datetime", clock)

    tokenizer = write_tokenizer(tmp_path / "tokenizer", (OWN / "dated.jinja").read_text("utf-8"))
    settings = {"store": tmp_path / "store", "max_context": 256}
    move_to(1)
    with start(weights, tokenizer, **settings) as rt:
        chat = rt.open("old", max_tokens=1, on_overflow="drop_oldest")
        chat.generate("Hi")
        chat.save(tmp_path / "chat")
    move_to(2)
    with start(weights, tokenizer, **settings) as rt:
        chat = rt.open("old")
        for each in (rt.load(tmp_path / "chat"), chat.fork(), chat):
            length = len(each.tokens)
            assert each.generate("Go on.").usage.cached_tokens >= length - 1
            assert "2030-01-01" in log(each)
        for verb in (lambda: chat.generate("x" * 150), lambda: chat.edit(0, "Hey"), chat.rewind):
            verb()
            chat.generate("More.")
            assert "2030-01-01" in log(chat)
        assert "2030-01-02" in log(rt.spawn("Be brief."))
