"""Ctrl-C at each line of a start, a use and a close gives KeyboardInterrupt, and leaves no lock or thread."""

import _thread
import contextlib
import gc
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

import kvactors as kv
from kvactors.actors.supervisor import Supervisor
from kvactors.backends.native.pack import Packer
from kvactors.executor.response_queue import ResponseQueue
from kvactors.models import load_model
from tests.helpers import until

WATCHED = ("actors", "api", "threads.py", "local.py")
STRIDE = 7
"""Every place takes 10 s. Set it to 1 after changing how a runtime starts or closes."""
pytestmark = pytest.mark.filterwarnings("ignore:coroutine")  # Recording it would keep the runtime alive.


@pytest.fixture(autouse=True)
def collect_interrupted_coroutines():
    yield
    gc.collect()  # Otherwise they would warn in a later test.


class Interrupter:
    """Raises KeyboardInterrupt at the `at`th distinct place in our code, and `again` calls later."""

    def __init__(self, at, again=None):
        self.at, self.again, self.lines = at, again, set()

    def __enter__(self):
        sys.settrace(self.on_line)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)
        sys.setprofile(None)

    def on_line(self, frame, event, argument):
        path = frame.f_code.co_filename.replace("\\", "/").rpartition("kvactors/")[2]
        if not path.startswith(WATCHED[:2]) and not path.endswith(WATCHED[2:]):
            return None
        # Python checks for signals when a call begins or ends, and never as a `with` block is left.
        if event in ("call", "return") and not frame.f_code.co_name.startswith(("__exit", "<")):
            self.lines.add((path, frame.f_lineno))
            if len(self.lines) == self.at:
                sys.setprofile(None if self.again is None else self.on_call)
                raise KeyboardInterrupt
        return self.on_line

    def on_call(self, frame, event, argument):
        if event == "call" and "kvactors" in frame.f_globals.get("__name__", ""):
            self.again -= 1
            if self.again < 0:
                raise KeyboardInterrupt


def ours():
    return {thread for thread in threading.enumerate() if thread.name.startswith("kvactors")}


@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_ctrl_c_at_any_moment(tiny, hashed, tmp_path, twice):
    model, before = load_model(tiny), ours()

    def program(number):
        with kv.start(model, devices=["CPU"], store=tmp_path) as rt:
            town = rt.group([rt.open("ann")]).fork(f"world {number}")
            town.append("Hi")
            town.generate(max_tokens=2)

    with Interrupter(0) as counted:
        program("counted")
    interrupted = 0
    for at in range(1 + twice, len(counted.lines), STRIDE):
        try:
            with Interrupter(at, at % 7 if twice else None):
                program(at)
        except KeyboardInterrupt:
            interrupted += 1
        until(lambda: ours() <= before or gc.collect() < 0)  # A dropped runtime may lie in a cycle.
    assert interrupted > len(counted.lines) // STRIDE * 0.8
    with kv.start(model, devices=["CPU"], store=tmp_path) as rt:
        assert "ann" in rt.stored()


@pytest.mark.parametrize("first", ["in the block", "in the start"])
def test_a_second_ctrl_c_closes_a_runtime_that_a_traceback_still_holds(tiny, hashed, monkeypatch, first):
    model, before, kept = load_model(tiny), ours(), []

    def interrupt(*_):
        sys.setprofile(second.on_call)
        raise KeyboardInterrupt

    if first == "in the start":
        monkeypatch.setattr("kvactors.api.blocking.BlockingRuntime", interrupt)
    for again in range(4):
        with (
            pytest.raises(KeyboardInterrupt) as raised,
            Interrupter(0, again) as second,
            kv.start(model, devices=["CPU"]) as rt,
        ):
            interrupt(rt)
        assert isinstance(raised.value.__context__, KeyboardInterrupt)
        kept.append(raised)
        until(lambda: ours() <= before)


def test_looking_at_a_runtimes_exit_does_not_close_it(quick):
    with contextlib.ExitStack() as stack:
        assert callable(quick.__exit__)
        stack.enter_context(quick)
        assert not quick._supervisor._unwanted
    assert quick.closed


@pytest.mark.parametrize("door", [kv.Executor, kv.ort.InferenceSession])
def test_a_second_ctrl_c_closes_the_runtime_of_an_executor_or_a_session(tiny, hashed, door):
    before, kept = ours(), []
    for again in range(6):
        with pytest.raises(KeyboardInterrupt) as raised, Interrupter(0, again) as second, door(tiny):
            sys.setprofile(second.on_call)
            raise KeyboardInterrupt
        assert isinstance(raised.value.__context__, KeyboardInterrupt)
        kept.append(raised)
        until(lambda: ours() <= before)


def test_ctrl_c_while_an_executor_waits_to_shut_down_cancels_its_requests(tiny, hashed, monkeypatch):
    before, executor = ours(), kv.Executor(tiny)
    monkeypatch.setattr(ResponseQueue, "drain", Mock(side_effect=KeyboardInterrupt))
    executor.enqueue_request(kv.Request([5, 6], 100, end_id=-1))
    with pytest.raises(KeyboardInterrupt):
        executor.shutdown()
    assert ours() <= before
    with pytest.raises(kv.Closed):
        executor.await_responses()


def test_open_runtime_imports_nothing_in_the_callers_thread_while_its_own_threads_start(tiny):
    """Ctrl-C in a thread that waits for the import lock leaves the lock held."""
    program = """
import sys, threading, trio, kvactors as kv

class Spy:
    def find_spec(self, name, *_):
        if threading.active_count() > 1 and threading.current_thread() is threading.main_thread():
            print(name)

async def main():
    async with kv.open_runtime(sys.argv[1], devices=["CPU"]):
        pass

sys.meta_path.insert(0, Spy())
trio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tiny], text=True, timeout=120) == ""


def test_ctrl_c_stops_a_first_conversion(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("KVACTORS_CACHE", str(tmp_path))
    closing, shut_down, finish = threading.Event(), Supervisor.shut_down, Packer.finish

    def press_ctrl_c(packer):
        _thread.interrupt_main()
        closing.wait(60)
        finish(packer)

    monkeypatch.setattr(Packer, "finish", press_ctrl_c)
    monkeypatch.setattr(Supervisor, "shut_down", lambda self: (closing.set(), shut_down(self)))
    before = ours()
    with pytest.raises(KeyboardInterrupt):
        kv.start(tiny, devices=["CPU"], kernels="native")
    assert ours() <= before
    assert not list(tmp_path.rglob("packed.bin"))
