"""probe, score_tokens and compact, and the noise that pairs two worlds."""

import logging
import math
import pickle

import msgspec
import numpy as np
import pytest

import kvactors as kv
from tests.helpers import exactly, ids, logprobs

WILD = {"temperature": 1000.0, **exactly(8)}
"""So hot that a draw depends on its noise alone."""


def test_a_probe_agrees_with_score_and_choose(rt):
    chat = rt.spawn("Rules")
    probe, asked = chat.probe("Well?", ["a", "ab", "b"]), chat.fork()
    asked.append("Well?")
    assert probe.logprobs == pytest.approx({each: asked.score(each) for each in probe.logprobs}, abs=1e-3)
    assert probe.mass == pytest.approx(math.exp(probe.logprobs["a"]) + math.exp(probe.logprobs["b"]))
    assert sum(probe.probabilities.values()) == pytest.approx(1)
    led = chat.probe("Well?", ["b"], prefill="a").logprobs["b"]
    assert led == pytest.approx(probe.logprobs["ab"] - probe.logprobs["a"], abs=1e-3)
    ended = chat.submit(kv.RunProbe("Well?", ["a", "ab"], end=True)).result()
    assert ended.probabilities == pytest.approx(chat.choose("Well?", ["a", "ab"]).probabilities, abs=1e-3)


def test_a_probe_leaves_no_trace(tiny, hashed, tmp_path):
    def story(store, probes):
        with kv.start(tiny, devices=["CPU"], seed=1, max_context=128, store=store) as rt:
            chat = rt.spawn("Rules", name="a", on_overflow="drop_oldest", **WILD)
            for _ in range(2):
                chat.generate("One")
            chat.rewind(keep=True)

            def state():
                files = {path.name: path.read_bytes() for path in store.glob("conversations.db*")}
                files.pop("conversations.db-shm", None)
                return chat.tokens, chat.tree, chat.revision, chat.can_redo, chat.options, files

            before = state()
            for _ in range(probes):
                chat.probe("So long that old turns must leave." * 2, ["a", "b"])
            assert state() == before
            return chat.generate("Two").tokens

    assert story(tmp_path / "a", 0) == story(tmp_path / "b", 2)


def test_score_tokens_gives_each_tokens_logprob_alternatives_and_entropy(rt):
    chat, tokens = rt.spawn(), ids(150)
    chat.feed(tokens[:1], logits=None)
    scores = chat.score_tokens(tokens[1:], top=2)
    rows = logprobs(rt.spawn().feed(tokens[:-1], logits="all"))
    assert ([each.token for each in scores], chat.tokens) == (tokens[1:], tokens[:1])
    np.testing.assert_allclose([each.logprob for each in scores], rows[range(149), tokens[1:]], atol=0.01)
    np.testing.assert_allclose([each.entropy for each in scores], -(np.exp(rows) * rows).sum(1), atol=0.01)
    np.testing.assert_allclose([each.top[0][1] for each in scores], rows.max(1), atol=0.01)
    assert sum(each.logprob for each in chat.score_tokens("abc")) == pytest.approx(chat.score("abc"))
    assert chat.score_tokens("") == []


@pytest.mark.parametrize(
    "message",
    [
        kv.ScoreTokens([10**6]),
        kv.ScoreTokens("a", top=-1),
        kv.ScoreTokens([5] * 300),
        kv.RunProbe("Well?", []),
        kv.RunProbe("Well?", "ab"),
        kv.Compact(keep_turns=-1),
        kv.Compact("x" * 300, 0),
        kv.SetMeta({"a": math.nan}),
    ],
    ids=lambda message: type(message).__name__,
)
def test_bad_input_changes_nothing(quick, message):
    chat = quick.spawn(messages=[("user", "Hi"), ("assistant", "Ho")])
    before = chat.tokens, chat.revision
    with pytest.raises(kv.InvalidRequest):
        chat.ask(message)
    assert (chat.tokens, chat.revision) == before


def talked(rt, turns=4, **options):
    chat = rt.spawn("Rules", regex="ok", **options)
    for number in range(turns):
        chat.generate(f"Turn {number}")
    return chat


