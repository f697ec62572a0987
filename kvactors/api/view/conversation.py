"""A read-only view of one conversation. Reading it touches no device and waits for nothing."""

from typing import Any

from kvactors._base.sequences import common_prefix
from kvactors.api.blocking import BlockingConversation
from kvactors.api.conversation import Conversation
from kvactors.api.view.messages import Render, TranscriptView
from kvactors.api.view.tokens import TokenCells
from kvactors.api.view.tool_calls import arguments_text, unanswered
from kvactors.history.transcript import Entry
from kvactors.replies import ToolCall

Chat = Conversation | BlockingConversation
_TURNS_KEPT = 2
"""How many turns `compact` leaves as they are."""


def branch_id(chat: Chat) -> int:
    """Returns a number that identifies `chat` in this process. Its name may be used again."""
    return chat._actor.binding.seq_id


def same_kind(chat: Chat, example: Chat) -> Chat:
    """Returns the blocking or the async handle of `chat`, whichever kind `example` is."""
    return type(example).of(chat._actor)


class ConversationView:
    def __init__(self, chat: Chat, render: Render) -> None:
        self.chat, self.id, self.cells = chat, branch_id(chat), TokenCells(chat)
        self.history = chat._actor.record.history
        """The history as of the last `refresh`, with the reply in progress."""
        self._transcript = TranscriptView(self.cells.texts, chat._actor.ctx, render)

    def refresh(self) -> tuple[int, int]:
        """Catches up with the conversation. Returns how many of the old tokens were kept, and dropped."""
        before, self.history = self.history.log.tokens, self.chat._actor.record.history
        # The tokens are compared, as the log may have been rewound and have grown again since.
        kept = common_prefix(before, self.history.log.tokens)
        return kept, len(before) - kept

    def log(self, busy: bool) -> dict[str, Any]:
        """Returns the messages, the tokens, and what the user can do next."""
        log = self.history.log
        last = log.entries[-1] if log.entries else None
        unfinished = not busy and last is not None and (last.open or last.role not in ("assistant", "system"))
        writing = busy and self.chat._actor.replying is not None
        drawn = self._transcript.draw(self.history, writing=writing)
        calls = [] if busy else self.unanswered()
        return drawn | {
            "tokens": self.cells.of(log),
            "unfinished": unfinished,
            "writing": writing,
            "compacted": self.history.just_compacted,
            "awaited": [
                {"place": at, "name": call.name, "given": arguments_text(call)} for at, call in calls
            ],
            "canCompact": not busy and len(log.turns()) > _TURNS_KEPT,
        }

    def unanswered(self) -> list[tuple[int, ToolCall]]:
        return unanswered(self.history.head)

    def waiting(self) -> list[object]:
        """Returns the messages in the mailbox whose turn has not come."""
        return [envelope.message for envelope in self.chat._actor.mailbox.waiting()]

    def message(self, index: int) -> Entry:
        return self.chat._actor.history.message(index).entry
