"""Changes to several conversations that happen to all of them or to none."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from kvactors import messages
from kvactors._base.threads import Promise, wait, wait_shielded
from kvactors.actors import lifecycle
from kvactors.actors.actor import Actor, Outcome, commit
from kvactors.actors.admission import admitting
from kvactors.actors.context import RuntimeContext
from kvactors.actors.mailbox import Envelope, Hold
from kvactors.actors.verbs import rewound
from kvactors.errors import Closed, ContextOverflow, KvActorsError
from kvactors.store.record import Lineage

Members = Mapping[str, Actor]


async def apply_to_all(ctx: RuntimeContext, members: Members, sent: Mapping[str, messages.Message]) -> None:
    """Serves each member's message, which must need no device, and commits all the outcomes in one step."""

    async def work() -> None:
        outcomes = []
        for key, message in sent.items():
            with naming(key):
                actor = members[key]
                outcomes.append((actor, await ctx.verbs[type(message)](actor, message, Envelope(message))))
        await commit(outcomes)

    await _while_held(ctx, {key: members[key] for key in sent}, work)


async def fork_all(
    ctx: RuntimeContext,
    members: Members,
    prefix: str,
    marks: Mapping[str, str] | None,
    temporary: bool | None,
) -> list[Actor]:
    """Forks each member with its whole tree and its seed key, so that the twin draws what it would."""
    twins: list[Actor] = []

    async def work() -> None:
        records, keyed = [], []
        for key, actor in members.items():
            with naming(key):
                history = actor.history
                if marks is not None:
                    history = await rewound(actor, messages.Rewind(mark=marks[key]))
            options = replace(actor.options, seed_key=actor.options.seed_key or actor.name)
            if ctx.settings.seed is None and actor.options.seed_key is None:
                keyed.append((actor, Outcome(options=options)))  # Without a key it would draw at random.
            lineage = Lineage(actor.name, len(history.log.tokens), actor.lineage.forks, member=key)
            record = replace(actor.committed, history=history._replace(undone=()), options=options)
            own = actor.temporary if temporary is None else temporary
            records.append(([prefix + key], replace(record, lineage=lineage), actor, own))
        async with admitting(ctx, "forked") as admission:
            forks = await asyncio.gather(*(admission.fork(*each) for each in records), return_exceptions=True)
            for fork in forks:
                if isinstance(fork, BaseException):
                    raise fork
            await commit(keyed)
        twins.extend(admission.actors)

    try:
        await _while_held(ctx, members, work)
    except BaseException:  # If the caller was interrupted, nobody would have a handle on the twins.
        for gone in [lifecycle.delete(twin) for twin in twins]:
            await wait_shielded(gone)
        raise
    return twins


def named(error: KvActorsError, keys: Sequence[str]) -> KvActorsError:
    """Returns a copy of the first member's `error` that names all the members that failed."""
    others = f" (and {', '.join(map(repr, keys[1:9]))}{', ...' * (len(keys) > 9)})" if keys[1:] else ""
    who = f"Member {keys[0]!r}{others} failed."
    if isinstance(error, ContextOverflow):
        twin: KvActorsError = ContextOverflow(
            error.used, error.asked, error.limit, f"{error.advice} {who}".lstrip()
        )
    else:
        twin = copy.copy(error)
        twin.args = (f"{who} {error}",)
    twin.failures = {keys[0]: error}
    return twin


@contextmanager
def naming(key: str) -> Iterator[None]:
    """Makes an error in the block name the member `key`."""
    try:
        yield
    except KvActorsError as error:
        raise named(error, [key]) from error


async def _while_held(ctx: RuntimeContext, members: Members, work: Callable[[], Awaitable[None]]) -> None:
    """Runs `work` once every member has served its earlier mail, and lets none take more until it ends.

    It runs on the supervisor's loop, so a caller that is interrupted leaves nothing half done. There the
    holds are also posted in one go, so groups that share members cannot wait for each other in a circle.
    """
    released: Promise[None] = Promise()
    settled: Promise[None] = Promise()
    """Done when all the members are held. It fails if a member is closed first, or the caller leaves."""
    missing = set(members)

    def arrive(key: str) -> None:
        missing.discard(key)
        if not missing:
            settled.set(None)

    def lose(key: str) -> None:
        if not settled.done():
            settled.fail(named(Closed("Its conversation is closed."), [key]))

    async def hold_and_work() -> None:
        try:
            for key, actor in members.items():
                envelope = Envelope(Hold(partial(arrive, key), released))
                envelope.outcome.listen(partial(lose, key))
                envelope.halted.listen(partial(lose, key))
                with naming(key):
                    actor.mailbox.post(envelope, waits=True)
            if members:
                await wait(settled)
            await work()
        finally:
            released.set(None)

    ctx.registry.check_open()
    done = ctx.names.run(f"group {id(released)}", hold_and_work)
    try:
        await wait(done)
    except BaseException as error:
        settled.fail(Closed("Its caller left."))
        if not isinstance(error, GeneratorExit):  # A coroutine that is being closed may not wait.
            await wait_shielded(done)
        raise
