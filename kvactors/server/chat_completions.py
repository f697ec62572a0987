"""POST /v1/chat/completions"""

from collections import defaultdict

from msgspec import Raw

from kvactors.api.bodies import Request
from kvactors.api.bodies.completions import read_chat
from kvactors.api.bodies.fields import Json
from kvactors.replies import CallPiece, Delta, Reply
from kvactors.server.body import read_request
from kvactors.server.choices import ChoicesWriter
from kvactors.server.exchange import Answer, Exchange
from kvactors.server.generation import Generation
from kvactors.server.logprobs import chat_logprobs
from kvactors.server.writer import as_piece


async def create(exchange: Exchange) -> Answer:
    request = await read_request(exchange, read_chat)
    async with Generation(exchange, request, writer := _ChatWriter(exchange, request)) as generation:
        await generation.start()
        await generation.run()
    return writer


class _ChatWriter(ChoicesWriter):
    def __init__(self, exchange: Exchange, request: Request) -> None:
        kind = "chat.completion.chunk" if exchange.wants_stream else "chat.completion"
        super().__init__(exchange, request, "chatcmpl-", kind, {"delta": {}})
        self._logprobs = defaultdict[int, list[Raw]](list)
        self._call_numbers = defaultdict[int, dict[str, int]](dict)
        for index in range(request.n):
            self._emit_choice(index, {"delta": {"role": "assistant", "content": ""}})

    def add(self, delta: Delta) -> None:
        logprobs = chat_logprobs(self._rt, delta.logprobs) if delta.logprobs else []
        if not self.streams:
            self._texts[delta.index].append(delta.content)
            self._logprobs[delta.index] += logprobs
            return
        change = _reasoning(delta)
        if delta.content:
            change["content"] = delta.content
        if delta.call_pieces:
            change["tool_calls"] = [self._call_change(delta.index, piece) for piece in delta.call_pieces]
        if change or logprobs:
            self._emit_choice(delta.index, {"delta": change, "logprobs": self._wrapped(logprobs)})

    def _whole(self, index: int, reply: Reply) -> Json:
        content = "".join(self._texts[index]) or (None if reply.tool_calls else "")
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(reply)}
        if reply.tool_calls:
            message["tool_calls"] = [_call(as_piece(call)) for call in reply.tool_calls]
        return {"message": message, "logprobs": self._wrapped(self._logprobs[index])}

    def _call_change(self, index: int, piece: CallPiece) -> Json:
        """Only a call's first piece has its id and name, as clients join whatever is repeated."""
        numbers = self._call_numbers[index]
        if piece.id in numbers:
            return {"index": numbers[piece.id], "function": {"arguments": piece.arguments}}
        return {"index": numbers.setdefault(piece.id, len(numbers)), **_call(piece)}

    def _wrapped(self, logprobs: list[Raw]) -> Json | None:
        return {"content": logprobs, "refusal": None} if "logprobs" in self._request.options else None


def _reasoning(written: Reply | Delta) -> Json:
    """OpenAI has no field for reasoning, and each client knows one or the other of these."""
    return dict.fromkeys(("reasoning_content", "reasoning"), written.reasoning) if written.reasoning else {}


def _call(piece: CallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}
