"""How new conversations enter a runtime: spawned, loaded or forked, and all of a batch or none."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from kvactors._base.threads import wait_shielded
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.draft_hints import DraftHints
from kvactors.errors import KvActorsError
from kvactors.events import Change
from kvactors.kvcache.base import KvImage
from kvactors.store.record import Record


class Admission:
    """Makes actors from records. Each gets the first of its `names` that is free."""

    def __init__(self, ctx: RuntimeContext) -> None:
        self._ctx = ctx
        self.actors: list[Actor] = []

    async def place(
        self,
        names: Iterable[str],
        record: Record,
        device: str | None = None,
        image: KvImage | None = None,
        temporary: bool = False,
    ) -> Actor:
        """Adds a conversation on `device`, or on the best one. `image` is its saved KV."""
        tokens = record.history.log.tokens
        binding = DeviceBinding.place(self._ctx.router, tokens, record.options, device)
        actor = self._add(names, record, binding, DraftHints(), temporary)
        await binding.enter(tokens, image)
        return actor

    async def fork(self, names: Iterable[str], record: Record, parent: Actor, temporary: bool) -> Actor:
        """Adds a conversation that shares the KV and the draft hints of `parent`."""
        tokens = record.history.log.tokens
        twin = self._add(names, record, parent.binding.beside(), parent.hints, temporary)
        parent.hints.note(parent.history.log, len(tokens))
        parent.hints.shared = True
        await twin.binding.enter_as_fork(parent.binding, tokens)
        return twin

    def _add(
        self, names: Iterable[str], record: Record, binding: DeviceBinding, hints: DraftHints, temporary: bool
    ) -> Actor:
        ctx = self._ctx
        persistence = None if temporary else ctx.persistence

        def make(name: str) -> Actor:
            own = replace(record, name=name, revision=0)
            self.actors.append(Actor(ctx, own, binding, hints, persistence=persistence, temporary=temporary))
            return self.actors[-1]

        return ctx.registry.add(names, make)


@asynccontextmanager
async def admitting(ctx: RuntimeContext, change: Change = "spawned") -> AsyncIterator[Admission]:
    """The conversations that the block admits are stored together at its end, or else none is left."""
    admission = Admission(ctx)
    made = admission.actors
    try:
        yield admission
        if ctx.persistence and (kept := [actor for actor in made if not actor.temporary]):
            await ctx.persistence.create(kept)
        for actor in made:
            actor.announce(change)
    except BaseException as error:
        for actor in made:
            actor.discarded = True
        # After an error of ours nothing was stored. All are told first, in case of a second interrupt.
        ours = isinstance(error, KvActorsError)
        for gone in [actor.mailbox.close().outcome if ours else lifecycle.delete(actor) for actor in made]:
            await wait_shielded(gone)
        raise
