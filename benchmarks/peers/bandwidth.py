"""How fast the machine reads memory, which bounds the decode rate of one conversation."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

SIZE = 2**30
"""Bytes in a pass: far more than a processor's caches hold."""
PASSES = 8


def read_bandwidth(threads: int) -> float:
    """Bytes a second, in the quickest pass. numpy's `max` is vectorised and runs without the GIL."""
    parts = np.array_split(np.ones(SIZE, np.uint8), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(PASSES):
            started = perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(perf_counter() - started)
    return SIZE / min(seconds)
