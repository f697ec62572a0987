"""Both engines on OpenVINO's GPU plugin, against the CPU. `cached_tokens` shows that nothing was replayed."""

import pytest

import kvactors as kv
from kvactors.backends import cost_model
from kvactors.engine import sequence
from kvactors.sampling.ngram import Guess
from tests.gpu.conftest import F16_TOLERANCE, SHAPE, SLOW
from tests.helpers import Oracle, exactly, ids
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.gpu


def reused(oracle, chat):
    return oracle.check(chat, tokens=[7]).usage.cached_tokens


def rewind_fork_and_park(rt, oracle, seed):
    chat = rt.spawn()
    oracle.check(chat, tokens=ids(40, seed))
    twin = chat.fork(to=21)
    chat.rewind(to=35)
    assert [reused(oracle, each) for each in (twin, chat)] == [21, 35]
    chat.park()
    assert chat.stats().kv.host
    rt.spawn().feed(ids(40, seed + 1))  # It takes over the memory that was freed.
    assert reused(oracle, chat) == 38


def test_rewind_fork_and_park(gpu, engine, oracle):
    assert gpu.stats().devices[0].engine == engine
    rewind_fork_and_park(gpu, oracle, 1)


def test_a_saved_conversation_comes_back_with_its_kv(gpu, small, engine, oracle, tmp_path):
    chat = gpu.spawn()
    chat.feed(ids(40, 3))
    chat.save(tmp_path / "chat")
    with kv.start(small, devices=["GPU"], engine=engine, **SLOW) as other:
        assert reused(oracle, other.load(tmp_path / "chat")) == 40


def test_replies_that_share_steps_or_take_turns(gpu, oracle):
    chats = [gpu.spawn(logprobs=5, **exactly(8)) for _ in range(3)]
    for prompt in (lambda n: ids(40, 10 + n), lambda n: [n + 3]):
        pending = [chat.submit(tokens=prompt(n)) for n, chat in enumerate(chats)]
        for chat, each in zip(chats, pending, strict=True):
            reply = each.result()
            oracle.check_reply(chat, reply)


def test_drafts_are_accepted_and_rejected(gpu, oracle, monkeypatch):
    right = gpu.spawn().generate(tokens=ids(40, 4), temperature=0, **exactly(12)).tokens
    log = ids(40, 4) + right

    def one_right_and_one_wrong(self, limit):
        coming = log[len(self.tokens) :][:2]
        return [Guess(token=token ^ wrong, chance=1.0) for wrong, token in enumerate(coming)][:limit]

    monkeypatch.setattr(sequence.Generation, "draft", one_right_and_one_wrong)
    monkeypatch.setattr(cost_model.StepCostModel, "worth_drafting", lambda _, chances, *rest: len(chances))
    chat = gpu.spawn()
    oracle.check(chat, tokens=ids(40, 4), temperature=0, max_tokens=12)
    device = gpu.stats().devices[0]
    assert 0 < device.accepted_tokens < device.drafted_tokens


def test_kv_survives_the_growth_of_the_pool(small, oracle):
    with kv.start(small, devices=["GPU"], engine="paged", **SLOW) as rt:
        pages = rt._ctx.router.workers[0].engine._queues.cache.pool.pages
        early = rt.spawn()
        early.feed(ids(40, 5))
        before = pages._allocated
        oracle.check(rt.spawn(), tokens=ids(256, 6))
        assert pages._allocated >= 4 * before
        assert reused(oracle, early) == 40


@pytest.mark.parametrize(
    ("weights", "config"),
    [("int4", {"model_type": "mistral", "sliding_window": 19}), ("f16", {})],
    ids=["int4-window", "f16"],
)
def test_other_weights_and_a_sliding_window(engine, tmp_path, caplog, weights, config):
    folder = write_tiny_model(tmp_path, **SHAPE, **config)
    with (
        kv.start(folder, devices=["GPU"], engine=engine, weights=weights, **SLOW) as rt,
        kv.start(folder, devices=["CPU"], engine="stateful", weights=weights, kernels="stock") as cpu,
    ):
        rewind_fork_and_park(rt, Oracle(cpu, F16_TOLERANCE), 1)
    assert not caplog.records
