"""A draft model speeds replies up, and never changes them."""

import json
import shutil

import pytest

import kvactors as kv
from kvactors.backends.cost_model import StepCostModel
from kvactors.engine.draft_model import DraftModel
from kvactors.engine.sequence import Generation
from tests.hash_engine import PAGE_BYTES, assert_balanced, install_hash_engine
from tests.helpers import exactly, ids

SAMPLED = {"temperature": 0.9, "top_p": 0.9, "logprobs": 2, **exactly(40)}


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    """Whether a draft pays depends on the clock, and these tests must not."""
    init = DraftModel.__init__
    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)
    monkeypatch.setattr("kvactors.workers.loading.warm_up", lambda *_: StepCostModel(1, 0.02))
    monkeypatch.setattr(
        DraftModel,
        "__init__",
        lambda self, backend, _, size: init(self, backend, StepCostModel(0.05, 0.002), size),
    )


def story(rt):
    """Replies after turns, a rewind, a fork and a batch."""
    chat = rt.spawn("Be brief.", **SAMPLED)
    replies = [chat.generate("Hello", seed=1), chat.generate("More", seed=2)]
    chat.rewind()
    chats = [chat, chat.fork(), chat.fork(to=9)]
    pending = [each.submit(tokens=ids(5 + 70 * n), seed=n) for n, each in enumerate(chats)]
    return replies + [each.result() for each in pending]


def test_replies_are_the_same_to_the_bit(tiny):
    with (
        kv.start(tiny, devices=["CPU"], speculate=False) as plain,
        kv.start(tiny, devices=["CPU"], draft=tiny) as rt,
    ):
        expected, replies = story(plain), story(rt)
    assert [(each.tokens, each.logprobs) for each in replies] == [
        (each.tokens, each.logprobs) for each in expected
    ]
    assert all(each.usage.accepted_tokens > 25 for each in replies)


@pytest.mark.parametrize("kind", [{}, {"recurrent": True, "window": 9}], ids=["plain", "hybrid"])
@pytest.mark.parametrize("pages", [200, 4000])
def test_wrong_guesses_leave_nothing_in_either_cache(tiny, monkeypatch, kind, pages):
    install_hash_engine(monkeypatch, **kind)
    guess = Generation.guess
    monkeypatch.setattr(Generation, "guess", lambda *args: (token := guess(*args)) + (token % 4 == 0))
    settings = {"devices": ["CPU"], "kv_budget": pages * PAGE_BYTES, "prefill_chunk": 16}
    with kv.start(tiny, speculate=False, **settings) as plain, kv.start(tiny, draft=tiny, **settings) as rt:
        expected, replies = story(plain), story(rt)
        assert [each.tokens for each in replies] == [each.tokens for each in expected]
        (device,) = rt.stats().devices
        assert (0 < device.accepted_tokens < device.drafted_tokens, device.restarts) == (True, 0)
        assert device.kv.device + device.kv.cached <= device.kv_budget <= pages * PAGE_BYTES
        assert_balanced(rt)


def test_the_draft_models_kv_follows_rewinds_and_forks(tiny, hashed):
    fed = []
    hashed.hook = lambda label, rows: "draft" in label and fed.extend(len(row.tokens) for row in rows)
    with kv.start(tiny, devices=["CPU"], draft=tiny) as rt:
        chat = rt.spawn(**exactly(9))
        chat.generate(tokens=ids(100))
        chat.rewind(to=90)
        fed.clear()
        for n, each in enumerate((chat.fork(), chat)):
            assert each.generate(tokens=[n]).usage.accepted_tokens
    assert max(fed) <= 2


def test_drafts_that_do_not_pay_are_turned_down(tiny, hashed, monkeypatch):
    monkeypatch.setattr(Generation, "guess", lambda *_: 7)
    with kv.start(tiny, devices=["CPU"], draft=tiny) as rt:
        rounds = []
        hashed.hook = lambda label, rows: rounds.append("draft" in label)
        rt.spawn().generate(tokens=ids(5), **exactly(600))
    assert sum(rounds[-200:]) < 50


def test_another_tokenizer_is_refused(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(kv.InvalidRequest, match=r"another tokenizer: token .* is 'b' in one and 'a'"):
        kv.start(tiny, draft=other)
    with pytest.raises(kv.InvalidRequest, match="speculate=False"):
        kv.start(tiny, draft=tiny, speculate=False)
