"""A conversation's current path as the chat shows it: messages, their parts, and their other versions."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.api.view.tokens import Spell
from kvactors.history.transcript import Entry, Transcript
from kvactors.history.tree import History, TreeNode
from kvactors.parsers.reply_reader import tool_calls_of
from kvactors.replies import Part

Message = dict[str, Any]
Render = Callable[[str, Part, int | None], list[Any]]
"""Makes blocks of a message's role, one of its parts and, if that may still grow, the part's number."""
_PREVIEW = 120
_UNPLACED = -1
"""The start of a part that is not in the log, so that no rewind cuts through it."""


class _Drawn(NamedTuple):
    node: TreeNode
    entry: Entry | None
    """The message as the log has it, or None if it has left the context."""
    message: Message


class TranscriptView:
    """Describes the messages of a history. Only those that changed since the last call are drawn again."""

    def __init__(self, spell: Spell, parts: Callable[[Transcript, int], list[Part]], render: Render) -> None:
        """`spell` gives each token's text, and `parts` the parts of a log's entry."""
        self._spell, self._parts, self._render = spell, parts, render
        self._drawn: list[_Drawn] = []
        self._shape: object = None
        self._children: dict[TreeNode | None, list[TreeNode]] = {}

    def draw(self, history: History, *, writing: bool) -> dict[str, Any]:
        head, path = history.head, history.path()
        # A reply in progress has a new node each time, in the same place.
        shape = history.tips, head and (head.parent, head.splice.version), writing or head
        if shape != self._shape:
            self._shape, self._children = shape, _children(history)
            self._drawn = [
                each._replace(message=each.message | self._versions(each.node)) for each in self._drawn
            ]
        old, self._drawn, index, log = iter(self._drawn), [], 0, history.log
        for node, position in zip(path, _positions(path, history.dropped), strict=True):
            drawn, entry = next(old, None), None if position is None else log.entries[position]
            if drawn is None or drawn.node is not node or drawn.entry is not entry:
                message = self._message(node, log, position, last=node is head)
                drawn = _Drawn(node, entry, message | {"index": index} | self._versions(node))
            self._drawn.append(drawn)
            index += node.entry.role != RAW
        return {"messages": [each.message for each in self._drawn], "kept": self._kept(history, index)}

    def _message(self, node: TreeNode, log: Transcript, position: int | None, *, last: bool) -> Message:
        said, span = node.entry, None
        parts = list(_unplaced_parts(said))
        if position is not None:
            entry, following = log.entries[position], log.entries[position + 1 : position + 2]
            span = entry.start, entry.body, following[0].start if following else len(log.tokens)
            spelled = "".join(self._spell(log.tokens[span[0] : span[2]]))
            placed = [Part("content", spelled, 0)] if said.role == RAW else self._parts(log, position)
            # A template may leave out the reasoning of earlier replies. The view still shows it.
            kinds = {part.kind for part in placed}
            parts = [part for part in parts if part.kind == "reasoning" and part.kind not in kinds]
            # Decoded alone, a message may have lost the space that it opens with.
            parts += [
                replace(part, start=max(part.start, spelled.find(part.text, part.start))) for part in placed
            ]
        return {
            "id": node.id.hex(),
            "role": said.role,
            "text": parts[0].text if parts and said.role == RAW else said.content,
            "parts": [self._part(said, part, number if last else None) for number, part in enumerate(parts)],
            "span": span,
            "answers": _tool_name(node),
            "ending": _ending(said),
        }

    def _part(self, entry: Entry, part: Part, growing: int | None) -> dict[str, Any]:
        blocks = self._render(entry.role, part, growing)
        return {
            "kind": part.kind,
            "start": part.start,
            "tool": part.call and part.call.name,
            "blocks": blocks,
        }

    def _versions(self, node: TreeNode) -> Message:
        """Returns the number of `node` among its versions, their count, and an earlier equal version."""
        siblings = self._children.get(node.parent, [])
        if node.entry.role == RAW and (
            node in self._children or (node.parent and node.parent.entry.role == RAW)
        ):
            siblings = []  # No index in the history names these raw ids.
        older = [each for each in siblings if each.splice.version < node.splice.version]
        said = node.entry.role, node.entry.content
        same = (n for n, each in enumerate(older) if (each.entry.role, each.entry.content) == said)
        return {"version": len(older), "versions": max(1, len(siblings)), "repeats": next(same, None)}

    def _kept(self, history: History, index: int) -> dict[str, Any] | None:
        """Returns the versions that a rewind kept beyond the end of the path."""
        if history.head not in self._children or (history.head and history.head.entry.role == RAW):
            return None
        following = self._children[history.head]
        return {"index": index, "versions": [(n.entry.role, n.entry.content[:_PREVIEW]) for n in following]}


def _children(history: History) -> dict[TreeNode | None, list[TreeNode]]:
    children: dict[TreeNode | None, list[TreeNode]] = {}
    for node in history.nodes():
        children.setdefault(node.parent, []).append(node)
    return children


def _positions(path: Sequence[TreeNode], dropped: int) -> Iterator[int | None]:
    """For each node, the index of its entry in the log, which lacks the first `dropped` but for system's."""
    positions = itertools.count()
    for node in path:
        gone = dropped > 0 and node.entry.role != "system"
        dropped -= gone
        yield None if gone else next(positions)


def _unplaced_parts(entry: Entry) -> Iterator[Part]:
    if reasoning := (entry.fields or {}).get("reasoning_content"):
        yield Part("reasoning", str(reasoning), _UNPLACED)
    if entry.content:
        yield Part("content", entry.content, _UNPLACED)
    for call in tool_calls_of(entry):
        yield Part("tool_call", json.dumps(call.arguments, ensure_ascii=False), _UNPLACED, call)


def _tool_name(node: TreeNode) -> str | None:
    """For a tool's result, the name of the tool that was called."""
    wanted, asking = (node.entry.fields or {}).get("tool_call_id"), node.parent
    if node.entry.role != "tool":
        return None
    while asking and asking.entry.role == "tool":
        asking = asking.parent
    return (
        next((call.name for call in tool_calls_of(asking.entry) if call.id == wanted), None)
        if asking
        else None
    )


def _ending(entry: Entry) -> tuple[str, str | None] | None:
    """Returns why a reply ended ("cut" if a rewind shortened it), and on which stop string."""
    if entry.role != "assistant":
        return None
    reason = entry.finish_reason or ("cut" if entry.open else "eos")
    return "tool_calls" if reason in ("eos", "stop") and any(
        tool_calls_of(entry)
    ) else reason, entry.stop_string
