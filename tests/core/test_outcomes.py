"""Every message gets one outcome, a cancelled verb leaves nothing, and what is accepted can be saved."""

import asyncio
import enum
import itertools
import sys
import threading

import numpy as np
import pytest

import kvactors as kv
from kvactors.templates.log_writer import LogWriter
from tests.hash_engine import assert_balanced
from tests.helpers import exactly


@pytest.fixture
def rt(tiny, hashed):
    with kv.start(tiny, devices=["CPU"], kv_budget=2**16, stream_timeout=0.01) as runtime:
        yield runtime


def interrupted(action, at):
    """Raises KeyboardInterrupt at the `at`-th place where Python checks for signals. Returns if it did."""
    places = itertools.count()

    def check(frame, event, argument):
        if event in ("call", "c_return") and next(places) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(check)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def read_one(chat):
    with chat.stream(tokens=[5], **exactly(3)) as turn:
        next(turn)


def submit_and_cancel(chat):
    pending = chat.submit(tokens=[5], **exactly(3))
    pending.add_delta_callback(id)
    pending.cancel()
    pending.result()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "verb",
    [
        lambda chat: chat.rewind(to=0),
        lambda chat: chat.generate(tokens=[5], max_tokens=1),
        lambda chat: chat.fork().close(),
        read_one,
        submit_and_cancel,
    ],
)
def test_wherever_ctrl_c_lands_the_conversation_goes_on(rt, monkeypatch, verb):
    monkeypatch.setattr("kvactors.actors.actor.READER_TICK", 0.005)
    chat = rt.spawn()
    for at in itertools.count():
        if not interrupted(lambda: verb(chat), at):
            break
        assert chat.submit(tokens=[7], max_tokens=1).result(30).tokens
        chat.rewind(to=0)
    assert at > 30
    for each in rt.conversations:
        each.close()
    assert rt.stats().devices[0].conversations == 0
    assert_balanced(rt)


@pytest.mark.parametrize("verb", ["fork", "spawn", "load", "restore", "complete"])
async def test_a_cancelled_verb_leaves_no_conversation(rt, tmp_path, verb):
    chat = await rt.aio.spawn()
    await chat.generate("Hello", **exactly(9))
    await chat.save(tmp_path / "one.kva")
    await rt.aio.save(tmp_path / "all")
    make = {
        "fork": chat.fork,
        "spawn": lambda: rt.aio.spawn("word " * 600),
        "load": lambda: rt.aio.load(tmp_path / "one.kva"),
        "restore": lambda: rt.aio.restore(tmp_path / "all"),
        "complete": lambda: rt.aio.complete([{"role": "user", "content": "Hello"}], max_tokens=2),
    }[verb]
    cancelled = 0
    for pause in [0, 0, 0.0001, 0.0003, 0.001, 0.003] * 4:
        task = asyncio.create_task(make())
        await asyncio.sleep(pause)
        task.cancel()
        await asyncio.wait([task])
        cancelled += task.cancelled()
        if not task.cancelled() and verb != "complete":
            await (task.result()[0] if verb == "restore" else task.result()).close()
        assert (rt.aio.conversations, rt.stats().devices[0].conversations) == ([chat], 1)
    assert cancelled
    assert_balanced(rt)


async def test_an_append_that_is_cancelled_under_way_is_not_committed(rt, monkeypatch):
    chat, inside, gate, add = await rt.aio.spawn(), threading.Event(), threading.Event(), LogWriter.add
    monkeypatch.setattr(LogWriter, "add", lambda *a, **k: (inside.set(), gate.wait(60), add(*a, **k))[-1])
    task = asyncio.create_task(chat.append("word " * 600))
    await asyncio.to_thread(inside.wait)
    task.cancel()
    await asyncio.sleep(0)
    gate.set()
    await asyncio.wait([task])
    assert chat.tokens == []


@pytest.mark.parametrize("error", [MemoryError("no room"), BaseException("no room")])
def test_an_unforeseen_error_arrives_as_one_of_ours_and_names_its_cause(rt, monkeypatch, error):
    chat = rt.spawn()
    with monkeypatch.context() as patch:
        patch.setattr(LogWriter, "add", lambda *_, **__: (_ for _ in ()).throw(error))
        with pytest.raises(kv.KvActorsError, match=r"Generate failed: \w+: no room") as raised:
            chat.generate("Hello")
    assert raised.value.__cause__ is error
    assert chat.generate("Hello", max_tokens=1).tokens


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


WORD = np.array(["alice"])[0]


@pytest.mark.parametrize(
    "given",
    [
        {"system": WORD, "name": WORD},
        {
            "messages": [
                {"role": "tool", "content": {WORD: [Colour.RED, Level.HIGH, np.float32(1)]}, "name": WORD}
            ]
        },
        {"template_args": {"a": np.array(["b", "c"]), "d": {1: 2**64 - 1}}},
        {"max_tokens": 10**20, "top_k": 10**20, "timeout": float("inf"), "logit_bias": {5: -np.inf}},
        {"name": "family \U0001f468\u200d\U0001f469\u200d\U0001f467"},
        {"name": "\u0645\u06cc\u200c\u0631\u0648\u0645"},
        {"name": "\u5c71\u7530\u3000\u592a\u90ce"},
    ],
)
def test_what_is_accepted_is_saved_and_loaded(rt, tmp_path, given):
    with rt.spawn(**given) as chat:
        chat.generate("Hello", max_tokens=2, logprobs=2)
        rt.save(tmp_path)
    (back,) = rt.restore(tmp_path)
    assert (back.name, back.spans, back.messages, back.options) == (
        chat.name, chat.spans, chat.messages, chat.options,
    )  # fmt: skip


@pytest.mark.parametrize(
    "given",
    [
        {"template_args": {"a": 10**30}},
        {"template_args": {"a": np.array([1j])}},
        {"messages": [{"role": "user", "content": "a", "when": object()}]},
        {"name": "a\u202eb"},
        {"name": "a\nb"},
        {"name": "\ud800"},
    ],
)
def test_what_could_not_be_saved_or_shown_is_refused(rt, given):
    with pytest.raises(kv.InvalidRequest):
        rt.spawn(**given)


@pytest.mark.parametrize("path", ["a\0b", "~no-such-user/a/b\0"])
def test_a_path_that_cannot_exist_is_a_snapshot_error(rt, path):
    for verb in (rt.spawn().save, rt.save, rt.load, rt.restore):
        with pytest.raises(kv.SnapshotError):
            verb(path)


def test_callbacks_have_run_when_the_result_is_there(rt, hashed):
    gate = threading.Event()
    hashed.hook = lambda label, rows: gate.wait(60)
    pending, seen = rt.spawn().submit("Hello", **exactly(20)), []
    pending.add_delta_callback(seen.append)
    pending.add_done_callback(lambda done: seen.append(done.result()))
    gate.set()
    reply = pending.result()
    assert seen == [*pending.deltas(), reply]


@pytest.mark.parametrize(("accepted", "rate"), [(0, 5 / 0.01), (4, 6 / 0.02), (5, 6 / 0.11)])
def test_the_decode_rate_allows_for_drafts_that_came_with_the_first_token(accepted, rate):
    usage = kv.Usage(9, 0, 6, 5, accepted)
    reply = kv.Reply(text="", tokens=[5] * 6, finish_reason="length", usage=usage, ttft=0.1, duration=0.11)
    assert reply.tokens_per_second == pytest.approx(rate)
