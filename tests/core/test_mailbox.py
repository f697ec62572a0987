import asyncio
import pickle
import random
import typing

import anyio
import msgspec
import numpy as np
import pytest

import kvactors as kv
from tests.hash_engine import assert_balanced
from tests.helpers import LONG, exactly, ids, until

MESSAGES = [
    kv.Compact("So far", 1),
    kv.ScoreTokens([1, 2], top=3),
    kv.RunProbe("Well?", ["a", "b"], "I say", end=True),
    kv.SetMeta({"title": "Ports"}),
    kv.Regenerate(temperature=1.0),
    kv.Edit(-2, "Why not?", max_tokens=3),
    kv.Sample("Why?", n=3),
    kv.Select(-1, 0),
    kv.Prune(),
    kv.Delete(),
    kv.Generate("Hi", stop=["x"], logit_bias={3: -1.0}, seed=None),
    kv.Generate(tokens=[1]),
    kv.SetOptions(top_p=0.5),
    kv.Rewind(to=12),
    kv.Redo(),
    kv.Fork(to=1),
    kv.Append("a", "tool"),
    kv.Feed([1], None),
    kv.Choose("?", ["a"]),
    kv.Score("a"),
    kv.SetDynamicOptions(3),
    kv.Save("a.kva"),
    kv.Park(),
    kv.Move("CPU"),
    kv.Cancel(),
    kv.Close(),
]


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_every_message_round_trips(codec):
    assert {type(message) for message in MESSAGES} == set(typing.get_args(kv.Message))
    assert codec.decode(codec.encode(MESSAGES), type=list[kv.Message]) == MESSAGES


async def test_32_actors_at_once_and_two_generates_in_order(rt, oracle):
    chats = [await rt.aio.spawn(logprobs=5, **exactly(8)) for _ in range(32)]
    replies = await asyncio.gather(
        *(c.generate(f"{p} {i}") for p in ("one", "two") for i, c in enumerate(chats))
    )
    for index, chat in enumerate(chats):
        assert [m["content"] for m in chat.messages[::2]] == [f"one {index}", f"two {index}"]
        oracle.check_reply(chat, replies[32 + index])


def test_a_long_prompt_holds_others_up_for_one_chunk_and_cancels_within_one(tiny, engine):
    steps = []

    def watch(event):
        if isinstance(event, kv.events.Stepped):
            steps.append({row.actor: row.computed for row in event.rows})
            if sum("long" in step for step in steps) == 5:
                long.tell(kv.Cancel())

    with kv.start(
        tiny, engine=engine, prefill_chunk=128, speculate=False, trace=["steps"], on_event=watch
    ) as rt:
        talker, long = rt.spawn(name="talker"), rt.spawn(name="long")
        talking = talker.submit("Hello", **LONG)
        until(talking.deltas)
        assert long.generate(tokens=ids(4000)).finish_reason == "cancelled"
        assert long.tokens == []
    chunks = [index for index, step in enumerate(steps) if "long" in step]
    assert [steps[index]["long"] for index in chunks] == [128] * 5
    assert all("talker" in steps[index] or "talker" in steps[index - 1] for index in chunks[2:])


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"top_k": -1}, "top_k"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": float("inf")}, "top_p"),
        ({"logit_bias": {3: float("nan")}}, "logit_bias"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"workload_type": "Fast"}, "workload_type"),
        ({"template_args": {"a": object()}}, "plain data"),
        ({"prompt": None, "tokens": [10**6]}, "vocabulary"),
        ({"prompt": None, "tokens": [-1]}, "vocabulary"),
        ({"prompt": None, "tokens": [1.5]}, "tokens"),
        ({"tokens": [5]}, "not both"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": "x" * 9000}, "limit 8192"),
    ],
)
def test_bad_input_fails_its_sender_alone_and_changes_nothing(oracle, wrong, named):
    with oracle.rt.spawn() as neighbour, oracle.rt.spawn("Be brief.") as chat:
        busy, before = neighbour.submit("Hello", **exactly(20)), (chat.tokens, chat.options)
        with pytest.raises(kv.InvalidRequest, match=named):
            chat.generate(**{"prompt": "Hello"} | wrong)
        assert (chat.tokens, chat.options) == before
        assert len(busy.result().tokens) == 20


def test_set_options_is_all_or_nothing_and_call_options_do_not_stick(rt):
    chat = rt.spawn(max_tokens=3, ignore_eos=True)
    with pytest.raises(kv.InvalidRequest):
        chat.set_options(max_tokens=9, top_p=2)
    assert len(chat.generate("Hi", max_tokens=np.int64(5)).tokens) == 5
    assert len(chat.generate().tokens) == 3
    chat.tell(kv.SetOptions(max_tokens=4))
    assert len(chat.ask(kv.Generate(tokens=np.array([5, 6]))).tokens) == 4


