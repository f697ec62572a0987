"""The widget for a runtime."""

import math
import time
from functools import partial
from typing import Any

import traitlets

from kvactors.api import notebook
from kvactors.api.blocking import BlockingRuntime
from kvactors.api.runtime import Runtime
from kvactors.api.view.conversation import Chat
from kvactors.api.view.runtime import RuntimeView
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.ui import assets, commands
from kvactors.ui.chat import checked_chat
from kvactors.ui.dashboard_model import SAMPLE_SECONDS, DashboardModel
from kvactors.ui.live import LiveWidget, ViewState
from kvactors.ui.pane import ChatPane


class Dashboard(LiveWidget):
    """A runtime's devices and conversations. The selected conversation opens in it, as in a ChatView."""

    _esm = assets.module("dashboard.js")
    selected = traitlets.Any(None, allow_none=True, help="The conversation that is open in it, or None.")

    def __init__(self, runtime: Runtime | BlockingRuntime, **traits: Any) -> None:
        if not isinstance(runtime, Runtime | BlockingRuntime):
            raise InvalidRequest(
                f"Expected a runtime, such as kv.start() returns, not {type(runtime).__name__}."
            )
        self._view = RuntimeView(runtime)
        self._runtime = self._view.runtime
        self._model = DashboardModel(self._runtime)
        self._overview: ViewState = {}
        self._sampled_at = -math.inf
        self._search = commands.Search("", 1)
        self._wanted: str | None = None
        self._unopened: str | None = None
        """The name of a stored conversation that was selected but could not be opened."""
        self._pane = ChatPane(partial(setattr, self, "selected"))
        super().__init__(**traits)
        notebook.note_view(self, runtime)

    def __repr__(self) -> str:
        return f"Dashboard({self._runtime!r})"

    @traitlets.validate("selected")
    def _check_selected(self, proposal: traitlets.Bunch) -> Chat | None:
        if proposal.value is None:
            return None
        if not self._view.owns(chat := checked_chat(proposal.value)):
            raise InvalidRequest(f"{chat.name} belongs to another runtime than this dashboard's.")
        return chat

    def _draw(self) -> ViewState:
        view, closed = self._view, self._runtime.closed
        # Reading every actor takes longest, so it is done less often than the open chat is drawn.
        if time.monotonic() - self._sampled_at >= SAMPLE_SECONDS or closed:
            self._sampled_at = time.monotonic()
            self._overview = self._model.take() | {"actors": {} if closed else view.actors()}
        if (chat := self.selected) is not None and chat.closed and (successor := view.get(chat.name)):
            self.selected = chat = successor  # The table's rows are names, so the pane follows the name.
        name = self._unopened if chat is None else chat.name
        return self._overview | {
            "stored": view.stored(self._search.words, self._search.pages),
            "selected": name and {"name": name, "stored": view.is_stored(name)},
            "chat": None if chat is None else self._pane.view_state(chat),
        }

    async def _obey(self, command: commands.Command) -> None:
        match command:
            case commands.OnBranch():
                await self._pane.obey(command)
            case commands.Search():
                self._search = command
            case commands.Select(name=name):
                await self._select(name)
            case commands.Move(name=name, device=device):
                await self._named(name).aio.move(device)
            case commands.Park(name=name):
                await _park(self._named(name))
            case commands.Close(name=name, erase=False):
                await self._named(name).aio.close()
            case commands.Close(name=name):
                await self._runtime.delete(name)
                if self.selected is None or self.selected.name == name:
                    await self._select(None)
        self._sampled_at = -math.inf

    def _finished(self) -> bool:
        return self._runtime.closed and (self.selected is None or self._pane.closed)

    async def _select(self, name: str | None) -> None:
        self._wanted, self._unopened = name, None
        try:
            chat = None if name is None else await self._view.open(name)
        except KvActorsError:
            if name is not None and self._view.is_stored(name):  # It is damaged, but can still be deleted.
                self.selected, self._unopened = None, name
            raise
        # Loading takes a while, in which a held arrow key may have asked for a later row.
        if self._wanted == name:
            self.selected = chat

    def _named(self, name: str) -> Chat:
        if (chat := self._view.get(name)) is None:
            raise InvalidRequest(f"No conversation named {name!r} is open.")
        return chat


async def _park(chat: Chat) -> None:
    await chat.aio.park()
    stats = chat.stats()
    if not stats.kv_length:
        raise commands.NotDone(f"{chat.name} has no KV on its device.")
    if stats.shared_tokens and (left := stats.kv_length - stats.parked_tokens):
        raise commands.NotDone(
            f"The KV of {left:,} of its {stats.kv_length:,} tokens stays on the device, as another "
            "conversation shares it. It leaves once all that share it are parked."
        )
