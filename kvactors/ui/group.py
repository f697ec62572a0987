"""The widget for a group."""

from typing import Any

import traitlets

from kvactors.api.group import GroupBase
from kvactors.api.view.conversation import Chat
from kvactors.api.view.rounds import Rounds
from kvactors.api.view.worlds import World, Worlds, is_closed, revision_of
from kvactors.errors import InvalidRequest
from kvactors.ui import assets
from kvactors.ui.commands import Command, refuse_as_stale, refuse_as_unknown
from kvactors.ui.live import LiveWidget, ViewState
from kvactors.ui.pane import ChatPane


class GroupView(LiveWidget):
    """A group's replies by member and round, to rewind, to fork, and to compare with a fork."""

    _esm = assets.module("group_view.js")
    group = traitlets.Any(read_only=True, help="The world on show: the group, or a fork chosen by a click.")

    def __init__(self, group: World, **traits: Any) -> None:
        if not isinstance(group, GroupBase):
            raise InvalidRequest(f"Expected a group, such as rt.group() returns, not {type(group).__name__}.")
        self._worlds, self._rounds = Worlds(group), Rounds()
        self._beside: str | None = None
        self._beside_was_chosen = False
        self._other: World | None = None
        self._undo: list[dict[str, str]] = []
        """The mark before each of this view's rewinds. They hold while the group is at `_undo_revision`."""
        self._undo_revision = ""
        self._cell: tuple[str, int] | None = None
        """The member and the round whose conversation is open below the grid."""
        self._chat: Chat | None = None
        self._pane = ChatPane(lambda chat: setattr(self, "_chat", chat))
        self._grid: ViewState = {}
        self.set_trait("group", group)
        super().__init__(group, **traits)

    def __repr__(self) -> str:
        return f"GroupView({self.group!r})"

    def _draw(self, survey: bool) -> ViewState:
        if survey:
            self._grid = self._draw_grid()
        if self._cell is None or self._chat is None:
            return {"group": self._grid, "cell": None, "chat": None}
        agent, number = self._cell
        cell = {"agent": agent, "round": number, "message": self._rounds.depth(self.group, agent, number)}
        return {"group": self._grid, "cell": cell, "chat": self._pane.view_state(self._chat, survey)}

    def _draw_grid(self) -> ViewState:
        worlds = self._worlds
        name, names = worlds.name(self.group), worlds.names()
        if name and is_closed(self.group) and (successor := worlds.get(name)) is not None:
            self._show(successor)  # A cell that was run again has forked under the same name.
        if not self._beside_was_chosen:
            # A fork shows beside its parent, and an original beside its last fork.
            self._beside = worlds.parent_name(self.group) if name else next(filter(None, names[::-1]), None)
        if self._other is None or is_closed(self._other) or worlds.name(self._other) != self._beside:
            self._other = None if self._beside is None else worlds.get(self._beside)
        revision = revision_of(self.group)  # It is read first, so a click on newer rows counts as stale.
        agents = self._rounds.rows(self.group, self._other)
        return {
            "world": name,
            "beside": None if self._other is None else self._beside,
            "worlds": names if name in names else [*names, name],
            "revision": revision,
            "rounds": max((len(agent["cells"]) for agent in agents), default=0),
            "agents": agents,
            "closed": is_closed(self.group),
            "canUndo": self._can_undo(),
        }

    async def _obey(self, command: Command) -> None:
        group, worlds = self.group, self._worlds
        match command:
            case {"branch": _}:
                await self._pane.obey(command)
            case {"do": "opencell", "agent": None}:
                self._cell = self._chat = None
            case {"do": "opencell", "agent": str(agent), "round": int(number)}:
                self._open(agent, number)
            case {"do": "showworlds", "world": str(name), "beside": str() | None as beside}:
                world = group if name == worlds.name(group) else await worlds.open(name)
                self._other = None if beside is None else await worlds.open(beside)
                self._beside, self._beside_was_chosen = beside, True
                self._show(world)
            case _ if command.get("revision") != revision_of(group):
                refuse_as_stale("group")
            case {"do": "forkgroup", "keep": int() | None as keep}:
                at = None if keep is None else self._rounds.mark(group, keep)
                fork = await worlds.open((await group.aio.fork(worlds.free_name(), at=at)).name)
                self._other, self._beside, self._beside_was_chosen = group, worlds.name(group), True
                self._show(fork)
            case _ if any(chat.stats().state not in ("idle", "parked") for chat in group):
                raise InvalidRequest("Some members are still replying, or closed, so nothing was rewound.")
            case {"do": "rewindgroup", "keep": int(keep)}:
                marks = [*self._undo, group.mark()] if self._can_undo() else [group.mark()]
                await group.aio.rewind(self._rounds.mark(group, keep))
                self._undo, self._undo_revision = marks, revision_of(group)
            case {"do": "undogroup"} if self._can_undo():
                await group.aio.rewind(self._undo[-1])
                self._undo, self._undo_revision = self._undo[:-1], revision_of(group)
            case _:
                refuse_as_unknown(command)

    def _finished(self) -> bool:
        return self._worlds.runtime_closed and is_closed(self.group)

    def _can_undo(self) -> bool:
        return bool(self._undo) and self._undo_revision == revision_of(self.group)

    def _show(self, world: World) -> None:
        self.set_trait("group", world)
        if self._cell is not None:
            self._open(*self._cell)

    def _open(self, agent: str, number: int) -> None:
        """Shows a member's conversation. If its cell is marked, that is beside the other world's."""
        chat, other = self.group[agent], self._other
        self._cell, self._chat = (agent, number), chat
        cells = self._rounds.rows(self.group, other)[self.group.names.index(agent)]["cells"]
        marked = any(len(each) > 2 for each in cells[number : number + 1])
        self._pane.compare(chat, other[agent] if other is not None and marked else None)
