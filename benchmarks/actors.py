"""What the actor layer costs: `python -m benchmarks.actors [NAME ...]`. Run it on a quiet machine."""

import asyncio
import gc
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import psutil

import kvactors as kv
from kvactors.backends.runner import Backend
from kvactors.engine.jobs import Free
from kvactors.kvcache.base import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = Iterator[tuple[str, str]]
_random = random.Random(0)


def start(**settings: object) -> kv.BlockingRuntime:
    """Without speculation, which random prompts would flatter with their loops."""
    return kv.start(MODEL, devices=["CPU"], speculate=False, **settings)


def noise(count: int) -> list[int]:
    return [_random.randrange(100, 40_000) for _ in range(count)]


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def fed(rt: kv.BlockingRuntime, count: int, length: int) -> list[kv.BlockingConversation]:
    chats = [rt.spawn(ignore_eos=True) for _ in range(count)]
    for chat in chats:
        chat.feed(noise(length), logits=None)
    return chats


def decode(chats: list[kv.BlockingConversation], tokens: int) -> float:
    """Seconds for all of them to add that many tokens."""
    return timed(
        lambda: [p.result() for p in [chat.submit(tokens=noise(1), max_tokens=tokens) for chat in chats]]
    )


def rewind() -> Figures:
    for engine in ("paged", "stateful"):
        with start(engine=engine) as rt:
            (chat,) = fed(rt, 1, 2048)
            rewinds, after, plain = [], [], []
            for _ in range(30):
                plain.append(timed(lambda chat=chat: chat.feed(noise(1))))
                rewinds.append(timed(lambda chat=chat: chat.rewind(to=2046)))
                after.append(timed(lambda chat=chat: chat.feed(noise(1))))
            took, *steps = (statistics.median(seconds) * 1000 for seconds in (rewinds, after, plain))
            yield (
                f"Rewind at 2,048 tokens, {engine}",
                "{:.2f} ms; next token {:.1f} ms, otherwise {:.1f}".format(took, *steps),
            )


def batching() -> Figures:
    with start(engine="paged") as paged, start(engine="stateful") as stateful:
        crowds = [fed(rt, 16, 128) for rt in (paged, stateful)]
        rounds = [[16 * 24 / decode(chats, 24) for chats in crowds] for _ in range(3)]
    together, in_turn = map(statistics.median, zip(*rounds, strict=True))
    yield (
        "16 conversations, paged against stateful",
        f"{together:.0f} and {in_turn:.0f} tok/s, {together / in_turn:.1f}x",
    )


def overhead() -> Figures:
    """Against greedy decoding straight on the same backend, while its worker is idle."""

    def bare(backend: Backend, logs: list[list[int]], steps: int) -> float:
        cache, slots = backend.cache, [backend.cache.open() for _ in logs]
        for slot, log in zip(slots, logs, strict=True):
            cache.align(slot, log)
            cache.activate(slot, len(log), 0)
        tokens, started = noise(len(logs)), time.perf_counter()
        for _ in range(steps):
            rows = [Row(slot, [token], 1) for slot, token in zip(slots, tokens, strict=True)]
            for slot in slots:
                cache.reserve(slot, 1)
            tokens = backend.run(rows).argmax(axis=1).tolist()
            for row in rows:
                cache.commit(row.slot, row.tokens)
        seconds = time.perf_counter() - started
        for slot in slots:
            cache.close(slot)
        return seconds

    with start(engine="paged") as rt:
        worker = rt._ctx.router.workers[0]
        for count, steps in ((1, 64), (16, 48)):
            chats, ratios = fed(rt, count, 128), []
            logs = [chat.tokens for chat in chats]
            for _ in range(9):
                worker.call(Free(2**62)).result()  # It has now obeyed the rewinds.
                alone = bare(worker.engine._backend, logs, steps)
                ratios.append(decode(chats, steps) / alone)
                for chat in chats:
                    chat.rewind(to=128)
            yield (
                f"Actors against a bare engine loop, {count} at once",
                f"{statistics.median(ratios) - 1:+.1%}",
            )


