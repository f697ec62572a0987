"""What the commands of a chat pane do to one conversation."""

import contextlib
from typing import Any

from kvactors import messages
from kvactors._base.threads import wait
from kvactors.api.view.tool_calls import read_calls
from kvactors.errors import InvalidRequest
from kvactors.replies import Reply
from kvactors.ui import option_fields
from kvactors.ui.branch import Branch, is_busy
from kvactors.ui.commands import Command, NotDone, refuse_as_stale, refuse_as_unknown

_CERTAIN = 1e9
"""A logit bias that no other token can match."""


class Actions:
    def __init__(self, branch: Branch, alternatives: int | None) -> None:
        self._branch, self._chat, self._alternatives = branch, branch.chat.aio, alternatives

    async def obey(self, command: Command) -> None:
        chat = self._chat
        match command:
            case {"do": "send", "text": str(text)}:
                await self._reply(messages.Generate, prompt=text)
            case {"do": "stop"}:
                await chat.cancel()
            case {"do": "configure", "options": dict(fields)}:
                await chat.set_options(**option_fields.read(fields))
            case {"do": "compact"}:
                if (await wait(chat.submit(messages.Compact()).outcome)).finish_reason == "cancelled":
                    raise NotDone("It was stopped before the summary was written, so nothing was compacted.")
            case {"do": "version", "index": int(index), "n": int(n)}:  # It loses nothing, even if stale.
                await self._interrupt()
                await chat.select(index, n)
            case _ if command["revision"] != chat.revision:
                refuse_as_stale()  # The commands below depend on what the page showed.
            case {"do": "resume"}:
                await self._resume()
            case {"do": "answer", "results": list(results)}:
                await self._answer(results)
            case {"do": "undo"}:
                await (chat.rewind() if self._branch.history.just_compacted else chat.redo())
            case {"do": "rewind", "to": int(to)}:
                await self._rewind(to, command["revision"])
            case {"do": "regenerate"}:
                await self._interrupt()
                await self._reply(messages.Regenerate)
            case {"do": "resend", "index": int(index), "text": str(text)}:
                await self._resend(index, text, command.get("calls"))
            case {"do": "swap", "to": int(to), "token": int(token)}:
                await self._rewind(to, command["revision"])
                # A generated token, unlike a fed one, has a probability, and can end the reply.
                forced = await self._reply(messages.Generate, max_tokens=1, logit_bias={token: _CERTAIN})
                if forced.finish_reason == "length":
                    await self._reply(messages.Generate)
            case _:
                refuse_as_unknown(command)

    async def _reply(self, kind: type[messages.Generating], **fields: Any) -> Reply:
        if self._chat.options.logprobs is None:
            fields["logprobs"] = self._alternatives
        # Awaiting the Pending itself would cancel the reply when the view closes.
        reply: Reply = await wait(self._chat.submit(kind(**fields)).outcome)
        if not reply.tokens and reply.finish_reason != "stop":
            cause = "Its time ran out" if reply.finish_reason == "timeout" else "It was stopped"
            raise NotDone(f"{cause} before the reply began, so nothing was added.")
        return reply

    async def _interrupt(self) -> bool:
        """Stops the reply in progress, which would hold up a message. Returns whether there was one."""
        if not is_busy(self._chat.stats()):
            return False
        followed = any(isinstance(message, messages.Writing) for message in self._branch.waiting())
        await self._chat.cancel()
        if followed:
            raise InvalidRequest(
                "The reply was stopped, but nothing else was done: more messages followed it."
            )
        return True

    async def _rewind(self, to: int, revision: int) -> None:
        chat, before = self._chat, self._chat.tokens
        if await self._interrupt():
            revision, to = chat.revision, min(to, len(chat.tokens))
            if before[:to] != chat.tokens[:to]:
                refuse_as_stale()
        self._branch.observe()  # The chart gets the lengths on both sides of the rewind.
        await chat.ask(messages.Rewind(to=to, revision=revision, keep=True))
        self._branch.observe()

    async def _resume(self) -> None:
        """Continues a reply, without the stop string that ended it and would end it again at once."""
        reached = self._branch.message(-1).stop_string if self._chat.history else None
        others = [stop for stop in self._chat.options.stop if stop != reached]
        await self._reply(messages.Generate, **({"stop": others} if reached else {}))

    async def _answer(self, results: list[str]) -> None:
        self._branch.observe()
        if not results or len(calls := self._branch.unanswered()) != len(results):
            refuse_as_stale()
        for (_, call), result in zip(calls, results, strict=True):
            await self._chat.append(result, role="tool", tool_call_id=call.id or None)
        with contextlib.suppress(NotDone):  # The results are in the conversation, even if no reply follows.
            await self._reply(messages.Generate)

    async def _resend(self, index: int, text: str, calls: str | None) -> None:
        """Adds a version of message `index`, with the tool `calls` given as JSON."""
        await self._interrupt()
        if (old := self._branch.message(index)).role == "user":
            await self._reply(messages.Edit, index=index, content=text)
        else:
            edited = None if calls is None else read_calls(calls, old)
            await self._chat.ask(messages.Edit(index, text, edited))
