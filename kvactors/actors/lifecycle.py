"""Opening and deleting conversations by name, whether they are in memory or only in the store."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from kvactors._base.threads import Promise, until_done, wait
from kvactors.actors.actor import Actor
from kvactors.actors.binding import DeviceBinding
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope, Load
from kvactors.errors import InvalidRequest, StoreError

logger = logging.getLogger("kvactors")


async def open_named(
    ctx: RuntimeContext, name: str, device: str | None, spawn: Callable[[], Awaitable[Actor]]
) -> Actor:
    """Returns the live conversation, else the stored one, else what `spawn` gives."""

    async def find() -> Actor:
        while True:
            if (actor := ctx.registry.get(name)) is not None:
                if not actor.mailbox.closed:
                    return actor
                await until_done(actor.mailbox.close().outcome)
                continue
            try:
                return await _from_store(ctx, name, device) or await spawn()
            except InvalidRequest:
                if ctx.registry.get(name) is None:  # Otherwise a spawn or a fork has just taken the name.
                    raise

    ctx.registry.check_open()
    live = ctx.registry.get(name)
    return live if live and not live.mailbox.closed else await wait(ctx.names.run(name, find))


def delete(actor: Actor) -> Promise[None]:
    """Closes `actor` and erases what is stored of it, only once: its name may since have gone to another."""
    actor.discarded = True
    closing = actor.mailbox.close().outcome
    if actor.persistence is None:
        return closing
    if actor.deletion is None or (actor.deletion.done() and actor.deletion.error()):
        actor.deletion = delete_named(actor.ctx, actor.name)
    return actor.deletion


def delete_named(ctx: RuntimeContext, name: str) -> Promise[None]:
    async def erase() -> None:
        if (actor := ctx.registry.get(name)) is not None:
            actor.discarded = True
            await until_done(actor.mailbox.close().outcome)
        if ctx.persistence is not None:
            try:
                await ctx.persistence.delete(name)
            except StoreError as error:  # A Delete that was sent with `tell` has nobody to raise to.
                logger.warning("%s was not deleted: %s", name, error)
                raise

    return ctx.names.run(name, erase)


async def _from_store(ctx: RuntimeContext, name: str, device: str | None) -> Actor | None:
    if (
        ctx.persistence is None
        or (record := await ctx.files.run(partial(ctx.persistence.database.read, name))) is None
    ):
        return None
    try:
        ctx.processor.check_record(record)
    except InvalidRequest as error:
        raise StoreError(f"The stored conversation {name!r} does not suit this model: {error}") from None
    binding = DeviceBinding.place(ctx.router, record.history.log.tokens, record.options, device)
    actor = Actor(ctx, record, binding, persistence=ctx.persistence)
    actor.unloaded = True
    ctx.registry.add([name], lambda _: actor, stored=True)
    actor.mailbox.post(loading := Envelope(Load()), waits=True)
    await until_done(loading.outcome)
    return actor
