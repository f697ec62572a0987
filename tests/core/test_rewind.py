import dataclasses

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import kvactors as kv
from kvactors.models import load_model
from tests.helpers import Oracle, computed, exactly, ids
from tests.tiny import write_tiny_model


@pytest.mark.parametrize("back", [1, "to 1", 0])
def test_rewind_then_generate_with_no_new_input(rt, oracle, back):
    chat = rt.spawn("Be brief.")
    chat.generate("Hello world", **exactly(40))
    before = chat.tokens
    keep = 1 if back == "to 1" else len(before) - back
    chat.rewind(to=keep)
    assert chat.tokens == before[:keep]
    assert chat.kv_length <= keep
    reply = oracle.check(chat)
    assert (reply.usage.prompt_tokens, reply.usage.cached_tokens) == (keep, keep - 1)


def test_every_position_can_be_rewound_to_and_talked_on_from(rt):
    chat = rt.spawn("Be brief.", logit_bias={2: -100})  # No end of turn within a reply
    chat.generate("Hello", **exactly(4))
    chat.generate("world", **exactly(4))
    for keep in range(len(chat.tokens) + 1):
        with chat.fork(to=keep) as twin:
            twin.generate("again", **exactly(1), logit_bias={70: 100})
            text = rt.decode(twin.tokens)
            assert text.count("<|im_start|>") == len(twin.messages) == text.count("<|im_end|>") + 1, text
            assert twin.messages[-2] == {"role": "user", "content": "again"}


def test_an_empty_log_is_a_clear_error_and_still_usable(rt, oracle):
    chat = rt.spawn()
    chat.generate("Hello", **exactly(4))
    chat.rewind(to=0)
    assert (chat.tokens, chat.messages, chat.kv_length) == ([], [], 0)
    with pytest.raises(kv.InvalidRequest, match="empty"):
        chat.generate()
    oracle.check(chat, "Hello again")


def test_a_rewind_out_of_range_changes_nothing(rt):
    chat = rt.spawn()
    chat.generate("Hello", **exactly(4))
    before = chat.tokens, chat.kv_length
    for wrong in (
        {"to": -1},
        {"to": len(chat.tokens) + 1},
        {"turns": 2},
        {"turns": -1},
        {"to": 1, "turns": 1},
        {"to": "1"},
    ):
        with pytest.raises(kv.InvalidRequest):
            chat.rewind(**wrong)
    assert (chat.tokens, chat.kv_length) == before


def test_rewinding_turns_restores_the_earlier_log(rt):
    chat = rt.spawn("Be brief.")
    logs = [(chat.tokens, chat.messages)]
    for prompt in ("one", "two", "three"):
        chat.generate(prompt, **exactly(5))
        logs.append((chat.tokens, chat.messages))
    chat.rewind()
    assert (chat.tokens, chat.messages) == logs[2]
    chat.rewind(turns=2)
    assert (chat.tokens, chat.messages) == logs[0]


def test_a_stale_rewind_is_refused(rt):
    chat = rt.spawn("Be brief.")
    seen = chat.revision
    chat.generate("Hello", **exactly(2))
    with pytest.raises(kv.InvalidRequest, match="changed"):
        chat.ask(kv.Rewind(to=1, revision=seen))
    chat.ask(kv.Rewind(to=1, revision=chat.revision))
    assert len(chat.tokens) == 1


def test_200_cycles_neither_drift_nor_grow(rt, oracle):
    chat = rt.spawn(temperature=1, seed=1)
    chat.feed(ids(20))
    for _ in range(200):
        chat.generate(**exactly(5))
        chat.rewind(to=len(chat.tokens) - 3)
    assert oracle.check(chat).usage.cached_tokens == 419
    device = rt.stats().devices[0]
    assert device.kv.device < 330_000 + 2 * 423 * device.bytes_per_token


