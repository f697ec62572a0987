import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kvactors as kv
from kvactors.models import load_model
from kvactors.ort import InferenceSession
from tests.frontdoors.support import EXACT
from tests.helpers import NPU, ids, until

ENGINES = {
    "paged": (EXACT | {"engine": "paged"}, 1e-3),
    "stateful": (EXACT | {"engine": "stateful"}, 1e-3),
    "npu": (EXACT | {"devices": [NPU]}, 0.05),  # Its pipeline keeps KV in f16.
}


@pytest.fixture(scope="module")
def reference(tiny):
    with kv.start(tiny, engine="stateful", **EXACT) as runtime:
        yield runtime


@pytest.fixture(scope="module", params=ENGINES)
def runtime(request, tiny):
    with kv.start(tiny, **ENGINES[request.param][0]) as runtime:
        assert runtime.stats().devices[0].engine == request.param
        yield runtime


@pytest.fixture
def session(reference):
    with InferenceSession(reference) as session:
        yield session


def step(session, tokens, past):
    """What a hand-written loop feeds."""
    feed = {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens))[None],
        "past_key_values.0.key": np.zeros((1, 2, 0, 32), np.float32),
    }
    (logits,) = session.run(None, feed)
    return logits[0]


def fresh(reference, tokens):
    with InferenceSession(reference) as session:
        return step(session, tokens, 0)


def test_a_loop_that_rewinds_gives_a_fresh_runs_logits(runtime, reference):
    tolerance = ENGINES[runtime.stats().devices[0].engine][1]
    log = []
    with InferenceSession(runtime) as session:
        # Across and at block edges, to one token, to nothing, and at and past the end.
        script = [(0, 40), (39, 1), (33, 5), (32, 1), (31, 4), (35, 2), (500, 1), (1, 9), (0, 1), (0, 6)]
        for seed, (keep, count) in enumerate(script):
            session.set_ep_dynamic_options({"kvcache_rewind": str(keep)})
            log, new = log[:keep], ids(count, seed)
            logits = step(session, new, len(log))
            log += new
            assert_allclose(logits, fresh(reference, log)[-count:], rtol=0, atol=tolerance)


def test_a_speculative_loop_writes_the_greedy_reply(runtime, alone):
    prompt = ids(12)
    expected = alone(prompt, 20)
    with InferenceSession(runtime) as session:
        log = [*prompt, int(step(session, prompt, 0)[-1].argmax())]
        while len(log) < len(prompt) + len(expected):
            draft = [*expected[len(log) - len(prompt) :][: len(log) % 3], 7, 8]  # Right at first, then wrong.
            chosen = step(session, [log[-1], *draft], len(log) - 1).argmax(axis=1).tolist()
            right = next((i for i, token in enumerate(draft) if token != chosen[i]), len(draft))
            log += chosen[: right + 1]
            session.set_ep_dynamic_options({"kvcache_rewind": str(len(log) - 1)})
    assert log[len(prompt) :][: len(expected)] == expected


