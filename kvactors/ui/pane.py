"""A family of conversations, one of them shown, and what clicks do to them. Both widgets hold one."""

import math
import time
from collections.abc import Callable
from typing import Any

from kvactors import messages
from kvactors._base.threads import Promise, wait
from kvactors.api.view.compare import side_by_side
from kvactors.api.view.conversation import Chat, branch_id, same_kind
from kvactors.api.view.family import Family
from kvactors.errors import InvalidRequest
from kvactors.replies import Reply
from kvactors.ui import commands, option_fields
from kvactors.ui.branch import Branch, is_busy

ALTERNATIVES = 5
FAMILY_SECONDS = 0.25
_STALE = "The conversation has changed since you chose that, so nothing was done. Try again."
_CERTAIN = 1e9
"""A logit bias that no other token can match."""


class ChatPane:
    def __init__(self, show: Callable[[Chat], None], alternatives: int | None = ALTERNATIVES) -> None:
        """`show` is called when a click picks another branch."""
        self._show, self._alternatives = show, alternatives
        self._given: dict[int, Chat] = {}
        self._family, self._found_at = Family(), -math.inf
        self._branches: dict[int, Branch] = {}
        self._shown: Branch | None = None
        self._comparing: commands.Compare | None = None
        self._comparison: tuple[object, dict[str, Any] | None] = None, None

    @property
    def closed(self) -> bool:
        """Whether nothing that it shows can change any more."""
        return self._family.closed

    def adopt(self, chat: Chat) -> None:
        """Keep `chat` and its relatives in the branch tree, whichever is shown."""
        self._given[branch_id(chat)] = chat

    def view_state(self, chat: Chat) -> dict[str, Any]:
        if self._shown is None or self._shown.id != branch_id(chat):
            self._shown = self._branches.get(branch_id(chat)) or Branch(chat)
            self._branches[self._shown.id], self._found_at = self._shown, -math.inf
        if time.monotonic() - self._found_at >= FAMILY_SECONDS:
            self._family.find([*self._given.values(), chat])
            self._found_at = time.monotonic()
            self._branches = {key: each for key, each in self._branches.items() if key in self._family.actors}
        state = self._shown.view_state()
        return state | {"tree": self._family.rows(), "comparison": self._compare(self._shown)}

    async def obey(self, command: commands.OnBranch) -> bool:
        """Returns whether it took effect."""
        branch = self._branch(command.branch)
        chat = branch.chat.aio
        if isinstance(command, commands.Send | commands.Resume | commands.Regenerate | commands.Rewind):
            self._comparing = None  # It would hide what the command does.
        match command:
            case commands.Send(text=text):
                return await self._reply(branch, messages.Generate, prompt=text) is not None
            case commands.Stop():
                await chat.cancel()
            case commands.Configure(options=fields):
                await chat.set_options(**option_fields.read(fields))
            case commands.Switch():
                self._show(branch.chat)
            case commands.Prune():
                await self._close_fork(branch)
            case commands.Compare():
                self._comparing = command
            case commands.Version(index=index, n=n):  # It loses nothing, so it need not be refused as stale.
                await self._interrupt(branch)
                await chat.select(index, n)
            case _ if command.revision != chat.revision:
                raise InvalidRequest(_STALE)  # All that follows depends on what the page showed.
            case commands.Resume():
                await self._resume(branch)
            case commands.Undo():
                await chat.redo()
            case commands.Fork(to=to):
                self._show(same_kind(await chat.fork(to=to), branch.chat))
            case commands.Rewind(to=to):
                await self._rewind(branch, to, command.revision)
            case commands.Regenerate():
                await self._interrupt(branch)
                await self._reply(branch, messages.Regenerate)
            case commands.Resend(index=index, text=text):
                return await self._resend(branch, index, text)
            case commands.Swap(to=to, token=token):
                await self._swap(branch, to, token, command.revision)
        return True

    def _branch(self, key: int) -> Branch:
        if key not in self._branches:
            if key not in self._family.actors or self._shown is None:
                raise InvalidRequest(_STALE)
            self._branches[key] = Branch(type(self._shown.chat).of(self._family.actors[key]))
        return self._branches[key]

    def _compare(self, shown: Branch) -> dict[str, Any] | None:
        wanted = self._comparing
        if wanted is None or wanted.pair is None or wanted.branch != shown.id:
            self._comparing = None
            return None
        try:
            left, right = map(self._branch, wanted.pair) if wanted.index is None else (shown, shown)
            seen = wanted, *((each.chat.revision, each.observe().tokens) for each in (left, right))
            if seen != self._comparison[0]:
                self._comparison = seen, side_by_side(wanted.pair, wanted.index, left, right)
        except InvalidRequest:  # A side is gone: closed, pruned or rewound.
            self._comparing = None
            return None
        return self._comparison[1]

    async def _reply(self, branch: Branch, kind: type[messages.Generating], **fields: Any) -> Reply | None:
        """None if it was stopped before it wrote anything, which leaves the conversation as it was."""
        if branch.chat.options.logprobs is None:
            fields["logprobs"] = self._alternatives
        pending = branch.chat.submit(kind(**fields))
        # `pending` is awaited only once it is done, or closing the view would cancel the reply.
        done: Promise[object] = Promise()
        pending.add_done_callback(lambda _: done.set(None))
        await wait(done)
        reply = await pending
        return reply if isinstance(reply, Reply) and (reply.tokens or reply.finish_reason == "stop") else None

    async def _interrupt(self, branch: Branch) -> bool:
        """Stop the reply in progress, if there is one: what follows would wait for all of it."""
        if not is_busy(branch.chat.stats()):
            return False
        followed = any(isinstance(message, messages.Generating) for message in branch.waiting())
        await branch.chat.aio.cancel()
        if followed:
            raise InvalidRequest(
                "The reply was stopped, but nothing else was done: more messages followed it."
            )
        return True

    async def _rewind(self, branch: Branch, to: int, revision: int) -> None:
        chat = branch.chat.aio
        before = chat.tokens
        if await self._interrupt(branch):
            revision, to = chat.revision, min(to, len(chat.tokens))
            if before[:to] != chat.tokens[:to]:
                raise InvalidRequest(_STALE)
        branch.observe()
        await chat.ask(messages.Rewind(to=to, revision=revision, keep=True))
        branch.observe()

    async def _resume(self, branch: Branch) -> None:
        """A reply goes on past the stop string that ended it, which would only end it again at once."""
        reached = branch.message(-1).stop_string if branch.chat.history else None
        others = [stop for stop in branch.chat.options.stop if stop != reached]
        await self._reply(branch, messages.Generate, **({"stop": others} if reached else {}))

    async def _resend(self, branch: Branch, index: int, text: str) -> bool:
        await self._interrupt(branch)
        if branch.message(index).role == "user":
            return await self._reply(branch, messages.Edit, index=index, content=text) is not None
        await branch.chat.aio.edit(index, text)
        return True

    async def _swap(self, branch: Branch, to: int, token: int, revision: int) -> None:
        await self._rewind(branch, to, revision)
        # Generated, not appended: so it keeps its own probability, and an end of turn ends the reply.
        forced = await self._reply(branch, messages.Generate, max_tokens=1, logit_bias={token: _CERTAIN})
        if forced and forced.finish_reason == "length":
            await self._reply(branch, messages.Generate)

    async def _close_fork(self, branch: Branch) -> None:
        if branch.chat.parent is None:
            raise InvalidRequest(f"{branch.chat.name} is not a fork. Close it from code or on the dashboard.")
        await branch.chat.aio.close()
        self._found_at = -math.inf
