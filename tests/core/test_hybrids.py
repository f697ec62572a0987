"""Models with recurrent state on real backends. They go back to a saved state where others cut KV."""

import contextlib
import dataclasses
import itertools
import logging
import operator
import random

import pytest
from msgspec.structs import replace

import kvactors as kv
from kvactors.backends.cost_model import StepCostModel
from kvactors.backends.state import StateLayout
from kvactors.backends.stateful_cache import REQUEST_BYTES
from kvactors.events import KvUse
from kvactors.kvcache.saved_states import INTERVAL
from kvactors.models import load_model
from tests.hash_engine import assert_balanced
from tests.helpers import LONG, NPU, Oracle, computed, exactly, ids
from tests.tiny import write_tiny_model
from tests.tiny_hybrids import HYBRIDS, write_hybrid

SALTS = map(str, itertools.count())
"""Each conversation gets one, so that no other's prefix can stand in for its own saved states."""
PRECISE = {
    "devices": ["CPU"],
    "engine": "stateful",
    "kv_precision": "f32",
    "kv_budget": "64MiB",
    "threads": 1,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: load_model(write_hybrid(tmp_path_factory.mktemp(name), config), weights="f32")
        for name, config in HYBRIDS.items()
    }


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, models):
    with kv.start(models[request.param], **PRECISE) as rt:
        yield rt


def talk(rt, turns=3, reply=4):
    chat = rt.spawn(system="Be brief.", cache_salt=next(SALTS))
    for turn in range(turns):
        chat.generate(f"Question {turn}: what is the world made of?", **exactly(reply))
    return chat


def check(rt, chat, *args, **options):
    """How many tokens of its prompt a reply did not compute. It must equal a fresh conversation's."""
    return Oracle(rt, 2e-3).check(chat, *args, **options).usage.cached_tokens


def start_of(chat, index):
    return chat.spans[index].start


def test_a_rewind_replays_only_the_last_token_that_stays(hybrid):
    chat = talk(hybrid, 4)
    for turns in 1, 2:
        chat.rewind(turns=turns)
        kept = len(chat.tokens)
        assert check(hybrid, chat, "Something else") == kept - 1


def test_messages_that_came_in_one_prompt_each_get_a_saved_state(hybrid):
    chat = hybrid.spawn(messages=talk(hybrid).messages, cache_salt=next(SALTS))
    chat.generate("More", **exactly(2))
    chat.rewind(turns=3)
    kept = len(chat.tokens)
    assert check(hybrid, chat, "Something else") == kept - 1


def test_edit_regenerate_and_select_go_back_to_a_message(hybrid):
    chat, options, oracle = talk(hybrid), exactly(3) | {"logprobs": 5}, Oracle(hybrid, 2e-3)
    reply = chat.regenerate(**options)
    oracle.check_reply(chat, reply)
    assert reply.usage.cached_tokens == start_of(chat, -1) - 1
    reply = chat.edit(3, "Another question", **options)
    oracle.check_reply(chat, reply)
    assert reply.usage.cached_tokens == start_of(chat, 3) - 1
    chat.select(3, 0)
    assert check(hybrid, chat, "Back again") == start_of(chat, 3) - 1


def test_redo_costs_nothing(hybrid):
    chat = talk(hybrid)
    length = len(chat.tokens)
    chat.rewind(turns=2)
    chat.redo()
    assert check(hybrid, chat, "Go on") == length - 1


def test_a_cut_within_a_long_message_goes_back_to_a_regular_saved_state(hybrid):
    chat = hybrid.spawn(cache_salt=next(SALTS))
    chat.generate(tokens=ids(2 * INTERVAL - 5), **exactly(20))
    for to, kept in (2 * INTERVAL + 9, 2 * INTERVAL), (INTERVAL + 99, INTERVAL), (99, 0):
        chat.rewind(to=to)
        assert check(hybrid, chat) == kept


