"""How an executor is set up."""

from typing import Annotated, Literal, cast

from msgspec import Meta
from msgspec.structs import asdict, replace

from kvactors.errors import InvalidRequest
from kvactors.events import Trace
from kvactors.settings import Count, Settings

Bound = Annotated[int, Meta(ge=0, le=2**31)]


class ExecutorConfig(Settings, frozen=True, kw_only=True):
    """Every setting of `kvactors.start`, and the executor's own. docs/executor.md describes them."""

    capacity_policy: Literal["max_utilization", "no_evict", "static_batch"] = "no_evict"
    max_queue_size: Count | None = None
    iter_stats_max_iterations: Bound = 1000
    request_stats_max_iterations: Bound = 0
    debug_tensor_names: list[Literal["input_ids", "logits"]] = []  # noqa: RUF012 (msgspec copies it)
    debug_tensors_max_iterations: Bound = 16
    event_buffer_max_size: Bound = 0
    max_untaken_responses: Count = 100_000


def validated(config: ExecutorConfig | None) -> ExecutorConfig:
    """Returns a checked copy of `config` that traces what its statistics and events need."""
    if not isinstance(config, ExecutorConfig | None):
        raise InvalidRequest(f"config must be a kvactors.ExecutorConfig, not a {type(config).__name__}.")
    given = cast(ExecutorConfig, ExecutorConfig.parse(asdict(config or ExecutorConfig())))
    needs: dict[Trace, object] = {
        "steps": given.iter_stats_max_iterations or given.request_stats_max_iterations,
        "tensors": given.debug_tensor_names and given.debug_tensors_max_iterations,
        "blocks": given.event_buffer_max_size,
    }
    return replace(given, trace=given.trace | {trace for trace, needed in needs.items() if needed})
