"""Any ordinary history fits any template, and any context."""

import tracemalloc

import pytest
from tokenizers import AddedToken

import kvactors as kv
from kvactors.history.transcript import Transcript
from kvactors.templates import escaping
from kvactors.templates.log_writer import LogWriter
from kvactors.templates.message_adapter import TemplateContext
from kvactors.tokenizer.tokenizer import Tokenizer
from tests.templates.shapes import SHAPES, check_compact, check_shape, history
from tests.templates.wearing import TOOLS, assistant, call, log, result, user
from tests.tiny import CHATML, tiny_tokenizer


@pytest.mark.parametrize("template", ["alternating", "moving", "always_thinks"])
def test_every_shape_is_shown_whole(wearing, template):
    for shape in SHAPES:
        check_shape(wearing(template), shape)
    check_compact(wearing(template))


@pytest.mark.parametrize(
    ("shape", "turns"),
    [
        ("ssuu", ["Text 0.\n\nText 1.\n\nText 2.\n\nText 3."]),
        ("au", ["", "Text 0.", "Text 1."]),
        ("ua", ["Text 0.", "Text 1.", "Continue."]),
        ("uct", ["Text 0.", '{"name": "tide", "arguments": {"port": "Text 1."}}', "Tool result: Text 2."]),
    ],
)
def test_what_a_strict_template_is_given(wearing, shape, turns):
    with wearing("alternating").spawn(messages=history(shape)) as chat:
        chat.generate(max_tokens=1)
        assert [turn.strip().partition("\n")[2] for turn in log(chat).split("<end_of_turn>")[:-1]] == turns


def test_half_an_emoji_and_a_reply_are_text(wearing):
    rt = wearing("grouped")
    reply = rt.complete([user("Hi")], regex="Aye")
    with rt.spawn(messages=[user("4 m \ud83c"), reply, result(reply), result({"said": reply})]) as chat:
        assert chat.messages == [
            user("4 m \ufffd"),
            assistant("Aye"),
            result("Aye"),
            result('{"said": "Aye"}'),
        ]


@pytest.mark.parametrize("template", ["grouped", "moving", "alternating"])
def test_a_long_tool_loop_drops_its_oldest_calls_and_results(wearing, template):
    rt, options = wearing(template), {"tools": TOOLS[:1], "max_tokens": 1}
    with rt.spawn("Be brief.", messages=[user("Search.")], on_overflow="drop_oldest", **options) as chat:
        for number in range(12):
            chat.append(**assistant(tool_calls=[call(call_id=f"call_{number}", port=str(number))]))
            chat.append(**result("x" * 300, f"call_{number}"))
        chat.generate()
        kept = chat.messages[2:]
        assert 3 <= len(kept) < 12
        assert "tool_calls" in kept[0]
        assert chat.messages == chat.history[:2] + chat.history[-len(kept) :]
        with rt.spawn(messages=chat.messages[:-1], **options) as fresh:
            fresh.generate()
            assert chat.tokens[:-1] == fresh.tokens[:-1]
        with pytest.raises(kv.ContextOverflow, match="No more can be dropped"):
            chat.append(**result("x" * 3000))


@pytest.mark.parametrize("change", ["template", "arguments"])
def test_a_change_that_shows_only_in_the_middle_of_a_long_log_is_made(change):
    marking = CHATML.replace(
        "message['content']", "(mark or '') * (message['role'] == 'tool') + message['content']"
    )
    tokenizer = Tokenizer(tiny_tokenizer(), {"chat_template": CHATML})
    old = LogWriter(CHATML if change == "template" else marking, tokenizer)
    new, context = LogWriter(marking, tokenizer), TemplateContext({"mark": "RESULT: "})
    past = history("ua" * 20 + "ta" + "ua" * 20)
    before = old.add(Transcript(), past, context if change == "template" else TemplateContext(), reply=False)
    fresh = new.add(Transcript(), [*past, user("Go.")], context, reply=True)
    assert new.add(before, [user("Go.")], context, reply=True).tokens == fresh.tokens
    assert "RESULT: " in tokenizer.decode(fresh.tokens)


def test_a_long_history_takes_few_bytes_for_each_token_on_its_way_into_the_log():
    backend = tiny_tokenizer()
    backend.add_tokens(["@@"])  # An id above 256, of which Python keeps no shared object
    writer = LogWriter(CHATML, Tokenizer(backend, {"chat_template": CHATML}))
    past = [user("@@" * 1000), assistant("@@" * 1000)] * 40
    tracemalloc.start()
    try:
        tokens = writer.add(Transcript(), past, reply=False).tokens
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (kept < 12 * len(tokens), peak < 32 * len(tokens)) == (True, True)


def test_chunks_and_pasted_markers_leave_a_marker_that_swallows_space_as_it_is(monkeypatch):
    backend = tiny_tokenizer()
    backend.add_special_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    tokenizer = Tokenizer(backend, {"chat_template": "<|end|>"})
    monkeypatch.setattr(escaping, "_CHUNK", 4)
    text = "the cat<|end|>\n" * 5
    assert [*map(list, escaping.encode_escaped(text, tokenizer))] == [
        *map(list, tokenizer.encode_with_ends(text))
    ]
    tokens, ends = escaping.encode_escaped(text + escaping.escape("a <|end|>", tokenizer) + text, tokenizer)
    assert tokenizer.decode(tokens) == (text + "a <|end|>" + text).replace("\n", "")
    assert (tokens.count(tokenizer.markers["<|end|>"]), ends[-1]) == (10, 2 * len(text) + 9)
