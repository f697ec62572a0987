"""Saving all of a runtime's conversations as they are at one moment."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kvactors._base.threads import Promise, in_new_thread, wait, wait_shielded
from kvactors.actors.actor import Actor
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Capture, Envelope
from kvactors.errors import Closed, StoreError
from kvactors.store import archive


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
    unread: dict[str, StoreError] = {}
    caller_left = Promise[None]()

    def check_cancelled() -> None:
        ctx.registry.check_open()
        if caller_left.done():
            raise Closed("The save was cancelled.")

    def unless_closed(promise: Promise[archive.Saved]) -> archive.Saved | None:
        while not promise.block(0.05):
            check_cancelled()
        check_cancelled()  # A closing runtime closes its conversations, which must not be left out for that.
        return None if isinstance(promise.error(), Closed) else promise.result()

    def conversations() -> Iterator[archive.Saved | str]:
        saved = set()
        for actor, promise in asked:
            if captured := unless_closed(promise):
                saved.add(actor.name)
                with_kv = unless_closed(_capture(actor, kv=True)) if kv else None
                yield captured[0], with_kv[1] if with_kv else None
        if persistence := ctx.persistence:  # Whether a conversation is in memory is only a matter of timing.
            for name in persistence.database.names():
                try:
                    if name not in saved and (record := persistence.database.read(name)):
                        yield record, persistence.kv.get(name, None) if kv else None
                except StoreError as error:
                    unread[name] = error
                    yield name

    # The save has a thread of its own, so that a caller who is interrupted leaves no lock or stray file.
    write = partial(archive.write, folder, ctx.processor.origin, conversations(), meta, check_cancelled)
    done = ctx.names.run(f"save {id(caller_left)}", partial(in_new_thread, write))
    try:
        await wait(done)
    finally:
        caller_left.set(None)
        await wait_shielded(done)
    if unread:
        raise StoreError(
            f"{folder} was saved, but {len(unread)} stored conversations could not be read: "
            f"{list(unread)!r:.2000}. {next(iter(unread.values()))}"
        )


def _capture(actor: Actor, *, kv: bool) -> Promise[archive.Saved]:
    envelope = Envelope(Capture(kv))
    try:
        actor.mailbox.post(envelope, waits=True)
    except Closed as error:
        envelope.finish(error=error)
    return envelope.outcome
