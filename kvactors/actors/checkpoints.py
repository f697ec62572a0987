"""Saving all of a runtime's conversations as they are at one moment."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvactors._base.threads import Promise, until_done, wait, wait_shielded
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Capture, Envelope
from kvactors.errors import Closed, StoreError
from kvactors.kvcache.base import KvImage
from kvactors.store import archive
from kvactors.store.record import Record

Captured = tuple[Record, KvImage | None]


async def save(
    ctx: RuntimeContext, actors: Sequence[Actor], folder: Path, kv: bool, meta: dict[str, Any]
) -> None:
    """Saves `actors` and every stored conversation. One that closes first, and is not stored, is left out.

    A damaged conversation does not stop the save: the error that names it comes after the commit.
    """
    ctx.registry.check_open()
    # All are asked at once, so that none gets in a message that was sent after the save began. Their KV
    # is fetched later and one by one, as it may not all fit in memory.
    asked = [(actor, _capture(actor, kv=False)) for actor in actors]
    writer, ended = archive.Writer(folder, ctx.processor.origin), Promise[None]()

    def end() -> None:
        writer.end()
        ended.set(None)

    try:
        while not await ctx.files.run(writer.begin):
            await until_done(ended, 0.05)
        saved = set()
        for actor, promise in asked:
            if captured := await _unless_closed(ctx, promise):
                saved.add(actor.name)
                with_kv = await _unless_closed(ctx, _capture(actor, kv=True)) if kv else None
                await ctx.files.run(partial(writer.add, captured[0], with_kv[1] if with_kv else None))
        unread: dict[str, StoreError] = {}
        if persistence := ctx.persistence:  # Whether a conversation is in memory is only a matter of timing.
            for name in [name for name in persistence.database.names() if name not in saved]:
                try:
                    record = await ctx.files.run(partial(persistence.database.read, name))
                except StoreError as error:
                    unread[name] = error
                    await ctx.files.run(partial(writer.keep_earlier, name))
                    continue
                if record:
                    image = await persistence.read_kv(name) if kv else None
                    await ctx.files.run(partial(writer.add, record, image))
        await ctx.files.run(partial(writer.commit, meta))
        if unread:
            raise StoreError(
                f"{folder} was saved, but {len(unread)} stored conversations could not be read: "
                f"{list(unread)!r:.2000}. {next(iter(unread.values()))}"
            )
    finally:
        ctx.files.start(end)
        await wait_shielded(ended)


def _capture(actor: Actor, *, kv: bool) -> Promise[Captured]:
    envelope = Envelope(Capture(kv))
    try:
        actor.mailbox.post(envelope, waits=True)
    except Closed as error:
        envelope.finish(error=error)
    return envelope.outcome


async def _unless_closed(ctx: RuntimeContext, promise: Promise[Captured]) -> Captured | None:
    try:
        return await wait(promise)
    except Closed:
        ctx.registry.check_open()
        return None
