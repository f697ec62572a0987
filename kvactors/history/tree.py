"""A conversation's tree of messages, and its place in it.

As in git, a node knows only its parent, and a tree is whatever its tips can reach. All of it is immutable:
a verb works out the next `History`, and nothing changes until the actor commits it.

A node's *own log* is the one that ended in its message. A compaction, an overflow or a cut can then change
the context without adding a message. The next node keeps that context as its `base`. If the path is left
first, a *bookmark* keeps it: a tip that has a base and no message.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import Annotated, Any, NamedTuple

import msgspec

from kvactors._base.chat_messages import RAW
from kvactors.errors import InvalidRequest
from kvactors.history.transcript import Entry, Transcript, turn_starts
from kvactors.replies import Node

MAX_REDOS = 64
Natural = Annotated[int, msgspec.Meta(ge=0)]


class Splice(msgspec.Struct, frozen=True, omit_defaults=True):
    """A log, as the first `keep` entries of another log and what follows them.

    That is usually one new message. It is more where a template rewrote earlier messages, and the whole
    context where `drop_oldest` narrowed it.
    """

    keep: Natural = 0
    entries: tuple[Entry, ...] = ()
    tokens: tuple[int, ...] = ()
    dropped: Natural = 0
    """How many fewer entries the log has than the path has nodes. `History.in_context` tells which."""
    version: Natural = 0
    """For a node, its rank by age among its siblings."""
    base: "Splice | None" = None
    """For a node, the context that it was added to, unless that was its parent's own log."""
    earlier: "Splice | None" = None
    """For a reply that was continued in a changed context, its splice before that. Marks may point there."""

    @classmethod
    def of(cls, log: Transcript, keep: int, stop: int, dropped: int, **of_node: Any) -> "Splice":
        """Returns the splice that ends a log as the first `stop` entries of `log` do."""
        entries = log.entries[keep:stop]
        end = log.entries[stop].start if stop < len(log.entries) else None
        tokens = log.tokens[entries[0].start : end] if entries else ()
        return cls(keep, entries, tokens, dropped, **of_node)

    def every_token(self) -> Iterator[int]:
        """Yields its own tokens, and those of the splices that it holds."""
        return chain(self.tokens, *(each.every_token() for each in (self.base, self.earlier) if each))

    def onto(self, node: "TreeNode | None") -> Transcript:
        """Returns the log that this splice makes of `node`'s."""
        entries, tokens, wanted = [self.entries], [self.tokens], self.keep
        for each in ancestry(node):
            if not wanted:
                break
            if (count := wanted - (splice := each.splice).keep) > 0:
                own = splice.entries
                end = own[count].start - own[0].start if count < len(own) else None
                entries.append(own[:count])
                tokens.append(splice.tokens[:end])
                wanted = splice.keep
        return Transcript(*(tuple(chain.from_iterable(reversed(parts))) for parts in (tokens, entries)))  # type: ignore[arg-type]


class TreeNode:
    """One message, with the log that ended in it as a splice onto its parent's."""

    __slots__ = ("_id", "_source", "depth", "parent", "replies", "splice")

    def __init__(self, parent: "TreeNode | None", splice: Splice, source: bytes = b"") -> None:
        """`source` is what a stored splice was decoded from. A later release might encode it otherwise."""
        self.parent, self.splice, self._source, self._id = parent, splice, source, b""
        self.depth: int = 1 if parent is None else parent.depth + 1
        self.replies: int = parent.replies if parent else 0
        """How many of the conversation's own replies the path has, up to and including this node."""
        self.replies += bool(splice.entries) and self.entry.is_own_reply

    @property
    def entry(self) -> Entry:
        return self.last_message.splice.entries[-1]

    @property
    def last_message(self) -> "TreeNode":
        """The node itself, or for a bookmark its parent."""
        return self if self.splice.entries or self.parent is None else self.parent

    @property
    def id(self) -> bytes:
        """A digest of the node and its ancestors, worked out when it is first needed."""
        if not self._id:
            for node in reversed([*takewhile(lambda each: not each._id, ancestry(self))]):
                node._id = node_id(node.parent._id if node.parent else None, node.encoded())
        return self._id

    def encoded(self) -> bytes:
        """Returns the bytes that the node's id is a digest of."""
        return self._source or msgspec.msgpack.encode(self.splice)

    def log(self) -> Transcript:
        return self.splice.onto(self.parent)

    def describe(self, selected: bool) -> Node:
        entry, offset = self.entry, self.splice.entries[0].start
        return Node(
            id=self.id.hex(),
            parent=None if self.parent is None else self.parent.id.hex(),
            role=entry.role,
            content=entry.content,
            fields=dict(entry.fields or {}),
            tokens=self.splice.tokens[entry.body - offset : entry.stop - offset],
            selected=selected,
        )


