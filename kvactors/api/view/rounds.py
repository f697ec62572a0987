"""A group's replies by member and round, and the marks between its rounds.

A member's nth round is its nth reply, with the tool calls and results that led to it.
"""

from collections import Counter
from typing import Any, NamedTuple

from kvactors._base.sequences import common_prefix
from kvactors.actors.actor import Actor
from kvactors.api.group import GroupBase
from kvactors.api.view.tool_calls import readable
from kvactors.history.tree import History, TreeNode

_CELL_CHARACTERS = 120


class _Round(NamedTuple):
    first: int
    last: int
    """The indices in the member's `history` of the round's first reply and its last."""
    text: str
    length: int
    """The log's length after the round."""


class _Member(NamedTuple):
    history: History
    said: list[TreeNode]
    rounds: list[_Round]


class Rounds:
    """Reads committed messages only, and only those members again whose history has changed."""

    def __init__(self) -> None:
        self._members: dict[Actor, _Member] = {}
        self._drawn: tuple[object, list[list[tuple[Any, ...]]]] = None, []

    def rows(self, group: GroupBase[Any], beside: GroupBase[Any] | None) -> list[dict[str, Any]]:
        """Returns each member's cells. Beside another world, a cell may have a mark and the other's text."""
        actors = [actor for each in (group, beside) if each is not None for actor in each._actors.values()]
        if (seen := [(actor, actor.revision) for actor in actors]) != self._drawn[0]:
            self._members = {actor: self._read(actor) for actor in actors}
            partings = {} if beside is None else group.diff(beside)
            cells = []
            for key, actor in group._actors.items():
                theirs = [] if beside is None else self._members[beside._actors[key]].rounds
                cells.append(_cells(self._members[actor].rounds, theirs, partings.get(key)))
            self._drawn = seen, cells
        return [
            {"name": key, "busy": actor.replying is not None, "cells": own}
            for (key, actor), own in zip(group._actors.items(), self._drawn[1], strict=True)
        ]

    def mark(self, group: GroupBase[Any], keep: int) -> dict[str, str | None]:
        """Returns the mark at which every member has had `keep` rounds at most."""
        members = {key: self._read(actor) for key, actor in group._actors.items()}
        dropped = {key: [each.text for each in member.rounds[keep:]] for key, member in members.items()}
        mark: dict[str, str | None] = {**group.mark()}
        for key, member in members.items():
            if (cut := _cut(member, keep, dropped)) < len(member.said):
                mark[key] = parent.id.hex() if (parent := member.said[cut].parent) else None
        return mark

    def depth(self, group: GroupBase[Any], key: str, number: int) -> int | None:
        """Returns where on its path a member's reply of that round is, if it has one."""
        member = self._read(group._actors[key])
        return member.said[member.rounds[number].last].depth - 1 if number < len(member.rounds) else None

    def _read(self, actor: Actor) -> _Member:
        history = actor.history
        if (known := self._members.get(actor)) is not None and known.history is history:
            return known
        said, rounds = history.said(), list[_Round]()
        for index, node in enumerate(said):
            if node.entry.role == "assistant":
                first = rounds.pop().first if rounds and said[index - 1].entry.role == "tool" else index
                text, length = readable(node.entry), node.splice.entries[0].start + len(node.splice.tokens)
                rounds.append(_Round(first, index, text, length))
        return _Member(history, said, rounds)


def _cells(ours: list[_Round], theirs: list[_Round], parting: int | None) -> list[tuple[Any, ...]]:
    cells: list[tuple[Any, ...]] = [(_excerpt(each.text), each.length) for each in ours]
    for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own.text != other.text:
            start = own.text.rfind(" ", 0, common_prefix(own.text, other.text)) + 1
            cells[number] = _excerpt(own.text, start), own.length, "differs", _excerpt(other.text, start)
        elif parting is not None and parting <= own.last:
            cells[number] = *cells[number], "reached"
    return cells


def _excerpt(text: str, start: int = 0) -> str:
    """Returns what a cell has room for. Replies that differ are shown from the word where they part."""
    return "…" * bool(start) + text[start : start + _CELL_CHARACTERS]


def _cut(member: _Member, keep: int, dropped: dict[str, list[str]]) -> int:
    """Returns how many messages stay. The next round's prompt goes, as does a dropped reply that it heard."""
    kept, entries = member.rounds[:keep], [node.entry for node in member.said]
    start = kept[-1].last + 1 if kept else 0
    cut = member.rounds[keep].first if keep < len(member.rounds) else len(entries)
    speakers = [(entry.fields or {}).get("name", "") for entry in entries[:cut]]
    heard = Counter(speakers[:start])
    for index in range(start, cut):
        heard[speaker := speakers[index]] += 1
        # The count tells a dropped reply from a kept one that has the same words.
        if heard[speaker] > keep and any(text in entries[index].content for text in dropped.get(speaker, ())):
            return index
    is_prompt = start < cut < len(entries) and entries[cut - 1].role == "user" and speakers[-1] not in dropped
    return cut - is_prompt
