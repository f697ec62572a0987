"""Workers are killed as an operating system would kill them."""

import contextlib
import re

import psutil
import pytest

import kvactors as kv
from kvactors.events import DeviceChanged
from kvactors.store import snapshot
from tests.cluster.conftest import kill, until, worker_of

pytestmark = pytest.mark.cluster
LONG = {"temperature": 1.0, "max_tokens": 1500, "ignore_eos": True, "presence_penalty": 0.5}


async def test_killing_a_worker_mid_reply_loses_no_conversation_and_repeats_no_token(start, alone):
    async with start() as cluster:
        chats = [await cluster.spawn(device=f"W{seed % 2}", seed=seed, **LONG) for seed in range(4)]
        idle = await cluster.spawn("Hello", device="W0", seed=9, max_tokens=8)
        await idle.generate("one")
        await idle.generate("two")
        history = idle.tokens
        await idle.rewind()

        others = [chat.submit("Hello") for chat in chats[1:]]
        await until(lambda: all(pending.deltas() for pending in others))
        streamed = []
        async with chats[0].stream("Hello") as turn:
            async for delta in turn:
                streamed.append(delta)
                if len(streamed) == 20:
                    kill(cluster, "W0")
        replies = [turn.reply, *[await pending for pending in others]]

        assert [worker_of(chat) for chat in chats] == ["W1"] * 4
        assert [token for delta in streamed for token in delta.tokens] == turn.reply.tokens
        for seed, (chat, reply) in enumerate(zip(chats, replies, strict=True)):
            async with await alone.spawn(seed=seed, **LONG) as undisturbed:
                expected = await undisturbed.generate("Hello")
                assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
                assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 1500)
                assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
                assert (chat.tokens, chat.messages) == (undisturbed.tokens, undisturbed.messages)

        await idle.redo()
        assert (idle.tokens, idle.kv_length) == (history, 0)
        assert (await idle.generate("three")).usage.prompt_tokens > len(history)

        await until(lambda: cluster.workers[0].state == "up")
        await chats[0].move("W0")
        assert (await chats[0].generate(max_tokens=2)).usage.cached_tokens >= 1500
        assert [worker.restarts for worker in cluster.workers] == [1, 0]


async def test_a_lone_worker_is_waited_for_until_its_restarts_are_spent(start, tmp_path):
    pattern = "A[a-f]{1500}Z"
    async with start(workers=1, max_restarts=1) as cluster:
        chat = await cluster.spawn(max_tokens=2000, temperature=1.0)
        pending = chat.submit(tokens=[5, 6, 7], regex=pattern)
        await until(pending.deltas)
        kill(cluster, "W0")
        reply = await pending
        assert cluster.workers[0].restarts == 1
        assert re.fullmatch(pattern, reply.text)
        assert chat.tokens == [5, 6, 7, *reply.tokens]

        kill(cluster, "W0")
        with pytest.raises(kv.DeviceFailed, match="No worker is left"):
            await chat.generate("Hello")
        assert [device.state for device in cluster.stats().devices] == ["retired"]
        await chat.save(tmp_path / "rescued.kva")
        assert list(snapshot.read(tmp_path / "rescued.kva").header.transcript.tokens) == chat.tokens
    assert chat.closed
    with pytest.raises(kv.Closed):
        await cluster.spawn()


async def test_a_worker_that_dies_idle_is_noticed_and_taken_back(start):
    async with start(workers=1) as cluster:
        chat = await cluster.spawn(max_tokens=4, ignore_eos=True)
        first = await chat.generate("Hello")
        kill(cluster, "W0")
        await until(lambda: any(isinstance(event, DeviceChanged) for event in cluster.events()))
        assert (cluster.events()[-1].change, chat.kv_length) == ("restarted", 0)
        await chat.rewind()
        assert (await chat.generate("Hello")).tokens == first.tokens
        assert [(device.generated_tokens, device.restarts) for device in cluster.stats().devices] == [(4, 1)]


async def test_a_frozen_workers_reply_moves_and_the_worker_is_replaced(start, alone, tiny):
    async with start(watchdog=5, draft=tiny) as cluster:
        chat = await cluster.spawn(device="W0", seed=1, **LONG)
        pending, frozen = chat.submit("Hello"), psutil.Process(cluster.workers[0].pid)
        await until(pending.deltas)
        frozen.suspend()
        try:
            reply = await pending
            await until(lambda: cluster.workers[0].state == "up")
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                frozen.resume()
        assert worker_of(chat) == "W1"
        assert "did not answer for 5 s" in next(
            e.reason for e in cluster.events() if isinstance(e, DeviceChanged)
        )
        async with await alone.spawn(seed=1, **LONG) as undisturbed:
            assert reply.tokens == (await undisturbed.generate("Hello")).tokens
