"""What a runtime reports: statistics about now, and events about the past."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from kvactors.replies import Exportable, FinishReason, Usage

logger = logging.getLogger("kvactors")

T = TypeVar("T")
Tier = Literal["device", "host", "disk"]
Trace = Literal["steps", "blocks", "tensors"]
ActorState = Literal["idle", "queued", "prefill", "decode", "stalled", "parked", "closed"]
Change = Literal[
    "spawned",
    "forked",
    "rewound",
    "redone",
    "parked",
    "saved",
    "moved",
    "closed",
    "selected",
    "pruned",
    "compacted",
    "loaded",
    "unloaded",
]
Kernels = Literal["native", "stock"]
DeviceState = Literal["idle", "busy", "restarting", "retired", "closed"]


class KvUse(Exportable, frozen=True):
    """Bytes of KV that conversations hold in each tier."""

    device: int = 0
    host: int = 0
    disk: int = 0
    cached: int = 0
    """Bytes on the device that nobody holds, kept for prefix sharing until the room is needed."""


class DeviceStats(Exportable, frozen=True, kw_only=True):
    name: str
    engine: str
    state: DeviceState
    max_context: int
    kv_budget: int
    bytes_per_token: int
    state_bytes: int = 0
    """The size of a hybrid's recurrent state. A running conversation needs two, and keeps a few more."""
    kv: KvUse = KvUse()
    conversations: int = 0
    running: int
    queued: int = 0
    steps: int
    computed_tokens: int
    """Positions run through the model, rejected drafts included."""
    cached_tokens: int
    """Prompt tokens that needed no computing."""
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    tokens_per_second: float
    """The rate of generation over the last two seconds."""
    ttft: float | None = None
    """A moving average of the seconds until a reply's first token."""
    busy_seconds: float
    prompt_seconds: float = 0.0
    """The part of `busy_seconds` spent reading prompts. A mixed step is divided by its tokens."""
    reply_seconds: float = 0.0
    """The rest of `busy_seconds`, spent writing replies."""
    restarts: int
    moves: int = 0
    """Conversations that moved here."""
    kernels: Kernels = "stock"
    """Whether the device runs kvactors' own CPU kernels or OpenVINO's stock operations."""
    kernels_note: str = ""
    """The native kernels' instruction set, or why they were wanted and could not be used."""


class ActorStats(Exportable, frozen=True, kw_only=True):
    name: str
    state: ActorState
    """The state "stalled" means that a stream's reader has left deltas unread for a second or more."""
    device: str
    queued: int
    """Messages in the conversation's mailbox."""
    tokens: int
    kv_length: int
    shared_tokens: int
    """How many leading tokens' KV another conversation also holds."""
    parked_tokens: int
    """How many tokens' KV is in host memory or on disk."""
    kv: KvUse
    max_context: int
    prompt_tokens: int
    """This and the next two counts are sums over the conversation's replies."""
    cached_tokens: int
    generated_tokens: int
    ttft: float | None
    """The last reply's time to its first token. `tokens_per_second` is the last reply's too."""
    tokens_per_second: float
    moves: int


class Stats(Exportable, frozen=True):
    devices: list[DeviceStats]
    actors: list[ActorStats]


class Event(msgspec.Struct, kw_only=True, tag=True):
    id: int = 0
    """Rises by one with each event that `rt.events()` holds."""
    time: float = 0.0
    """Seconds since the epoch."""
    device: str = ""


class ActorChanged(Event):
    actor: str
    change: Change
    tokens: int


class Replied(Event):
    actor: str
    finish_reason: FinishReason
    usage: Usage
    ttft: float | None
    tokens_per_second: float


class MessageFailed(Event):
    actor: str
    message: str
    error: str


class DeviceChanged(Event):
    change: Literal["restarted", "retired"]
    reason: str


class StepRow(msgspec.Struct, frozen=True):
    """One conversation's part in a step."""

    actor: str
    prefill: bool
    computed: int
    cached: int
    """Prompt tokens of the request that needed no computing."""
    generated: int
    """Tokens of the reply so far."""
    prefilled: int = 0
    """Prompt tokens that have KV after this step."""
    logits: int = 0
    """How many rows of the step's logits are this conversation's."""
    done: bool = False


class Stepped(Event):
    """One inference. Traced with "steps"; "tensors" adds copies of its ids and logits."""

    step: int
    seconds: float
    rows: list[StepRow]
    running: int
    queued: int
    kv: KvUse
    tensors: dict[str, Any] = {}


class BlockChanged(Event):
    """A change to the paged engine's set of cached blocks. Traced with "blocks".

    A pool is "created" empty, also after a restart. A block is "stored" again whenever it gains
    tokens, "updated" when it changes tier, and "removed" when its KV is gone.
    """

    change: Literal["created", "stored", "updated", "removed"]
    block: int = 0
    parent: int | None = None
    tokens: list[int] = []
    tier: Tier = "device"
    capacity: int = 0
    """With "created": how many blocks the device holds."""


def call_back(callback: Callable[[T], object], value: T, what: str) -> None:
    """Runs a user's function. Whatever it raises, even SystemExit, is logged and ends no thread of ours."""
    try:
        callback(value)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        logger.exception("%s failed", what)


class EventLog:
    """A bounded record of recent events. Traced events go to the listener alone, as they are many."""

    def __init__(self, listener: Callable[[Event], None] | None = None, size: int = 4096) -> None:
        self._listener = listener
        self._recent: deque[Event] = deque(maxlen=size)
        self._ids = itertools.count(1)
        self._lock = threading.Lock()

    def emit(self, event: Event) -> None:
        event.time = time.time()
        if not isinstance(event, Stepped | BlockChanged):
            with self._lock:
                event.id = next(self._ids)
                self._recent.append(event)
            logger.debug("%s", event)
        if self._listener is not None:
            call_back(self._listener, event, "The on_event listener")

    def since(self, after: int) -> list[Event]:
        with self._lock:
            return [event for event in self._recent if event.id > after]
