"""One conversation in a chat pane: its past, and its view state."""

import time
from typing import Any

from kvactors import messages
from kvactors.api.blocking import BlockingConversation
from kvactors.api.conversation import Conversation
from kvactors.events import ActorStats
from kvactors.kvcache.base import common_prefix
from kvactors.ui import option_fields
from kvactors.ui.family import branch_id
from kvactors.ui.timeline import Timeline
from kvactors.ui.tokens import TokenCells
from kvactors.ui.transcript import TranscriptView

Chat = Conversation | BlockingConversation
_WAITING_SHOWN, _WAITING_CHARACTERS = 8, 400


def is_busy(stats: ActorStats) -> bool:
    return stats.state in ("queued", "prefill", "decode", "stalled")


class Branch:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.actor, self.id = chat, chat._actor, branch_id(chat._actor)
        self.cells = TokenCells(chat)
        self._timeline = Timeline(chat.kv_length, time.monotonic())
        self._transcript = TranscriptView(self.cells.texts, self.actor.ctx.processor.parts)
        self._history = self.actor.record.history
        self._seen: object = None
        self._log: dict[str, Any] = {}

    def observe(self) -> ActorStats:
        """Bring the timeline up to date."""
        # The revision is read before the log: if that moves on meanwhile, clicks count as stale.
        stats, revision, now = self.chat.stats(), self.chat.revision, time.monotonic()
        if (seen := (revision, stats.tokens, stats.state)) != self._seen:
            before, history = self._history.log.tokens, self.actor.record.history
            # By content, as the log may have been rewound and grown again between two looks.
            kept = common_prefix(before, history.log.tokens)
            if dropped := len(before) - kept:
                self._timeline.note(min(kept, self._timeline.points[-1][1]), now, dropped)
            self._seen, self._revision, self._history, self._log = seen, revision, history, {}
        self._timeline.note(stats.kv_length, now)
        return stats

    def view_state(self) -> dict[str, Any]:
        chat, stats = self.chat, self.observe()
        self._log = self._log or self._draw_log(is_busy(stats))
        closed = stats.state == "closed"
        waiting = [] if closed else self.actor.mailbox.waiting()[:_WAITING_SHOWN]
        return self._log | {
            "branch": self.id,
            "revision": self._revision,
            "name": chat.name,
            "device": stats.device,
            "engine": chat.engine,
            "state": stats.state,
            "busy": is_busy(stats),
            "queued": 0 if closed else stats.queued,
            "waiting": [_described(envelope.message) for envelope in waiting],
            "limit": stats.max_context,
            "kv": 0 if closed else min(stats.kv_length, len(self._history.log.tokens)),
            "shared": 0 if closed else stats.shared_tokens,
            "parked": 0 if closed else stats.parked_tokens,
            "canUndo": chat.can_redo,
            "ttft": stats.ttft,
            "rate": stats.tokens_per_second,
            "reused": stats.cached_tokens,
            "computed": stats.prompt_tokens - stats.cached_tokens,
            "options": option_fields.written(chat.options),
            "timeline": self._timeline.points,
        }

    def _draw_log(self, busy: bool) -> dict[str, Any]:
        log = self._history.log
        last = log.entries[-1] if log.entries else None
        unfinished = not busy and last is not None and (last.open or last.role not in ("assistant", "system"))
        messages = self._transcript.draw(self._history, writing=busy)
        return messages | {"tokens": self.cells.of(log), "unfinished": unfinished}


def _described(message: object) -> tuple[str, str]:
    """A message's kind, and its text or its device."""
    match message:
        case messages.Generate(prompt=str(text)) | messages.Sample(prompt=str(text)):
            return "Send", text[:_WAITING_CHARACTERS]
        case messages.Edit(content=text) | messages.Append(content=text) | messages.Move(device=text):
            return type(message).__name__, text[:_WAITING_CHARACTERS]
    return type(message).__name__, ""
