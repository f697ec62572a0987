"""The widgets' base class. It polls a view state, sends the differences, and obeys the page's commands."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import Any

import anywidget
import traitlets

from kvactors._base.validation import checked
from kvactors.api import notebook
from kvactors.errors import KvActorsError
from kvactors.ui import assets
from kvactors.ui.commands import ACT_ONCE, Command, NotDone
from kvactors.ui.loop import UiLoop
from kvactors.ui.patch import diff

logger = logging.getLogger("kvactors")
ViewState = dict[str, Any]
"""All that a widget shows, as plain data that is never changed once drawn. The page calls it the picture."""
FRAME_SECONDS = 0.05
SURVEY_SECONDS = 0.25
KEYFRAME_SECONDS = 1.0
DOUBLE_CLICK_SECONDS = 0.5
_FINISHED_TICKETS = 32
_ui_loop = UiLoop()


class LiveWidget(anywidget.AnyWidget):
    """After `__init__`, `_draw` and `_obey` run on the UI loop's thread alone, so they need no locks.

    A command comes with a ticket, of which the view state says "begun", and then "done" or "failed".
    """

    _css = assets.read("style.css")
    # The keyframe is read only when it is sent, so a page that reloads gets the latest view state.
    _keyframe = traitlets.Any().tag(sync=True, to_json=lambda _, view: view._frame)

    def __init__(self, handle: object, /, **traits: Any) -> None:
        self._frame: tuple[int, ViewState] = (0, {})
        self._sent_whole = 0, 0.0
        self._surveyed_at = -math.inf
        self._error: str | None = None
        self._note: str | None = None
        self._refused_options: set[str] = set()
        self._tickets: dict[str, str] = {}
        self._obeying: list[Command] = []
        self._last: tuple[Command | None, float] = None, 0.0
        self._heard = self._watching = False
        super().__init__(**traits)
        self._own_layout = None if "layout" in traits else self.layout
        self._refresh()
        self.on_msg(lambda _, content, buffers: _ui_loop.start(self, partial(self._receive, content)))
        self._wake()
        notebook.note_view(self, handle)

    def close(self) -> None:
        """Remove the view and stop watching. Conversations, and their replies in progress, go on."""
        if self.comm is not None:
            _ui_loop.cancel(self)
            super().close()
            if self._own_layout is not None:
                self._own_layout.close()

    def _draw(self, survey: bool) -> ViewState:
        """Only with `survey` does it read what takes long, such as every conversation of a runtime."""
        raise NotImplementedError

    async def _obey(self, command: Command) -> None:
        raise NotImplementedError

    def _finished(self) -> bool:
        """Returns whether all that the widget shows is closed."""
        raise NotImplementedError

    def _wake(self) -> None:
        if self.comm is not None:
            _ui_loop.start(self, self._watch)

    async def _watch(self) -> None:
        if self._watching:
            return
        self._watching = True
        try:
            while self.comm is not None and not self._finished():
                began = time.thread_time()
                self._refresh()
                # Drawing holds the GIL, which the devices' threads need too, so it gets a fifth at most.
                await asyncio.sleep(max(FRAME_SECONDS, 4 * (time.thread_time() - began)))
            self._surveyed_at = -math.inf
            self._refresh()
            self._send_whole()
        except Exception as error:
            logger.exception("%s stopped updating", type(self).__name__)
            self._publish(self._frame[1] | {"error": f"This view stopped updating: {error!r}"})
        finally:
            self._watching = False

    async def _receive(self, content: object) -> None:
        command = checked(content, Command, "command", prose=True)  # Typed text may hold half an emoji.
        self._heard, ticket = True, command.pop("ticket", "")
        if command["do"] == "sync":
            self._send_whole()
            return
        self._tickets[ticket] = "begun"
        done = self._is_second_click(command) or await self._carry_out(command)
        self._tickets.pop(ticket, None)  # The tickets stand in the order in which they finished.
        self._tickets[ticket] = "done" if done else "failed"
        for old in [each for each, fate in self._tickets.items() if fate != "begun"][:-_FINISHED_TICKETS]:
            del self._tickets[old]
        self._surveyed_at = -math.inf
        await self._watch()

    def _is_second_click(self, command: Command) -> bool:
        last, at = self._last
        just_done = command == last and time.monotonic() - at < DOUBLE_CLICK_SECONDS
        return command["do"] in ACT_ONCE and (just_done or command in self._obeying)

    async def _carry_out(self, command: Command) -> bool:
        """Returns whether the command took effect. If not, the view's error or note says why."""
        # Leaving a field for a button sends two commands, and the second must not hide the field's error.
        options, dismisses = set(command.get("options", ())), command["do"] == "dismiss"
        if dismisses or self._refused_options <= options:
            self._error, self._refused_options = None, set()
        self._note, self._last = None, (None, 0.0)
        # The error is withdrawn now, so that the same error again is announced again.
        self._publish(self._frame[1] | {"error": self._error, "note": None})
        self._obeying.append(command)
        try:
            if not dismisses:
                await self._obey(command)
            self._last = command, time.monotonic()
            return True
        except NotDone as note:
            self._note = str(note)
        except KvActorsError as error:
            self._error, self._refused_options = str(error), options
        except Exception as error:
            logger.exception("%s failed to obey a command", type(self).__name__)
            self._error = repr(error)
        finally:
            self._obeying.remove(command)
        return False

    def _refresh(self) -> None:
        now = time.monotonic()
        if survey := now - self._surveyed_at >= SURVEY_SECONDS:
            self._surveyed_at = now
        outcomes = {"error": self._error, "note": self._note, "tickets": dict(self._tickets)}
        self._publish(self._draw(survey) | outcomes)
        # A page misses what is sent while it loads, and a running cell can hold up its request to catch up.
        version, at = self._sent_whole
        if not self._heard and version != self._frame[0] and now - at >= KEYFRAME_SECONDS:
            self._send_whole()

    def _publish(self, state: ViewState) -> None:
        version, shown = self._frame
        if state != shown:
            self._frame = version + 1, state
            if version:
                self.send({"version": version + 1, "steps": list(diff(shown, state))})

    def _send_whole(self) -> None:
        self._sent_whole = self._frame[0], time.monotonic()
        self.send_state("_keyframe")