def test_a_cancelled_reply_keeps_its_prompt(hybrid):
    chat = talk(hybrid, 1)
    with chat.stream("Tell me all", **LONG) as turn:
        next(iter(turn))
    assert check(hybrid, chat, "Enough") >= start_of(chat, -3) - 1


def test_forks_share_saved_states_that_outlive_their_parent(hybrid):
    def used():
        return hybrid.stats().devices[0].kv.device

    before = used()
    chat = talk(hybrid)
    alone, twin = used() - before, chat.fork()
    assert twin.stats().kv.device == alone > used() - before - alone
    early = chat.fork(to=start_of(chat, 3))
    assert check(hybrid, early, "Early") == start_of(chat, 3) - 1
    chat.close()
    twin.rewind(turns=2)
    assert check(hybrid, twin, "Late") == start_of(twin, 3) - 1
    twin.close()
    early.close()
    assert used() == before


def test_samples_and_choices_do_not_replay_the_log(hybrid):
    chat, choices = talk(hybrid), ["of the world", "is the world", "to the world"]
    length, before = len(chat.tokens), computed(hybrid)
    replies = chat.sample("Again", n=3, **exactly(3), logprobs=5)
    chat.select(-1, 2)
    log, twin = chat.tokens, chat.fork()
    chosen = chat.choose("Which?", choices).probabilities
    assert computed(hybrid) - before < length
    assert twin.choose("Which?", choices[::-1]).probabilities == pytest.approx(chosen, rel=2e-3)
    Oracle(hybrid, 2e-3).check_reply(chat, replies[2], log)


def test_a_repetitive_reply_is_not_drafted(hybrid):
    chat = hybrid.spawn(cache_salt=next(SALTS))
    reply = chat.generate(tokens=[7] * 30, **exactly(12), logit_bias={7: 100})
    assert (reply.tokens, reply.usage.drafted_tokens) == ([7] * 12, 0)
    assert check(hybrid, chat, tokens=[8]) == 41


@pytest.mark.parametrize("order", ["park, rewind", "rewind, park"])
def test_a_parked_conversation_still_rewinds(hybrid, order):
    chat = talk(hybrid)
    for verb in order.split(", "):
        getattr(chat, verb)()
    kept = len(chat.tokens)
    assert chat.stats().kv.device == 0
    assert check(hybrid, chat.fork(), "One way") == check(hybrid, chat, "Another") == kept - 1


def test_snapshots_keep_the_state_and_the_saved_states(hybrid, tmp_path):
    chat = talk(hybrid, 6)
    chat.save(tmp_path / "chat.kva")
    loaded = hybrid.load(tmp_path / "chat.kva")
    assert check(hybrid, loaded, "Go on") == len(chat.tokens) - 1
    loaded.rewind(turns=2)
    kept = len(loaded.tokens)
    assert check(hybrid, loaded, "Instead") == kept - 1


def test_a_fed_prompt_is_saved_with_its_logits(hybrid, tmp_path):
    chat = hybrid.spawn(cache_salt=next(SALTS))
    chat.feed(ids(40))
    chat.save(tmp_path / "chat.kva")
    assert check(hybrid, hybrid.load(tmp_path / "chat.kva")) == 40


def test_a_saved_world_and_a_store_keep_saved_states(models, tmp_path):
    with kv.start(models["qwen3_5"], store=tmp_path / "store", **PRECISE) as rt:
        chat = rt.open("alice", messages=talk(rt).messages)
        chat.generate("Hello", **exactly(3))
        rt.save(tmp_path / "world")
        chat.close()
        for each in rt.restore(tmp_path / "world", prefix="copy/").by_name["alice"], rt.open("alice"):
            each.rewind()
            kept = len(each.tokens)
            assert check(rt, each, each.name) == kept - 1


