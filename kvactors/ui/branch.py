"""One conversation in a chat pane: its place in the tree, its past, and its view state."""

import itertools
import time
from typing import Any

from kvactors.blocking import BlockingConversation
from kvactors.conversation import Conversation
from kvactors.events import ActorStats
from kvactors.kvcache.base import common_prefix
from kvactors.replies import Span
from kvactors.ui.timeline import Timeline
from kvactors.ui.tokens import TokenCells

Chat = Conversation | BlockingConversation
_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed")
_FRINGE = " \n\ufffd"
_ids = itertools.count(1)


def is_busy(stats: ActorStats) -> bool:
    return stats.state in ("queued", "prefill", "decode", "stalled")


class Branch:
    def __init__(self, chat: Chat, parent: "Branch | None", at: int, *, forked_here: bool = False) -> None:
        """It left `parent` after `at` tokens."""
        self.id = next(_ids)
        self.chat, self.parent, self.at, self.forked_here = chat, parent, at, forked_here
        self._timeline = Timeline(chat.kv_length, time.monotonic())
        self._cells = TokenCells(chat)
        self._tokens = chat.tokens
        self._spans: list[Span] = []
        self._seen: object = None
        self._log: dict[str, Any] = {}

    def observe(self) -> ActorStats:
        """Bring the timeline up to date."""
        # The revision is read before the log: if that moves on meanwhile, clicks count as stale.
        stats, revision, now = self.chat.stats(), self.chat.revision, time.monotonic()
        if (seen := (revision, stats.tokens, stats.state)) != self._seen:
            spans = self.chat.spans
            tokens = self.chat.tokens[: spans[-1].end if spans else 0]
            # By content, as the log may have been rewound and grown again between two looks.
            kept = common_prefix(self._tokens, tokens)
            if dropped := len(self._tokens) - kept:
                self._timeline.note(min(kept, self._timeline.points[-1][1]), now, dropped)
            self._seen, self._revision, self._tokens, self._spans = seen, revision, tokens, spans
            self._log = {}
        self._timeline.note(stats.kv_length, now)
        return stats

    def view_state(self) -> dict[str, Any]:
        chat, stats = self.chat, self.observe()
        self._log = self._log or self._draw_log(is_busy(stats))
        options = chat.options
        values = {name: getattr(options, name) for name in _OPTIONS}
        return self._log | {
            "branch": self.id,
            "revision": self._revision,
            "name": chat.name,
            "device": stats.device,
            "engine": chat.engine,
            "state": stats.state,
            "busy": is_busy(stats),
            "queued": stats.queued,
            "limit": stats.max_context,
            "kv": 0 if stats.state == "closed" else min(stats.kv_length, len(self._tokens)),
            "shared": stats.shared_tokens,
            "parked": stats.parked_tokens,
            "canUndo": chat.can_redo,
            "ttft": stats.ttft,
            "rate": stats.tokens_per_second,
            "reused": stats.cached_tokens,
            "computed": stats.prompt_tokens - stats.cached_tokens,
            # As text, because JavaScript would round a 64-bit seed.
            "options": {name: "" if value is None else str(value) for name, value in values.items()},
            "timeline": self._timeline.points,
        }

    def _draw_log(self, busy: bool) -> dict[str, Any]:
        tokens, spans = self._tokens, self._spans
        messages = [
            {
                "role": span.role,
                "text": self._text(span),
                "start": span.start,
                "body": span.body,
                "end": span.end,
            }
            for span in spans
        ]
        unfinished = not busy and bool(spans) and self._awaits_more(spans[-1])
        return {"messages": messages, "tokens": self._cells.of(tokens, spans), "unfinished": unfinished}

    def _text(self, span: Span) -> str:
        return self._cells.decode(self._tokens[span.start : span.end]) if span.role == "raw" else span.content

    def _awaits_more(self, last: Span) -> bool:
        if last.role != "assistant":
            return last.role != "system"
        # A reply that has ended holds an end-of-turn marker beyond its content.
        written = self._cells.decode(self._tokens[last.body : last.end])
        return written.strip(_FRINGE) == last.content.strip(_FRINGE)
