"""What passes between the caller's process and a worker. Ray serialises these envelopes."""

from typing import Any, NamedTuple

import msgspec

from kvactors.errors import InvalidRequest
from kvactors.events import ActorStats, DeviceStats, Event
from kvactors.kvcache.base import KvImage
from kvactors.messages import Message
from kvactors.models import Model
from kvactors.options import Options
from kvactors.replies import Delta
from kvactors.text.transcript import Transcript

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Request(NamedTuple):
    """A message with the conversation that it is for. Any worker can serve it, and it can be sent again."""

    ticket: int
    epoch: int
    """Rises each time the caller gives the worker up for lost. Older conversations are then forgotten."""
    name: str
    log: Transcript
    options: Options
    device: str | None
    image: KvImage | None
    message: bytes


class Pulse(NamedTuple):
    number: int
    """Rises with each pulse, as they may arrive out of order."""
    devices: list[DeviceStats]
    events: list[Event]
    """Those since the last pulse."""


class Greeting(NamedTuple):
    model: Model
    """With its tokenizer and without its graph, so that the caller needs none of its files."""
    host: str
    pid: int
    pulse: Pulse


class Progress(NamedTuple):
    deltas: list[Delta]
    prompt: Transcript | None
    """What the reply follows. Only a request's first progress has it."""


class Outcome(NamedTuple):
    """A request's last frame."""

    result: Any
    error: Exception | None
    rest: Progress
    log: Transcript
    options: Options
    stats: ActorStats | None
    pulse: Pulse


def pack(message: Message) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except OverflowError:
        raise InvalidRequest(f"A number in {type(message).__name__} does not fit in 64 bits.") from None


def unpack(data: bytes) -> Message:
    return _decoder.decode(data)
