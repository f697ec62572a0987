"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Callable
from functools import partial

from msgspec import Raw

from kvactors.api.bodies.anthropic import read_messages
from kvactors.api.bodies.fields import Json
from kvactors.api.tokens import count_prompt_tokens
from kvactors.replies import CallPiece, Delta, Reply, Usage
from kvactors.server.body import read_request
from kvactors.server.errors import ApiError
from kvactors.server.exchange import Answer, Exchange, json_response
from kvactors.server.generation import Generation
from kvactors.server.writer import BlockKind, BlockWriter

_SIGNATURE = "unsigned"
"""Thinking is taken back without a check. Some clients resend it only if it has a signature."""
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of block, the type of its deltas and the field that holds their text."""
_STOP_REASONS = {"eos": "end_turn", "stop": "stop_sequence", "tool_calls": "tool_use", "length": "max_tokens"}


async def create(exchange: Exchange) -> Answer:
    request = await read_request(exchange, read_messages)
    async with Generation(exchange, request, writer := _MessageWriter(exchange)) as generation:
        chat = await generation.start()
        writer.prompt_tokens = lambda: chat.spans[-1].body
        await generation.run()
    return writer


async def count_tokens(exchange: Exchange) -> Answer:
    request = await read_request(exchange, read_messages)
    count = partial(count_prompt_tokens, exchange.service.rt, request.messages, request.options)
    return json_response({"input_tokens": await exchange.prepare("prompt", count)})


class _MessageWriter(BlockWriter):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange.wants_stream)
        self.prompt_tokens: Callable[[], int] = lambda: 0
        """Gives the count for the stream's first event. Its last event has the whole usage."""
        self._model = exchange.model

    def add(self, delta: Delta) -> None:
        self._begin()
        super().add(delta)

    def finish(self, replies: list[Reply]) -> None:
        (reply,) = replies
        self._begin()
        self._close_last(reply)
        reason = _STOP_REASONS[reply.finish_reason]
        stop = reply.stop if reason == "stop_sequence" else None
        self.document |= {"stop_reason": reason, "stop_sequence": stop, "usage": _usage(reply.usage)}

    def emit_heartbeat(self) -> None:
        self._begin()
        self._emit({"type": "ping"})

    def emit_end(self) -> None:
        ending = {name: self.document[name] for name in ("stop_reason", "stop_sequence")}
        self._emit({"type": "message_delta", "delta": ending, "usage": self.document["usage"]})
        self._emit({"type": "message_stop"})

    def emit_error(self, error: ApiError) -> None:
        self._emit(error.for_anthropic())

    def _begin(self) -> None:
        if not self.document:
            self.document = {
                "id": f"msg_{secrets.token_hex(12)}",
                "type": "message",
                "role": "assistant",
                "model": self._model,
                "content": self._blocks,
                "stop_reason": None,
                "stop_sequence": None,
                "usage": _usage(Usage(self.prompt_tokens() if self.streams else 0, 0, 0)),
            }
            self._emit({"type": "message_start", "message": self.document})

    def _opened(self, kind: BlockKind, call: CallPiece | None) -> None:
        if call is not None:
            self._blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        elif kind == "reasoning":
            self._blocks.append({"type": "thinking", "thinking": "", "signature": ""})
        else:
            self._blocks.append({"type": "text", "text": ""})
        self._emit_for_block("start", content_block=self._blocks[-1])

    def _extended(self, kind: BlockKind, text: str) -> None:
        delta_type, field = _DELTAS[kind]
        self._emit_for_block("delta", delta={"type": delta_type, field: text})

    def _closed(self, kind: BlockKind, text: str, complete: bool) -> None:
        if kind == "reasoning":
            self._blocks[-1] |= {"thinking": text, "signature": _SIGNATURE}
            self._emit_for_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        else:
            self._blocks[-1] |= {"text": text} if kind == "content" else {"input": Raw(text)}
        self._emit_for_block("stop")

    def _emit_for_block(self, name: str, **fields: object) -> None:
        self._emit({"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields})


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` are only those that did not come from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