@pytest.mark.parametrize("keep", [0, 1, 3])
def test_compact_swaps_old_turns_for_a_summary_and_a_rewind_undoes_it(quick, tmp_path, keep):
    chat = talked(quick)
    tokens, history = chat.tokens, chat.history
    assert chat.compact("Four turns.", keep_turns=keep).usage.dropped_messages == 8 - 2 * keep
    rules, summary, *rest = chat.messages
    assert (rules, rest, chat.history) == (history[0], history[9 - 2 * keep :], history)
    assert summary["content"].endswith("Four turns.")
    assert chat.tokens == quick.spawn(messages=chat.messages).tokens[: len(chat.tokens)]
    compacted = chat.tokens
    assert chat.generate("More").usage.dropped_messages == 0
    chat.save(tmp_path / "chat.kva", kv=False)
    chat = quick.load(tmp_path / "chat.kva")
    chat.rewind()
    assert chat.tokens == compacted
    chat.rewind()
    assert (chat.tokens, chat.history) == (tokens, history)
    chat.redo()
    chat.rewind(turns=4)
    assert chat.messages == chat.history == history[:1]


def test_a_rewind_undoes_a_compaction_whose_summary_repeats_the_last(quick):
    chat = talked(quick)
    chat.compact("Small talk.", keep_turns=1)
    chat.generate("More")
    before = chat.tokens, chat.history
    chat.compact("Small talk.", keep_turns=1)
    chat.rewind()
    assert (chat.tokens, chat.history) == before


def test_a_compacted_log_can_be_cut_anywhere_and_compacted_again(quick, tmp_path):
    chat = talked(quick)
    chat.compact("First.", keep_turns=2)
    assert chat.compact("Second.", keep_turns=1).usage.dropped_messages == 2
    assert ("First." in str(chat.messages), len(chat.messages)) == (False, 4)
    for length in range(0, len(chat.tokens), 3):
        with chat.fork(to=length) as twin:
            twin.generate("Go")
            twin.save(tmp_path / "twin.kva", kv=False)
            assert quick.load(tmp_path / "twin.kva").tokens == twin.tokens


def test_the_model_writes_the_summary_even_in_a_full_context(quick):
    chat = talked(quick, 30, on_overflow="drop_oldest")
    reply = chat.submit(kv.Compact(keep_turns=1)).result()
    assert reply.tokens and reply.content != "ok"
    assert (chat.messages[1]["content"].endswith(reply.content), len(chat.messages)) == (True, 4)
    revision = chat.revision
    assert (chat.compact().usage.dropped_messages, chat.revision) == (0, revision)


def test_a_rewind_undoes_an_overflow_and_reaches_all_of_history(quick):
    chat, before, dropped = quick.spawn("Rules", regex="ok", on_overflow="drop_oldest", max_tokens=4), [], 0
    for number in range(24):
        before.append((chat.tokens, chat.messages))
        if number % 3 == 2:
            chat.append("An aside. " * (1 + number % 4))
        else:
            seen = len(chat.messages) + 2
            reply = chat.choose("Well?", ["a"]) if number % 3 else chat.generate(f"Turn {number}")
            assert reply.usage.dropped_messages == seen - len(chat.messages)
            dropped += reply.usage.dropped_messages
    assert dropped
    with chat.fork() as twin:
        twin.rewind(turns=20)
        assert twin.tokens == before[4][0]
    for expected in reversed(before):
        chat.rewind()
        assert (chat.tokens, chat.messages) == expected


def test_a_tool_loop_that_dropped_its_oldest_calls_can_be_cut_and_rewound(quick, tmp_path):
    chat = quick.spawn("Rules", regex="ok", on_overflow="drop_oldest", max_tokens=4)
    chat.generate("Earlier")
    before = chat.tokens
    chat.generate("Search")
    for number in range(20):
        chat.append(f"Folder {number}", role="tool")
        chat.generate()
    assert (chat.messages[1]["content"], len(chat.history)) == ("Search", 45)
    for span in chat.spans[1:]:
        chat.fork(to=span.body + 1).save(tmp_path / "twin.kva", kv=False)
        assert quick.load(tmp_path / "twin.kva").history[-1]["content"] == span.content[:1]
    chat.rewind()
    assert chat.tokens == before


