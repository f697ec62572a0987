"""Memory for the weights and the KV cache, which every step reads from end to end."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
HUGE_PAGE = 2 * 2**20


def mapped(descriptor: int, size: int) -> Bytes:
    """A private map of a file, or of zeros for descriptor -1. It is only address space until it is used."""
    memory = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Fewer TLB misses make a step about a tenth quicker. A kernel may be built without huge pages.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
