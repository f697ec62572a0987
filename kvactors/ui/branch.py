"""One conversation in a chat pane: its KV length over time, and its view state."""

import time
from typing import Any

from kvactors import messages
from kvactors.api.view.conversation import Chat, ConversationView
from kvactors.events import ActorStats
from kvactors.ui import markdown, option_fields
from kvactors.ui.timeline import Timeline

_WAITING_SHOWN, _WAITING_CHARACTERS = 8, 400


def is_busy(stats: ActorStats) -> bool:
    return stats.state in ("queued", "prefill", "decode", "stalled")


class Branch(ConversationView):
    def __init__(self, chat: Chat) -> None:
        super().__init__(chat, markdown.Renderer())
        self._timeline = Timeline(chat.kv_length, time.monotonic())
        self._seen: object = None
        self._log: dict[str, Any] = {}

    def observe(self) -> ActorStats:
        """Brings the history and the timeline up to date."""
        # The revision is read before the log: if that moves on meanwhile, clicks count as stale.
        stats, revision, now = self.chat.stats(), self.chat.revision, time.monotonic()
        if (seen := (revision, stats.tokens, stats.state)) != self._seen:
            kept, dropped = self.refresh()
            if dropped:
                self._timeline.note(min(kept, self._timeline.points[-1][1]), now, dropped)
            self._seen, self._revision, self._log = seen, revision, {}
        self._timeline.note(stats.kv_length, now)
        return stats

    def view_state(self) -> dict[str, Any]:
        chat, stats = self.chat, self.observe()
        self._log = self._log or self.log(is_busy(stats))
        closed = stats.state == "closed"
        waiting = [] if closed else self.waiting()[:_WAITING_SHOWN]
        return self._log | {
            "branch": self.id,
            "revision": self._revision,
            "name": chat.name,
            "device": stats.device,
            "engine": chat.engine,
            "state": stats.state,
            "busy": is_busy(stats),
            "queued": 0 if closed else stats.queued,
            "waiting": [_described(message) for message in waiting],
            "limit": stats.max_context,
            "kv": 0 if closed else min(stats.kv_length, len(self.history.log.tokens)),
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


def _described(message: object) -> tuple[str, str]:
    """Returns a message's kind, and its text or its device."""
    match message:
        case messages.Generate(prompt=str(text)) | messages.Sample(prompt=str(text)):
            return "Send", text[:_WAITING_CHARACTERS]
        case messages.Edit(content=text) | messages.Append(content=text) | messages.Move(device=text):
            return type(message).__name__, text[:_WAITING_CHARACTERS]
    return type(message).__name__, ""
