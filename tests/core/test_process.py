"""What ordinary processes do: get suspended, fork, drop things without closing them, and exit."""

import os
import subprocess
import sys
import threading
import time

import pytest

import kvactors as kv
from kvactors.workers.watchdog import Watchdog
from tests.helpers import LONG, exactly, until


def test_the_watchdog_counts_time_that_it_saw_pass_and_not_a_suspension(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("kvactors.workers.watchdog.time", type("Time", (), {"monotonic": lambda: clock[0]}))

    def after(seconds):
        clock[0] += seconds
        return watchdog.expired()

    watchdog = Watchdog()
    watchdog.allow(2)
    assert not after(3600)
    assert [after(0.4) for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("holder", ["conversation", "pending", "stream", "executor"])
def test_a_runtime_lives_while_something_refers_to_it_and_no_longer(tiny, hashed, holder):
    before = set(threading.enumerate())
    make, use = {
        "conversation": (lambda: kv.start(tiny).spawn(), lambda it: it.generate("Hi", max_tokens=1)),
        "pending": (lambda: kv.start(tiny).spawn().submit("Hi", **exactly(8)), lambda it: it.result()),
        "stream": (lambda: kv.start(tiny).spawn().stream("Hi", **LONG), lambda it: next(it.__enter__())),
        "executor": (lambda: kv.Executor(tiny), lambda it: it.runtime.spawn().generate("Hi", max_tokens=1)),
    }[holder]
    gate = threading.Event()
    held = make()
    hashed.hook = lambda label, rows: gate.wait(60)
    time.sleep(0.25)  # Long enough for the supervisor to look twice.
    gate.set()
    assert use(held).tokens
    del held
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_forked_child_gets_a_clear_error_and_every_process_exits(tiny):
    script = f"""
import asyncio, os, sys, kvactors as kv
from kvactors.ui import ChatView, Dashboard
rt = kv.start({str(tiny)!r}, kv_budget="16MiB")
chat = rt.spawn()
pending = rt.spawn().submit("Hello", **{LONG})
if not (pid := os.fork()):
    verbs = chat.generate, chat.fork, rt.spawn, pending.result, lambda: asyncio.run(chat.aio.rewind())
    for verb in verbs:
        try:
            verb()
        except kv.Closed as error:
            print("fork" in str(error), end=" ")
    rt.close()
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), len(chat.generate("Hi", max_tokens=1).tokens))
views = ChatView(chat), Dashboard(rt)
next(chat.stream("Left open at exit", **{LONG}).__enter__())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.returncode) == ("True " * 5 + "7 1\n", 0), done.stderr


def test_a_script_whose_start_failed_exits_quietly(tiny, tmp_path):
    (tmp_path / "a file").touch()
    script = f"""
import atexit, time
import kvactors as kv
register = atexit.register
atexit.register = lambda *given: (time.sleep(0.05), register(*given))  # The start fails first.
try:
    kv.start({str(tiny)!r}, devices=["CPU"], store={str(tmp_path / "a file")!r})
except kv.StoreError:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "refused\n")
    assert "Traceback" not in done.stderr


def test_openvinos_converter_and_its_usage_report_are_imported_only_when_asked_for():
    script = """
import sys, kvactors, openvino
print([name for name in sys.modules if "telemetry" in name or ".ovc" in name], hasattr(openvino, "nothing"))
from openvino import convert_model
print(convert_model.__name__)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ | {"CI": "true"})
    assert said.splitlines() == ["['kvactors._base.no_telemetry'] False", "convert_model"]
