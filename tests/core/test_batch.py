import asyncio
import concurrent.futures
import itertools
import json

import pytest

import kvactors as kv
from tests.helpers import exactly, until


def user(text):
    return [{"role": "user", "content": text}]


def test_map_gives_what_complete_gives_in_order(rt, capsys):
    prompts = ["one " * 20, "two", user("three"), "four"]
    replies = list(rt.map(prompts, system="Rules", concurrency=3, progress=True, **exactly(4)))
    for prompt, reply in zip(prompts, replies, strict=True):
        messages = [
            {"role": "system", "content": "Rules"},
            *(user(prompt) if isinstance(prompt, str) else prompt),
        ]
        assert reply.tokens == rt.complete(messages, **exactly(4)).tokens
    printed = capsys.readouterr()
    assert (printed.out, "4/4" in printed.err) == ("", True)


def test_map_reads_only_so_far_ahead_and_leaves_nothing_behind(quick):
    taken, reported = itertools.count(), []
    replies = quick.map(
        map(str, taken), concurrency=4, progress=lambda *told: reported.append(told), **exactly(2)
    )
    assert len(list(itertools.islice(replies, 10))) == 10
    replies.close()
    assert next(taken) <= 14
    assert reported == [(done, None) for done in range(1, 11)]
    until(lambda: not quick.conversations)


@pytest.mark.parametrize("bad", ["x" * 300, 5, []])
async def test_a_bad_prompt_raises_after_the_replies_before_it(quick, bad):
    texts = []
    with pytest.raises(kv.InvalidRequest, match="prompt 2,"):
        async for reply in quick.aio.map(["a", "b", bad, "c"], regex="ok"):
            texts.append(reply.text)
    assert texts == ["ok", "ok"]


def test_bad_arguments_to_map_are_refused_at_once(quick):
    for prompts, more in [("text", {}), (5, {}), ([], {"concurrency": 0}), ([], {"max_tokns": 1})]:
        with pytest.raises(kv.InvalidRequest):
            quick.map(prompts, **more)


def test_a_seeded_map_does_not_depend_on_concurrency(tiny, hashed):
    with kv.start(tiny, devices=["CPU"], seed=1) as rt:
        first, second = (
            [
                tuple(reply.tokens)
                for reply in rt.map(["same"] * 5, concurrency=n, temperature=5, **exactly(6))
            ]
            for n in (1, 5)
        )
    assert (first, len(set(first))) == (second, 5)


def test_replies_and_stats_become_json_data(quick):
    reply = quick.spawn(name="a").generate("Hello", regex="ok", logprobs=1)
    row, stats = json.loads(json.dumps([reply.to_dict(), quick.stats().to_dict()]))
    assert (row["text"], row["seed"], row["usage"]) == ("ok", reply.seed, reply.usage.to_dict())
    assert (row["logprobs"][0]["token"], row["tokens_per_second"]) == (
        reply.tokens[0],
        reply.tokens_per_second,
    )
    assert stats["actors"] == [quick.conversations[0].stats().to_dict()]


async def test_many_pendings_can_be_waited_on(quick):
    chats = [quick.spawn() for _ in range(3)]
    done, _ = await asyncio.wait([asyncio.ensure_future(chat.submit("a", regex="ok")) for chat in chats])
    assert [task.result().text for task in done] == ["ok"] * 3
    with chats[0].stream("Keeps it busy", **exactly(2)):
        futures = [
            chat.submit(text, regex="ok").future()
            for chat, text in zip(chats, ["b", "x" * 300, "b"], strict=True)
        ]
        assert futures[0].cancel()
        assert not concurrent.futures.wait(futures, timeout=60).not_done
    assert (type(futures[1].exception()), futures[2].result().text) == (kv.ContextOverflow, "ok")
    assert len(chats[0].messages) == 2
