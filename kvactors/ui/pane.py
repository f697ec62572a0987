"""A tree of conversations, one of them shown, and what clicks do to them. Both widgets hold one."""

from collections.abc import Callable
from typing import Any

from kvactors import messages
from kvactors._threads import Promise, wait
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.kvcache.base import common_prefix
from kvactors.replies import Reply
from kvactors.ui import commands
from kvactors.ui.branch import Branch, Chat, is_busy

ALTERNATIVES = 5
_STALE = "The conversation has changed since you chose that, so nothing was done. Try again."
_CERTAIN = 1e9
"""A logit bias that no other token can match."""


class ChatPane:
    def __init__(self, show: Callable[[Chat], None], alternatives: int | None = ALTERNATIVES) -> None:
        """`show` is called when a click picks another branch."""
        self._show, self._alternatives = show, alternatives
        self._branches: list[Branch] = []
        self._unsent = 0, ""

    @property
    def closed(self) -> bool:
        return all(branch.chat.closed for branch in self._branches)

    def find(self, chat: Chat) -> Branch | None:
        return next((branch for branch in self._branches if branch.chat.aio is chat.aio), None)

    def adopt(self, chat: Chat) -> Branch:
        """The branch of `chat`. A new one grows from the branch with which it shares the most tokens."""
        if (known := self.find(chat)) is not None:
            return known
        tokens = chat.tokens
        shared = [(common_prefix(branch.chat.tokens, tokens), branch) for branch in self._branches]
        at, parent = max(shared, key=lambda pair: pair[0], default=(0, None))
        self._branches.append(Branch(chat, parent if at else None, at))
        return self._branches[-1]

    def view_state(self, chat: Chat) -> dict[str, Any]:
        return self.adopt(chat).view_state() | {"tree": self._tree(None), "unsent": self._unsent}

    async def obey(self, command: commands.OnBranch) -> None:
        branch = next((each for each in self._branches if each.id == command.branch), None)
        if branch is None:
            raise InvalidRequest(_STALE)
        chat = branch.chat.aio
        match command:
            case commands.Send(text=text):
                await self._say(branch, text)
            case commands.Stop():
                await chat.cancel()
            case commands.Configure(options=options):
                await chat.set_options(**options)
            case commands.Switch():
                self._show(branch.chat)
            case commands.Prune():
                await self._prune(branch)
            case _ if command.revision != chat.revision:
                raise InvalidRequest(_STALE)  # All that follows depends on what the page showed.
            case commands.Resume():
                await self._reply(branch)
            case commands.Undo():
                await chat.redo()
            case commands.Fork(to=to):
                await self._fork(branch, to)
            case commands.Rewind(to=to):
                await self._rewind(branch, to, command.revision)
            case commands.Regenerate():
                await self._regenerate(branch, command.revision)
            case commands.Resend(to=to, text=text):
                await self._resend(branch, to, text, command.revision)
            case commands.Swap(to=to, token=token):
                await self._swap(branch, to, token, command.revision)

    def _tree(self, parent: Branch | None) -> list[dict[str, Any]]:
        """Each branch, followed by those that grew from it."""
        rows = []
        for branch in (each for each in self._branches if each.parent is parent):
            stats = branch.observe()
            row = {
                "id": branch.id,
                "parent": parent and parent.id,
                "name": stats.name,
                "at": min(branch.at, stats.tokens),
                "length": stats.tokens,
                "state": stats.state,
                "prunable": branch.forked_here,
            }
            rows += [row, *self._tree(branch)]
        return rows

    async def _reply(self, branch: Branch, prompt: str | None = None, **options: Any) -> Reply:
        if branch.chat.options.logprobs is None:
            options["logprobs"] = self._alternatives
        pending = branch.chat.submit(prompt, **options)
        # Not `await pending`, with which closing the view would cancel the reply.
        done: Promise[object] = Promise()
        pending.add_done_callback(done.set)
        await wait(done)
        return pending.result()

    async def _say(self, branch: Branch, text: str) -> None:
        """Text that does not enter the log goes back to the input box."""
        logged = False
        try:
            reply = await self._reply(branch, text)
            logged = bool(reply.tokens) or reply.finish_reason == "stop"
        finally:
            if not logged:
                self._unsent = self._unsent[0] + 1, text

    async def _rewind(self, branch: Branch, to: int, revision: int) -> None:
        chat = branch.chat.aio
        if is_busy(chat.stats()):
            # A Rewind would wait for the whole reply, and then be stale.
            before = chat.tokens
            await chat.cancel()
            revision, after = chat.revision, chat.tokens
            to = min(to, len(after))
            if is_busy(chat.stats()) or before[:to] != after[:to]:
                raise InvalidRequest(
                    "The reply was stopped, but nothing was rewound: more messages followed it."
                )
        branch.observe()
        await chat.ask(messages.Rewind(to=to, revision=revision))
        branch.observe()

    async def _regenerate(self, branch: Branch, revision: int) -> None:
        last = next(reversed(branch.chat.spans), None)
        if last is None or last.role != "assistant":
            raise InvalidRequest("There is no reply to regenerate: the conversation does not end with one.")
        await self._rewind(branch, last.start, revision)
        await self._reply(branch, seed=None)

    async def _resend(self, branch: Branch, to: int, text: str, revision: int) -> None:
        await self._rewind(branch, to, revision)
        try:
            await self._say(branch, text)
        except KvActorsError:
            if branch.chat.can_redo:  # An edit that is refused must not cost the turns after it.
                await branch.chat.aio.redo()
            raise

    async def _swap(self, branch: Branch, to: int, token: int, revision: int) -> None:
        await self._rewind(branch, to, revision)
        # Generated, not appended: so it keeps its own probability, and an end of turn ends the reply.
        forced = await self._reply(branch, max_tokens=1, logit_bias={token: _CERTAIN})
        if forced.finish_reason == "length":
            await self._reply(branch)

    async def _fork(self, branch: Branch, to: int) -> None:
        # The fork's handle is of the kind that the user gave.
        twin = type(branch.chat).of((await branch.chat.aio.fork(to=to))._actor)
        self._branches.append(Branch(twin, branch, to, forked_here=True))
        self._show(twin)

    async def _prune(self, branch: Branch) -> None:
        if branch.parent is None or not branch.forked_here:
            raise InvalidRequest(f"{branch.chat.name} was not forked in this view. Close it from code.")
        self._show(branch.parent.chat)
        self._branches.remove(branch)
        for child in (each for each in self._branches if each.parent is branch):
            child.parent, child.at = branch.parent, min(child.at, branch.at)
        await branch.chat.aio.close()
