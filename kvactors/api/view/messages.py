"""A conversation's current path as the chat shows it: messages, their parts, and their other versions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvactors._base.chat_messages import RAW
from kvactors.actors.context import RuntimeContext
from kvactors.api.view.tokens import Spell
from kvactors.api.view.tool_calls import arguments_text, calls_json, readable, unanswered
from kvactors.history.transcript import Entry, Transcript
from kvactors.history.tree import History, TreeNode
from kvactors.parsers.reply_reader import tool_calls_of
from kvactors.replies import Part

Message = dict[str, Any]
Render = Callable[[str, Part, int | None], list[Any]]
"""Makes blocks of a message's role, one of its parts and, if that may still grow, the part's number."""
_PREVIEW = 120
_SUMMARY = {
    "role": "summary",
    "heading": "summary",
    "index": None,
    "version": 0,
    "versions": 1,
    "repeats": None,
}
_UNPLACED = -1
"""The start of a part that is not in the log, so that no rewind cuts through it."""


class _Drawn(NamedTuple):
    node: TreeNode
    entry: Entry | None
    """The message as the log has it, or None if it has left the context."""
    message: Message


class TranscriptView:
    """Describes the messages of a history. Only those that changed since the last call are drawn again."""

    def __init__(self, spell: Spell, ctx: RuntimeContext, render: Render) -> None:
        self._spell, self._ctx, self._render = spell, ctx, render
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
        positions = {node: position for position, node in enumerate(history.in_context())}
        for node in path:
            drawn, position = next(old, None), positions.get(node)
            entry = None if position is None else log.entries[position]
            if drawn is None or drawn.node is not node or drawn.entry is not entry:
                message = self._message(node.entry, log, position, last=node is head)
                message |= {"index": index, "depth": node.depth - 1, "answers": _tool_name(node)}
                drawn = _Drawn(node, entry, message | self._versions(node))
            self._drawn.append(drawn)
            index += node.entry.role != RAW
        messages = [each.message for each in self._drawn]
        if (position := positions.get(None)) is not None:
            # A summary has no node. It is shown after the messages that it stands for.
            following = (at for at, node in enumerate(path) if positions.get(node, -1) > position)
            summary = self._message(log.entries[position], log, position, last=False)
            messages.insert(next(following, len(path)), summary | _SUMMARY)
        return {"messages": messages, "kept": self._kept(history, index)}

    def _message(self, said: Entry, log: Transcript, position: int | None, *, last: bool) -> Message:
        span, parts = None, list(_unplaced_parts(said))
        if position is not None:
            entry, following = log.entries[position], log.entries[position + 1 : position + 2]
            span = entry.start, entry.body, following[0].start if following else len(log.tokens)
            spelled = "".join(self._spell(log.tokens[span[0] : span[2]]))
            placed = (
                [Part("content", spelled, 0)]
                if said.role == RAW
                else self._ctx.processor.parts(log, position)
            )
            # A template may leave out the reasoning of earlier replies. The view still shows it.
            kinds = {part.kind for part in placed}
            parts = [part for part in parts if part.kind == "reasoning" and part.kind not in kinds]
            # Decoded alone, a message may have lost the space that it opens with.
            parts += [
                replace(part, start=max(part.start, spelled.find(part.text, part.start))) for part in placed
            ]
        return {
            "role": said.role,
            "heading": heading(said),
            "text": parts[0].text if parts and said.role == RAW else said.content,
            "calls": calls_json(said),
            "parts": [self._part(said, part, number if last else None) for number, part in enumerate(parts)],
            "span": span,
            "ending": _ending(said, self._ctx.router.context),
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
        said = _said(node.entry)
        same = (n for n, each in enumerate(older) if _said(each.entry) == said)
        return {"version": len(older), "versions": max(1, len(siblings)), "repeats": next(same, None)}

    def _kept(self, history: History, index: int) -> dict[str, Any] | None:
        """Returns the versions that a rewind kept beyond the end of the path."""
        if history.head not in self._children or (history.head and history.head.entry.role == RAW):
            return None
        following = self._children[history.head]
        return {"index": index, "versions": [(n.entry.role, readable(n.entry)[:_PREVIEW]) for n in following]}


def heading(entry: Entry) -> str:
    """Returns a message's role, followed by its speaker's name if it has one."""
    return " · ".join(filter(None, [entry.role, (entry.fields or {}).get("name")]))


def _children(history: History) -> dict[TreeNode | None, list[TreeNode]]:
    children: dict[TreeNode | None, list[TreeNode]] = {}
    for node in history.nodes():
        children.setdefault(node.parent, []).append(node)
    return children


def _said(entry: Entry) -> tuple[object, ...]:
    return entry.role, (entry.fields or {}).get("reasoning_content"), readable(entry)


def _unplaced_parts(entry: Entry) -> Iterator[Part]:
    if reasoning := (entry.fields or {}).get("reasoning_content"):
        yield Part("reasoning", str(reasoning), _UNPLACED)
    if entry.content:
        yield Part("content", entry.content, _UNPLACED)
    for call in tool_calls_of(entry):
        yield Part("tool_call", arguments_text(call), _UNPLACED, call)


def _tool_name(node: TreeNode) -> str | None:
    """Returns the name of the tool whose result `node` is, if it is one."""
    if node.entry.role != "tool":
        return None
    left = unanswered(node)
    return next((call.name for place, call in unanswered(node.parent) if (place, call) not in left), None)


def _ending(entry: Entry, context: int) -> tuple[str, str | None] | None:
    """Returns why a reply ended, and on which stop string.

    Beside the finish reasons there are "full", for the context's limit, and "cut", for a rewind.
    """
    if entry.role != "assistant":
        return None
    reason: str = entry.finish_reason or ("cut" if entry.open else "eos")
    if reason in ("eos", "stop") and any(tool_calls_of(entry)):
        reason = "tool_calls"
    return "full" if reason == "length" and entry.stop >= context else reason, entry.stop_string