def test_a_conversation_takes_dynamic_options(runtime):
    with runtime.spawn() as chat:
        chat.feed(ids(20))
        revision = chat.revision
        for keep in ("20", "21", str(2**63)):
            chat.set_ep_dynamic_options({"kvcache_rewind": keep})
        assert (chat.tokens, chat.revision) == (ids(20), revision)
        chat.set_ep_dynamic_options({"kvcache_rewind": "12", "ep.dynamic.workload_type": "Efficient"})
        assert (chat.tokens, chat.options.workload_type) == (ids(12), "Efficient")
        assert len(chat.generate(max_tokens=2, ignore_eos=True).tokens) == 2
        chat.set_ep_dynamic_options({"kvcache_rewind": "0"})
        assert (chat.tokens, chat.options.workload_type) == ([], "Efficient")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "^No options were provided$"),
        ("kvcache_rewind=2", "a dict of strings"),
        ({"ep.dynamic.workload_type": "Efficient", "kvcache_rewind": "-1"}, "0 or more"),
        *(({"kvcache_rewind": text}, "0 or more") for text in ("", "two", "1.5", "2x", "٢", "9" * 5000)),
        ({"kvcache_rewind": 2}, "must be a string"),
        ({"kvcache_rewind": "2", "ep.dynamic.workload_type": "efficient"}, "'Default' or 'Efficient'"),
        ({"kvcache_rewind": "2", "kvcache_rewnid": "2"}, "Unknown dynamic option"),
        ({"kvcache_rewind": "2", "kvcache_reorder": "1;2"}, "not supported"),
    ],
)
def test_bad_dynamic_options_apply_none_of_the_keys(reference, options, cause):
    with reference.spawn() as chat:
        chat.feed(ids(5))
        with pytest.raises(RuntimeError, match=cause) as raised:
            chat.set_ep_dynamic_options(options)
        assert isinstance(raised.value, kv.InvalidRequest)
        assert (chat.tokens, chat.options.workload_type) == (ids(5), "Default")


def test_a_session_describes_itself(session, reference):
    assert [(arg.name, arg.type) for arg in session.get_inputs()] == [
        (name, "tensor(int64)") for name in ("input_ids", "attention_mask", "position_ids")
    ]
    assert session.get_outputs() == [
        ("logits", "tensor(float)", [1, "sequence_length", reference.vocab_size])
    ]
    (logits,) = session.run(["logits"], {"input_ids": [ids(3)]})
    assert (logits.shape, logits.dtype) == ((1, 3, reference.vocab_size), np.float32)


@pytest.mark.parametrize(
    ("outputs", "feed", "cause"),
    [
        (["present.0.key"], {"input_ids": [[5]]}, "Unknown output"),
        ("logits", {"input_ids": [[5]]}, "a list"),
        (None, {}, "input_ids"),
        (None, {"input_ids": [[5]], "past_key_values.0.key": [[0]]}, "must be empty"),
        (None, {"input_ids": [[5]], "token_type_ids": [[0]]}, "Unknown input"),
        (None, {"input_ids": [5]}, "shape"),
        (None, {"input_ids": [[5], [6]]}, "one sequence"),
        (None, {"input_ids": [[5], [6, 7]]}, "shape"),
        (None, {"input_ids": [[]]}, "shape"),
        (None, {"input_ids": [[5.0]]}, "integers"),
        (None, {"input_ids": [[10**6]]}, "outside the vocabulary"),
        (None, {"input_ids": [[5] * 9000]}, "context is full"),
        (None, {"input_ids": [[5]], "attention_mask": [[1]]}, "needs 4 entries"),
        (None, {"input_ids": [[5]], "attention_mask": [[0, 1, 1, 1]]}, "all ones"),
        (None, {"input_ids": [[5, 6]], "position_ids": [[0, 1]]}, "from 3 to 4"),
    ],
)
def test_a_bad_feed_changes_nothing(session, reference, outputs, feed, cause):
    step(session, ids(3), 0)
    with pytest.raises(kv.InvalidRequest, match=cause):
        session.run(outputs, feed)
    assert_allclose(step(session, [9], 3), fresh(reference, [*ids(3), 9])[-1:], rtol=0, atol=1e-3)


def test_a_session_runs_a_bare_graph_and_closes(tiny, reference):
    with InferenceSession(load_model(tiny, weights="f32").read_graph(), **EXACT) as session:
        assert_allclose(step(session, ids(6), 0), fresh(reference, ids(6)), rtol=0, atol=1e-3)
    session.close()
    with pytest.raises(kv.Closed):
        step(session, [5], 6)


def test_dropping_a_session_frees_its_conversation_and_not_a_shared_runtime(reference):
    session = InferenceSession(reference)
    assert len(reference.conversations) == 1
    del session
    gc.collect()
    until(lambda: not reference.conversations)
    assert not reference.closed
    with pytest.raises(kv.InvalidRequest, match="no further settings"):
        InferenceSession(reference, engine="paged")