def test_rewinds_on_a_real_model(smol, smol_oracle):
    with smol.spawn("Be brief.") as chat:
        chat.generate("Name three rivers.", max_tokens=24)
        for _ in range(5):
            chat.rewind(to=len(chat.tokens) - 4)
            chat.generate(**exactly(5), temperature=1)
        chat.park()
        smol_oracle.check(chat, "And a lake?")


def test_f32_kv_matches_to_a_thousandth(tiny, engine):
    with (
        kv.start(tiny, engine=engine, kernels="stock", kv_precision="f32") as rt,
        kv.start(tiny, engine="stateful", kv_precision="f32") as other,
    ):
        chat = rt.spawn()
        chat.generate(tokens=ids(70), **exactly(20))
        chat.rewind(to=50)
        chat.park()
        Oracle(other, 1e-3).check(chat.fork(), tokens=ids(9, 1))


def test_redo_needs_no_computing(rt, oracle):
    chat = rt.spawn()
    chat.generate(tokens=ids(100), **exactly(10))
    before, work = (chat.tokens, chat.kv_length), computed(rt)
    chat.rewind(to=60)
    chat.rewind(to=10)
    chat.redo()
    chat.redo()
    assert (chat.tokens, chat.kv_length, computed(rt)) == (*before, work)
    assert oracle.check(chat).usage.cached_tokens == 109
    with pytest.raises(kv.InvalidRequest, match="no rewind"):
        chat.redo()


@pytest.fixture
def windowed(tmp_path):
    return write_tiny_model(tmp_path, model_type="mistral", sliding_window=16)


def test_past_a_sliding_window(windowed, engine):
    with kv.start(windowed, engine=engine) as rt, kv.start(windowed, engine=engine) as other:
        chat = rt.spawn()
        chat.generate(tokens=ids(60), **exactly(20))
        chat.rewind(to=40)
        assert Oracle(other).check(chat, tokens=ids(5, 1), max_tokens=30).usage.cached_tokens == 40


def test_a_model_that_masks_would_mislead_replays(windowed):
    # As for an export with a sliding window, which counts masked positions.
    with kv.start(dataclasses.replace(load_model(windowed), rewinds_by_mask=False), engine="stateful") as rt:
        chat = rt.spawn()
        assert chat.generate(tokens=ids(60), **exactly(20)).usage.cached_tokens == 0
        assert chat.generate(**exactly(1)).usage.cached_tokens == 79
        chat.rewind(to=40)
        assert Oracle(rt).check(chat).usage.cached_tokens == 0


def recurrent_graph(vocab_size):
    """Its state is the running sum of its tokens' embeddings."""
    tokens = ops.parameter([-1, -1], np.int64, name="input_ids")
    tokens.output(0).set_names({"input_ids"})
    table = np.random.default_rng(0).normal(size=(vocab_size, vocab_size)).astype(np.float32)
    state = ops.read_value(ops.constant(np.zeros((1, 1, vocab_size), np.float32)), "sum")
    sums = ops.add(ops.cumsum(ops.gather(ops.constant(table), tokens, 0), 1), state)
    logits = ops.result(ops.sin(sums))
    logits.output(0).set_names({"logits"})
    return ov.Model([logits], [ops.assign(ops.gather(sums, [-1], 1), "sum")], [tokens])


def test_a_graph_with_only_recurrent_state_goes_back_to_a_checkpoint(tiny, oracle):
    with kv.start(recurrent_graph(oracle.rt.vocab_size), tokenizer=tiny, max_context=256) as rt:
        chat = rt.spawn()
        chat.generate(tokens=ids(30), **exactly(10))
        assert chat.engine == "stateful"
        twin = chat.fork()
        twin.park()
        assert Oracle(rt).check(twin).usage.cached_tokens == 39
        chat.rewind(to=35)
        assert Oracle(rt).check(chat).usage == kv.Usage(35, 29, 3)
        chat.rewind(to=20)
        assert Oracle(rt).check(chat).usage == kv.Usage(20, 0, 3)
    with pytest.raises(kv.ModelError, match="the paged engine"):
        kv.start(recurrent_graph(oracle.rt.vocab_size), tokenizer=tiny, max_context=256, engine="paged")
