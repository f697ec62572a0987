"""Placement: which worker a conversation goes to, and what its KV does when it moves."""

import threading
from types import SimpleNamespace

import pytest

import kvactors as kv
from kvactors.backends import select
from kvactors.workers import metrics
from tests.helpers import LONG, exactly, ids, until


def test_workers_on_one_cpu_get_labels_threads_and_a_share_of_the_crowd(tiny, engine):
    with kv.start(tiny, devices=["CPU", "cpu"], engine=engine, threads=2) as rt:
        assert rt.devices == ["CPU", "CPU#2"]
        assert [worker.plan.threads for worker in rt._supervisor.ctx.router.workers] == [1, 1]
        for pending in [rt.spawn().submit(tokens=ids(20, n), **exactly(30)) for n in range(24)]:
            pending.result()
        assert all(device.generated_tokens for device in rt.stats().devices)


def test_cpu_0_is_the_cpu(tiny):
    with kv.start(tiny, devices=["CPU.0", "CPU"], kernels="stock", threads=2) as rt:
        assert [(w.label, w.plan.threads, w.capabilities.kind) for w in rt._ctx.router.workers] == [
            ("CPU", 1, "paged"),
            ("CPU#2", 1, "paged"),
        ]


def test_the_rate_counts_a_short_reply_wholly_and_only_while_it_is_recent(monkeypatch):
    clock, meter = [100.0], metrics.Meter()
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for total in range(1, 21):
        clock[0] += 0.002
        meter.note_total(total)
    assert meter.tokens_per_second() == 20 / metrics.WINDOW
    clock[0] += 60
    meter.note_total(21)
    assert meter.tokens_per_second() == 1 / metrics.WINDOW


def test_a_conversation_goes_to_its_prefix_and_stays_there(tiny):
    with kv.start(tiny, devices=["CPU", "CPU"]) as rt:
        system = "abc " * 1500
        rt.spawn(system, device="CPU#2").generate("Hi", max_tokens=1)
        chat = rt.spawn(system, max_tokens=1)
        for _ in range(3):
            assert chat.generate("Hello").usage.cached_tokens > len(rt.encode(system))
        assert (chat.device, chat.stats().moves) == ("CPU#2", 0)


@pytest.mark.parametrize(("target", "copied"), [("CPU#2", True), ("CPU#3", False)])
def test_a_move_copies_kv_where_layouts_agree(tiny, engine, oracle, target, copied):
    other = kv.Device("CPU", engine="paged" if engine == "stateful" else "stateful")
    with kv.start(tiny, devices=["CPU", "CPU", other], engine=engine) as rt:
        chat = rt.spawn(device="CPU")
        chat.feed(ids(100))
        chat.move(target)
        assert oracle.check(chat, tokens=[1]).usage.cached_tokens == 100 * copied
        assert (chat.device, chat.stats().moves) == (target, 1)
        until(lambda: rt.stats().devices[0].kv.device == 0)  # A move does not wait for the old device.
        with pytest.raises(kv.InvalidRequest, match="CPU#2, CPU#3"):
            chat.move("GPU")


def test_a_log_that_is_rewritten_as_it_moves_takes_none_of_the_old_logs_kv(tiny, engine, oracle):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"{n * 7919} is"} for n in range(20)]
    with kv.start(tiny, devices=["CPU", "CPU"], engine=engine, max_context=128) as rt:
        chat = rt.spawn("Be brief.", messages=history, on_overflow="drop_oldest")
        oracle.check(chat, "Hello")
        before, home = chat.tokens, chat.device
        next(worker for worker in rt._ctx.router.workers if worker.label == home).load += 1e6
        reply = oracle.check(chat, "Which number came first, and which last? " * 2)
        assert (chat.device != home, chat.tokens[: len(before)] != before) == (True, True)
        assert 0 < reply.usage.cached_tokens < 30
        oracle.check(rt.spawn(device=chat.device), tokens=chat.tokens[:-3])


def test_waiting_work_moves_to_an_idle_device_unless_it_is_pinned(tiny, hashed):
    with kv.start(tiny, devices=["CPU", "CPU"], max_batch=1, capacity_policy="static_batch") as rt:
        first, second = rt._supervisor.ctx.router.workers
        gates = {"CPU": threading.Event(), "CPU#2": threading.Event()}
        hashed.hook = lambda label, rows: gates[label].wait(0.02)
        pinned = [rt.spawn(device=device) for device in ("CPU", "CPU", "CPU#2")]
        blockers = [chat.submit(tokens=[5], **LONG) for chat in pinned]
        second.load += 1e6  # So that all the rest queue on the first.
        free = [rt.spawn() for _ in range(6)]
        pending = [chat.submit(tokens=ids(5, n), **exactly(3)) for n, chat in enumerate(free)]
        until(lambda: first.backlog == 8)
        second.load -= 1e6
        first.load += 1e6
        gates["CPU#2"].set()
        blockers[2].cancel()
        assert [len(each.result().tokens) for each in pending] == [3] * 6
        assert [chat.device for chat in (pinned[1], *free)] == ["CPU"] + ["CPU#2"] * 6


def test_a_device_that_cannot_compile_is_skipped_only_if_it_was_not_asked_for(tiny, monkeypatch, caplog):
    choose = select._first_that_works
    monkeypatch.setattr("openvino.Core.available_devices", ["CPU", "NPU"])
    monkeypatch.setattr(
        select, "_first_that_works", lambda *args: choose(*args) if args[1].kind == "CPU" else 1 / 0
    )
    monkeypatch.setattr(kv.backends.host, "free_memory", lambda: 2**30)
    with kv.start(tiny, weights="int4-sym") as rt:
        assert rt.devices == ["CPU"]
        assert rt.stats().devices[0].kv_budget > 0.24 * 2**30  # The NPU's share is the CPU's again.
    assert "Skipping NPU" in caplog.text
    with pytest.raises(kv.ModelError, match="NPU cannot run"):
        kv.start(tiny, devices=["CPU", "NPU"])


def test_stats_and_events_tell_what_happened(rt):
    chat = rt.spawn(name="a", **exactly(5))
    replies = [chat.generate(tokens=ids(40)), chat.generate(tokens=[7])]
    chat.rewind()
    ((device,), (actor,)) = rt.stats().devices, rt.stats().actors
    assert (device.generated_tokens, device.cached_tokens, device.conversations) == (10, 44, 1)
    assert (actor.generated_tokens, actor.cached_tokens, actor.kv_length, actor.ttft) == (
        10,
        44,
        45,
        replies[1].ttft,
    )
    events = rt.events()
    assert [getattr(event, "change", None) or event.usage for event in events] == [
        "spawned", replies[0].usage, replies[1].usage, "rewound",
    ]  # fmt: skip
    assert rt.events(after=events[-2].id) == events[-1:]
    for _ in range(4200):
        chat.rewind(turns=0)
    assert len(rt.events()) == 4096
