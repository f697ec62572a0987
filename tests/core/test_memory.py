import threading

import pytest

import kvactors as kv
from kvactors.kvcache.offload import SpillFile
from tests.hash_engine import assert_balanced
from tests.helpers import computed, exactly, ids, until

TOKEN_BYTES = {"paged": 304, "stateful": 512}


def room_for(engine, conversations, tokens):
    return conversations * (tokens * TOKEN_BYTES[engine] + 330_000 * (engine == "stateful"))


@pytest.fixture
def paged(tiny):
    with kv.start(tiny, engine="paged", speculate=False) as rt:
        yield rt


@pytest.mark.parametrize("to", [None, 64, 45])
def test_forks_are_independent_and_compute_nothing_twice(rt, oracle, to):
    parent = rt.spawn(temperature=1)
    parent.feed(ids(75))
    twin = parent.fork(to=to)
    assert (twin.tokens, twin.kv_length, twin.options) == (parent.tokens[:to], to or 75, parent.options)
    pending = [
        chat.submit(tokens=ids(9, n), logprobs=5, **exactly(30)) for n, chat in enumerate((parent, twin))
    ]
    for chat, each, held in zip((parent, twin), pending, (75, to or 75), strict=True):
        assert each.result().usage.cached_tokens == held
        oracle.check_reply(chat, each.result())
    parent.close()
    oracle.check(twin)


def test_paged_forks_share_their_blocks(paged):
    parent = paged.spawn()
    parent.feed(ids(500))
    before = paged.stats().devices[0].kv
    assert all(parent.fork().stats().shared_tokens == 500 for _ in range(20))
    assert paged.stats().devices[0].kv == before


@pytest.mark.parametrize("fate", ["live", "rewound", "closed", "parked"])
def test_a_prefix_is_shared_to_the_token(paged, oracle, fate):
    first = paged.spawn()
    first.feed(ids(100))
    {
        "live": lambda: None,
        "rewound": lambda: first.rewind(to=3),
        "closed": first.close,
        "parked": first.park,
    }[fate]()
    assert oracle.check(paged.spawn(), tokens=[*ids(77), 1, 1]).usage.cached_tokens == 77
    assert_balanced(paged)


def test_16_that_start_together_compute_their_system_prompt_once(paged, oracle):
    chats = [paged.spawn("the world " * 200, logprobs=5, **exactly(1)) for _ in range(16)]
    replies = [pending.result() for pending in [chat.submit(chr(97 + n) * 5) for n, chat in enumerate(chats)]]
    prompts = [chat.tokens[:-1] for chat in chats]
    assert computed(paged) == len({tuple(prompt[: n + 1]) for prompt in prompts for n in range(len(prompt))})
    oracle.check_reply(chats[-1], replies[-1])


def test_complete_reuses_what_earlier_calls_computed(paged):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello " * 50}]}]
    first, again = (paged.complete(messages, **exactly(5)) for _ in range(2))
    assert (again.tokens, again.usage.cached_tokens) == (first.tokens, first.usage.prompt_tokens - 1)
    assert paged.conversations == []


def test_prefixes_that_a_hash_would_confuse_get_their_own_kv(paged, oracle):
    block, shared = ids(32), ids(32, 1)
    # The same sum, xor and multiset; and then the same tokens in the second block.
    for start in (block, block[::-1], block[:30] + block[:29:-1]):
        assert oracle.check(paged.spawn(), tokens=start + shared + [7]).usage.cached_tokens <= 30


def test_unheld_blocks_go_least_recently_used_first(tiny):
    with kv.start(tiny, engine="paged", kv_budget=room_for("paged", 6, 32)) as rt:

        def cached(seed):
            with rt.spawn() as chat:
                return chat.generate(tokens=ids(64, seed), max_tokens=1).usage.cached_tokens

        assert [cached(seed) for seed in (1, 2, 1, 3, 4, 1, 2)] == [0, 0, 63, 0, 0, 63, 0]


def test_parking_frees_the_device_and_waking_restores_the_sharing(rt, oracle):
    parent = rt.spawn()
    parent.feed(ids(200))
    twin, shared = parent.fork(), rt.stats().devices[0].kv.device
    parent.park()
    assert twin.stats().parked_tokens == 0
    twin.park()
    use = rt.stats().devices[0].kv
    assert (use.device, parent.kv_length, parent.stats().state) == (0, 200, "parked")
    assert 0 < use.host <= shared
    for chat in (parent, twin):
        assert oracle.check(chat, tokens=[9]).usage.cached_tokens >= 200
    assert rt.stats().devices[0].kv.host == 0
    assert twin.stats().shared_tokens >= (192 if twin.engine == "paged" else 0)


