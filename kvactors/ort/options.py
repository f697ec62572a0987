"""ONNX Runtime's session and run options. Its own objects can stand in for these classes."""

import logging
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from kvactors._base.validation import checked
from kvactors.errors import InvalidRequest, KvActorsError
from kvactors.ort import probe

logger = logging.getLogger("kvactors")
_SEVERITIES = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class Terminated(KvActorsError, RuntimeError):
    """A run was refused, because its options' `terminate` was set."""


@dataclass(slots=True, kw_only=True)
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidRequest(f"These options have no config entry {key!r:.80}.")
        return self._entries[key]


@dataclass(slots=True, kw_only=True)
class SessionOptions(_Options):
    """Only `intra_op_num_threads` has an effect. The others tune parts of ONNX Runtime that do not run."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)


@dataclass(slots=True, kw_only=True)
class RunOptions(_Options):
    """Only `terminate` has an effect: while it is set, no run with these options starts."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `kvactors`: from 0, verbose, to 4, fatal."""
    if checked(severity, int, "severity") not in range(len(_SEVERITIES)):
        raise InvalidRequest(f"The severity is from 0, verbose, to 4, fatal, not {severity}.")
    logger.setLevel(_SEVERITIES[severity])


def session_settings(options: Any) -> dict[str, Any]:
    """The settings of `kvactors.start` that these session options stand for."""
    if not hasattr(options, "intra_op_num_threads"):
        raise InvalidRequest(f"sess_options must be a SessionOptions or None, not {options!r:.80}.")
    if hasattr(options, "has_providers") and options.has_providers():
        raise InvalidRequest(
            "Providers that were added to sess_options cannot be read. Give them as providers=."
        )
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(options, name):
            logger.warning("The session option %s has no effect: no file is written.", name)
    threads = checked(options.intra_op_num_threads, int, "intra_op_num_threads")
    return {"threads": threads} if threads else {}


def check_run_options(options: Any) -> None:
    if options is None:
        return
    if not hasattr(options, "terminate"):
        raise InvalidRequest(f"run_options must be a RunOptions or None, not {options!r:.80}.")
    if options.terminate:
        raise Terminated("The run did not start, because its options' terminate flag is set.")
    if hasattr(options, "add_active_adapter"):
        probe.refuse_adapters(options)
