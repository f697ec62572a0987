"""The stream of `Runtime.complete`, which owns the conversation that it reads."""

import weakref
from types import TracebackType

from kvactors._base.option_keywords import Value
from kvactors._base.threads import wait_shielded
from kvactors.actors.actor import Actor
from kvactors.actors.mailbox import Envelope
from kvactors.api.stream import Turn
from kvactors.messages import Generate
from kvactors.replies import Delta


class Completion(Turn[Value]):
    """Like OpenAI's streams, it can also be read with no `with` block. Dropping it cancels the reply."""

    def __init__(self, actor: Actor) -> None:
        super().__init__(actor, Envelope(Generate(), None, streamed=True))
        self._envelope.outcome.listen(actor.mailbox.close)
        weakref.finalize(self, _close_soon, actor).atexit = False

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await super().__aexit__(kind, error, traceback)
        finally:
            if kind is not GeneratorExit:  # A coroutine that is being closed may not wait.
                await wait_shielded(self._actor.mailbox.close().outcome)

    async def __anext__(self) -> Delta:
        if not self._entered:
            await self.__aenter__()
        try:
            return await super().__anext__()
        except Exception:  # The stream's end, or its error
            await wait_shielded(self._actor.mailbox.close().outcome)
            raise


def _close_soon(actor: Actor) -> None:
    """On the runtime's loop, as the garbage collector may run in a thread that holds the mailbox's lock."""

    async def close() -> None:
        actor.mailbox.close()

    if not actor.mailbox.closed:
        actor.ctx.start_task(close)
