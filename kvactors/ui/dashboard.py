"""The widget for a runtime."""

from collections import deque
from functools import partial
from typing import Any

import traitlets

from kvactors.api.blocking import BlockingRuntime
from kvactors.api.runtime import Runtime
from kvactors.api.view.conversation import Chat
from kvactors.api.view.runtime import RuntimeView
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.events import DeviceChanged, MessageFailed
from kvactors.ui import assets
from kvactors.ui.chat import checked_chat
from kvactors.ui.commands import Command, NotDone, refuse_as_unknown
from kvactors.ui.device_lanes import DeviceLanes
from kvactors.ui.live import LiveWidget, ViewState
from kvactors.ui.pane import ChatPane

_FAILURES_SHOWN = 5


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
        self._lanes = DeviceLanes()
        self._overview: ViewState = {}
        self._failures: deque[str] = deque(maxlen=_FAILURES_SHOWN)
        self._last_event = 0
        self._search = "", 1
        self._wanted: str | None = None
        self._unopened: str | None = None
        """The name of a stored conversation that was selected but could not be opened."""
        self._pane = ChatPane(partial(setattr, self, "selected"))
        super().__init__(runtime, **traits)

    def __repr__(self) -> str:
        return f"Dashboard({self._runtime!r})"

    @traitlets.validate("selected")
    def _check_selected(self, proposal: traitlets.Bunch) -> Chat | None:
        if proposal.value is None:
            return None
        if not self._view.owns(chat := checked_chat(proposal.value)):
            raise InvalidRequest(f"{chat.name} belongs to another runtime than this dashboard's.")
        return chat

    def _draw(self, survey: bool) -> ViewState:
        view = self._view
        if survey:
            self._overview = self._draw_overview()
        if (chat := self.selected) is not None and chat.closed and (successor := view.get(chat.name)):
            self.selected = chat = successor  # The table's rows are names, so the pane follows the name.
        name = self._unopened if chat is None else chat.name
        return self._overview | {
            "stored": view.stored(*self._search),
            "selected": name and {"name": name, "stored": view.is_stored(name)},
            "chat": None if chat is None else self._pane.view_state(chat, survey),
        }

    def _draw_overview(self) -> ViewState:
        runtime, closed = self._runtime, self._runtime.closed
        for event in runtime.events(after=self._last_event):
            self._last_event = event.id
            if isinstance(event, MessageFailed):
                self._failures.append(f"{event.actor}: {event.message} failed. {event.error}")
            elif isinstance(event, DeviceChanged):
                self._failures.append(f"{event.device} {event.change}: {event.reason}")
        return {
            "model": runtime.model,
            "closed": closed,
            "limit": runtime.max_context,
            "devices": self._lanes.sample(runtime.stats(actors=False).devices, closed),
            "failures": list(self._failures),
            "actors": {} if closed else self._view.actors(),
        }

    async def _obey(self, command: Command) -> None:
        match command:
            case {"branch": _}:
                await self._pane.obey(command)
            case {"do": "search", "words": str(words), "pages": int(pages)}:
                self._search = words, pages
            case {"do": "select", "name": str() | None as name}:
                await self._select(name)
            case {"do": "move", "name": str(name), "device": str(device)}:
                await self._named(name).aio.move(device)
            case {"do": "park", "name": str(name)}:
                await _park(self._named(name))
            case {"do": "close", "name": str(name), "erase": True}:
                await self._runtime.delete(name)
                if self.selected is None or self.selected.name == name:
                    await self._select(None)
            case {"do": "close", "name": str(name)}:
                await self._named(name).aio.close()
            case _:
                refuse_as_unknown(command)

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
        raise NotDone(f"{chat.name} has no KV on its device.")
    if stats.shared_tokens and (left := stats.kv_length - stats.parked_tokens):
        raise NotDone(
            f"The KV of {left:,} of its {stats.kv_length:,} tokens stays on the device, as another "
            "conversation shares it. It leaves once all that share it are parked."
        )