def test_a_rewind_into_a_history_that_never_fitted_gives_a_context_that_does(quick):
    messages = [(("user", "assistant")[number % 2], f"Message {number}") for number in range(100)]
    chat = quick.spawn(messages=messages, on_overflow="drop_oldest")
    chat.rewind(turns=20)
    assert (len(chat.history), chat.messages[-1]["content"]) == (60, "Message 59")
    assert len(chat.tokens) <= quick.max_context


@pytest.mark.parametrize("given", [{"seed": 3}, {"seed_key": "ann"}], ids=["seed", "key"])
def test_noise_depends_on_the_replys_number_and_not_on_its_prompt(tiny, given):
    with kv.start(tiny, devices=["CPU"], seed=1) as rt:
        one, other = rt.spawn(**WILD, **given), rt.spawn("A longer prompt.", **WILD, **given)
        first = one.generate("Hi")
        assert first.tokens == other.generate("Hello there").tokens
        assert first.tokens == rt.complete([("user", "Ho")], **WILD, **given).tokens
        assert first.tokens == rt.spawn(**WILD).generate(tokens=ids(9), seed=first.seed).tokens
        other.append("News.", name="bob")
        other.append("A reply of another's.", role="assistant", name="cy")
        second = one.generate("Hi").tokens
        assert (
            first.tokens
            != second
            == other.generate("Hi", max_tokens=3).tokens + other.generate(max_tokens=5).tokens
        )
        assert one.regenerate().tokens != second
        assert one.edit(-2, "Something else").tokens == second != one.edit(-2, "Something else").tokens


def test_bare_ids_that_are_stopped_and_continued_equal_an_unbroken_reply(quick):
    whole = quick.spawn(seed=3, **WILD).generate(tokens=ids(9)).tokens
    chat = quick.spawn(seed=3, **WILD)
    chat.feed(ids(9)[:4])
    chat.feed(ids(9)[4:])
    assert chat.generate(max_tokens=3).tokens + chat.generate(max_tokens=5).tokens == whole
    chat.rewind(to=11)
    assert chat.generate(max_tokens=6).tokens == whole[2:]
    assert chat.generate(tokens=ids(2)).tokens != whole


def test_half_an_emoji_is_replaced_in_text_and_refused_in_a_path(quick):
    chat = quick.spawn("\ud83d")
    chat.generate("a\ud83d", max_tokens=1)
    assert [message["content"] for message in chat.messages[:2]] == ["\ufffd", "a\ufffd"]
    with pytest.raises(kv.InvalidRequest):
        chat.save("\ud83d.kva")


def test_a_reply_in_a_message_is_its_content_and_holds_no_timings(quick):
    reply, chat = quick.spawn().generate("Hi", regex="ok"), quick.spawn(messages=[("user", "Hi")])
    chat.append(reply)
    chat.append({"answers": [reply]}, role="tool")
    chat.generate(reply, max_tokens=1)
    assert [message["content"] for message in chat.messages[1:4]] == ["ok", '{"answers": ["ok"]}', "ok"]
    assert (f"{reply}", quick.spawn(messages=[("user", "Hi"), reply]).messages[1]) == (
        "ok",
        reply.to_message(),
    )


class Vote(msgspec.Struct):
    yes: bool


def test_a_pickled_reply_keeps_its_type(quick):
    reply = quick.spawn().generate("Well?", json_schema=Vote)
    assert isinstance(pickle.loads(pickle.dumps(reply)).value, Vote)


def test_a_debug_line_names_the_first_message_that_was_not_reused(quick, caplog):
    caplog.set_level(logging.DEBUG, "kvactors")
    chat = talked(quick, 2)
    caplog.clear()
    chat.generate("More")
    assert "not reused" not in caplog.text
    quick.complete([*chat.messages[:3], ("user", "Changed"), *chat.messages[4:-1]], max_tokens=1)
    assert "The first message that differed from the cache is messages[3] (user)" in caplog.text
