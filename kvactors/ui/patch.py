"""The difference between two JSON trees. static/live_widget.js applies it.

JSON Patch cannot append to a string, which is most of what a streaming reply does.
"""

from collections.abc import Iterator
from typing import Any

from kvactors._base.sequences import common_prefix

Path = tuple[str | int, ...]
Step = tuple[Any, ...]
"""("set", path, value), ("drop", path), ("append", path, text) or ("tail", path, kept, new items)."""


def diff(old: Any, new: Any, path: Path = ()) -> Iterator[Step]:
    if old is new or old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (("drop", (*path, key)) for key in old.keys() - new.keys())
        for key, value in new.items():
            yield from diff(old[key], value, (*path, key)) if key in old else [("set", (*path, key), value)]
    elif isinstance(old, list) and isinstance(new, list):
        kept = common_prefix(old, new)
        # Records are patched where they stand. Anything else is cheaper to send again.
        while kept < min(len(old), len(new)) and isinstance(new[kept], dict):
            yield from diff(old[kept], new[kept], (*path, kept))
            kept += 1
        if kept < max(len(old), len(new)):
            yield "tail", path, kept, new[kept:]
    elif isinstance(old, str) and isinstance(new, str) and new.startswith(old):
        yield "append", path, new[len(old) :]
    else:
        yield "set", path, new
