import logging
import random
import threading
from collections import Counter

import numpy as np
import pytest

import kvactors as kv
from kvactors.backends import inference
from kvactors.backends.runner import Backend, Fault
from kvactors.workers import worker
from tests.hash_engine import assert_balanced
from tests.helpers import exactly, ids, until

POISON = 258


def talk(rt, rounds):
    chats = [rt.spawn(temperature=1, seed=n, **exactly(12)) for n in range(6)]
    for turn in range(rounds):
        for pending in [chat.submit(tokens=ids(4, 10 * turn + n)) for n, chat in enumerate(chats)]:
            yield pending.result().tokens
        for chat in chats:
            chat.rewind(to=min(len(chat.tokens), 9 + turn % 5))


def test_1000_faults_change_no_seeded_reply(tiny, hashed, caplog):
    caplog.set_level(logging.ERROR, "kvactors")
    generator, grace = random.Random(0), Counter()

    def unreliable(label, rows):
        # A fault is followed by a sound warm-up and two sound steps. A device that failed more often
        # would be retired, and a request that met only faults would be taken for their cause.
        grace[label] -= 1
        if grace[label] < 0 and generator.random() < 0.5:
            grace[label] = 6
            if error := generator.choice([None, RuntimeError("device lost"), Fault("hung")]):
                raise error
            return "nan"
        return None

    with kv.start(tiny, devices=["CPU", "CPU"], max_restarts=10**6, kv_budget=4096) as rt:
        expected = list(talk(rt, 10))
        hashed.hook = unreliable
        while sum(device.restarts for device in rt.stats().devices) < 1000:
            for chat in rt.conversations:
                chat.close()
            assert list(talk(rt, 10)) == expected
        assert_balanced(rt)


@pytest.mark.parametrize("kind", ["throw", "nan"])
def test_on_a_real_backend_a_stream_carries_on_after_a_fault(rt, oracle, monkeypatch, kind):
    calls, run = iter(range(1, 10**6)), Backend.run

    def unreliable(backend, rows):
        logits = run(backend, rows)
        if next(calls) in (5, 20):
            logits[-1, -1] = np.nan
            if kind == "throw":
                raise RuntimeError("device lost")
        return logits

    monkeypatch.setattr(Backend, "run", unreliable)
    chat = rt.spawn()
    with chat.stream(tokens=ids(50), logprobs=5, temperature=1, **exactly(40)) as turn:
        assert sum(len(delta.tokens) for delta in turn) == 40
    oracle.check_reply(chat, turn.reply)
    assert rt.stats().devices[0].restarts == 2
    assert [e.change for e in rt.events() if isinstance(e, kv.events.DeviceChanged)] == ["restarted"] * 2


def test_a_real_inference_past_the_watchdog_is_cancelled(tiny, oracle, monkeypatch):
    # The stock operations take the whole prompt in one inference, which is sure to outlast the limit.
    with kv.start(tiny, engine="paged", kernels="stock", prefill_chunk=8000) as rt:
        limits, infer = iter([0.001]), inference.infer
        monkeypatch.setattr(inference, "infer", lambda request, limit: infer(request, next(limits, limit)))
        oracle.check(rt.spawn(), tokens=ids(6000))
        assert ["hung" in e.reason for e in rt.events() if isinstance(e, kv.events.DeviceChanged)] == [True]


def test_an_inference_that_cannot_be_cancelled_retires_its_device(tiny, oracle, monkeypatch):
    class Deaf:
        start_async = cancel = lambda self: None

        def wait_for(self, milliseconds):
            return False

    with kv.start(tiny, devices=["CPU", "CPU"], kernels="stock") as rt:
        deaf, infer = iter([Deaf()]), inference.infer
        monkeypatch.setattr(inference, "infer", lambda request, limit: infer(next(deaf, request), limit))
        oracle.check(chat := rt.spawn(device="CPU"), "Hello")
        assert (chat.device, rt.stats().devices[0].state) == ("CPU#2", "retired")


def test_a_thread_that_never_returns_is_abandoned_and_does_no_harm_if_it_does(tiny, hashed, monkeypatch):
    monkeypatch.setattr(worker, "CANCEL_GRACE", 0)
    wake, options = threading.Event(), {"temperature": 1, "seed": 1, **exactly(30)}
    with kv.start(tiny, devices=["CPU", "CPU"], watchdog=0.01) as rt:
        expected = rt.spawn(device="CPU#2").generate("Hello", **options).tokens
        hashed.hook = lambda label, rows: label == "CPU" and rows[0].slot.length > 25 and wake.wait()
        chat = rt.spawn(device="CPU")
        pending = chat.submit("Hello", **options)
        until(lambda: chat.device == "CPU#2")
        wake.set()
        assert pending.result().tokens == expected


@pytest.mark.parametrize("how", ["throw", "nan"])
def test_a_request_that_keeps_causing_the_fault_fails_alone(tiny, hashed, how):
    with kv.start(tiny, max_restarts=1) as rt:
        hashed.hook = lambda _, rows: (
            any(r.tokens[:2] == [POISON] * 2 for r in rows) and (how == "nan" or 1 / 0) and how
        )
        for _ in range(3):
            others = [rt.spawn().submit(tokens=ids(5, n), **exactly(200)) for n in range(4)]
            with pytest.raises(kv.DeviceFailed, match="This request"):
                (poisoned := rt.spawn()).generate(tokens=[POISON] * 2)
            assert [len(pending.result().tokens) for pending in others] == [200] * 4
            assert poisoned.tokens == []
        assert rt.stats().devices[0].state == "idle"


def test_past_its_budget_a_device_retires_and_with_none_left_all_can_be_saved(tiny, hashed, tmp_path):
    with kv.start(tiny, devices=["CPU", "CPU"], max_restarts=2) as rt:
        chat = rt.spawn(device="CPU", **exactly(5))
        hashed.hook = lambda label, rows: label == "CPU" and 1 / 0
        chat.generate("Hello")
        assert (chat.device, [d.state for d in rt.stats().devices]) == ("CPU#2", ["retired", "idle"])
        before = chat.messages
        hashed.hook = lambda label, rows: 1 / 0
        for _ in range(2):
            with pytest.raises(kv.DeviceFailed, match="No device is left"):
                chat.generate("More")
        chat.fork().rewind()
        chat.save(tmp_path / "chat.kva")
    hashed.hook = lambda label, rows: None
    with kv.start(tiny) as rt:
        assert rt.load(tmp_path / "chat.kva").messages == before
