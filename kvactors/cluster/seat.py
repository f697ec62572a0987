"""Which worker has a conversation's KV, and how a message gets served wherever that turns out to be."""

import contextlib
import itertools
from collections.abc import Awaitable, Callable

import anyio

from kvactors import messages
from kvactors.actors.mailbox import Envelope
from kvactors.cluster.node import Lost, Node
from kvactors.cluster.placement import Place, Placement
from kvactors.cluster.wire import Outcome, Progress, Request, pack
from kvactors.errors import DeviceFailed, KvActorsError
from kvactors.events import ActorStats
from kvactors.kvcache.base import KvImage
from kvactors.options import Options
from kvactors.text.transcript import Transcript

MAX_LOSSES = 3
"""A message that sees this many workers die may be what kills them."""
RETRY_SECONDS = 0.1
NOTHING = messages.SetOptions()
"""Changes nothing, so it only brings a worker's copy of the conversation up to date."""
_tickets = itertools.count()

Work = Callable[[], Awaitable[tuple[Transcript, messages.Message]]]


class Seat:
    def __init__(self, placement: Placement, name: str, place: Place | None, image: KvImage | None) -> None:
        self._placement, self._name, self._pin, self._image = placement, name, place, image
        self.node: Node | None = None
        self.stats: ActorStats | None = None
        """As the worker last reported them."""
        self.moves = 0

    @property
    def held(self) -> bool:
        """Whether its worker still has it."""
        return self.node is not None and self._name in self.node.residents

    def beside(self, parent: "Seat", stats: ActorStats) -> None:
        """Note that the worker of `parent` has forked it."""
        self.node, self._pin, self.stats = parent.node, parent._pin, stats
        if parent.node is not None and parent.held:
            parent.node.residents.add(self._name)

    async def serve(
        self,
        work: Work,
        options: Options,
        envelope: Envelope,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Outcome | None:
        """`work` is asked again for each worker. None if `envelope` is halted while there is no worker."""
        stoppable = isinstance(
            envelope.message, messages.Generate | messages.Feed | messages.Choose | messages.Score
        )
        for _ in range(MAX_LOSSES):
            log, message = await work()
            while not self.held and not self._settle(log):
                if envelope.halted.done():
                    return None
                await anyio.sleep(RETRY_SECONDS)
            with contextlib.suppress(Lost):
                return await self._send(log, options, message, envelope if stoppable else None, on_progress)
        raise DeviceFailed(
            f"{MAX_LOSSES} workers died while serving this message, so it was given up. "
            "The conversation is as it was before."
        )

    async def export(self, log: Transcript, options: Options) -> KvImage | None:
        with contextlib.suppress(Lost):
            if self.held:
                image: KvImage | None = (await self._send(log, options, messages.Save(""))).result
                return image
        return None

    async def move(self, place: Place, log: Transcript, options: Options) -> None:
        """The old worker keeps it until the new one has it."""
        source, pin, stats, held = self.node, self._pin, self.stats, self.held
        if place.node is not source:
            self._image = await self.export(log, options)
        self._pin = place
        self._sit(place.node, log)
        try:
            await self._send(log, options, NOTHING if place.device is None else messages.Move(place.device))
        except (Lost, KvActorsError) as error:
            if place.node is not source:
                await self.vacate(log, options)
                self.moves -= source is not None
            self.node, self._pin, self.stats, self._image = source, pin, stats, None
            if isinstance(error, Lost):
                raise DeviceFailed(f"{place.node.name} died before the conversation got there.") from None
            raise
        if held and source is not None and source is not place.node:
            await self._leave(source, log, options)

    async def vacate(self, log: Transcript, options: Options) -> None:
        if self.node is not None:
            await self._leave(self.node, log, options)

    def _settle(self, log: Transcript) -> bool:
        pinned = self._pin is not None and self._pin.node.state == "up"
        node = self._pin.node if self._pin and pinned else self._placement.choose(log.tokens)
        if node is not None:
            self._sit(node, log)
        return node is not None

    def _sit(self, node: Node, log: Transcript) -> None:
        self.moves += self.node is not None and self.node is not node
        self.node = node
        node.residents.add(self._name)
        node.prefixes.note(log.tokens)  # Now, so that a crowd that starts together is placed together.

    async def _send(
        self,
        log: Transcript,
        options: Options,
        message: messages.Message,
        envelope: Envelope | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> Outcome:
        node = self.node
        assert node is not None
        outcome = await node.serve(self._request(node, log, options, message), envelope, on_progress)
        self._image = None
        if isinstance(outcome.error, DeviceFailed) and node.state != "up":
            raise Lost
        self.stats = outcome.stats or self.stats
        if outcome.error is not None:
            raise outcome.error
        node.prefixes.note(outcome.log.tokens)
        return outcome

    async def _leave(self, node: Node, log: Transcript, options: Options) -> None:
        if self._name in node.residents:
            node.residents.discard(self._name)
            with contextlib.suppress(Lost):
                await node.serve(self._request(node, log, options, messages.Close()), None, None)

    def _request(self, node: Node, log: Transcript, options: Options, message: messages.Message) -> Request:
        device = self._pin.device if self._pin and self._pin.node is node else None
        image = self._image if node is self.node else None
        return Request(next(_tickets), node.epoch, self._name, log, options, device, image, pack(message))
