"""Conversations that are related by forking, open or stored, as the rows of a branch tree."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvactors._base.sequences import common_prefix
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.api.view.conversation import Chat
from kvactors.api.view.store import StoreQuery, is_stored, open_stored
from kvactors.errors import KvActorsError

if TYPE_CHECKING:
    from kvactors.store.catalog import StoredConversation
    from kvactors.store.database import Database

BranchId = int | str
"""An open conversation's `branch_id`, or the name of one that is only in the store."""
_LOGS_READ = 100
"""How many stored members' logs are read to find where they part. The rest are drawn from `forked_at`."""


class _Names:
    """What the names of one runtime stand for, as of the last `update`."""

    def __init__(self, ctx: RuntimeContext) -> None:
        self.ctx, self._catalog = ctx, StoreQuery(ctx, _read_catalog)

    def update(self, seen: Iterable[Actor]) -> list["Member"]:
        """Returns the open conversations. A closed one that was `seen` has its name until another does."""
        self.entries, self.stored_forks = self._catalog.latest() or ({}, {})
        living = [actor for actor in self.ctx.registry.living() if not actor.mailbox.closed]
        self.bearers = {actor.name: actor for actor in (*seen, *living) if actor.ctx is self.ctx}
        return [Member(self, actor.name, actor) for actor in living]


class Member(NamedTuple):
    names: _Names
    name: str
    actor: Actor | None = None
    """None if the member is only in the store, or was closed before the view saw it."""

    @property
    def stored(self) -> bool:
        return self.actor.persistence is not None if self.actor else is_stored(self.names.ctx, self.name)

    @property
    def entry(self) -> "StoredConversation | None":
        return self.names.entries.get(self.name) if self.stored else None

    @property
    def id(self) -> BranchId | None:
        return self.actor.binding.seq_id if self.actor else self.name if self.stored else None

    @property
    def state(self) -> str:
        if self.actor is None:
            return "stored" if self.stored else "closed"
        return "closed" if self.actor.mailbox.closed else "busy" if self.actor.replying else "idle"

    def current(self) -> "Member":
        """Returns what stands for this member now. A stored conversation can be closed and opened again."""
        settled = self.actor and not (self.actor.mailbox.closed and self.stored)
        if settled or not is_stored(self.names.ctx, self.name):
            return self
        bearer = self.names.bearers.get(self.name)
        return self._replace(actor=bearer if bearer and not bearer.mailbox.closed else None)

    def parent(self) -> "Member | None":
        lineage = self.actor.lineage if self.actor else self.entry
        if lineage is None or lineage.parent is None:
            return None
        bearer = self.names.bearers.get(lineage.parent)
        # A younger bearer of the name only took it over, unless it was opened from the store.
        is_parent = bearer and (bearer.persistence or bearer.binding.seq_id < self.age)
        return Member(self.names, lineage.parent, bearer if is_parent else None).current()

    @property
    def age(self) -> int:
        """A number that is lower for an older member."""
        return self.actor.binding.seq_id if self.actor else -1

    def stored_forks(self) -> list["Member"]:
        forks = (Member(self.names, name) for name in self.names.stored_forks.get(self.name, ()))
        return [fork.current() for fork in forks if fork.stored]

    async def open(self, kind: type[Chat]) -> Chat:
        """Returns the member's handle, and loads it if it is only in the store."""
        return kind.of(self.actor or await open_stored(self.names.ctx, self.name))


