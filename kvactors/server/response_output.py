"""A response's output items, built from a reply's deltas, and the events that tell a client of each step."""

import secrets
import time
from typing import Literal

from kvactors.api.runtime import Runtime
from kvactors.replies import Delta, Reply, ToolCall
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Json, encode
from kvactors.server.logprobs import chat_logprobs

TextKind = Literal["reasoning_text", "output_text"]


class ResponseWriter:
    def __init__(self, fields: Json, rt: Runtime, *, streams: bool) -> None:
        """`fields` are the response's id, and what it repeats of its request."""
        self._rt, self._streams = rt, streams
        self._items: list[Json] = []
        self.document: Json = {
            **fields,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
        }
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._open: TextKind | None = None
        """The kind of text that the last item is still getting."""
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._emit("created", response=self.document)
        self._emit("in_progress", response=self.document)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, delta: Delta) -> None:
        if delta.reasoning:
            self._add_text("reasoning_text", delta.reasoning)
        if delta.content:
            logprobs = chat_logprobs(self._rt, delta.logprobs)
            self._add_text("output_text", delta.content, logprobs=_without_bytes(logprobs))
            self._logprobs += logprobs
        for call in delta.tool_calls:
            self._add_call(call)

    def finish(self, reply: Reply) -> None:
        """Completes `document`. The client hears of that only through `last_events`."""
        status, usage = "incomplete" if reply.finish_reason == "length" else "completed", reply.usage
        if not self._items:
            self._open_text("output_text")
        self._close_text(status)
        self.document["status"] = status
        if status == "completed":
            self.document["completed_at"] = int(time.time())
        else:
            self.document["incomplete_details"] = {"reason": "max_output_tokens"}
        self.document["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def last_events(self) -> bytes:
        self._emit(self.document["status"], response=self.document)
        return self.take_events()

    def error_events(self, error: ApiError) -> bytes:
        self._close_text("incomplete")
        failure = {"code": "server_error", "message": str(error)}
        self.document.update(status="failed", error=failure, completed_at=None, incomplete_details=None)
        return self.last_events()

    def _add_text(self, kind: TextKind, text: str, **more: object) -> None:
        if self._open != kind:
            self._close_text("completed")
            self._open_text(kind)
        self._pieces.append(text)
        self._emit_for_item(f"{kind}.delta", content_index=0, delta=text, **more)

    def _open_text(self, kind: TextKind) -> None:
        self._open, self._pieces, self._logprobs = kind, [], []
        if kind == "output_text":
            self._open_item("msg", {"type": "message", "role": "assistant", "content": []})
        else:
            self._open_item("rs", {"type": "reasoning", "summary": [], "content": []})
        self._emit_for_item("content_part.added", content_index=0, part=self._part())

    def _close_text(self, status: str) -> None:
        if self._open is not None:
            part = self._part()
            more = {"logprobs": _without_bytes(self._logprobs)} if self._open == "output_text" else {}
            self._emit_for_item(f"{self._open}.done", content_index=0, text=part["text"], **more)
            self._emit_for_item("content_part.done", content_index=0, part=part)
            self._close_item(content=[part], status=status)
            self._open = None

    def _part(self) -> Json:
        part: Json = {"type": self._open, "text": "".join(self._pieces)}
        return part | {"annotations": [], "logprobs": self._logprobs} if self._open == "output_text" else part

    def _add_call(self, call: ToolCall) -> None:
        self._close_text("completed")
        arguments = encode(call.arguments).decode()
        self._open_item(
            "fc", {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        )
        self._emit_for_item("function_call_arguments.delta", delta=arguments)
        self._emit_for_item("function_call_arguments.done", arguments=arguments)
        self._close_item(arguments=arguments, status="completed")

    def _open_item(self, prefix: str, item: Json) -> None:
        self._items.append({"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **item})
        self._emit("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close_item(self, **changes: object) -> None:
        self._items[-1].update(changes)
        self._emit("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _emit_for_item(self, name: str, **fields: object) -> None:
        self._emit(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, name: str, **fields: object) -> None:
        """It is encoded now, as what it refers to goes on changing."""
        if self._streams:
            event = {"type": f"response.{name}", "sequence_number": self._sequence_number, **fields}
            self._events.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), encode(event)))
            self._sequence_number += 1


def _without_bytes(logprobs: list[Json]) -> list[Json]:
    """The form that events have."""

    def brief(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [brief(each) | {"top_logprobs": list(map(brief, each["top_logprobs"]))} for each in logprobs]
