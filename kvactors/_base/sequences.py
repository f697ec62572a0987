"""Comparing sequences."""

from collections.abc import Sequence


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """How many leading items agree. Compares slices, which is far quicker than a loop over them."""
    a, b = list(a[: len(b)]), list(b[: len(a)])
    if a == b:
        return len(a)
    low, high = 0, len(a)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low
