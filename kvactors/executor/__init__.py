"""TensorRT-LLM's Executor interface on kvactors' conversations. docs/executor.md maps the names."""

from kvactors.executor.config import ExecutorConfig
from kvactors.executor.executor import Executor
from kvactors.executor.kv_events import (
    KVCacheCreatedData,
    KVCacheEvent,
    KVCacheEventDiff,
    KVCacheEventManager,
    KVCacheRemovedData,
    KVCacheStoredBlockData,
    KVCacheStoredData,
    KVCacheUpdatedData,
)
from kvactors.executor.requests import Request, Response, Result
from kvactors.executor.stats import (
    DebugTensorsPerIteration,
    IterationStats,
    RequestStats,
    RequestStatsPerIteration,
)

__all__ = [
    "DebugTensorsPerIteration",
    "Executor",
    "ExecutorConfig",
    "IterationStats",
    "KVCacheCreatedData",
    "KVCacheEvent",
    "KVCacheEventDiff",
    "KVCacheEventManager",
    "KVCacheRemovedData",
    "KVCacheStoredBlockData",
    "KVCacheStoredData",
    "KVCacheUpdatedData",
    "Request",
    "RequestStats",
    "RequestStatsPerIteration",
    "Response",
    "Result",
]
