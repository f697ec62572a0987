"""All that is kept of a conversation, and the checks on one that was read back."""

from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from kvactors.history.tree import History, Natural, Splice, TreeNode
from kvactors.options import Options


class Origin(NamedTuple):
    """The model that a conversation was held with."""

    model: str
    model_fingerprint: str
    tokenizer_fingerprint: str


class Lineage(msgspec.Struct, frozen=True, omit_defaults=True):
    parent: str | None = None
    forked_at: Natural | None = None
    forks: Natural = 0
    """How many forks have been named after this conversation."""
    member: str | None = None
    """Its name within a group."""


NO_LINEAGE = Lineage()


class Record(msgspec.Struct, frozen=True):
    name: str
    history: History
    options: Options
    lineage: Lineage = NO_LINEAGE
    meta: dict[str, Any] = {}
    """The user's JSON data, which the model never sees. It is replaced, never changed in place."""
    revision: int = 0


def read_node(parent: TreeNode | None, splice: Splice, source: bytes = b"") -> TreeNode:
    """Makes a node that was read back. Raises ValueError unless `splice` fits `parent`."""
    if not splice.entries and splice.base is None:
        raise ValueError("a node has no message")
    node = TreeNode(parent, splice, source)
    _check(splice, parent, node.depth)
    if splice.base:
        _check(splice.base, parent, node.depth - 1)
    if splice.earlier:
        read_node(parent, splice.earlier)
    return node


def read_history(head: TreeNode | None, splice: Splice, tips: tuple[TreeNode, ...]) -> History:
    """Makes a history that was read back. Raises ValueError unless `splice` fits `head`."""
    _check(splice, head, head.depth if head else 0)
    return History(splice.onto(head), head, splice.keep, splice.dropped, tips)


def _check(splice: Splice, onto: TreeNode | None, depth: int) -> None:
    entries = splice.entries
    start = entries[0].start if entries else 0
    marks = [0, *(at for e in entries for at in (e.start, e.body, e.stop)), start + len(splice.tokens)]
    if (
        any(a > b for a, b in pairwise(marks))
        or (splice.tokens and not entries)
        or splice.keep > (onto.splice.keep + len(onto.splice.entries) if onto else 0)
        or splice.keep + len(entries) + splice.dropped != depth
    ):
        raise ValueError("its messages do not fit its tokens")
    for entry in entries:
        for logprob in entry.logprobs:
            logprob.unpacked()
