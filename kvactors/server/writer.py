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

    A stream shows a call while it is written. A whole answer has only the calls that were finished.
    """

    def __init__(self, streams: bool) -> None:
        super().__init__(streams)
        self._blocks: list[Json] = []
        self._kind: BlockKind | None = None
        """The kind of the open block, if one is open."""
        self._call_id: str | None = None
        self._pieces: list[str] = []

    def add(self, delta: Delta) -> None:
        self._write("reasoning", delta.reasoning)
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

    def _close(self, *, complete: bool = True) -> None:
        if self._kind is not None:
            self._closed(self._kind, "".join(self._pieces), complete)
            self._kind = None

    def _close_last(self, reply: Reply) -> None:
        """Ends the list, which has an empty text if the reply has nothing else."""
        if not self._blocks:
            self._open("content")
        is_whole_call = any(call.id == self._call_id for call in reply.tool_calls)
        self._close(complete=is_whole_call or reply.finish_reason != "length")


def as_piece(call: ToolCall) -> CallPiece:
    return CallPiece(call.id, call.name, encode(call.arguments).decode())
