"""How fast the machine reads memory, which bounds the decode rate of one conversation."""

from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

MAX_BYTES = 2**30
"""Far more than a processor's caches hold, so a larger buffer reads no slower."""
PASSES = 8
# Each touches one word in a cache line, so that no arithmetic holds it up: in one stream, and in eight.
READERS = (
    lambda part: part.view(np.uint64)[::8].sum(),
    lambda part: np.einsum("i,i,i,i,i,i,i,i->", *part.view(np.int32).reshape(8, -1)[:, ::16]),
)


def read_bandwidth(threads: int, size: int) -> float:
    """Returns the bytes a second of the quickest pass. NumPy runs the readers without the GIL.

    `size` is that of the model's weights, since a small model stays partly in the processor's caches.
    """
    parts = np.ones((threads, min(size, MAX_BYTES) // threads // 4096 * 4096), np.uint8)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for reader in READERS * PASSES:
            started = perf_counter()
            list(pool.map(reader, parts))
            seconds.append(perf_counter() - started)
    return parts.size / min(seconds)
