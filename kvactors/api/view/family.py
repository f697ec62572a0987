"""Conversations that are related by forking, as the rows of a branch tree."""

from collections.abc import Iterable, Iterator
from typing import Any

from kvactors.actors.actor import Actor
from kvactors.api.view.conversation import Chat

Row = dict[str, Any]
Member = Actor | tuple[int, str]
"""A parent that was closed before the view saw it is known only by its runtime and its name."""


def _id(actor: Actor) -> int:
    return actor.binding.seq_id


class Family:
    """The ancestors of some conversations, and all that descend from those, whoever forked them."""

    def __init__(self) -> None:
        self.actors: dict[int, Actor] = {}
        self._parents: dict[Actor, Member | None] = {}
        self._children: dict[Member | None, list[Member]] = {}

    @property
    def closed(self) -> bool:
        return all(actor.mailbox.closed and not actor.replying for actor in self.actors.values())

    def find(self, chats: Iterable[Chat]) -> None:
        """A closed conversation stays only if it is among `chats`, or is the ancestor of one that stays."""
        given = [chat._actor for chat in chats]
        contexts = {id(actor.ctx): actor.ctx for actor in given}.values()
        living = [actor for ctx in contexts for actor in ctx.registry.living() if not actor.mailbox.closed]
        named = {(id(actor.ctx), actor.name): actor for actor in (*self.actors.values(), *given, *living)}
        parents: dict[Actor, Member | None] = {}
        unlinked = [*given, *living]
        while unlinked:
            if (actor := unlinked.pop()) not in parents:
                known = self._parents.get(actor)
                parent = parents[actor] = known if isinstance(known, Actor) else _parent(actor, named)
                unlinked += [parent] if isinstance(parent, Actor) else []
        children: dict[Member | None, list[Member]] = {}
        for actor in sorted(parents, key=_id):
            children.setdefault(parents[actor], []).append(actor)
        children[None] = list(dict.fromkeys(_root(actor, parents) for actor in given))
        self._children = children
        members = [member for member, _, _ in self._walk() if isinstance(member, Actor)]
        self.actors = {_id(actor): actor for actor in members}
        self._parents = {actor: parents[actor] for actor in members}

    def rows(self) -> list[Row]:
        """Each branch, followed by those that were forked from it. "parent" is a row's index."""
        return [
            self._row(member) | {"parent": parent, "depth": depth} for member, parent, depth in self._walk()
        ]

    def _row(self, member: Member) -> Row:
        if not isinstance(member, Actor):
            length = max(self._row(child)["at"] for child in self._children[member])
            return {"id": None, "name": member[1], "at": 0, "length": length, "state": "closed"}
        return {
            "id": _id(member),
            "name": member.name,
            "at": member.lineage.forked_at or 0,
            "length": member.length,
            "state": "closed" if member.mailbox.closed else "busy" if member.replying else "idle",
        }

    def _walk(self) -> Iterator[tuple[Member, int | None, int]]:
        stack: list[tuple[Member, int | None, int]] = [(root, None, 0) for root in self._children[None][::-1]]
        seen: set[Member] = set()
        while stack:
            member, _, depth = row = stack.pop()
            if member not in seen:
                stack += [(child, len(seen), depth + 1) for child in self._children.get(member, [])[::-1]]
                seen.add(member)
                yield row


def _parent(actor: Actor, named: dict[tuple[int, str], Actor]) -> Member | None:
    if actor.lineage.parent is None:
        return None
    key = id(actor.ctx), actor.lineage.parent
    bearer = named.get(key)
    # A younger bearer of the name only took it over, unless both were opened from a store, in any order.
    return bearer if bearer and (bearer.persistence or _id(bearer) < _id(actor)) else key


def _root(member: Member, parents: dict[Actor, Member | None]) -> Member:
    seen = set()  # Names that were deleted and used again can make a ring.
    while isinstance(member, Actor) and member not in seen and (parent := parents[member]) is not None:
        seen.add(member)
        member = parent
    return member
