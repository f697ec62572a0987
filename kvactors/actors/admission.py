"""How new conversations enter a runtime: spawned, loaded or forked, and all of a batch or none."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvactors._base.threads import wait_shielded
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.draft_hints import DraftHints
from kvactors.actors.registry import variants
from kvactors.errors import InvalidRequest, KvActorsError, SnapshotError
from kvactors.events import Change
from kvactors.history.tree import History
from kvactors.kvcache.base import KvImage
from kvactors.store import archive, snapshot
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
        # After an error of ours nothing was stored. All close before any wait, in case of Ctrl-C.
        ours = isinstance(error, KvActorsError)
        for gone in [actor.mailbox.close().outcome if ours else lifecycle.delete(actor) for actor in made]:
            await wait_shielded(gone)
        raise


async def spawn(
    ctx: RuntimeContext,
    messages: list[dict[str, Any]],
    changes: Mapping[str, Any],
    name: str | None = None,
    device: str | None = None,
    *,
    temporary: bool = False,
    meta: dict[str, Any] | None = None,
) -> Actor:
    ctx.registry.check_open()
    processor = ctx.processor
    names = ctx.registry.numbered(temporary) if name is None else [name]
    options = processor.merge(processor.defaults, changes)
    await processor.check_grammar(options)
    history = await processor.compose(
        lambda builder: builder.appended(messages), History(), options, messages
    )
    async with admitting(ctx) as admission:
        record = Record("", history, options, meta=meta or {})
        return await admission.place(names, record, device, temporary=temporary)


async def load(ctx: RuntimeContext, path: Path, name: str | None, device: str | None) -> Actor:
    record, image = await _read(ctx, path)
    names = variants(record.name) if name is None else [name]
    async with admitting(ctx) as admission:
        return await admission.place(names, record, device, image)


async def restore(
    ctx: RuntimeContext, folder: Path, prefix: str
) -> tuple[list[tuple[str, Actor]], dict[str, Any]]:
    """Returns a checkpoint's conversations, each with its saved name, and the checkpoint's meta."""
    ctx.registry.check_open()
    index = await ctx.files.run(partial(archive.read_index, folder))
    restored: list[tuple[str, Actor]] = []
    async with admitting(ctx) as admission:
        for file in index.snapshots:
            record, image = await _read(ctx, folder / file)
            actor = await admission.place(variants(prefix + record.name), record, None, image)
            restored.append((record.name, actor))
        renamed = {saved: actor.name for saved, actor in restored}
        for saved, actor in restored:
            lineage, options = actor.lineage, actor.options
            lineage = replace(lineage, parent=renamed.get(lineage.parent or "", lineage.parent))
            if actor.name != saved:  # A renamed copy stays the same agent, in groups and in its draws.
                lineage = replace(lineage, member=lineage.member or saved)
                if ctx.settings.seed is not None:
                    options = replace(options, seed_key=options.seed_key or saved)
            actor.committed = replace(actor.committed, lineage=lineage, options=options)
    return restored, index.meta


async def _read(ctx: RuntimeContext, path: Path) -> tuple[Record, KvImage | None]:
    ctx.registry.check_open()
    header, record, image = await ctx.files.run(partial(snapshot.read, path))
    if header.tokenizer_fingerprint != ctx.processor.tokenizer.fingerprint:
        raise SnapshotError(
            f"{path} was saved with another tokenizer, that of {header.model}. Load that model."
        )
    try:
        ctx.processor.check_record(record)
    except InvalidRequest as error:
        raise SnapshotError(f"{path} does not suit this model: {error}") from None
    return record, image
