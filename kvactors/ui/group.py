"""The widget for a group."""

import math
import time
from typing import Any

import traitlets

from kvactors.api import notebook
from kvactors.api.group import GroupBase
from kvactors.api.view.conversation import Chat
from kvactors.api.view.rounds import Rounds
from kvactors.api.view.worlds import World, Worlds, is_closed, revision_of
from kvactors.errors import InvalidRequest
from kvactors.ui import assets, commands
from kvactors.ui.dashboard_model import SAMPLE_SECONDS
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
        self._cell: commands.OpenCell | None = None
        self._chat: Chat | None = None
        self._pane = ChatPane(lambda chat: setattr(self, "_chat", chat))
        self._grid: ViewState = {}
        self._sampled_at = -math.inf
        self.set_trait("group", group)
        super().__init__(**traits)
        notebook.note_view(self, group)

    def __repr__(self) -> str:
        return f"GroupView({self.group!r})"

    def _draw(self) -> ViewState:
        if time.monotonic() - self._sampled_at >= SAMPLE_SECONDS or is_closed(self.group):
            self._sampled_at, self._grid = time.monotonic(), self._draw_grid()
        if self._cell is None or self._cell.agent is None or self._chat is None:
            return {"group": self._grid, "cell": None, "chat": None}
        agent, number = self._cell.agent, self._cell.round
        cell = {
            "agent": agent,
            "round": number,
            "message": self._rounds.message_depth(self.group, agent, number),
        }
        return {"group": self._grid, "cell": cell, "chat": self._pane.view_state(self._chat)}

    def _draw_grid(self) -> ViewState:
        worlds = self._worlds
        name, names = worlds.name(self.group), worlds.names()
        if name and is_closed(self.group) and (successor := worlds.get(name)) is not None:
            self._show(successor)  # A cell that was run again has forked under the same name.
        if (
            not self._beside_was_chosen
        ):  # A fork shows beside its parent, and an original beside its last fork.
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

    async def _obey(self, command: commands.Command) -> None:
        group, worlds = self.group, self._worlds
        match command:
            case commands.OnBranch():
                await self._pane.obey(command)
            case commands.OpenCell():
                self._open(command)
            case commands.ShowWorlds(world=name, beside=beside):
                world = group if name == worlds.name(group) else await worlds.open(name)
                self._other = None if beside is None else await worlds.open(beside)
                self._beside, self._beside_was_chosen = beside, True
                self._show(world)
            case commands.OnGroup() if command.revision != revision_of(group):
                raise InvalidRequest(commands.STALE.replace("conversation", "group"))
            case commands.ForkGroup(keep=keep):
                at = None if keep is None else self._rounds.mark(group, keep)
                fork = await worlds.open((await group.aio.fork(worlds.free_name(), at=at)).name)
                self._other, self._beside, self._beside_was_chosen = group, worlds.name(group), True
                self._show(fork)
            case commands.OnGroup() if any(chat.stats().state not in ("idle", "parked") for chat in group):
                raise InvalidRequest("Some members are still replying, or closed, so nothing was rewound.")
            case commands.RewindGroup(keep=keep):
                marks = [*self._undo, group.mark()] if self._can_undo() else [group.mark()]
                await group.aio.rewind(self._rounds.mark(group, keep))
                self._undo, self._undo_revision = marks, revision_of(group)
            case commands.UndoGroup() if self._can_undo():
                await group.aio.rewind(self._undo[-1])
                self._undo, self._undo_revision = self._undo[:-1], revision_of(group)
            case _:
                raise InvalidRequest(f"{type(command).__name__} has nothing to act on in this view.")
        self._sampled_at = -math.inf

    def _finished(self) -> bool:
        return self._worlds.runtime_closed and is_closed(self.group)

    def _can_undo(self) -> bool:
        return bool(self._undo) and self._undo_revision == revision_of(self.group)

    def _show(self, world: World) -> None:
        self.set_trait("group", world)
        if self._cell is not None:
            self._open(self._cell)

    def _open(self, cell: commands.OpenCell) -> None:
        self._chat = None if cell.agent is None else self.group[cell.agent]
        self._cell = cell
        if cell.agent is not None and self._chat is not None:
            other = self._other
            cells = self._rounds.rows(self.group, other)[self.group.names.index(cell.agent)]["cells"]
            marked = any(len(each) > 2 for each in cells[cell.round : cell.round + 1])
            self._pane.compare(self._chat, other[cell.agent] if other is not None and marked else None)
