"""Kills a busy process at random moments, and checks its store: `python -m tests.crash [KILLS] [SEED]`.

Each conversation's steps follow from its name, so a runtime with no store can repeat them. After a kill, the
stored conversation must equal that repeat at its last acknowledged step, or at the next.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import kvactors as kv
from tests.hash_engine import install_hash_engine
from tests.tiny import write_tiny_model

NAMES = "abcdef"
SETTINGS = {"devices": ["CPU"], "seed": 1, "max_context": 96}
OPTIONS = {"temperature": 2.0, "max_tokens": 4, "ignore_eos": True, "on_overflow": "drop_oldest"}


def exists(rt, name):
    return rt.get(name) is not None or name in rt.stored()


def take_step(rt, name, number):
    """One commit at most."""
    if not exists(rt, name):
        rt.open(name, "is", **OPTIONS)
        return
    chat, draw = rt.open(name), random.Random(f"{name}{number}")
    steps = [
        *[lambda: chat.generate(f"{number}")] * 8,
        *[chat.regenerate, lambda: chat.edit(-2, "of"), lambda: chat.sample("to", n=3)] * 2,
        *[lambda: chat.select(-1, 0), lambda: chat.rewind(keep=draw.random() < 0.5)] * 2,
        *(lambda: chat.set_options(top_k=number + 2), chat.prune, chat.delete),
    ]
    with contextlib.suppress(kv.InvalidRequest):
        draw.choice(steps)()


def state(rt, name):
    if not exists(rt, name):
        return None
    chat = rt.open(name)
    return chat.tree, chat.tokens, chat.options


def work(model, store, counts):
    install_hash_engine(pytest.MonkeyPatch())
    rt = kv.start(model, store=store, max_idle=0, **SETTINGS)  # So that KV is being written too.

    def talk(name, start):
        for number in itertools.count(start):
            take_step(rt, name, number)
            os.write(1, f"{name}\n".encode())

    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(3))
    threads = [threading.Thread(target=talk, args=each) for each in json.loads(counts).items()]
    for thread in threads:
        thread.start()
    threads[0].join()


def run(model, store, kills, seed=0):
    """On the hash engine. Returns how many steps were acknowledged, and how many more were kept."""
    draw, counts, unacknowledged = random.Random(seed), dict.fromkeys(NAMES, 0), 0
    script = "import sys; from tests.crash import work; work(*sys.argv[1:])"
    with kv.start(model, **SETTINGS) as repeat:
        for _ in range(kills):
            command = [sys.executable, "-c", script, str(model), str(store), json.dumps(counts)]
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1]
            ) as child:
                try:
                    acknowledged = [child.stdout.readline() for _ in range(draw.randint(20, 100))]
                    time.sleep(draw.random() / 50)
                    assert child.poll() is None
                finally:
                    child.kill()
                acknowledged += child.stdout.readlines()
            for name in map(str.strip, acknowledged):
                take_step(repeat, name, counts[name])
                counts[name] += 1
            with kv.start(model, store=store, **SETTINGS) as rt:
                for name in NAMES:
                    if state(rt, name) != state(repeat, name):
                        take_step(repeat, name, counts[name])
                        counts[name] += 1
                        unacknowledged += 1
                    assert state(rt, name) == state(repeat, name)
    return sum(counts.values()) - unacknowledged, unacknowledged


def main(kills=30, seed=0):
    install_hash_engine(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["KVACTORS_CACHE"] = folder
        steps, more = run(write_tiny_model(Path(folder, "tiny")), Path(folder, "store"), kills, seed)
    print(f"{kills} kills: all {steps} acknowledged steps were kept, and {more} more, each whole.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
