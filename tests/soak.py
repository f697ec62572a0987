"""Mixed calls, cancels and faults from several threads: `python -m tests.soak [CALLS] [SEED]`.

It fails on a wrong reply, a call that hangs, or anything that is left over once a round's conversations
are closed: a block, a thread, or a growing number of objects.
"""

import faulthandler
import gc
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kvactors.models import load_model
from tests import exercise
from tests.hash_engine import assert_balanced, install_hash_engine, logits_after
from tests.helpers import until
from tests.tiny import write_tiny_model

CLIENTS = 4
ROUND_SECONDS = 600
"""A round of 5,000 calls that takes longer has hung: every thread's stack is printed."""


def work(client, injector, calls, generator):
    client.spawn(generator)
    while client.calls < calls:
        if generator.random() < 0.03:
            injector.arm(generator)
        getattr(client, generator.choice(client.VERBS))(generator)
        client.check_logs()
    client.close()
    return client.seen + Counter(calls=client.calls)


def run(tiny, hashed, folder, calls, rounds, seed=0, report=lambda totals: None):
    injector, totals = exercise.Injector(hashed), Counter()
    with exercise.start(load_model(tiny, max_context=exercise.CONTEXT), injector, 96, 24, 48) as rt:
        for number in range(rounds):
            with ThreadPoolExecutor(CLIENTS) as pool:
                futures = [
                    pool.submit(
                        work,
                        exercise.Client(rt, folder / f"{n}.kva"),
                        injector,
                        calls / rounds / CLIENTS,
                        random.Random(f"{seed}/{number}/{n}"),
                    )
                    for n in range(CLIENTS)
                ]
            totals = sum((future.result() for future in futures), totals)
            injector.disarm()
            assert_balanced(rt)
            assert rt.conversations == []
            assert {(d.state, d.kv.device, d.kv.host, d.kv.disk) for d in rt.stats().devices} == {
                ("idle", 0, 0, 0)
            }
            report(totals + injector.fired)
    return totals


def main(calls=100_000, seed=0):
    logging.disable()
    rounds, objects, started = max(4, calls // 5000), [], time.monotonic()

    def report(totals):
        faulthandler.dump_traceback_later(ROUND_SECONDS, exit=True)
        logits_after.cache_clear()
        gc.collect()
        objects.append(len(gc.get_objects()))
        memory, threads = psutil.Process().memory_info().rss >> 20, threading.active_count()
        seconds = time.monotonic() - started
        print(f"{seconds:.0f} s, {objects[-1]} objects, {memory} MiB, {threads} threads: {dict(totals)}")

    faulthandler.dump_traceback_later(ROUND_SECONDS, exit=True)
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVACTORS_CACHE", name)
        tiny = write_tiny_model(Path(name, "tiny"))
        run(tiny, install_hash_engine(patch), Path(name), calls, rounds, seed, report)
    until(lambda: not any(thread.name.startswith("kvactors") for thread in threading.enumerate()))
    # The first rounds fill the event log and the prefix caches, which are bounded.
    assert max(objects[rounds // 2 :]) < objects[rounds // 2] + 2000, "objects are leaking"
    print("No wrong reply, hang or leak.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