def stalls() -> Figures:
    async def talk(rt: kv.Runtime, prompt: str) -> None:
        async with (await rt.spawn()).stream(prompt, max_tokens=48, temperature=0.8, top_p=0.95) as turn:
            async for _ in turn:
                pass

    async def longest(rt: kv.Runtime) -> float:
        prompts = [f"Write about the number {n}." for n in range(16)] + [
            "Summarise: " + "ebb and flow, " * 500
        ]
        crowd, worst = asyncio.gather(*(talk(rt, prompt) for prompt in prompts)), 0.0
        while not crowd.done():
            started = time.perf_counter()
            await asyncio.sleep(0.001)
            worst = max(worst, time.perf_counter() - started - 0.001)
        await crowd
        return worst

    with start() as rt:
        yield "Longest event loop stall, 17 streams", f"{asyncio.run(longest(rt.aio)) * 1000:.1f} ms"


def forks() -> Figures:
    with start(engine="paged") as rt:
        (chat,) = fed(rt, 1, 2048)
        copies, before = 100 * chat.stats().kv.device, resident()
        seconds = [timed(chat.fork) for _ in range(100)]
        yield "Paged fork at 2,048 tokens", f"{statistics.median(seconds) * 1000:.2f} ms"
        idle = resident() - before
        decode(rt.conversations[1:], 1)
        shares = idle / copies, (resident() - before) / copies
        yield "100 forks against 100 copies", "{:.2%}; {:.1%} once each has diverged".format(*shares)


def idlers() -> Figures:
    with start(engine="paged") as rt:
        (talker,) = fed(rt, 1, 128)

        def step() -> float:
            seconds = []
            for _ in range(7):
                seconds.append(decode([talker], 32) / 32)
                talker.rewind(to=128)
            return statistics.median(seconds) * 1000

        rt.spawn("Be brief.").generate("Hello there!", max_tokens=8)
        alone, before = step(), resident()
        for number in range(10_000):
            chat = rt.spawn("Be brief.")
            chat.append(f"Hello there, from visitor {number}!")
        yield "Memory for each of 10,000 idle actors", f"{(resident() - before) / 10_000 / 1000:.1f} KB"
        yield "A step beside none and 10,000", f"{alone:.1f} and {step():.1f} ms"


def scaling() -> Figures:
    for count in (100, 1000):
        with start(engine="paged") as rt:
            decode(fed(rt, 64, 8), 2)  # Buffers for a full batch are a fixed cost.
            chats, before = [rt.spawn(ignore_eos=True) for _ in range(count)], resident()
            busy = rt.stats().devices[0].busy_seconds
            pending = (chat.submit(tokens=noise(8), max_tokens=8) for chat in chats)
            seconds = timed(lambda pending=pending: [each.result() for each in list(pending)])
            millis, megabytes = seconds / count / 16 * 1000, (resident() - before) / count / 1e6
            outside = millis * (1 - (rt.stats().devices[0].busy_seconds - busy) / seconds)
            each = f"{millis:.2f} ms a token, {outside:.3f} of it outside inference; {megabytes:.2f} MB each"
            yield f"{count:,} conversations, 8 tokens in and 8 out", each


def startup() -> Figures:
    script = (
        f"import kvactors as kv, os; kv.start({MODEL!r}).spawn().generate('Hi', max_tokens=1); os._exit(0)"
    )
    seconds = [timed(lambda: subprocess.run([sys.executable, "-c", script], check=True)) for _ in range(6)]
    yield "New process to first token, model cached", f"{statistics.median(seconds[1:]):.2f} s"


BENCHMARKS = {f.__name__: f for f in (rewind, batching, overhead, stalls, forks, idlers, scaling, startup)}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        for row in BENCHMARKS[sys.argv[1]]():
            print("| {} | {} |".format(*row), flush=True)
    else:  # Each in a process of its own, so that one's memory does not hide another's.
        for name in sys.argv[1:] or BENCHMARKS:
            subprocess.run([sys.executable, "-m", "benchmarks.actors", name], check=True)
