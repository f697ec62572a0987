"""Runs a request's replies in temporary conversations, and passes their deltas to its writer."""

import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Self, TypeVar

import anyio.lowlevel

from kvactors._base.threads import until_done
from kvactors.api.bodies import Request
from kvactors.api.bodies.fields import InvalidField
from kvactors.api.conversation import Conversation
from kvactors.api.prefixes import keep_prefix
from kvactors.api.stream import DeltaCursor, Pending
from kvactors.errors import Closed
from kvactors.messages import Close, Generate, Sample
from kvactors.replies import Delta, Reply
from kvactors.server.exchange import Exchange
from kvactors.server.reply_filter import ReplyFilter
from kvactors.server.writer import Writer

T = TypeVar("T")
PAUSE_PER_REPLY, MAX_PAUSE = 0.002, 0.2
"""Seconds between a stream's writes. A write costs far more than a delta in it, and takes that time from the
model. So the more replies a tenant is waiting for, the more of its deltas share a write."""
MAX_LOGPROBS = 2**23
"""The most log-probabilities in one answer, alternatives included. They take about 250 bytes each."""
_TOKENS_PER_PASS = 128
"""How many tokens a request writes before it lets the event loop serve others."""


class Generation:
    """One request's conversations. Leaving its `async with` block closes them, which cancels their work."""

    def __init__(self, exchange: Exchange, request: Request, writer: Writer) -> None:
        self._exchange, self._request, self._writer, self._rt = exchange, request, writer, exchange.service.rt
        self._chats: list[Conversation] = []
        self._pendings: list[Pending[Any]] = []
        self._filters = defaultdict[int, ReplyFilter](
            lambda: ReplyFilter(request.known_content, writer.streams)
        )
        self._unpaused_tokens = _TOKENS_PER_PASS  # The first delta is sent at once, and begins the stream.
        exchange.writer = writer
        exchange.admit(replies := request.n * max(1, len(request.prompts)))
        request.options["max_tokens"] = _max_tokens(request, replies, self._rt.max_context)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for chat in self._chats:
            chat.tell(Close())
        for chat in self._chats:
            await chat.close()

    async def prepare(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs work that makes or changes a conversation, within the tenant's share of the server."""
        constrained = any(map(self._request.options.get, ("tools", "json_schema", "regex")))
        return await self._exchange.prepare("grammar" if constrained else "prompt", work)

    def own(self, chat: Conversation) -> Conversation:
        self._chats.append(chat)
        return chat

    async def spawn(self) -> Conversation:
        async def work() -> Conversation:
            return self.own(await self._request.spawn(self._rt))

        return await self.prepare(work)

    async def start(self, tokens: list[int] | None = None, sample: int = 0) -> Conversation:
        """Sends a `reply_message` to a new conversation, which closes without waiting for a slow client."""
        chat = await self.spawn()
        await keep_prefix(chat, tokens)
        self.submit(chat, self._request.reply_message(tokens, sample)).then_close()
        return chat

    def submit(self, chat: Conversation, message: Generate | Sample) -> Pending[Any]:
        """Replies are numbered in the order of these calls. A `Sample` must be the only message."""
        self._pendings.append(pending := chat.submit(message))
        return pending

    async def run(self) -> None:
        """Writes every reply to its end."""
        cursor, service = DeltaCursor(*self._pendings), self._exchange.service
        while not cursor.exhausted:
            await self.write(await cursor.read())
            pause = PAUSE_PER_REPLY * service.admission.used_by[self._exchange.tenant]
            pause = min(pause, MAX_PAUSE) if self._writer.streams else MAX_PAUSE
            # Streams pause until the same moment, so that the event loop wakes once for all of them.
            await until_done(cursor.ended, pause - time.monotonic() % pause)
        replies: list[Reply] = cursor.replies()
        if any(reply.finish_reason == "cancelled" for reply in replies):
            raise Closed("The runtime was closed.")
        for index, reply in enumerate(replies):
            service.metrics.note_reply(reply)
            self._filters[index].check_end(reply)
        self._writer.finish(replies)

    async def write(self, deltas: Iterable[Delta]) -> None:
        written = False
        for delta in deltas:
            self._writer.add(self._filters[delta.index].shown(delta))
            written, self._unpaused_tokens = True, self._unpaused_tokens + len(delta.tokens)
            if self._unpaused_tokens >= _TOKENS_PER_PASS:
                self._unpaused_tokens = 0
                await self._exchange.flush()
                await anyio.lowlevel.checkpoint()
        if written:
            await self._exchange.flush()


def _max_tokens(request: Request, replies: int, context: int) -> Any:
    """Without a limit of its own, a reply may fill the context, as far as `MAX_LOGPROBS` allows."""
    top, limit = request.options.get("logprobs"), request.options.get("max_tokens", context)
    if not isinstance(top, int) or not isinstance(limit, int):  # The runtime refuses what is no number.
        return limit
    echoed = request.n * sum(min(len(each), context) for each in request.prompts) if request.echo else 0
    most = (MAX_LOGPROBS // (max(top, 0) + 1) - echoed) // replies
    if most < (limit if limit < context else 1):
        advice = "Ask for fewer tokens, replies or alternatives."
        raise InvalidField("logprobs", f"an answer holds at most {MAX_LOGPROBS:,} of them. {advice}")
    return min(limit, most)
