"""What the HTTP server costs: `python -m benchmarks.server [rate] [drops] [flood]`, on a quiet machine.

The server runs in a thread of this process, so that both sides of a comparison use one runtime, and its leaks
can be seen. The clients are plain sockets in another process, on loopback. They share the machine's cores
with the model, so they read events as they come but parse them only once the clock has stopped.
"""

import argparse
import json
import multiprocessing
import random
import selectors
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil

import kvactors as kv
from benchmarks.actors import MODEL, Figures
from kvactors.server import create_app
from kvactors.server.serving import Server, bind, listen
from tests.hash_engine import audit
from tests.helpers import until

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: %b\r\nContent-Length: %d\r\n\r\n"
BUSY_KEY, OTHER_KEY = "busy", "other"
MAX_WAIT = 5
"""Steps until one key's first token, whatever another key has asked for."""
LAST_CHUNK = b"\r\n0\r\n\r\n"
WORDS = "salt grain harbour winter ledger tide market copper lantern bridge orchard wool".split()  # noqa: SIM905
_random = random.Random(0)


def request(tokens: int, **more: object) -> dict[str, object]:
    """Each has a prompt of its own, so no lap finds another's in the cache."""
    prompt = f"Write a story about {', '.join(_random.choices(WORDS, k=5))}."
    return {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
        **more,
    }


def send(port: int, body: dict[str, object], key: str = BUSY_KEY) -> socket.socket:
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", port))
    connection.sendall(HEAD % (key.encode(), len(data)) + data)
    return connection


def clients(
    port: int, bodies: list[dict[str, object]], drops: dict[int, float]
) -> tuple[float, list[int], int]:
    """Sends all at once. Client `i` leaves after `drops[i]` seconds, or at its first byte if that is sooner.

    Returns the seconds taken, the tokens that each finished client got, and how many left in mid-stream.
    """
    received, midway = [bytearray() for _ in bodies], 0
    with selectors.DefaultSelector() as selector:
        started = time.perf_counter()
        for index, body in enumerate(bodies):
            selector.register(send(port, body), selectors.EVENT_READ, index)
        while selector.get_map():
            over = set()
            for key, _ in selector.select(0.05 if drops else None):
                received[key.data] += (chunk := key.fileobj.recv(2**16))
                if not chunk or key.data in drops or received[key.data].endswith(LAST_CHUNK):
                    over.add(key)
                    midway += key.data in drops
            if drops:
                elapsed = time.perf_counter() - started
                over |= {key for key in selector.get_map().values() if drops.get(key.data, elapsed) < elapsed}
            for key in over:
                selector.unregister(key.fileobj).fileobj.close()
        seconds = time.perf_counter() - started
    return seconds, [tokens_in(each) for index, each in enumerate(received) if index not in drops], midway


def tokens_in(answer: bytearray) -> int:
    *_, usage, done = (line[6:] for line in answer.splitlines() if line.startswith(b"data: "))
    assert done == b"[DONE]", answer[-300:]
    return json.loads(usage)["usage"]["completion_tokens"]


STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def rate(rt: kv.BlockingRuntime, port: int, pool: Executor, arguments: argparse.Namespace) -> Figures:
    count, tokens = 64, arguments.tokens

    def in_process() -> float:
        bodies, started = [request(tokens) for _ in range(count)], time.perf_counter()
        chats = [rt.spawn(**body) for body in bodies]
        made = [len(pending.result().tokens) for pending in [chat.submit() for chat in chats]]
        seconds = time.perf_counter() - started
        for chat in chats:
            chat.close()
        return sum(made) / seconds

    def served() -> float:
        seconds, made, _ = pool.submit(
            clients, port, [request(tokens, **STREAMED) for _ in range(count)], {}
        ).result()
        return sum(made) / seconds

    served()  # It warms both sides.
    laps, busy = [], server_seconds()
    for lap in range(arguments.laps):
        rates = {side: side() for side in (in_process, served)[:: 1 if lap % 2 else -1]}
        laps.append((rates[in_process], rates[served]))
    ratios = sorted(http / direct for direct, http in laps)
    direct, http = map(statistics.median, zip(*laps, strict=True))
    yield f"{count} replies of {tokens} tokens, submitted in the process", f"{direct:,.0f} tok/s"
    yield f"The same, streamed to {count} clients", f"{http:,.0f} tok/s"
    spread = f"{ratios[0]:.0%} to {ratios[-1]:.0%}"
    yield f"Their ratio, median of {len(laps)} pairs", f"{statistics.median(ratios):.0%} ({spread})"
    each = (server_seconds() - busy) / (len(laps) * count * tokens)
    yield "The server thread's CPU time for a token, with its share of the request", f"{each * 1e6:.0f} µs"


