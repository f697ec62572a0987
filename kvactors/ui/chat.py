"""The widget for a conversation."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

import traitlets
from msgspec import Meta

from kvactors._base.validation import checked
from kvactors.api.view.conversation import Chat
from kvactors.api.view.tokens import MAX_ALTERNATIVES
from kvactors.errors import InvalidRequest
from kvactors.ui import assets
from kvactors.ui.commands import Command
from kvactors.ui.live import LiveWidget, ViewState
from kvactors.ui.pane import ALTERNATIVES, ChatPane

_Alternatives: Any = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] | None


class ChatView(LiveWidget):
    """A conversation with its KV cache, to chat in, rewind and fork."""

    _esm = assets.module("chat_view.js")
    chat = traitlets.Any(help="The branch on show. Set it to show another conversation, or observe it.")

    def __init__(
        self,
        chat: Chat,
        *,
        branches: Iterable[Chat] = (),
        alternatives: int | None = ALTERNATIVES,
        **traits: Any,
    ) -> None:
        """The branch tree shows the forks and ancestors of `chat`, and of any further `branches`.

        Replies that the view starts record `alternatives` for each token, unless the conversation
        sets `logprobs`. With None they record no probabilities.
        """
        self._pane = ChatPane(
            partial(setattr, self, "chat"), checked(alternatives, _Alternatives, "alternatives")
        )
        if not isinstance(branches, Iterable):
            raise InvalidRequest(f"branches is a list of conversations, not {type(branches).__name__}.")
        for each in (chat, *branches):
            self._pane.adopt(checked_chat(each))
        super().__init__(chat, chat=chat, **traits)

    def __repr__(self) -> str:
        return f"ChatView({self.chat!r})"

    @traitlets.validate("chat")
    def _check_chat(self, proposal: traitlets.Bunch) -> Chat:
        return checked_chat(proposal.value)

    @traitlets.observe("chat")
    def _chat_changed(self, change: traitlets.Bunch) -> None:
        self._wake()

    def _draw(self, survey: bool) -> ViewState:
        chat = self.chat
        if chat.parent is None:  # The branch tree would otherwise lose it once another chat is shown.
            self._pane.adopt(chat)
        return {"chat": self._pane.view_state(chat, survey)}

    async def _obey(self, command: Command) -> None:
        await self._pane.obey(command)

    def _finished(self) -> bool:
        return bool(self.chat.closed) and self._pane.closed


def checked_chat(value: object) -> Chat:
    if not isinstance(value, Chat):
        kind = "a coroutine: await it first" if hasattr(value, "__await__") else type(value).__name__
        raise InvalidRequest(f"Expected a conversation, such as rt.spawn() returns, not {kind}.")
    return value