class Family:
    """The ancestors of some conversations, and all that descend from those, whoever forked them."""

    def __init__(self) -> None:
        self._names: dict[int, _Names] = {}
        self._parents: dict[Member, Member | None] = {}
        """Each member, depth first, with its parent."""
        self._partings: dict[Member, tuple[object, int]] = {}
        self._stored_logs: dict[Member, tuple[object, Sequence[int] | None]] = {}

    @property
    def closed(self) -> bool:
        """Whether no member can change any more."""
        writing = any(member.actor and member.actor.replying for member in self._parents)
        return not writing and all(member.state == "closed" for member in self._parents)

    def get(self, key: BranchId) -> Member | None:
        return next((member for member in self._parents if member.id == key), None)

    def find(self, chats: Iterable[Chat]) -> list[Member]:
        """Returns the family of `chats`, depth first.

        A closed conversation stays if it is stored, is among `chats`, or has a descendant that stays.
        """
        actors = [chat._actor for chat in chats]
        contexts = {id(actor.ctx): actor.ctx for actor in actors}
        self._names = {key: self._names.get(key) or _Names(ctx) for key, ctx in contexts.items()}
        seen = [*(member.actor for member in self._parents if member.actor), *actors]
        living = [member for names in self._names.values() for member in names.update(seen)]
        given = [Member(self._names[id(actor.ctx)], actor.name, actor).current() for actor in actors]
        parents: dict[Member, Member | None] = {}
        unlinked = [*given, *living]
        while unlinked:
            if (member := unlinked.pop()) not in parents:
                # A parent that was once found stays, even if its name has since gone to another.
                known = self._parents.get(member)
                parents[member] = parent = known.current() if known and known.actor else member.parent()
                unlinked += [parent] if parent else []
        self._parents = _depth_first([_root(member, parents) for member in given], parents)
        for cache in (self._partings, self._stored_logs):
            for gone in cache.keys() - self._parents.keys():
                del cache[gone]
        return list(self._parents)

    def rows(self) -> list[dict[str, Any]]:
        """Returns each branch, followed by those that were forked from it. "parent" is a row's index."""
        places = {member: index for index, member in enumerate(self._parents)}
        rows: list[dict[str, Any]] = []
        for member, parent in self._parents.items():
            if member.actor:
                length, forked_at = member.actor.length, member.actor.lineage.forked_at
            else:
                length, forked_at = (entry.tokens, entry.forked_at) if (entry := member.entry) else (0, 0)
            at = min(length, self._parting(member, parent, forked_at or 0))
            row = {"id": member.id, "name": member.name, "state": member.state, "stored": member.stored}
            rows.append(row | {"length": length, "at": at, "parent": None, "depth": 0})
            if parent is not None:
                above = rows[places[parent]]
                rows[-1] |= {"parent": places[parent], "depth": above["depth"] + 1}
                if above["id"] is None:  # Of a parent that is gone, only its forks tell the length.
                    above["length"] = max(above["length"], at)
        return rows

    def _parting(self, member: Member, parent: Member | None, forked_at: int) -> int:
        """Returns how many tokens two logs share. Either may have been rewound since the fork."""
        if parent is None or (own := self._log(member)) is None or (theirs := self._log(parent)) is None:
            return forked_at
        if member not in self._partings or self._partings[member][0] != (own, theirs):
            self._partings[member] = (own, theirs), common_prefix(own, theirs)
        return self._partings[member][1]

    def _log(self, member: Member) -> Sequence[int] | None:
        if member.actor:
            return member.actor.history.log.tokens
        entry, persistence = member.entry, member.names.ctx.persistence
        read_for, tokens = self._stored_logs.get(member, (None, None))
        has_room = member in self._stored_logs or len(self._stored_logs) < _LOGS_READ
        if persistence and entry != read_for and has_room:
            tokens = None
            with contextlib.suppress(KvActorsError):  # Opening the branch will say what is wrong with it.
                record = persistence.database.read(member.name)
                tokens = record.history.log.tokens if record else None
            self._stored_logs[member] = entry, tokens
        return tokens


def _read_catalog(database: "Database") -> tuple[dict[str, "StoredConversation"], dict[str, list[str]]]:
    """Returns the stored conversations by name, and the names of each parent's forks."""
    catalog = database.catalog()
    forks: dict[str, list[str]] = {}
    for each in catalog:
        if each.parent is not None:
            forks.setdefault(each.parent, []).append(each.name)
    return {each.name: each for each in catalog}, forks


def _root(member: Member, parents: dict[Member, Member | None]) -> Member:
    seen = set()  # Names that were deleted and used again can make a ring.
    while member not in seen and (parent := parents[member]) is not None:
        seen.add(member)
        member = parent
    return member


def _depth_first(roots: list[Member], parents: dict[Member, Member | None]) -> dict[Member, Member | None]:
    """Returns the descendants of `roots` among `parents` and in the store, each with its parent."""
    forks: dict[Member | None, list[Member]] = {}
    for member in sorted(parents, key=lambda each: each.age):
        forks.setdefault(parents[member], []).append(member)
    tree: dict[Member, Member | None] = {}
    stack: list[tuple[Member, Member | None]] = [(root, None) for root in roots[::-1]]
    while stack:
        member, parent = stack.pop()
        if member not in tree:
            tree[member] = parent
            # The store's order comes first, so that a branch keeps its row when it is opened or closed.
            stack += [(fork, member) for fork in [*member.stored_forks(), *forks.get(member, ())][::-1]]
    return tree
