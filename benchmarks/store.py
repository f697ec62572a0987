"""What keeping conversations costs: `python -m benchmarks.store [NAME ...]`. Run it on a quiet machine.

The stores are made in the temporary folder, so that should be on the kind of disk that is of interest.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

import kvactors as kv
from benchmarks.actors import Figures, fed, noise, resident, start, timed
from kvactors.history.transcript import Transcript
from tests.tiny import write_tiny_model


def fill(model: Path, store: Path, count: int) -> None:
    """With conversations that each have a system prompt and ids of their own. It goes straight to the
    database, a thousand to a commit, as spawning them would take minutes."""
    with kv.start(model, devices=["CPU"], store=store) as rt:
        record, database = rt.spawn("Be brief.")._actor.committed, rt._ctx.persistence.database
        log, tokenizer = record.history.log, rt._ctx.processor.tokenizer

        def own(number: int) -> Transcript:
            return log.with_raw([*number.to_bytes(3), *range(40, 100)], tokenizer, new_turn=True)

        for first in range(0, count, 1000):
            numbers = range(first, first + 1000)
            database.create(
                [
                    replace(
                        record,
                        name=f"user-{n}",
                        history=record.history.advanced(own(n)),
                        meta={"title": f"Talk {n}"},
                    )
                    for n in numbers
                ]
            ).result()


def measure_open(model: str, store: str, count: str) -> None:
    """In a new process. A first runtime without a store has paid for what is not the store's."""
    kv.start(model, devices=["CPU"]).close()
    before, started = resident(), time.perf_counter()
    rt = kv.start(model, devices=["CPU"], store=store, max_idle=100)
    assert len(rt.open("user-999").tokens) > 60
    seconds = time.perf_counter() - started
    listing, searching = timed(rt.catalog), timed(partial(rt.catalog, "talk 999"))
    for number in range(0, int(count), max(1, int(count) // 2000)):
        rt.open(f"user-{number}")
    print(f"{seconds:.2f} s; {(resident() - before) / 1e6:.0f} MB more after opening up to 2,000 of them")
    print(f"{listing:.2f} s, and {searching:.2f} s")


def many(folder: Path) -> Figures:
    model = write_tiny_model(folder / "tiny")
    for count in (1000, 100_000):
        fill(model, store := folder / str(count), count)
        script = "import sys; from benchmarks.store import measure_open; measure_open(*sys.argv[1:])"
        said = subprocess.check_output([sys.executable, "-c", script, model, store, str(count)], text=True)
        opening, listing = said.splitlines()
        yield f"Starting a tiny model on {count:,} stored conversations, and opening one", opening
        yield "Listing them all with their meta, and then searching them", listing


def crowd(folder: Path) -> Figures:
    def talk(rt: kv.BlockingRuntime) -> float:
        def work() -> None:
            chats = [rt.spawn(max_tokens=16, ignore_eos=True) for _ in range(16)]
            for each in [chat.submit(tokens=noise(8)) for _ in range(2) for chat in chats]:
                each.result()

        return timed(work)

    with start() as plain, start(store=folder) as kept:
        ratios = []
        for lap in range(8):
            seconds = {rt: talk(rt) for rt in (plain, kept)[:: 1 if lap % 2 else -1]}
            ratios.append(seconds[kept] / seconds[plain] - 1)
    low, middle, high = (f(ratios[1:]) for f in (min, statistics.median, max))
    yield "A store's cost to 16 new conversations of two turns", f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"


def select(folder: Path) -> Figures:
    for store in (None, folder):
        with start(store=store) as rt:
            history = [{"role": ("user", "assistant")[n % 2], "content": f"Line {n}."} for n in range(40)]
            chat = rt.spawn(messages=history, temperature=1, max_tokens=16, ignore_eos=True)
            chat.sample("Go on.", n=2)
            seconds = [timed(partial(chat.select, -1, 1 - n % 2)) for n in range(100)]
            assert chat.kv_length == len(chat.tokens) - 1
            label = (
                f"Selecting a cached alternative after 41 messages, {'with' if store else 'without'} a store"
            )
            yield label, f"{statistics.median(seconds) * 1000:.2f} ms"


def forks(folder: Path) -> Figures:
    with start() as rt:
        (root,) = fed(rt, 1, 256)
        for each in [root.fork().submit(tokens=noise(1), max_tokens=2) for _ in range(49)]:
            each.result()
        held = rt.stats().devices[0].kv.device
        rt.save(folder)
    written = sum(path.stat().st_size for path in folder.iterdir())
    yield "A checkpoint of 50 diverged forks", f"{written / held:.2f} times their {held / 1e6:.0f} MB of KV"


BENCHMARKS = {f.__name__: f for f in (many, crowd, select, forks)}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch:
            for row in BENCHMARKS[name](Path(scratch)):
                print("| {} | {} |".format(*row), flush=True)
