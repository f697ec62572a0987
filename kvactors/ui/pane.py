"""A family of conversations, one of them shown. Every widget has such a pane."""

from collections.abc import Callable, Sequence
from typing import Any

from kvactors.api.view.compare import side_by_side
from kvactors.api.view.conversation import Chat, branch_id, same_kind
from kvactors.api.view.family import BranchId, Family
from kvactors.errors import InvalidRequest
from kvactors.ui.actions import Actions
from kvactors.ui.branch import Branch
from kvactors.ui.commands import Command, refuse_as_stale

ALTERNATIVES = 5
_END_A_COMPARISON = {"send", "resume", "answer", "compact", "regenerate", "rewind"}
"""A comparison would hide what these commands do."""


class _Comparison:
    """Two branches side by side, or two `versions` of message `index` of the `shown` one."""

    def __init__(
        self, shown: Branch, sides: list[Branch], index: int | None = None, versions: Sequence[int] = ()
    ) -> None:
        self.shown, self.sides, self._index = shown, sides, index
        self._pair = versions or [side.id for side in sides]
        self._seen: object = None

    def view_state(self) -> dict[str, Any] | None:
        if (seen := [(side.chat.revision, side.observe().tokens) for side in self.sides]) != self._seen:
            self._seen, self._drawn = seen, side_by_side(self._pair, self._index, *self.sides)
        return self._drawn


class ChatPane:
    def __init__(self, show: Callable[[Chat], None], alternatives: int | None = ALTERNATIVES) -> None:
        """`show` is called when a click picks another branch."""
        self._show, self._alternatives = show, alternatives
        self._given: dict[int, Chat] = {}
        self._family = Family()
        self._branches: dict[BranchId, Branch] = {}
        self._shown: Branch | None = None
        self._comparison: _Comparison | None = None

    @property
    def closed(self) -> bool:
        """Whether nothing that the pane shows can change any more."""
        return self._family.closed

    def adopt(self, chat: Chat) -> None:
        """Keeps `chat` and its relatives in the branch tree, whichever is shown."""
        self._given[branch_id(chat)] = chat

    def compare(self, left: Chat, right: Chat | None) -> None:
        """Puts two conversations side by side while `left` is shown. Without `right`, ends that."""
        shown = self._branch_of(left)
        self._comparison = None if right is None else _Comparison(shown, [shown, self._branch_of(right)])

    def view_state(self, chat: Chat, survey: bool) -> dict[str, Any]:
        shown = self._branch_of(chat)
        if survey or shown is not self._shown:
            members = self._family.find([*self._given.values(), chat])
            kept = {shown.id, *(member.id for member in members)}
            self._branches = {key: branch for key, branch in self._branches.items() if key in kept}
            self._shown = shown
        return shown.view_state() | {"tree": self._family.rows(), "comparison": self._compared()}

    async def obey(self, command: Command) -> None:
        branch = await self._branch(command["branch"])
        chat = branch.chat.aio
        if command["do"] in _END_A_COMPARISON:
            self._comparison = None
        match command:
            case {"do": "switch"}:
                self._show(branch.chat)
            case {"do": "compare", "index": int(index), "pair": [int(), int()] as pair}:
                self._comparison = _Comparison(branch, [branch, branch], index, pair)
            case {"do": "compare", "pair": [_, _] as keys}:
                self._comparison = _Comparison(branch, [await self._branch(key) for key in keys])
            case {"do": "compare"}:
                self._comparison = None
            case {"do": "closefork"}:
                if chat.parent is None:
                    raise InvalidRequest(f"{chat.name} is not a fork. Close it from code or a dashboard.")
                await (chat.delete() if command.get("erase") else chat.close())
            case {"do": "fork", "to": int(to), "revision": revision}:
                if revision != chat.revision:
                    refuse_as_stale()
                self._show(same_kind(await chat.fork(to=to), branch.chat))
            case _:
                await Actions(branch, self._alternatives).obey(command)

    def _branch_of(self, chat: Chat) -> Branch:
        if (key := branch_id(chat)) not in self._branches:
            self._branches[key] = Branch(chat)
        return self._branches[key]

    async def _branch(self, key: BranchId) -> Branch:
        if key in self._branches:
            return self._branches[key]
        if self._shown is None or (member := self._family.get(key)) is None:
            refuse_as_stale()
        return self._branch_of(await member.open(type(self._shown.chat)))

    def _compared(self) -> dict[str, Any] | None:
        """Ends a comparison when another branch is shown, or a side is gone: closed, pruned or rewound."""
        if (wanted := self._comparison) is None:
            return None
        holds = wanted.shown is self._shown and all(side.id in self._branches for side in wanted.sides)
        if (drawn := wanted.view_state() if holds else None) is None:
            self._comparison = None
        return drawn
