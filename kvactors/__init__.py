"""Many concurrent LLM conversations on OpenVINO, each an actor that owns its KV cache."""

from kvactors import _no_telemetry  # noqa: F401  # isort: skip  # Before anything else imports OpenVINO.
from kvactors import ort
from kvactors.blocking import BlockingConversation, BlockingRuntime, BlockingTurn, start
from kvactors.conversation import Conversation
from kvactors.errors import (
    Closed,
    ContextOverflow,
    DeviceFailed,
    InvalidRequest,
    KvActorsError,
    ModelError,
    Overloaded,
    SnapshotError,
    TimedOut,
)
from kvactors.events import ActorStats, DeviceStats, Event, Stats
from kvactors.executor import Executor, ExecutorConfig, Request, Response, Result
from kvactors.messages import (
    Append,
    Cancel,
    Choose,
    Close,
    Feed,
    Fork,
    Generate,
    Message,
    Move,
    Park,
    Redo,
    Rewind,
    Save,
    Score,
    SetDynamicOptions,
    SetOptions,
)
from kvactors.options import Options
from kvactors.replies import Delta, Reply, Span, TokenLogprob, Usage
from kvactors.runtime import Runtime, open_runtime
from kvactors.settings import Device
from kvactors.turn import Pending, Turn

__all__ = [
    "ActorStats",
    "Append",
    "BlockingConversation",
    "BlockingRuntime",
    "BlockingTurn",
    "Cancel",
    "Choose",
    "Close",
    "Closed",
    "ContextOverflow",
    "Conversation",
    "Delta",
    "Device",
    "DeviceFailed",
    "DeviceStats",
    "Event",
    "Executor",
    "ExecutorConfig",
    "Feed",
    "Fork",
    "Generate",
    "InvalidRequest",
    "KvActorsError",
    "Message",
    "ModelError",
    "Move",
    "Options",
    "Overloaded",
    "Park",
    "Pending",
    "Redo",
    "Reply",
    "Request",
    "Response",
    "Result",
    "Rewind",
    "Runtime",
    "Save",
    "Score",
    "SetDynamicOptions",
    "SetOptions",
    "SnapshotError",
    "Span",
    "Stats",
    "TimedOut",
    "TokenLogprob",
    "Turn",
    "Usage",
    "open_runtime",
    "ort",
    "start",
]
