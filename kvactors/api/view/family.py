"""Conversations that are related by forking, open or stored, as the rows of a branch tree."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvactors._base.sequences import common_prefix
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.api.view.conversation import Chat
from kvactors.api.view.store import StoreQuery, is_stored, open_stored
from kvactors.errors import InvalidRequest, KvActorsError

if TYPE_CHECKING:
    from kvactors.store.catalog import StoredConversation
    from kvactors.store.database import Database

Row = dict[str, Any]
BranchId = int | str
"""An open conversation's `branch_id`, or the name of one that is only in the store."""
_LOGS_READ = 100
"""How many stored members' logs are read to find where they part. The rest are drawn from `forked_at`."""


class _Absent(NamedTuple):
    """A member that has no actor: it is only in the store, or was closed before the view saw it."""

    runtime: int
    name: str


Member = Actor | _Absent
_Catalog = tuple[dict[str, "StoredConversation"], dict[str, list[str]]]
"""The stored forks and their parents by name, and the names of each parent's forks."""


class Family:
    """The ancestors of some conversations, and all that descend from those, whoever forked them."""

    def __init__(self) -> None:
        self.members: dict[BranchId, Member] = {}
        self._contexts: dict[int, RuntimeContext] = {}
        self._queries: dict[int, StoreQuery[_Catalog]] = {}
        self._catalogs: dict[int, _Catalog] = {}
        self._parents: dict[Member, Member | None] = {}
        self._tree: list[tuple[Member, int | None, int]] = []
        """Each member, depth first, with its parent's index and its depth."""
        self._partings: dict[Member, tuple[object, int]] = {}
        self._stored_logs: dict[Member, tuple[object, Sequence[int] | None]] = {}

    @property
    def closed(self) -> bool:
        """Whether no member can change any more."""
        return all(
            member.mailbox.closed and not member.replying
            if isinstance(member, Actor)
            else not self._stored(member)
            for member, _, _ in self._tree
        )

    def find(self, chats: Iterable[Chat]) -> None:
        """A closed conversation stays if it is stored, is among `chats`, or has a descendant that stays."""
        actors = [chat._actor for chat in chats]
        self._contexts = {id(actor.ctx): actor.ctx for actor in actors}
        self._queries = {
            key: self._queries.get(key) or StoreQuery(ctx, _read_forks) for key, ctx in self._contexts.items()
        }
        self._catalogs = {key: query.latest() or ({}, {}) for key, query in self._queries.items()}
        living = [a for ctx in self._contexts.values() for a in ctx.registry.living() if not a.mailbox.closed]
        known = [member for member in self._parents if isinstance(member, Actor)]
        named = {_place(actor): actor for actor in (*known, *actors, *living)}
        given = [self._current(actor, named) for actor in actors]
        parents: dict[Member, Member | None] = {}
        unlinked: list[Member] = [*given, *living]
        while unlinked:
            if (member := unlinked.pop()) not in parents:
                parent = parents[member] = self._parent(member, named)
                unlinked += [] if parent is None else [parent]
        children: dict[Member | None, list[Member]] = {}
        for member in sorted(parents, key=lambda each: _id(each) if isinstance(each, Actor) else -1):
            children.setdefault(parents[member], []).append(member)
        roots = list(dict.fromkeys(_root(member, parents) for member in given))
        self._tree = list(self._walk(roots, children, named))
        self._parents = {member: parents.get(member) for member, _, _ in self._tree}
        self.members = {
            key: member for member in self._parents if (key := self._branch_id(member)) is not None
        }
        for cache in (self._partings, self._stored_logs):
            for gone in cache.keys() - self._parents.keys():
                del cache[gone]

    def rows(self) -> list[Row]:
        """Returns each branch, followed by those that were forked from it. "parent" is a row's index."""
        rows = [self._row(member, parent) | {"depth": depth} for member, parent, depth in self._tree]
        for row in rows:
            if row["parent"] is not None and (parent := rows[row["parent"]])["id"] is None:
                parent["length"] = max(parent["length"], row["at"])
        return rows

    async def open(self, key: BranchId, kind: type[Chat]) -> Chat:
        """Returns a member's handle, and loads it if it is only in the store."""
        if (member := self.members.get(key)) is None:
            raise InvalidRequest("The conversation has changed since you chose that: the branch is gone.")
        if isinstance(member, _Absent):
            member = await open_stored(self._contexts[member.runtime], member.name)
        return kind.of(member)

    def _stored(self, member: _Absent) -> bool:
        return is_stored(self._contexts[member.runtime], member.name)

    def _entry(self, member: _Absent) -> "StoredConversation | None":
        return self._catalogs[member.runtime][0].get(member.name) if self._stored(member) else None

    def _branch_id(self, member: Member) -> BranchId | None:
        return _id(member) if isinstance(member, Actor) else member.name if self._stored(member) else None

    def _current(self, member: Member, named: dict[_Absent, Actor]) -> Member:
        """Returns what stands for `member` now. A stored conversation can be closed and opened again."""
        place = _place(member)
        if (
            isinstance(member, Actor) and not (member.mailbox.closed and member.persistence)
        ) or not self._stored(place):
            return member
        bearer = named.get(place)
        return bearer if bearer is not None and not bearer.mailbox.closed else place

    def _parent(self, member: Member, named: dict[_Absent, Actor]) -> Member | None:
        if isinstance(known := self._parents.get(member), Actor):
            return self._current(known, named)
        lineage = member.lineage if isinstance(member, Actor) else self._entry(member)
        if lineage is None or lineage.parent is None:
            return None
        place = _place(member)._replace(name=lineage.parent)
        bearer = named.get(place)
        # A younger bearer of the name only took it over, unless it was opened from the store.
        if bearer and (bearer.persistence or (isinstance(member, Actor) and _id(bearer) < _id(member))):
            return self._current(bearer, named)
        return place

    def _walk(
        self, roots: list[Member], children: dict[Member | None, list[Member]], named: dict[_Absent, Actor]
    ) -> Iterator[tuple[Member, int | None, int]]:
        stack: list[tuple[Member, int | None, int]] = [(root, None, 0) for root in roots[::-1]]
        seen: set[Member] = set()
        while stack:
            member, _, depth = row = stack.pop()
            if member not in seen:
                runtime, name = _place(member)
                stored = (_Absent(runtime, fork) for fork in self._catalogs[runtime][1].get(name, ()))
                # The store's order comes first, so that a branch keeps its row when it is opened or closed.
                forks = [
                    *(self._current(each, named) for each in stored if self._stored(each)),
                    *children.get(member, ()),
                ]
                stack += [(fork, len(seen), depth + 1) for fork in [*dict.fromkeys(forks)][::-1]]
                seen.add(member)
                yield row

    def _row(self, member: Member, parent: int | None) -> Row:
        if isinstance(member, Actor):
            state = "closed" if member.mailbox.closed else "busy" if member.replying else "idle"
            length, at, stored = member.length, member.lineage.forked_at, member.persistence is not None
        else:
            entry, stored = self._entry(member), self._stored(member)
            state = "stored" if stored else "closed"
            length, at = (entry.tokens, entry.forked_at) if entry else (0, 0)
        if parent is not None:
            at = self._parting(member, self._tree[parent][0], at or 0)
        row = {"id": self._branch_id(member), "name": member.name, "parent": parent, "stored": stored}
        return row | {"at": min(at or 0, length), "length": length, "state": state}

    def _parting(self, member: Member, parent: Member, forked_at: int) -> int:
        """Returns how many tokens two logs share. Either may have been rewound since the fork."""
        own, theirs = logs = self._log(member), self._log(parent)
        if own is None or theirs is None:
            return forked_at
        if member not in self._partings or self._partings[member][0] != logs:
            self._partings[member] = logs, common_prefix(own, theirs)
        return self._partings[member][1]

    def _log(self, member: Member) -> Sequence[int] | None:
        if isinstance(member, Actor):
            return member.history.log.tokens
        entry, persistence = self._entry(member), self._contexts[member.runtime].persistence
        read_for, tokens = self._stored_logs.get(member, (None, None))
        has_room = member in self._stored_logs or len(self._stored_logs) < _LOGS_READ
        if persistence and entry != read_for and has_room:
            tokens = None
            with contextlib.suppress(KvActorsError):  # Opening the branch will say what is wrong with it.
                record = persistence.database.read(member.name)
                tokens = record.history.log.tokens if record else None
            self._stored_logs[member] = entry, tokens
        return tokens


def _read_forks(database: "Database") -> _Catalog:
    catalog = database.catalog()
    forks: dict[str, list[str]] = {}
    for each in catalog:
        if each.parent is not None:
            forks.setdefault(each.parent, []).append(each.name)
    return {each.name: each for each in catalog}, forks


def _id(actor: Actor) -> int:
    return actor.binding.seq_id


def _place(member: Member) -> _Absent:
    return _Absent(id(member.ctx), member.name) if isinstance(member, Actor) else member


def _root(member: Member, parents: dict[Member, Member | None]) -> Member:
    seen = set()  # Names that were deleted and used again can make a ring.
    while member not in seen and (parent := parents[member]) is not None:
        seen.add(member)
        member = parent
    return member
