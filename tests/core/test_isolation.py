"""No request harms another: not by its size, its callbacks, its reader or its device."""

import asyncio
import functools
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import kvactors as kv
from kvactors.tokenizer.tokenizer import Tokenizer
from kvactors.workers import router, worker
from tests.helpers import LONG, exactly, ids, until


@pytest.fixture
def start(tiny, hashed):
    return functools.partial(kv.start, tiny, devices=["CPU"], kv_budget=2**16)


@pytest.fixture
def gate():
    """An event that is set at the latest when the test ends."""
    event = threading.Event()
    yield event
    event.set()


def hold_device(hashed, gate):
    """Returns an event that is set once an inference has stopped at `gate`."""
    held = threading.Event()
    hashed.hook = lambda label, rows: held.set() or gate.wait(60)
    return held


def doubled(depth):
    return functools.reduce(lambda inner, _: [inner, inner], range(depth), [0] * 1000)


HUGE = "x" * 300_000


@pytest.mark.parametrize(
    "send",
    [
        lambda chat: chat.append("", role="assistant", tool_calls=[{"arguments": HUGE}]),
        lambda chat: chat.append("Hi", role=HUGE),
        lambda chat: chat.append("Hi", **{HUGE: 1}),
        lambda chat: chat.generate("Hi", template_args={"tools": HUGE}),
        lambda chat: chat.set_options(template_args={"tree": doubled(50)}),
        lambda chat: chat.set_options(template_args={"same": [HUGE] * 10_000}),
        lambda chat: chat.generate(tokens=range(10**12)),
        lambda chat: chat.feed(np.broadcast_to(5, 10**11)),
        lambda chat: chat.feed([5] * 9000),
        lambda chat: chat.generate("Hi", stop_tokens=[[5] * 100_000]),
        lambda chat: chat.choose("Hi", [f"{n:5000}" for n in range(1000)]),
        lambda chat: chat.score(HUGE),
        lambda chat: chat.fork(name=HUGE),
        lambda chat: chat.move(HUGE),
        lambda chat: chat.save(HUGE),
        lambda chat: chat.rewind(to=10**5000),
    ],
)
def test_every_part_of_a_message_has_a_limit_and_the_error_is_short(oracle, send):
    with oracle.rt.spawn("Be brief.") as chat:
        before = chat.tokens, chat.options
        with pytest.raises(kv.InvalidRequest) as refused:
            send(chat)
        assert len(str(refused.value)) < 1000
        assert (chat.tokens, chat.options) == before


@pytest.mark.parametrize(
    "slow",
    [
        lambda rt, text: rt.encode(text),
        lambda rt, text: rt.spawn().generate(text, max_tokens=1),
        lambda rt, text: rt.spawn().append("a", name=text),
        lambda rt, text: rt.spawn("a").score(text),
        lambda rt, text: rt.spawn().choose("a", ["b", text]),
    ],
)
def test_others_are_served_while_a_long_text_is_tokenised(start, gate, monkeypatch, slow):
    encoding, inside = Tokenizer._encoding, threading.Event()

    def held(self, text, controls):
        if threading.current_thread().name != "kvactors-supervisor" and not inside.is_set() and armed:
            inside.set()
            gate.wait(60)
        return encoding(self, text, controls)

    armed = False
    monkeypatch.setattr(Tokenizer, "_encoding", held)
    with start() as rt:
        bystander, spawned = rt.spawn(), rt.spawn("a")
        monkeypatch.setattr(rt, "spawn", lambda *_: spawned)
        armed, thread = True, threading.Thread(target=slow, args=(rt, "word " * 600))
        thread.start()
        assert inside.wait(30)
        assert bystander.submit("Hello", **exactly(2)).result(30).tokens
        gate.set()
        thread.join()


@pytest.mark.parametrize("kind", ["add_delta_callback", "add_done_callback"])
def test_callbacks_that_block_hold_up_no_other_reply_or_callback(start, hashed, gate, kind):
    with start(stream_timeout=0.05) as rt:
        hold_device(hashed, go := threading.Event())
        blocked = [rt.spawn().submit("Hello", **exactly(5)) for _ in range(3)]
        for pending in blocked:
            getattr(pending, kind)(lambda _: gate.wait(60))
        other, seen = rt.spawn().submit("Hello", **exactly(30)), []
        other.add_delta_callback(seen.append)
        go.set()
        assert other.result(30).tokens == [token for delta in seen for token in delta.tokens]
        assert [len(pending.result(30).tokens) for pending in blocked] == [5] * 3
        gate.set()


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, ValueError])
def test_whatever_a_callback_raises_is_only_logged(start, hashed, gate, caplog, error):
    def fail(_):
        if threading.current_thread() is not threading.main_thread():
            raise error

    with start(on_event=fail, trace=["steps"]) as rt:
        hold_device(hashed, gate)
        pending, called = rt.spawn().submit("Hello", **exactly(4)), []
        pending.add_delta_callback(fail)
        pending.add_done_callback(fail)
        pending.add_done_callback(called.append)
        gate.set()
        assert len(pending.result(30).tokens) == 4
        until(lambda: called == [pending])
        assert (len(rt.spawn().generate("Hello", **exactly(2)).tokens), rt.stats().devices[0].restarts) == (
            2,
            0,
        )
    assert all(f"{what} failed" in caplog.text for what in ("delta callback", "done callback", "listener"))


