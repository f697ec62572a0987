"""Builds a response's output items from a reply's deltas, with the events that tell a client of each step."""

import secrets
import time

from msgspec import Raw

from kvactors.api.bodies.fields import Json
from kvactors.api.runtime import Runtime
from kvactors.replies import CallPiece, Delta, Reply, TokenLogprob
from kvactors.server.errors import ApiError
from kvactors.server.logprobs import ContentTokens, chat_logprobs
from kvactors.server.writer import BlockKind, BlockWriter, encode

_NAMES = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
"""How events name the text of each kind of item."""


class ResponseWriter(BlockWriter):
    def __init__(self, rt: Runtime, fields: Json, namespaced: dict[str, Json], *, streams: bool) -> None:
        """`fields` are the response's id, and what it repeats of its request."""
        super().__init__(streams)
        self._rt, self._namespaced, self._content_tokens = rt, namespaced, ContentTokens(rt)
        self.document = {
            **fields,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._blocks,
            "usage": None,
        }
        self._sequence_number, self._as_created = 0, Raw(encode(self.document))
        self._new_tokens: list[TokenLogprob] = []
        """The tokens of the content that is being added."""
        self._logprobs: list[Raw] = []
        self._event_logprobs: list[Raw] = []
        """The open item's log-probabilities in the form that events have, without bytes."""
        self._emit_named("created", response=self._as_created)
        self.emit_heartbeat()

    def add(self, delta: Delta) -> None:
        self._new_tokens = self._content_tokens.of(delta)
        super().add(delta)

    def finish(self, replies: list[Reply]) -> None:
        (reply,) = replies
        self._close_last(reply)
        if reply.finish_reason == "length":
            self.document.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            self.document.update(status="completed", completed_at=int(time.time()))
        usage = reply.usage
        self.document["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def emit_heartbeat(self) -> None:
        self._emit_named("in_progress", response=self._as_created)

    def emit_end(self) -> None:
        self._emit_named(self.document["status"], response=self.document)

    def emit_error(self, error: ApiError) -> None:
        if self._kind == "call":
            self._blocks.pop()  # Some clients run a call as soon as its item is done, whatever its status.
        else:
            self._close(complete=False)
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        failure = {"code": code, "message": str(error)}
        self.document.update(status="failed", error=failure, completed_at=None, incomplete_details=None)
        self.emit_end()

    def _opened(self, kind: BlockKind, call: CallPiece | None) -> None:
        self._logprobs, self._event_logprobs = [], []
        item: Json
        if call is not None:
            named = self._namespaced.get(call.name, {"name": call.name})
            prefix, item = "fc", {"type": "function_call", "call_id": call.id, **named, "arguments": ""}
        elif kind == "reasoning":
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
        self._blocks.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        self._emit_named("output_item.added", output_index=len(self._blocks) - 1, item=self._blocks[-1])
        if call is None:
            self._emit_for_item("content_part.added", content_index=0, part=self._part(kind, ""))

    def _extended(self, kind: BlockKind, text: str) -> None:
        more: Json = {} if kind == "call" else {"content_index": 0}
        if kind == "content":
            self._logprobs += chat_logprobs(self._rt, self._new_tokens)
            more["logprobs"] = (
                chat_logprobs(self._rt, self._new_tokens, with_bytes=False) if self.streams else []
            )
            self._event_logprobs += more["logprobs"]
        self._emit_for_item(f"{_NAMES[kind]}.delta", delta=text, **more)

    def _closed(self, kind: BlockKind, text: str, complete: bool) -> None:
        item = self._blocks[-1]
        if kind == "call":
            item["arguments"] = text
            self._emit_for_item(f"{_NAMES[kind]}.done", arguments=text)
        else:
            item["content"] = [part := self._part(kind, text)]
            more = {"logprobs": self._event_logprobs} if kind == "content" else {}
            self._emit_for_item(f"{_NAMES[kind]}.done", content_index=0, text=text, **more)
            self._emit_for_item("content_part.done", content_index=0, part=part)
        item["status"] = "completed" if complete else "incomplete"
        self._emit_named("output_item.done", output_index=len(self._blocks) - 1, item=item)

    def _part(self, kind: BlockKind, text: str) -> Json:
        part = {"type": _NAMES[kind], "text": text}
        return part | {"annotations": [], "logprobs": self._logprobs} if kind == "content" else part

    def _emit_for_item(self, name: str, **fields: object) -> None:
        self._emit_named(name, item_id=self._blocks[-1]["id"], output_index=len(self._blocks) - 1, **fields)

    def _emit_named(self, name: str, **fields: object) -> None:
        self._emit({"type": f"response.{name}", "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1