def server_seconds() -> float:
    (server,) = (thread.native_id for thread in threading.enumerate() if thread.name == "http")
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id == server)


def drops(rt: kv.BlockingRuntime, port: int, pool: Executor, arguments: argparse.Namespace) -> Figures:
    """Those that leave ask for endless replies, so one that was not cancelled would still be running."""
    leaving = {index: _random.uniform(0, 3) if index % 4 == 1 else 600.0 for index in range(1, 1000, 2)}
    bodies = [request(10**6 if index in leaving else 4, **STREAMED) for index in range(1000)]
    seconds, made, midway = pool.submit(clients, port, bodies, leaving).result()
    yield "1,000 connections at once", f"{made.count(4)} answered in full, in {seconds:.1f} s"
    yield "Those that dropped", f"{len(leaving) - midway} while queued, {midway} in mid-stream"
    time.sleep(1)
    (worker,), left = rt._ctx.router.workers, len(rt.conversations)
    if not left:
        until(lambda: worker.state == "idle")
    pool_, use = worker.engine._queues.cache.pool, rt.stats().devices[0].kv
    held = use.device + use.host + use.disk
    yield "A second later", f"{left} conversations, {held} bytes of KV held, {pool_.pinned} blocks pinned"
    yield "Faults in the block pool's accounts", ", ".join(audit(worker.engine)) or "none"
    if left or held or audit(worker.engine) or made != [4] * 500:
        raise SystemExit("Something was lost or left behind.")


def flood(rt: kv.BlockingRuntime, port: int, pool: Executor, arguments: argparse.Namespace) -> Figures:
    """Counts steps from before another key connects until it has read its first token, so HTTP counts too."""

    def device() -> kv.DeviceStats:
        return rt.stats(actors=False).devices[0]

    def long_prompt() -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(_random.choices(WORDS, k=1000))}]

    floods = {
        "one request with n=128": [request(10**6, n=128, temperature=1)],
        "256 requests, each with a cache_salt": [request(10**6, cache_salt=str(n)) for n in range(256)],
        "64 prompts of 1,000 words": [request(10**6, messages=long_prompt()) for _ in range(64)],
    }
    for name, bodies in floods.items():
        replies, waits = sum(int(body.get("n", 1)) for body in bodies), []
        with ExitStack() as stack:
            for body in bodies:
                stack.enter_context(send(port, body))
            until(lambda replies=replies: (now := device()).running + now.queued >= replies)
            for _ in range(arguments.laps):
                before = device().steps
                with send(port, request(1, **STREAMED), OTHER_KEY) as connection:
                    assert connection.recv(12) == b"HTTP/1.1 200"
                    waits.append(device().steps - before)
        until(lambda: not rt.conversations)
        yield f"Steps to another key's first token, beside {name}", f"{min(waits)} to {max(waits)}"
        if max(waits) > MAX_WAIT:
            raise SystemExit(f"That is more than {MAX_WAIT}.")


@contextmanager
def serving(rt: kv.BlockingRuntime) -> Iterator[int]:
    server = Server(create_app(rt, [BUSY_KEY, OTHER_KEY]), rt.aio, client_timeout=30, drain_timeout=1)
    with bind("127.0.0.1", 0) as bound:
        listen(bound)
        (thread := threading.Thread(target=server.run, args=([bound],), name="http")).start()
        try:
            yield bound.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def main() -> None:
    benchmarks = {"rate": rate, "drops": drops, "flood": flood}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rate, drops or flood; by default, all")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--laps", type=int, default=5)
    arguments = parser.parse_args()
    with (
        kv.start(arguments.model, devices=["CPU"], engine="paged", speculate=False, kv_budget="512MiB") as rt,
        serving(rt) as port,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        for name in arguments.names or benchmarks:
            for what, figure in benchmarks[name](rt, port, pool, arguments):
                print(f"{what}: {figure}", flush=True)


if __name__ == "__main__":
    main()