def test_saved_states_stay_within_the_budget_and_give_way(models):
    layout = StateLayout(models["qwen3_5"].read_graph(), "f32")
    budget = 2 * (REQUEST_BYTES + layout.size(300)) + 10 * layout.fixed_bytes
    peaks = []
    settings = {
        "kv_budget": budget,
        "trace": {"steps"},
        "on_event": lambda e: peaks.append(getattr(e, "kv", None)),
    }
    with kv.start(models["qwen3_5"], **PRECISE | settings) as rt:
        first, second = talk(rt, 6, 2), talk(rt, 6, 2)
        assert first.stats().kv.host == 0  # Thinning comes before parking.
        for chat in first, second, talk(rt, 2):
            chat.rewind()
            kept = len(chat.tokens)
            assert check(rt, chat, "Instead") == kept - 1
        whole = rt.spawn()
        whole.generate(tokens=ids(rt.max_context - 8), **exactly(8))
        assert len(whole.tokens) == rt.max_context
        whole.rewind(to=300)
        check(rt, whole)
    assert budget - layout.fixed_bytes < max(use.device for use in peaks if use) <= budget


def test_random_verbs_in_a_tight_budget_change_no_answer_and_leak_nothing(models, tmp_path):
    rng, model = random.Random(0), models["qwen3_5"]
    budgets = {"kv_budget": 3 * REQUEST_BYTES, "host_budget": "100KB", "disk_budget": "1MB"}
    with kv.start(model, **PRECISE | budgets) as rt, kv.start(model, **PRECISE) as roomy:
        chats, oracle = [rt.spawn(), rt.spawn()], Oracle(roomy, 2e-3)

        def reload(chat):
            chat.save(tmp_path / "chat.kva")
            chats[chats.index(chat)] = rt.load(tmp_path / "chat.kva")
            chat.close()

        verbs = [
            *[lambda chat: oracle.check(chat, "Hello" * rng.randint(1, 9))] * 3,
            lambda chat: chat.rewind(to=rng.randint(0, len(chat.tokens))),
            lambda chat: chats.append(chat.fork(to=rng.randint(0, len(chat.tokens)))),
            lambda chat: chat.feed(ids(rng.choice([1, 20]))),
            *(operator.methodcaller(name) for name in ("rewind", "redo", "park")),
            reload,
        ]
        for _ in range(80):
            with contextlib.suppress(kv.InvalidRequest):  # There may be nothing to rewind or redo.
                rng.choice(verbs)(rng.choice(chats))
            assert rt.stats().devices[0].kv.device <= budgets["kv_budget"]
        for chat in chats:
            chat.close()
        assert (replace(rt.stats().devices[0].kv, cached=0), rt.stats().devices[0].restarts) == (KvUse(), 0)


def test_a_model_that_masks_would_mislead_is_cut_by_copying(models):
    with kv.start(dataclasses.replace(models["lfm2"], rewinds_by_mask=False), **PRECISE) as rt:
        chat = talk(rt)
        chat.rewind()
        kept = len(chat.tokens)
        assert check(rt, chat, "Instead") == kept - 1


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_self_check_finds_saved_states_that_do_not_restore(models, name, tmp_path, monkeypatch, caplog):
    write = StateLayout.write
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    monkeypatch.setattr(StateLayout, "write", lambda *args: args[-1] and write(*args))
    with kv.start(models[name], **PRECISE) as rt:
        chat = talk(rt, 2)
        chat.rewind()
        assert check(rt, chat, "Instead") == 0
    assert "will replay" in caplog.text


@pytest.mark.parametrize(("name", "weights"), [("qwen3_5", "int8"), ("lfm2", "int4")])
def test_by_default_it_starts_quietly_on_the_kernels(models, name, weights, caplog):
    with (
        caplog.at_level(logging.WARNING),
        kv.start(models[name].tokenizer, weights=weights, devices=["CPU"], threads=1) as rt,
    ):
        chat = talk(rt, 2)
        chat.rewind()
        Oracle(rt).check(chat, "Instead")
        assert (chat.engine, rt.stats().devices[0].kernels, caplog.text) == ("paged", "native", "")


