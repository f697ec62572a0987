import pytest

import kvactors as kv
from kvactors.backends.cost_model import StepCostModel
from kvactors.sampling.ngram import Drafter, pack
from tests.hash_engine import assert_balanced
from tests.helpers import exactly, ids

PRECISE = {"paged": {}, "stateful": {"kv_precision": "f32"}}
SAMPLED = {
    "temperature": 0.7,
    "top_p": 0.9,
    "seed": 2,
    "repetition_penalty": 1.05,
    "logprobs": 5,
    **exactly(60),
}


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    """Whether a draft pays depends on the clock, and these tests must not."""
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 + tokens / 100)


@pytest.fixture
def precise(tiny, engine):
    """With f16 KV, the stateful engine's rounding can tip a close draw."""
    with kv.start(tiny, engine=engine, **PRECISE[engine]) as rt:
        yield rt


@pytest.mark.parametrize("source", ["rewound tail", "sibling"])
def test_a_seeded_reply_is_the_same_with_drafts_as_without(precise, tiny, engine, oracle, source):
    rt = precise
    with kv.start(tiny, engine=engine, speculate=False, **PRECISE[engine]) as plain:
        expected = plain.spawn().generate("Hello", **SAMPLED)
    first = rt.spawn()
    chat = first.fork() if source == "sibling" else first
    first.generate("Hello", **SAMPLED)
    if source == "rewound tail":
        chat.rewind()
    reply = chat.generate("Hello", **SAMPLED)
    assert (reply.tokens, expected.usage.drafted_tokens) == (expected.tokens, 0)
    assert rt.stats().devices[0].accepted_tokens >= reply.usage.accepted_tokens > 45
    oracle.check_reply(chat, reply)


def test_rejected_drafts_leave_nothing_behind(rt, oracle):
    chat = rt.spawn()
    chat.generate(tokens=ids(30), **SAMPLED)
    chat.rewind(to=30)
    reply = oracle.check(chat, **SAMPLED | {"seed": 3})
    assert reply.usage.drafted_tokens > reply.usage.accepted_tokens
    oracle.check(chat)
    assert_balanced(rt)


def test_a_stop_inside_an_accepted_draft_ends_the_reply_there(rt, oracle):
    chat = rt.spawn()
    chat.generate("Go", regex="abcdefghijkl")
    chat.rewind()
    reply = chat.generate("Go", regex="abcdefghijkl", stop="fg")
    assert (reply.text, reply.usage.accepted_tokens > 0) == ("abcde", True)
    oracle.check(chat, "More")


def guessed(drafter, limit=9):
    return [guess.token for guess in drafter.propose(limit)]


def test_drafts_come_from_the_longest_match_and_stop_when_they_keep_failing():
    assert guessed(Drafter([1, 2, 3, 4, 7, 8, 4, 9, 1, 2, 3, 4], []), 2) == [7, 8]
    assert guessed(Drafter([1, 2, 3], [pack([1, 2, 3, 5]), pack([6, 6])])) == [5]
    # The bytes of 1, 1, 1 occur earlier too, but across tokens.
    assert guessed(Drafter([256, 256, 256, 0, 7, 1, 1, 1], []), 1) == [1]
    drafter, lengths = Drafter([], []), []
    for fresh in range(100, 130):
        for token in (1, 2, 3, 4):
            drafter.accept(token)
        lengths.append(len(guessed(drafter)))
        drafter.accept(fresh)
    assert (lengths[1] > 0, lengths[-1]) == (True, 0)


def test_draft_length_follows_load_and_the_measured_cost_of_each_size(monkeypatch):
    monkeypatch.undo()
    cost_model, chances = StepCostModel(base=0.01, per_token=0.001), [0.7, 0.6, 0.5, 0.45, 0.4, 0.35]
    assert [cost_model.worth_drafting(chances, rows, rows) for rows in (1, 32)] == [6, 0]
    for _ in range(10):
        cost_model.observe(6, 0.03)
    assert cost_model.worth_drafting(chances, 1, 1) == 3


def test_drafts_that_cross_blocks_match_the_oracle(rt, oracle, monkeypatch):
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 if tokens <= 3 else 99)
    chat = rt.spawn()
    for _ in range(2):
        chat.rewind(to=0)
        reply = oracle.check(chat, tokens=ids(20), **SAMPLED | exactly(120))
    assert reply.usage.accepted_tokens > 70
