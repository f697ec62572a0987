"""On the kernels, a token's logits are the same to the bit, however its KV came about."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvactors as kv
from kvactors.backends.cost_model import StepCostModel
from tests.conftest import SMOLLM
from tests.helpers import exactly, ids

pytestmark = pytest.mark.usefixtures("narrow")

# One of each family. Between them they have every feature, weight format and precision.
CASES = {
    "llama-biases-mqa": {"kv_precision": "f16"},
    "mistral-window": {"weights": "int4"},
    "qwen2-mixed-windows": {},
    "qwen3": {"kv_precision": "f32"},
    "phi3-longrope": {"weights": "int4"},
    "gemma3": {},
    "granite4": {"weights": "int4"},
    "smollm3": {},
    "awkward-sizes": {},
    "lfm2": {},
    "qwen3_5_moe": {},
    "gemma4": {},
    "SmolLM2": {},
}


class Subject:
    """A model, a log, and the logits of that log when it is fed at once and alone."""

    def __init__(self, model, settings, length):
        self.model, self.settings, self.log = model, settings, ids(length)
        with self.start(prefill_chunk=length, speculate=False) as rt:
            self.logits = rt.spawn().feed(self.log, logits="all")

    def start(self, **more):
        """Each test has a runtime of its own, so that no prefix cache can answer for it."""
        rt = kv.start(self.model, devices=["CPU"], **self.settings | more)
        assert rt.stats().devices[0].kernels == "native"
        return rt

    def check(self, chat, stop=None):
        """Feeds `chat` the log from where it stands."""
        start = len(chat.tokens)
        assert np.array_equal(chat.feed(self.log[start:stop], logits="all"), self.logits[start:stop])


@pytest.fixture(scope="module", params=CASES)
def subject(request, folder_of):
    name = request.param
    if name == "SmolLM2":
        return Subject(SMOLLM, CASES[name], 90)
    # Longer than one inference takes, and than one span of attention.
    return Subject(folder_of(name), CASES[name], 300)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 2), (7, 1), (40, 3)])
def test_any_chunking_and_thread_count(subject, chunk, threads):
    with subject.start(prefill_chunk=chunk, threads=threads) as rt:
        subject.check(rt.spawn())


def test_in_a_batch_with_others_that_share_its_prefix(subject):
    with subject.start(trace=["steps"]) as rt:
        chat = rt.spawn()
        subject.check(chat, 70)
        others = [chat.fork(to=to) for to in (70, 66, 40, 5, 0)]
        replies = [each.submit(tokens=ids(3, seed), **exactly(3000)) for seed, each in enumerate(others, 1)]
        for stop in (71, 72, 75, 90):
            subject.check(chat, stop)
        assert not any(reply.done() for reply in replies)


def test_after_a_fork_and_a_rewind(subject):
    with subject.start() as rt:
        chat = rt.spawn()
        chat.feed(subject.log[:45] + ids(30, 1))
        twin = chat.fork(to=45)
        subject.check(twin, 60)
        chat.rewind(to=37)
        subject.check(chat)


def test_after_parking_and_from_a_snapshot(subject, tmp_path):
    with subject.start() as rt:
        chat = rt.spawn()
        chat.feed(subject.log[:50])
        chat.save(tmp_path / "chat")
        chat.park()
        rt.spawn().feed(ids(64, 1))  # It takes over the pages.
        subject.check(chat)
    with subject.start() as rt:
        chat = rt.load(tmp_path / "chat")
        assert chat.kv_length == 50
        subject.check(chat)


def test_with_drafts(subject, monkeypatch):
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 + tokens / 100)
    options = {"tokens": subject.log[:20], "temperature": 0.7, "seed": 1, "logprobs": 20, **exactly(24)}
    with subject.start(speculate=False) as rt:
        plain = rt.spawn().generate(**options)
    with subject.start() as rt:
        chat = rt.spawn()
        chat.generate(**options | exactly(15))  # Its tokens are the drafts, and the reply then outgrows them.
        chat.rewind(to=0)
        drafted = chat.generate(**options)
    assert drafted.usage.accepted_tokens > 5
    assert drafted.logprobs == plain.logprobs


def test_thirty_agents_give_the_same_transcripts_however_they_arrive():
    def transcripts(order, at_once, **settings):
        def live(agent):
            chat = rt.spawn("You trade grain.", temperature=agent % 2, seed=agent, logprobs=1, **exactly(4))
            return agent, [chat.generate(prompt).logprobs for prompt in (f"Offer {agent}?", "Why?")]

        with kv.start(SMOLLM, devices=["CPU"], **settings) as rt, ThreadPoolExecutor(at_once) as pool:
            return dict(pool.map(live, order))

    together = transcripts(range(30), 30)
    assert transcripts(random.Random(0).sample(range(30), 30), 4, prefill_chunk=19) == together
