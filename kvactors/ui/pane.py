"""A family of conversations, one of them shown, and what clicks do to them. Every widget has such a pane."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from kvactors import messages
from kvactors._base.threads import wait
from kvactors.api.view.compare import side_by_side
from kvactors.api.view.conversation import Chat, branch_id, same_kind
from kvactors.api.view.family import BranchId, Family
from kvactors.api.view.tool_calls import read_calls
from kvactors.errors import InvalidRequest
from kvactors.replies import Reply
from kvactors.ui import commands, option_fields
from kvactors.ui.branch import Branch, is_busy
from kvactors.ui.commands import STALE, NotDone

ALTERNATIVES = 5
FAMILY_SECONDS = 0.25
_CERTAIN = 1e9
"""A logit bias that no other token can match."""


class ChatPane:
    def __init__(self, show: Callable[[Chat], None], alternatives: int | None = ALTERNATIVES) -> None:
        """`show` is called when a click picks another branch."""
        self._show, self._alternatives = show, alternatives
        self._given: dict[int, Chat] = {}
        self._family, self._found_at = Family(), -math.inf
        self._branches: dict[BranchId, Branch] = {}
        self._shown: Branch | None = None
        self._comparing: commands.Compare | None = None
        self._sides: list[Branch] = []
        self._comparison: tuple[object, dict[str, Any] | None] = None, None

    @property
    def closed(self) -> bool:
        """Whether nothing that the pane shows can change any more."""
        return self._family.closed

    def adopt(self, chat: Chat) -> None:
        """Keeps `chat` and its relatives in the branch tree, whichever is shown."""
        self._given[branch_id(chat)] = chat

    def compare(self, left: Chat, right: Chat | None) -> None:
        """Puts two conversations side by side while `left` is shown. Without `right`, ends that."""
        self._sides = [self._branch_of(chat) for chat in (left, right or left)]
        pair = self._sides[0].id, self._sides[1].id
        self._comparing = None if right is None else commands.Compare(pair[0], 0, pair)

    def view_state(self, chat: Chat) -> dict[str, Any]:
        if self._shown is None or self._shown.id != branch_id(chat):
            self._shown, self._found_at = self._branch_of(chat), -math.inf
        if time.monotonic() - self._found_at >= FAMILY_SECONDS:
            self._family.find([*self._given.values(), chat])
            self._found_at, members = time.monotonic(), self._family.members
            self._branches = {key: each for key, each in self._branches.items() if key in members}
            self._branches[self._shown.id] = self._shown
        state = self._shown.view_state()
        return state | {"tree": self._family.rows(), "comparison": self._compared(self._shown)}

    async def obey(self, command: commands.OnBranch) -> None:
        if isinstance(command, commands.CloseFork):
            return await self._close_fork(command)
        branch = await self._branch(command.branch)
        chat = branch.chat.aio
        if isinstance(command, commands.ChangesTranscript):
            self._comparing = None  # A comparison would hide what the command does.
        match command:
            case commands.Send(text=text):
                await self._reply(branch, messages.Generate, prompt=text)
            case commands.Stop():
                await chat.cancel()
            case commands.Configure(options=fields):
                await chat.set_options(**option_fields.read(fields))
            case commands.Compact():
                if (await wait(chat.submit(messages.Compact()).outcome)).finish_reason == "cancelled":
                    raise NotDone("It was stopped before the summary was written, so nothing was compacted.")
            case commands.Switch():
                self._show(branch.chat)
            case commands.Compare(pair=pair, index=index):
                keys = pair if pair and index is None else (branch.id, branch.id)
                self._sides, self._comparing = [await self._branch(key) for key in keys], command
            case commands.Version(index=index, n=n):  # This loses nothing, so it is never refused as stale.
                await self._interrupt(branch)
                await chat.select(index, n)
            case _ if command.revision != chat.revision:
                raise InvalidRequest(STALE)  # The commands below depend on what the page showed.
            case commands.Resume():
                await self._resume(branch)
            case commands.Answer(results=results):
                await self._answer(branch, results)
            case commands.Undo():
                await (chat.rewind() if branch.history.just_compacted else chat.redo())
            case commands.Fork(to=to):
                self._show(same_kind(await chat.fork(to=to), branch.chat))
            case commands.Rewind(to=to):
                await self._rewind(branch, to, command.revision)
            case commands.Regenerate():
                await self._interrupt(branch)
                await self._reply(branch, messages.Regenerate)
            case commands.Resend():
                await self._resend(branch, command)
            case commands.Swap(to=to, token=token):
                await self._swap(branch, to, token, command.revision)
        return None

    def _branch_of(self, chat: Chat) -> Branch:
        if (key := branch_id(chat)) not in self._branches:
            self._branches[key] = Branch(chat)
        return self._branches[key]

    async def _branch(self, key: BranchId) -> Branch:
        if key in self._branches:
            return self._branches[key]
        if self._shown is None:
            raise InvalidRequest(STALE)
        chat, self._found_at = await self._family.open(key, type(self._shown.chat)), -math.inf
        return self._branch_of(chat)

    def _compared(self, shown: Branch) -> dict[str, Any] | None:
        wanted = self._comparing
        if wanted is None or wanted.pair is None or wanted.branch != shown.id:
            self._comparing = None
            return None
        left, right = self._sides
        seen = wanted, *((each.chat.revision, each.observe().tokens) for each in self._sides)
        if seen != self._comparison[0]:
            pair = (left.id, right.id) if wanted.index is None else wanted.pair
            self._comparison = seen, side_by_side(pair, wanted.index, left, right)
        if self._comparison[1] is None or not {left.id, right.id} <= self._branches.keys():
            self._comparing = None  # A side is gone: closed, pruned or rewound.
            return None
        return self._comparison[1]

    async def _reply(self, branch: Branch, kind: type[messages.Generating], **fields: Any) -> Reply:
        if branch.chat.options.logprobs is None:
            fields["logprobs"] = self._alternatives
        # Awaiting the Pending itself would cancel the reply when the view closes.
        reply: Reply = await wait(branch.chat.submit(kind(**fields)).outcome)
        if not reply.tokens and reply.finish_reason != "stop":
            cause = "Its time ran out" if reply.finish_reason == "timeout" else "It was stopped"
            raise NotDone(f"{cause} before the reply began, so nothing was added.")
        return reply

    async def _interrupt(self, branch: Branch) -> bool:
        """Stops the reply in progress, which would hold up a message. Returns whether there was one."""
        if not is_busy(branch.chat.stats()):
            return False
        followed = any(isinstance(message, messages.Writing) for message in branch.waiting())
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
                raise InvalidRequest(STALE)
        branch.observe()
        await chat.ask(messages.Rewind(to=to, revision=revision, keep=True))
        branch.observe()

    async def _resume(self, branch: Branch) -> None:
        """Continues a reply, without the stop string that ended it and would end it again at once."""
        reached = branch.message(-1).stop_string if branch.chat.history else None
        others = [stop for stop in branch.chat.options.stop if stop != reached]
        await self._reply(branch, messages.Generate, **({"stop": others} if reached else {}))

    async def _answer(self, branch: Branch, results: list[str]) -> None:
        branch.observe()
        if not results or len(calls := branch.unanswered()) != len(results):
            raise InvalidRequest(STALE)
        for (_, call), result in zip(calls, results, strict=True):
            await branch.chat.aio.append(result, role="tool", tool_call_id=call.id or None)
        with contextlib.suppress(NotDone):  # The results are in the conversation, even if no reply follows.
            await self._reply(branch, messages.Generate)

    async def _resend(self, branch: Branch, edit: commands.Resend) -> None:
        await self._interrupt(branch)
        if (old := branch.message(edit.index)).role == "user":
            await self._reply(branch, messages.Edit, index=edit.index, content=edit.text)
        else:
            calls = None if edit.calls is None else read_calls(edit.calls, old)
            await branch.chat.aio.ask(messages.Edit(edit.index, edit.text, calls))

    async def _swap(self, branch: Branch, to: int, token: int, revision: int) -> None:
        await self._rewind(branch, to, revision)
        # A generated token, unlike a fed one, has its probability, and ends the reply if it ends a turn.
        forced = await self._reply(branch, messages.Generate, max_tokens=1, logit_bias={token: _CERTAIN})
        if forced.finish_reason == "length":
            await self._reply(branch, messages.Generate)

    async def _close_fork(self, command: commands.CloseFork) -> None:
        chat = (await self._branch(command.branch)).chat.aio
        if chat.parent is None:
            raise InvalidRequest(f"{chat.name} is not a fork. Close it from code or on the dashboard.")
        await (chat.delete() if command.erase else chat.close())
        self._found_at = -math.inf