def node_id(parent: bytes | None, encoded_splice: bytes) -> bytes:
    return hashlib.blake2b((parent or bytes(16)) + encoded_splice, digest_size=16).digest()


def ancestry(node: TreeNode | None) -> Iterator[TreeNode]:
    """Yields `node`, its parent, and so on."""
    while node is not None:
        yield node
        node = node.parent


class History(NamedTuple):
    log: Transcript = Transcript()
    """What the model sees."""
    head: TreeNode | None = None
    """The end of the current path."""
    kept: int = 0
    """How many leading entries `log` is known to share with the head's own log."""
    dropped: int = 0
    tips: tuple[TreeNode, ...] = ()
    """The ends of the other paths, in the order in which they were left."""
    undone: tuple["History", ...] = ()
    """The histories that the latest rewinds left, for redo."""

    @property
    def splice(self) -> Splice:
        """The change from the head's own log to `log`."""
        return Splice.of(self.log, self.kept, len(self.log.entries), self.dropped)

    @property
    def _base(self) -> Splice | None:
        """The `base` of a node that is added now."""
        own_entries = self.head.depth - self.head.splice.dropped if self.head else 0
        return None if self.kept == len(self.log.entries) == own_entries else self.splice

    @property
    def just_compacted(self) -> bool:
        """Whether the context was compacted after the last message was added."""
        return bool(self.head and (own := _summaries(self.log)) and own != _summaries(self.head.log()))

    def lost_since(self, earlier: "History") -> int:
        """Returns how many more of the path's messages are out of the context than in `earlier`."""
        now, then = (each.dropped + len(_summaries(each.log)) for each in (self, earlier))
        return max(0, now - then)

    def path(self) -> list[TreeNode]:
        return [*ancestry(self.head)][::-1]

    def said(self) -> list[TreeNode]:
        """Returns the path's messages, without ids that stand outside any."""
        return [node for node in self.path() if node.entry.role != RAW]

    def in_context(self) -> list[TreeNode | None]:
        """Returns the node of each of the log's entries. A summary has none."""
        return list(self._nodes_backwards())[::-1]

    def _nodes_backwards(self) -> Iterator[TreeNode | None]:
        """Yields the node of each of the log's entries, from the last to the first.

        The messages that left the context lie right after a system message, or after the user's message
        of a tool loop, and none of them has that message's role. So the nearest node with the role is it.
        """
        nodes = ancestry(self.head)
        for entry in reversed(self.log.entries):
            yield None if entry.summary else next(node for node in nodes if node.entry.role == entry.role)

    def nodes(self) -> list[TreeNode]:
        """Returns every message of the tree, depth first, with older versions first."""
        children: dict[TreeNode | None, list[TreeNode]] = {}
        seen: set[TreeNode] = set()
        for tip in (self.head, *self.tips):
            for node in ancestry(tip and tip.last_message):
                if node in seen:
                    break
                seen.add(node)
                children.setdefault(node.parent, []).append(node)
        ordered, stack = [], _by_age(children.get(None, []))[::-1]
        while stack:
            ordered.append(node := stack.pop())
            stack += _by_age(children.get(node, []))[::-1]
        return ordered

    def message(self, index: int) -> TreeNode:
        said = self.said()
        if not -len(said) <= index < len(said):
            raise InvalidRequest(f"There is no message {index}: the history has {len(said)}.")
        return said[index]

    def versions(self, index: int) -> list[tuple[TreeNode, TreeNode]]:
        """Returns each version of a message, oldest first, with the end of the last path through it.

        One past the last message, they are the versions of what might follow.
        """
        return [(child, end.last_message) for child, end in self._ends(index)]

    def _ends(self, index: int) -> list[tuple[TreeNode, TreeNode]]:
        """Does what `versions` does, but an end may be a bookmark."""
        said = self.said()
        parent = (said[-1] if said else None) if index == len(said) else self.message(index).parent
        ends = {child: tip for tip, child in _through(parent, (*self.tips, *filter(None, [self.head])))}
        return [(child, ends[child]) for child in _by_age(list(ends))]

    def advanced(self, log: Transcript) -> "History":
        """Moves on to `log`: the present log with messages added, or its last one continued or replaced."""
        old, new = self.log.entries, log.entries
        known = same = len(old)
        while same and (same > len(new) or old[same - 1] is not new[same - 1]):
            same -= 1
        head, keep, version, base, earlier = self.head, min(self.kept, same), 0, self._base, None
        # A message that the template only spells anew keeps its node. The next node's splice has that.
        respelled = len(new) > known > 0 and old[-1].message() == new[known - 1].message()
        if head is not None and same < known and not respelled:
            earlier = head.splice if base else head.splice.earlier
            keep, version, base = min(keep, head.splice.keep), head.splice.version, head.splice.base
            head, known = head.parent, known - 1
        for index in range(known, len(new)):
            taken = {child.splice.version for _, child in _through(head, self.tips)}
            if taken and (version in taken or known == len(old)):
                version = max(taken) + 1
            splice = Splice.of(
                log, keep, index + 1, self.dropped, version=version, base=base, earlier=earlier
            )
            head, keep, version, base, earlier = TreeNode(head, splice), index + 1, 0, None, None
        return History(log, head, keep, self.dropped, self.tips)

    def narrowed(self, log: Transcript) -> "History":
        """Takes `log`, which lacks older messages, as the context. They stay on the path."""
        if log is self.log:
            return self
        dropped = self.dropped + len(self.log.entries) - len(log.entries)
        tips = self._left() if self._base else self.tips  # A bookmark keeps the context for its marks.
        return self._replace(log=log, kept=0, dropped=dropped, tips=tips)

    def uncompacted(self, *, keep: bool) -> "History":
        """Goes back to the head's own log. With `keep`, the compacted contexts stay as bookmarks."""
        plain = self.at(self.head)
        others = tuple(tip for tip in plain.tips if tip.last_message is not self.head)
        return plain if keep else plain._replace(tips=others)

    def undoing(self, left: "History") -> "History":
        """Returns this history as the result of a rewind from `left`, to which redo goes back."""
        return self._replace(undone=(*left.undone[1 - MAX_REDOS :], left._replace(undone=())))

    def without_turns(self, count: int, *, keep: bool) -> "History":
        """Goes back `count` turns, to the context as it was before them. With `keep`, they stay as a tip."""
        path = self.path()
        starts = turn_starts([node.entry for node in path])
        if not 0 <= count <= len(starts):
            raise InvalidRequest(f"Cannot rewind {count} turns: the conversation has {len(starts)}.")
        if not count:
            return self
        first = path[starts[-count]]
        return self.added_to(first)._replace(tips=self._tips_after_cut(first, keep))

    def redone(self) -> "History":
        if not self.undone:
            raise InvalidRequest("There is no rewind to undo: none was made, or something was added since.")
        return self.undone[-1]._replace(undone=self.undone[:-1])

    def forked(self, log: Transcript) -> "History":
        """Returns the current path alone, as far as `log` goes."""
        return self.pruned().cut(log)

    def pruned(self) -> "History":
        return self._replace(tips=(), undone=())

    def before(self, node: TreeNode) -> "History":
        """Prepares for another version of `node`. A reply's prompt stays as it was made to fit."""
        if node.entry.role != "assistant":
            return self.added_to(node)
        log, splice = node.log(), node.splice
        return History(
            log.before(len(log.entries) - 1), node.parent, splice.keep, splice.dropped, self._left()
        )

    def added_to(self, node: TreeNode) -> "History":
        """Goes to the context that `node` was added to. The current path stays as a tip."""
        if (base := node.splice.base) is None:
            return self.at(node.parent)
        tips = tuple(tip for tip in self._left() if tip.splice.entries or tip is not node)
        return History(base.onto(node.parent), node.parent, base.keep, base.dropped, tips)

    def selected(self, index: int, number: int) -> "History":
        versions = self._ends(index)
        if not -len(versions) <= number < len(versions):
            raise InvalidRequest(f"Message {index} has no version {number}: it has {len(versions)}.")
        if (end := versions[number][1]) is self.head:
            return self
        return self.at(end) if end.splice.entries else self.added_to(end)

    def at(self, node: TreeNode | None) -> "History":
        """Goes to `node` and its own log. The current path stays as a tip."""
        tips = tuple(tip for tip in self._left() if tip is not node)
        if node is None:
            return History(tips=tips)
        log = node.log()
        return History(log, node, len(log.entries), node.splice.dropped, tips)

    def sampled(self, logs: Sequence[Transcript]) -> "History":
        """Moves on to the first of `logs`. The rest become its alternatives."""
        first = self.advanced(logs[0])
        ends = [first.head]
        for log in logs[1:]:
            ends.append(self._replace(tips=(*self.tips, *filter(None, ends))).advanced(log).head)
        return first._replace(tips=(*self.tips, *filter(None, ends[1:])))

    def _left(self) -> tuple[TreeNode, ...]:
        """Returns the tips as they are once the current path has been left."""
        if (end := self.head) is None:
            return self.tips
        if base := self._base:
            end = TreeNode(end, Splice(dropped=end.depth + 1, base=base))
        return (*(tip for tip in self.tips if (tip.parent, tip.splice) != (end.parent, end.splice)), end)

    def cut(self, log: Transcript, *, keep: bool = False) -> "History":
        """Goes back to `log`, a start of the present one. With `keep`, what is cut off stays as a tip."""
        old, new = self.log.entries, log.entries
        whole = len(new) - bool(new and new[-1] is not old[len(new) - 1])
        if whole == len(old):
            return self
        gone = [node for node in islice(self._nodes_backwards(), len(old) - whole) if node is not None]
        head, kept = self.head, min(self.kept, whole)
        if gone:
            left = islice(ancestry(head), (head.depth if head else 0) - gone[-1].depth + 1)
            head, kept = gone[-1].parent, min(kept, *(node.splice.keep for node in left))
        tips = self._tips_after_cut(gone[-1], keep) if gone else self.tips
        dropped = (head.depth if head else 0) - whole
        rest = History(log.before(whole), head, kept, dropped, tips)
        if whole == len(new):
            return rest
        # What is left of a message is a new node. So is half a header or summary, which follows `rest`.
        log = log.with_last(summary=0)
        base = gone[-1].splice.base if gone and gone[-1].entry.role == new[-1].role else rest._base
        if gone and not keep:
            version = gone[-1].splice.version
        else:
            version = 1 + max((child.splice.version for _, child in _through(head, tips)), default=-1)
        head = TreeNode(head, Splice.of(log, kept, len(new), dropped, version=version, base=base))
        return History(log, head, len(new), dropped, tips)

    def _tips_after_cut(self, first: TreeNode, keep: bool) -> tuple[TreeNode, ...]:
        """Without `keep`, every path through `first` is forgotten."""
        if keep:
            return self._left()
        gone = {tip for tip, child in _through(first.parent, self.tips) if child is first}
        return tuple(tip for tip in self.tips if tip not in gone)


def _summaries(log: Transcript) -> list[tuple[int, str]]:
    return [(entry.summary, entry.content) for entry in log.entries if entry.summary]


def _through(parent: TreeNode | None, tips: Sequence[TreeNode]) -> Iterator[tuple[TreeNode, TreeNode]]:
    """Yields each tip that descends from `parent`, with the child of `parent` that leads to it."""
    depth = 1 if parent is None else parent.depth + 1
    leads_to: dict[TreeNode, TreeNode] = {}
    for tip in tips:
        node, walked = tip, []
        while node.depth > depth and node not in leads_to and node.parent is not None:
            walked.append(node)
            node = node.parent
        node = leads_to.get(node, node)
        leads_to.update(dict.fromkeys(walked, node))
        if node.parent is parent and node.splice.entries:
            yield tip, node


def _by_age(siblings: list[TreeNode]) -> list[TreeNode]:
    return sorted(siblings, key=lambda node: node.splice.version)