def test_a_stalled_reader_shows_blocks_no_save_and_is_ended_only_for_waiting_mail(start, tmp_path):
    with start(stream_timeout=0.25) as rt:
        chat = rt.spawn(name="slow")
        with chat.stream("Hello", **exactly(40)) as turn:
            read = [next(turn)]
            until(lambda: chat.stats().state == "stalled")
            read.append(next(turn))
            later = chat.submit("More", **exactly(2))
            until(later.done)
            assert list(turn) == []
        assert (turn.reply.finish_reason, chat.messages[1]["content"]) == (
            "timeout",
            "".join(delta.text for delta in read),
        )
    with start(stream_timeout=600) as rt:
        chat = rt.spawn(name="slow")
        with chat.stream("Hello", **exactly(40)) as turn:
            first = next(turn)
            saver = threading.Thread(target=rt.save, args=[tmp_path])
            saver.start()
            saver.join(30)
            assert not saver.is_alive()
            assert len(first.tokens) + sum(len(delta.tokens) for delta in turn) == 40
        assert rt.restore(tmp_path)[0].messages[-1]["content"] == first.text


def test_a_reader_that_stops_at_the_last_delta_holds_nothing(start):
    with start(stream_timeout=600) as rt, (chat := rt.spawn()).stream("Hello", max_tokens=1) as turn:
        next(turn)
        until(chat.submit("More", max_tokens=1).done)
        assert turn.reply.finish_reason == "length"


async def test_a_task_started_inside_a_stream_block_waits_its_turn(start):
    with start() as rt:
        chat = await rt.aio.spawn()
        async with chat.stream("Hello", **exactly(6)) as turn:
            later = asyncio.create_task(chat.fork())
            await asyncio.sleep(0)
            assert [delta async for delta in turn]
        assert (await later).tokens == chat.tokens


def test_verbs_that_need_no_device_do_not_wait_for_a_step(start, hashed, gate):
    with start() as rt:
        chat, talker = rt.spawn(), rt.spawn()
        chat.generate("Hello", **exactly(3))
        held = hold_device(hashed, gate)
        busy, other = talker.submit("Hello", **LONG), rt.spawn().submit("Hello", **LONG)
        assert held.wait(30)
        steps, twin = rt.stats().devices[0].steps, chat.fork()
        twin.rewind()
        twin.redo()
        twin.append("More")
        twin.close()
        talker.cancel()
        assert rt.spawn().generate("Hello", timeout=0.01).finish_reason == "timeout"
        assert (busy.done(), other.done(), rt.stats().devices[0].steps) == (True, False, steps)
        gate.set()


@pytest.mark.parametrize(
    "verb", [lambda c: c.choose("Which?", ["a", "b"]), lambda c: c.score("a"), lambda c: c.feed(ids(9))]
)
def test_choose_score_and_feed_honour_the_timeout(start, hashed, gate, verb):
    with start() as rt:
        chat = rt.spawn("Be brief.", timeout=0.05)
        before = chat.tokens
        hold_device(hashed, gate)
        with pytest.raises(kv.TimedOut, match=r"0\.05 s"):
            verb(chat)
        gate.set()
        assert chat.tokens == before


def test_a_device_that_hangs_while_it_is_rebuilt_is_retired(start, hashed, gate, monkeypatch):
    monkeypatch.setattr(worker, "CANCEL_GRACE", 0)
    with start(watchdog=0.01) as rt:
        hashed.hook, hashed.build_hook = lambda label, rows: 1 / 0, lambda label: gate.wait(60)
        hurried, patient = rt.spawn().submit("Hello", timeout=0.2), rt.spawn().submit("Hello")
        assert hurried.result(30).finish_reason == "timeout"
        with pytest.raises(kv.DeviceFailed, match="did not answer"):
            patient.result(30)
    assert not gate.is_set()


def test_a_crowd_with_schemas_uses_a_fixed_number_of_threads(start):
    with start() as rt:
        before, most = threading.active_count(), 0
        for pending in [rt.spawn().submit("Hi", regex="[a-c]{3}") for _ in range(100)]:
            most = max(most, threading.active_count())
            assert len(pending.result().text) == 3
    assert most <= before + 8


def test_a_rebalance_looks_at_few_jobs_and_at_none_that_are_pinned(start, hashed, gate, monkeypatch):
    looks = []
    monkeypatch.setattr(router, "finish_time", lambda w, need: looks.append(w) or w.label != "CPU")
    with start(devices=["CPU", "CPU"], max_batch=1) as rt:
        hold_device(hashed, gate)
        for device, most in (("CPU", 0), (None, 2 * router.REBALANCE_BATCH)):
            wanted = rt.stats().devices[0].queued + 199
            for _ in range(200):
                rt.spawn(device=device).submit(tokens=[5])
            until(lambda wanted=wanted: rt.stats().devices[0].queued >= wanted)
            counted = []

            async def count(counted=counted):
                looks.clear()
                rt._ctx.router.rebalance()
                counted.append(len(looks))

            rt._ctx.start_task(count)
            until(lambda counted=counted: counted)
            assert counted == [most]
        gate.set()


def test_many_alternatives_take_little_memory_in_the_log(start):
    with start() as rt:
        chat = rt.spawn(logprobs=256, **exactly(40))
        first = chat.generate("Hello")
        assert list(chat.spans[-1].logprobs) == first.logprobs
        tracemalloc.start()
        try:
            chat.generate("More")
            # The runtime's threads may hold the reply's own objects for a moment longer.
            until(lambda: tracemalloc.get_traced_memory()[0] < 40 * 256 * sys.getsizeof((0, 0.0)))
        finally:
            tracemalloc.stop()