@pytest.mark.parametrize("asked", [{"engine": "paged"}, {"devices": [NPU]}], ids=["paged", "npu"])
def test_engines_that_hold_only_keys_and_values_refuse_it(models, asked):
    with pytest.raises(kv.ModelError, match=r"cannot run .*: it has recurrent layers"):
        kv.start(models["lfm2"], **asked)


@pytest.mark.parametrize("name", HYBRIDS)
def test_on_the_paged_engine_every_path_gives_a_fresh_conversations_bits(models, name, tmp_path, monkeypatch):
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 + tokens / 100)
    options = {"logprobs": 3, **exactly(40)}
    with kv.start(models[name].tokenizer, devices=["CPU"], threads=1, prefill_chunk=13) as rt:
        chat = talk(rt)
        chat.generate("Again", **options)
        chat.rewind()
        chat.save(tmp_path / "chat.kva")
        parked, cut = talk(rt, 2), chat.fork(to=len(chat.tokens) - 9)
        parked.park()
        chats = [chat, chat.fork(), parked, cut, rt.load(tmp_path / "chat.kva")]
        replies = [pending.result() for pending in [each.submit("Again", **options) for each in chats]]
        for each, reply in zip(chats, replies, strict=True):
            prompt = each.tokens[: reply.usage.prompt_tokens]
            fresh = rt.spawn(cache_salt=next(SALTS)).generate(tokens=prompt, **options)
            assert (reply.tokens, reply.logprobs) == (fresh.tokens, fresh.logprobs)
            assert reply.usage.cached_tokens > len(prompt) - 50
        assert replies[0].usage.accepted_tokens > 20
        assert_balanced(rt)


def test_stateless_requests_compute_only_what_is_new(models, engine):
    system, oracle_salt = ("system", "The harbour is busy. " * 20), next(SALTS)
    with kv.start(models["qwen3_5"].tokenizer, **PRECISE | {"engine": engine}) as rt:
        chats = [rt.spawn(system[1], **exactly(1)) for _ in range(16)]
        shared = len(chats[0].tokens)
        replies = [each.result() for each in [chat.submit(chr(97 + n) * 5) for n, chat in enumerate(chats)]]
        assert computed(rt) <= sum(reply.usage.prompt_tokens for reply in replies) - 15 * (shared - 1)
        messages, known = [system], shared
        for turn in range(20):
            messages += [("assistant", "As the client has it."), ("user", f"Question {turn}")][not turn :]
            reply = rt.complete(messages, logprobs=1, **exactly(2))
            assert reply.usage.cached_tokens >= known - 16  # The reply's header comes again.
            known = reply.usage.prompt_tokens
        fresh = rt.complete(messages, logprobs=1, cache_salt=oracle_salt, **exactly(2))
        assert reply.logprobs[1].logprob == pytest.approx(fresh.logprobs[1].logprob, abs=2e-3)


def test_sliding_windows_let_a_longer_log_fit_and_change_no_bit(tmp_path):
    folder, options = (
        write_tiny_model(tmp_path, model_type="mistral", sliding_window=40),
        {"logprobs": 3, **exactly(9)},
    )
    with (
        kv.start(folder, devices=["CPU"], kv_budget="300KB", prefill_chunk=32) as rt,
        kv.start(folder) as roomy,
    ):
        (device,) = rt.stats().devices
        chat, log = rt.spawn(), ids(2 * device.kv_budget // device.bytes_per_token)
        for kept in (0, len(log) - 3, 500):
            chat.rewind(to=kept)
            fresh = roomy.spawn(cache_salt=next(SALTS)).generate(tokens=log, **options)
            assert chat.generate(tokens=log[kept:], **options).logprobs == fresh.logprobs
        assert_balanced(rt)
