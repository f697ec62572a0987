"""A group and its forks, open or stored. Each is a world, named by its fork's name or by "" if it is none."""

import asyncio
import itertools
from typing import Any

from kvactors.actors.actor import Actor
from kvactors.api.group import GroupBase
from kvactors.api.view.family import Family
from kvactors.api.view.store import is_stored, open_stored
from kvactors.errors import InvalidRequest

World = GroupBase[Any]


def is_closed(world: World) -> bool:
    return all(actor.mailbox.closed for actor in world._actors.values())


def revision_of(world: World) -> str:
    """Returns a text that changes whenever a member's revision does."""
    return str(hash(tuple((actor.binding.seq_id, actor.revision) for actor in world._actors.values())))


class Worlds:
    """Finds a group's relatives by those of its first member, whose copies are named "world/key"."""

    def __init__(self, given: World) -> None:
        self._given, self._ctx, self._family = given, given._supervisor.ctx, Family()
        self._key = next(iter(given.names), "")
        self._original = given if not self.name(given) else None

    @property
    def runtime_closed(self) -> bool:
        return self._given._supervisor.closed

    def name(self, world: World) -> str:
        return self._world_of(world[self._key].name) if len(world) else ""

    def parent_name(self, world: World) -> str | None:
        parent = world[self._key].parent if self.name(world) else None
        return None if parent is None else self._world_of(parent)

    def names(self) -> list[str]:
        """Returns the names of the worlds that are open or stored, each before its own forks."""
        members = self._family.find(itertools.islice(self._given, 1))
        forks = [self._world_of(member.name) for member in members if member.state != "closed"]
        original = self._original is not None or any(root.state != "closed" for root in members[:1])
        return [*[""] * original, *filter(None, forks)]

    def free_name(self) -> str:
        def is_free(name: str) -> bool:
            return self._ctx.registry.get(name) is None and not is_stored(self._ctx, name)

        names = (f"fork-{number}" for number in itertools.count(1))
        return next(name for name in names if all(is_free(f"{name}/{key}") for key in self._given.names))

    def get(self, name: str) -> World | None:
        """Returns the world of that name if all its members are open."""
        if not name and self._original is not None:
            return self._original
        found = (self._ctx.registry.get(each) for each in self._member_names(name))
        actors = [actor for actor in found if actor is not None and not actor.mailbox.closed]
        return self._group(actors, name) if len(actors) == len(self._given) else None

    async def open(self, name: str) -> World:
        """Returns the world of that name, and loads the members that are only in the store."""
        if (world := self.get(name)) is not None:
            return world
        if len(names := self._member_names(name)) < len(self._given):
            raise InvalidRequest("The group that this one was forked from is gone.")
        return self._group(await asyncio.gather(*(open_stored(self._ctx, each) for each in names)), name)

    def _member_names(self, world: str) -> list[str]:
        if world:
            return [f"{world}/{key}" for key in self._given.names]
        return list(filter(None, (self._first_ancestor(key) for key in self._given.names)))

    def _first_ancestor(self, key: str) -> str | None:
        """Returns the name of the conversation in the original world that the member `key` descends from."""
        name: str | None = self._given[key].parent
        seen, store = set(), self._ctx.persistence
        while name is not None and name.endswith(f"/{key}") and name not in seen:
            seen.add(name)
            if (actor := self._ctx.registry.get(name)) is not None:
                name = actor.lineage.parent
            else:
                entry = store.database.summary(name) if store and is_stored(self._ctx, name) else None
                name = entry.parent if entry else None
        return name

    def _world_of(self, name: str) -> str:
        return name.removesuffix(f"/{self._key}") if name.endswith(f"/{self._key}") else ""

    def _group(self, actors: list[Actor], name: str) -> World:
        members = dict(zip(self._given.names, actors, strict=True))
        return type(self._given)(self._given._supervisor, members, name or None)