def test_tell_is_refused_when_full_while_ask_waits(tiny):
    with kv.start(tiny, mailbox_size=2) as rt:
        chat = rt.spawn()
        busy = chat.submit("Hello", **LONG)
        until(busy.deltas)
        chat.tell(kv.SetOptions(seed=1))
        chat.tell(kv.Rewind(turns=5))
        with pytest.raises(kv.Overloaded):
            chat.tell(kv.SetOptions(seed=2))

        async def ask_then_cancel():
            await asyncio.gather(chat.aio.set_options(top_k=3), chat.aio.cancel())

        asyncio.run(ask_then_cancel())
        assert (busy.result().finish_reason, chat.options.seed, chat.options.top_k) == ("cancelled", 1, 3)
        assert [e.message for e in rt.events() if isinstance(e, kv.events.MessageFailed)] == ["Rewind"]


def test_closing_gives_every_message_an_outcome(rt):
    chat = rt.spawn()
    running, queued = chat.submit("Hello", **LONG), chat.submit("More")
    until(running.deltas)
    chat.close()
    chat.close()
    assert running.result().finish_reason == "cancelled"
    for late in (queued.result, chat.generate, chat.fork):
        with pytest.raises(kv.Closed):
            late()
    assert chat.messages[-1]["content"] == running.result().text
    assert (rt.conversations, rt.stats().devices[0].kv.device) == ([], 0)


async def test_leaving_a_stream_keeps_exactly_what_was_read(rt, oracle):
    chat, read = rt.spawn(), []
    async with chat.aio.stream("Hello", **exactly(60)) as turn:
        async for delta in turn:
            read.append(delta)
            if len(read) == 3:
                break
        until(lambda: rt.stats().devices[0].generated_tokens == 60)  # The device does not wait for us.
    assert turn.reply.finish_reason == "cancelled"
    assert turn.reply.tokens == [token for delta in read for token in delta.tokens]
    assert chat.messages[-1]["content"] == turn.reply.text == "".join(delta.text for delta in read)
    oracle.check(chat, "More")


def test_with_nothing_delivered_the_whole_turn_rolls_back(rt):
    chat = rt.spawn("Be brief.")
    before = chat.tokens, chat.messages
    with chat.stream("Hello", **LONG) as turn:
        until(lambda: rt.stats().devices[0].generated_tokens)
    assert (turn.reply.tokens, chat.tokens, chat.messages) == ([], *before)


def test_cancel_then_generate_at_once(rt, oracle):
    chat = rt.spawn()
    first = chat.submit("Hello", **LONG)
    until(first.deltas)
    first.cancel()
    oracle.check(chat, "More")
    assert chat.messages[1]["content"] == first.result().text


async def test_asking_from_inside_a_stream_raises_until_it_is_read(rt):
    chat = await rt.aio.spawn()
    async with chat.stream("Hello", **exactly(5)) as turn:
        for blocked in (chat.rewind, chat.fork, lambda: chat.submit("Later", max_tokens=1)):
            with pytest.raises(kv.InvalidRequest, match="stream block"):
                await blocked()
        assert [delta async for delta in turn]
        await chat.rewind()
    assert turn.reply.finish_reason == "length"
    async with chat.stream("Hello", **LONG) as turn:
        await anext(turn)
        await chat.cancel()
        assert [delta async for delta in turn] == []


def test_a_stream_raises_its_error_once(rt):
    with pytest.raises(kv.ContextOverflow), rt.spawn().stream("x" * 9000) as turn:
        list(turn)


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_cancelling_the_caller_cancels_the_reply(rt, library):
    chat = await rt.aio.spawn()
    if library == "asyncio":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(chat.generate("Hello", **LONG), 0.05)
    else:
        with anyio.move_on_after(0.05):
            await chat.generate("Hello", **LONG)
    assert (chat.stats().state, rt.stats().devices[0].running) == ("idle", 0)


def test_a_timeout_keeps_what_was_generated(rt):
    chat = rt.spawn()
    reply = chat.generate("Hello", timeout=0.3, **LONG)
    assert reply.finish_reason == "timeout"
    assert chat.tokens[reply.usage.prompt_tokens :] == reply.tokens != []


async def test_500_cancels_at_random_points(rt, oracle):
    generator = random.Random(0)

    async def impatient(chat):
        for _ in range(50):
            async with chat.stream(
                tokens=ids(generator.randint(1, 12), generator.random()), **exactly(9)
            ) as turn:
                for _ in range(generator.randrange(4)):
                    await anext(turn, None)
                await asyncio.sleep(generator.choice([0, 0, 0.001]))

    chats = [rt.spawn("Be brief.") for _ in range(10)]
    await asyncio.gather(*(impatient(chat.aio) for chat in chats))
    for chat in chats:
        oracle.check(chat)
        chat.close()
    assert_balanced(rt)
    assert rt.stats().devices[0].kv.device == 0


def test_feed_returns_raw_logits(rt):
    chat, tokens = rt.spawn(), ids(300)
    every = chat.feed(tokens, logits="all")
    assert (every.shape, chat.kv_length) == ((300, rt.vocab_size), 300)
    chat.rewind(to=100)
    assert chat.feed(tokens[100:200], logits=None) is None
    np.testing.assert_allclose(chat.feed(tokens[200:]), every[-1], atol=0.05)


def test_errors_survive_pickling():
    assert str(pickle.loads(pickle.dumps(kv.ContextOverflow(1, 2, 3)))) == str(kv.ContextOverflow(1, 2, 3))
