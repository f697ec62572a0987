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
from kvactors.errors import InvalidRequest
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
        self.runtime = runtime
        self._model = DashboardModel(runtime)
        self._overview: ViewState = {}
        self._sampled_at = -math.inf
        self._pane = ChatPane(partial(setattr, self, "selected"))
        super().__init__(**traits)
        notebook.note_view(self, runtime)

    def __repr__(self) -> str:
        return f"Dashboard({self.runtime!r})"

    @traitlets.validate("selected")
    def _check_selected(self, proposal: traitlets.Bunch) -> Chat | None:
        if proposal.value is None:
            return None
        chat = checked_chat(proposal.value)
        if not chat.closed and chat.aio not in self.runtime.aio.conversations:
            raise InvalidRequest(f"{chat.name} belongs to another runtime than this dashboard's.")
        return chat

    def _draw(self) -> ViewState:
        # Reading every actor is the dear part, so it is done less often than the open chat is drawn.
        if time.monotonic() - self._sampled_at >= SAMPLE_SECONDS or self.runtime.closed:
            self._sampled_at, self._overview = time.monotonic(), self._model.take()
        chat = self.selected
        return self._overview | {"chat": None if chat is None else self._pane.view_state(chat)}

    async def _obey(self, command: commands.Command) -> bool:
        match command:
            case commands.OnBranch():
                return await self._pane.obey(command)
            case commands.Select(name=name):
                self.selected = None if name is None else self._named(name)
            case commands.Move(name=name, device=device):
                await self._named(name).aio.move(device)
            case commands.Park(name=name):
                await self._named(name).aio.park()
            case commands.Close(name=name):
                await self._named(name).aio.close()
        return True

    def _finished(self) -> bool:
        return self.runtime.closed and (self.selected is None or self._pane.closed)

    def _named(self, name: str) -> Chat:
        if (chat := self.runtime.get(name)) is None:
            raise InvalidRequest(f"No conversation named {name!r} is open.")
        return chat
