"""A mark names a conversation's place as text, so that it lasts across forks, checkpoints and restarts.

It is the id of the path's last node. Dots join on the id of that node's parent, the log's length and a
digest of its tokens. Those find the place after its last reply was continued, which changes a node's id,
and tell a compacted context from the whole one.
"""

import hashlib
from collections.abc import Iterator
from itertools import chain

import msgspec

from kvactors.errors import InvalidRequest
from kvactors.history.tree import History, TreeNode


def mark_of(history: History) -> str:
    history = history.cut(history.log.without_half_header())  # The next message replaces such a piece.
    head, tokens = history.head, history.log.tokens
    return f"{_id(head)}.{_id(head.parent)}.{len(tokens)}.{_digest(tokens)}" if head else ""


def find_mark(history: History, mark: str) -> tuple[History, int]:
    """Returns the history that has `mark` on its path, and how many of its tokens come before the mark."""
    own, parent, length, digest = [*mark.split("."), "", "", ""][:4]
    if not own:
        return history.at(None), 0
    nodes, count = history.nodes(), int(length) if length.isdecimal() and len(length) < 19 else 0
    node = next((each for each in nodes if _id(each) == own), None)
    versions = [each for each in nodes if _id(each.parent) == parent]  # The reply may have been continued.
    for state in chain(_states_at(history, node, nodes) if node else (), _states_in(history, versions)):
        if _digest(state.log.tokens[:count]) == digest:
            return state, count
    if node is None:
        raise InvalidRequest(
            "That mark is not in this conversation's tree: it is another's, or was rewound past or pruned."
        )
    return (state := history.at(node)), len(state.log.tokens)


def _states_at(history: History, node: TreeNode, nodes: list[TreeNode]) -> Iterator[History]:
    """Yields each context that the conversation is known to have had while `node` was its last message."""
    if node is history.head:
        yield history
    yield history.at(node)
    for child in (*history.tips, *nodes):
        if child.parent is node and child.splice.base:
            yield history.added_to(child)


def _states_in(history: History, versions: list[TreeNode]) -> Iterator[History]:
    """Yields the log of each of a reply's `versions`, shortest first, and then their earlier contexts."""
    yield from sorted(map(history.at, versions), key=lambda state: len(state.log.tokens))
    for node in versions:
        splice = node.splice
        while splice.earlier:
            splice = msgspec.structs.replace(splice.earlier, version=versions[-1].splice.version + 1)
            yield history.at(TreeNode(node.parent, splice))


def _id(node: TreeNode | None) -> str:
    return node.id.hex() if node else ""


def _digest(tokens: tuple[int, ...]) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(tokens), digest_size=8).hexdigest()
