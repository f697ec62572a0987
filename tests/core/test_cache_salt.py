"""One salt never gets another's KV or draft hints, by any road."""

import pytest

import kvactors as kv
from tests.helpers import exactly, ids

PROMPT = ids(40)


def cached(rt, salt):
    """What a newcomer with that salt finds of the prompt."""
    with rt.spawn(cache_salt=salt) as chat:
        return chat.generate(tokens=PROMPT, max_tokens=1).usage.cached_tokens


def secret(rt, **options):
    chat = rt.spawn(**options)
    chat.generate(tokens=PROMPT, **exactly(4))
    return chat


def test_a_prefix_is_shared_within_a_salt_only(quick):
    secret(quick, cache_salt="a")
    assert [cached(quick, salt) for salt in (None, "b", "a")] == [0, 0, 39]


def test_a_new_conversation_does_not_start_with_anothers_kv(quick):
    quick.spawn("Be brief.").generate("Hi", max_tokens=1)
    chats = [quick.spawn("Be brief.", cache_salt=salt) for salt in ("a", None)]
    cached(quick, "b")  # Spawning does not wait for the device, which takes its work in order.
    assert [chat.kv_length > 0 for chat in chats] == [False, True]


def test_a_salted_conversation_keeps_its_kv_through_every_verb(rt):
    chat = secret(rt, cache_salt="a")
    chat.rewind(to=30)
    twin = chat.fork()
    twin.park()
    assert [each.generate(max_tokens=1).usage.cached_tokens for each in (chat, twin)] == [29, 29]
    assert cached(rt, None) == 0


def test_a_salt_holds_for_one_call(quick):
    chat = quick.spawn()
    chat.generate(tokens=PROMPT, cache_salt="a", **exactly(4))
    chat.rewind(to=40)
    assert chat.generate(cache_salt="a", max_tokens=1).usage.cached_tokens == 39
    assert cached(quick, None) == 0


@pytest.mark.parametrize("per_call", [False, True])
def test_forks_with_different_salts_share_no_hints(tiny, per_call):
    def drafted(rt, salts):
        parent = rt.spawn()
        parent.feed(PROMPT, logits=None)
        for twin, salt in [(parent.fork(), salt) for salt in salts]:
            if not per_call:
                twin.set_options(cache_salt=salt)
            own = {"cache_salt": salt} if per_call else {}
            reply = twin.generate(temperature=5, seed=1, **own, **exactly(40))
            hints = len(twin._actor.hints.recent)
        return reply.usage.accepted_tokens, hints

    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB") as rt:
        assert drafted(rt, [None, None])[1] > 0
        assert drafted(rt, [None, "b"]) == drafted(rt, ["a", "c"]) == (0, 0)


@pytest.mark.parametrize("own_salt", ["a", None])
def test_a_snapshots_kv_comes_back_under_its_salt_or_not_at_all(tiny, hashed, tmp_path, own_salt):
    with kv.start(tiny, devices=["CPU"]) as rt:
        chat = rt.spawn(cache_salt=own_salt)
        chat.generate(tokens=PROMPT, cache_salt="a", **exactly(4))
        chat.save(tmp_path / "one.kva")
        rt.save(tmp_path / "all")
    for load in (lambda rt: rt.load(tmp_path / "one.kva"), lambda rt: rt.restore(tmp_path / "all")[0]):
        with kv.start(tiny, devices=["CPU"]) as rt:
            chat = load(rt)
            assert (chat.kv_length >= 40, cached(rt, None)) == (own_salt == "a", 0)


def test_the_stores_kv_comes_back_under_its_salt(tiny, hashed, tmp_path):
    with kv.start(tiny, devices=["CPU"], store=tmp_path) as rt:
        secret(rt, name="chat", cache_salt="a")
    with kv.start(tiny, devices=["CPU"], store=tmp_path) as rt:
        assert rt.open("chat").generate(max_tokens=1).usage.cached_tokens >= 40
        assert cached(rt, None) == 0