@pytest.mark.parametrize(
    ("host", "disk", "recomputes"),
    [(10**8, 0, False), (200_000, 10**8, False), (200_000, 300_000, True), (0, 0, True)],
)
def test_ten_times_more_history_than_budget(tiny, engine, oracle, host, disk, recomputes):
    budget, uses = room_for(engine, 2, 256), []
    settings = {"kv_budget": budget, "host_budget": host, "disk_budget": disk, "trace": ["steps"]}
    with kv.start(
        tiny, engine=engine, on_event=lambda e: uses.append(getattr(e, "kv", None)), **settings
    ) as rt:
        chats = [rt.spawn(logprobs=5, **exactly(10)) for _ in range(24)]
        for turn, size in enumerate((200, 15)):
            pending = [chat.submit(tokens=ids(size, 100 * turn + n)) for n, chat in enumerate(chats)]
            replies = [each.result() for each in pending]
        for chat, reply in list(zip(chats, replies, strict=True))[::5]:
            oracle.check_reply(chat, reply)
        assert any(reply.usage.cached_tokens < 209 for reply in replies) == recomputes
        assert_balanced(rt)
    uses = [use for use in uses if use]
    assert max(use.device + use.cached for use in uses) <= budget
    assert max(use.host for use in uses) <= host
    assert (0 < max(use.disk for use in uses) <= disk) if disk else not any(use.disk for use in uses)


def test_running_replies_that_outgrow_the_budget_take_turns(tiny, engine, oracle):
    with kv.start(tiny, engine=engine, kv_budget=room_for(engine, 2, 128)) as rt:
        chats = [rt.spawn(logprobs=5) for _ in range(4)]
        pending = [chat.submit(tokens=ids(10, n), **exactly(220)) for n, chat in enumerate(chats)]
        for chat, each in zip(chats, pending, strict=True):
            assert len(each.result().tokens) == 220
            oracle.check_reply(chat, each.result())


def test_a_conversation_can_fill_the_budget_but_not_exceed_it(tiny, engine, oracle):
    with kv.start(tiny, engine=engine, kv_budget=room_for(engine, 1, 128)) as rt:
        chat = rt.spawn()
        with pytest.raises(kv.ContextOverflow, match=r"128 tokens.*kv_budget"):
            chat.generate(tokens=ids(200))
        chat.feed(ids(128))
        twin = chat.fork(to=120)
        assert oracle.check(twin, tokens=[1], max_tokens=50).usage == kv.Usage(121, 120, 7)
        chat.rewind(to=125)
        oracle.check(chat, tokens=[1])


@pytest.mark.parametrize("kernels", ["native", "stock"])
@pytest.mark.parametrize("budget", [2**62, "100000000TB"])
def test_a_budget_that_the_system_cannot_map_is_named(tiny, kernels, budget):
    with pytest.raises(kv.InvalidRequest, match=r"kv_budget is \d+ bytes, more than"):
        kv.start(tiny, devices=["CPU"], kernels=kernels, kv_budget=budget)


def test_a_traced_pool_tells_the_capacity_that_a_draft_model_leaves_it(tiny):
    events = []
    with kv.start(
        tiny, devices=["CPU"], kv_budget="1MB", draft=tiny, trace="blocks", on_event=events.append
    ) as rt:
        assert [(event.change, event.capacity * 32) for event in events] == [("created", rt.max_context)]


def test_a_disk_that_fails_costs_only_recomputing(tiny, engine, oracle, monkeypatch, caplog):
    with kv.start(tiny, engine=engine, host_budget=0) as rt:
        first, second = rt.spawn(), rt.spawn()
        first.feed(ids(100))
        second.feed(ids(100, 1))
        first.park()
        assert first.stats().parked_tokens == 100
        until(lambda: "kvactors-spill" not in [thread.name for thread in threading.enumerate()])
        monkeypatch.setattr(
            SpillFile, "_transfer", lambda *_: (_ for _ in ()).throw(OSError("no space left"))
        )
        second.park()
        until(lambda: second.kv_length == 0)
        assert [oracle.check(chat).usage.cached_tokens for chat in (first, second)] == [0, 0]
    assert "no space left" in caplog.text
