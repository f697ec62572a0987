"""Tokenizes a long text in overlapping windows, as a tokenizer takes hundreds of bytes for each character."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

WINDOW, MARGIN = 2**14, 2**10
"""In characters. Tokens within a margin of a window's edge may depend on what lies beyond it."""
_COMPARED = 8


def encode_in_windows(encode: Callable[[str], Any], text: str) -> tuple[list[int], Sequence[int]]:
    """Returns the ids that `encode(text)` has, and the offset at which each one ends.

    Two windows must agree on the tokens where they are joined. If they do not, the text is encoded whole.
    """
    ids, ends, start, size = list[int](), array("q"), 0, WINDOW
    while True:
        encoding = encode(text[start : start + size])
        new_ids, new_ends = encoding.ids, [start + end for _, end in encoding.offsets]
        known, is_last = bisect_right(new_ends, ends[-1]) if ids else 0, start + size >= len(text)
        sure = len(new_ids) if is_last else bisect_right(new_ends, start + size - MARGIN)
        joint = slice(max(0, known - _COMPARED), known)
        agree = (new_ids[joint], new_ends[joint]) == (ids[-_COMPARED:], list(ends[-_COMPARED:]))
        if not agree or (sure <= known and not is_last):
            ids, ends, start, size = [], array("q"), 0, len(text)
            continue
        ids += new_ids[known:sure]
        ends.extend(new_ends[known:sure])
        if is_last:
            return ids, ends
        start = ends[bisect_left(ends, ends[-1] - MARGIN)]
