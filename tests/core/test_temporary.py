"""Temporary conversations, meta, revisions, and the readers that the front doors share."""

import asyncio

import pytest

import kvactors as kv
from kvactors.api.stream import DeltaCursor
from tests.helpers import LONG, exactly, until

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def start(tiny, hashed, tmp_path):
    return lambda **settings: kv.start(tiny, devices=["CPU"], store=tmp_path / "store", **settings)


def test_temporary_conversations_reach_neither_the_store_nor_a_checkpoint(start, tmp_path):
    with start() as rt:
        brief = rt.spawn(temporary=True, meta={"a": 1})
        mine = rt.spawn()
        twins = [mine.fork(temporary=True), brief.fork()]
        brief.generate("Hi", max_tokens=2)
        kept = brief.fork(name="kept", temporary=False, meta={"b": 2})
        with rt.complete(HELLO, stream=True, **LONG) as turn:
            next(turn)
            rt.save(tmp_path / "saved")
        assert [chat.temporary for chat in (mine, kept, *twins)] == [False, False, True, True]
        rt.restore(tmp_path / "saved", prefix="x")
    with start() as rt:
        assert rt.stored() == ["chat-1", "kept", "xchat-1", "xkept"]
        assert (rt.open("kept").tokens, rt.open("kept").meta, twins[1].meta) == (
            brief.tokens,
            {"b": 2},
            {"a": 1},
        )


def test_meta_is_kept_and_copied_and_never_seen_by_the_model(start, tmp_path):
    with start() as rt:
        chat = rt.spawn("Rules", name="a")
        before = chat.tokens, chat.revision
        chat.set_meta(title="Ports", tags=["x"], self=1)
        twin = chat.submit(kv.Fork()).result()
        chat.set_meta(self=None)
        chat.meta["tags"].append("y")
        for wrong in ({1: 2}, b"bytes", object()):
            with pytest.raises(kv.InvalidRequest):
                chat.set_meta(title="Other", wrong=wrong)
        assert (twin.meta["self"], (chat.tokens, chat.revision)) == (1, before)
        chat.save(tmp_path / "a.kva")
    with start() as rt:
        assert rt.open("a").meta == rt.load(tmp_path / "a.kva").meta == {"title": "Ports", "tags": ["x"]}


def test_a_revision_never_repeats(start, tmp_path):
    seen = []

    def change(chat):
        seen.append(chat.revision)
        chat.generate("Hi", max_tokens=1)
        seen.append(chat.revision)
        return chat

    with start() as rt:
        change(rt.open("a"))
        rt.save(tmp_path / "saved")
    with start() as rt:
        assert rt.open("a").revision == seen.pop()
        change(rt.open("a")).delete()
        change(rt.open("a")).delete()
        change(rt.restore(tmp_path / "saved")[0])
    assert seen == sorted(set(seen))


def test_a_revision_rises_even_if_the_clock_was_set_back(start, monkeypatch):
    with start() as rt:
        before = rt.open("a").revision
    monkeypatch.setattr("kvactors.actors.actor._latest_revision", 0)
    monkeypatch.setattr("time.time_ns", lambda: 10**9)
    with start() as rt:
        rt.open("a").append("Hi")
        assert rt.open("a").revision > before


def test_a_cursor_reads_several_replies_whose_conversations_close_by_themselves(quick):
    async def read(cursor):
        deltas = []
        while fresh := await cursor.read():
            deltas += fresh
        return deltas

    chats = [quick.spawn(temporary=True) for _ in range(3)]
    cursor = DeltaCursor(*(chat.submit("Hi", **exactly(5 + n)).then_close() for n, chat in enumerate(chats)))
    deltas = asyncio.run(read(cursor))
    read_tokens = [[token for d in deltas if d.index == n for token in d.tokens] for n in range(3)]
    assert (read_tokens, cursor.exhausted) == ([reply.tokens for reply in cursor.replies()], True)
    until(lambda: not quick.conversations)
    with pytest.raises(kv.ContextOverflow):
        asyncio.run(read(DeltaCursor(quick.spawn().submit("x" * 300))))


def test_map_draws_each_prompt_anew_from_one_seed(quick):
    first, second = (
        [tuple(reply.tokens) for reply in quick.map(["Pick."] * 4, seed=7, temperature=9, **exactly(8))]
        for _ in range(2)
    )
    assert (len(set(first)), first) == (4, second)
