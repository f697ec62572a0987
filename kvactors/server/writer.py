"""The base classes for putting replies into one route's shape, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

import msgspec

from kvactors.api.bodies.fields import Json
from kvactors.replies import CallPiece, Delta, Reply, ToolCall
from kvactors.server.errors import ApiError

BlockKind = Literal["reasoning", "content", "call"]
encode = msgspec.json.Encoder().encode


class Writer(ABC):
    """Gets every delta and then the replies, whether it `streams` or not."""

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.document: Json = {}
        """The whole answer, after `finish`."""
        self._events: list[bytes] = []

    @abstractmethod
    def add(self, delta: Delta) -> None: ...

    @abstractmethod
    def finish(self, replies: list[Reply]) -> None: ...

    @abstractmethod
    def emit_heartbeat(self) -> None:
        """Emits an event that says nothing. A comment would not do, as clients time the events they parse."""

    @abstractmethod
    def emit_end(self) -> None: ...

    @abstractmethod
    def emit_error(self, error: ApiError) -> None: ...

    def encoded(self) -> Iterator[bytes]:
        """Yields the JSON of `document` in parts."""
        yield encode(self.document)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _emit(self, event: Json) -> None:
        """Encodes an event now, as its parts go on changing. JSON escapes the line breaks that end one."""
        if self.streams:
            name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
            self._events.append(b"%bdata: %b\n\n" % (name, encode(event)))


class BlockWriter(Writer):
    """Writes one reply as a list of blocks, each of which is opened, given its text in pieces, and closed.

    A stream shows a call while it is written. If the token limit cuts it off, its block is closed incomplete.
    """

    def __init__(self, streams: bool) -> None:
        super().__init__(streams)
        self._kind: BlockKind | None = None
        """That of the open block."""
        self._call_id: str | None = None
        self._pieces: list[str] = []
        self._whole_calls: set[str] = set()

    def add(self, delta: Delta) -> None:
        self._write("reasoning", delta.reasoning)
        self._whole_calls.update(call.id for call in delta.tool_calls)
        pieces = delta.call_pieces if self.streams else list(map(as_piece, delta.tool_calls))
        # One delta can end a call, hold content, and begin the next call.
        for piece in pieces:
            if piece.id == self._call_id:
                self._write("call", piece.arguments, piece)
        later = [piece for piece in pieces if piece.id != self._call_id]
        self._write("content", delta.content)
        for piece in later:
            self._write("call", piece.arguments, piece)

    @abstractmethod
    def _opened(self, kind: BlockKind, call: CallPiece | None) -> None: ...

    @abstractmethod
    def _extended(self, kind: BlockKind, text: str) -> None: ...

    @abstractmethod
    def _closed(self, kind: BlockKind, text: str, complete: bool) -> None: ...

    def _write(self, kind: BlockKind, text: str, call: CallPiece | None = None) -> None:
        if text:
            self._open(kind, call)
            self._pieces.append(text)
            self._extended(kind, text)

    def _open(self, kind: BlockKind, call: CallPiece | None = None) -> None:
        if (kind, call_id := call.id if call else None) != (self._kind, self._call_id):
            self._close()
            self._kind, self._call_id, self._pieces = kind, call_id, []
            self._opened(kind, call)

    def _close(self, *, cut_off: bool = False) -> None:
        if self._kind is not None:
            complete = self._call_id in self._whole_calls if self._kind == "call" else not cut_off
            self._closed(self._kind, "".join(self._pieces), complete)
            self._kind = None


def as_piece(call: ToolCall) -> CallPiece:
    return CallPiece(call.id, call.name, encode(call.arguments).decode())
