"""ONNX Runtime's Python API, for apps that run their own decode loop: `import kvactors.ort as ort`."""

from kvactors.api.onnx_facts import NodeArg
from kvactors.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_default_logger_severity,
)
from kvactors.ort.providers import get_available_providers, get_device
from kvactors.ort.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
