"""Statistics and debug tensors, made from the steps that the devices trace."""

import threading
from collections import deque
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from kvactors.api.conversation import ConversationBase
from kvactors.events import ActorState, KvUse, Stepped, StepRow
from kvactors.executor.config import ExecutorConfig

T = TypeVar("T")
Stage = Literal["queued", "context_in_progress", "generation_in_progress", "generation_complete"]


class _PerIteration(msgspec.Struct, frozen=True):
    device: str
    iter: int
    """Counts the inferences of `device`, from 1."""


class IterationStats(_PerIteration, frozen=True, kw_only=True):
    timestamp: float
    """Seconds since the epoch."""
    iter_latency: float
    num_active_requests: int
    num_queued_requests: int
    num_completed_requests: int
    max_num_active_requests: int
    num_scheduled_requests: int
    num_context_requests: int
    num_gen_requests: int
    num_ctx_tokens: int
    kv_cache_stats: KvUse

    def to_json_str(self) -> str:
        return msgspec.json.encode(self).decode()


class RequestStats(msgspec.Struct, frozen=True):
    id: int
    stage: Stage = "queued"
    context_prefill_position: int = 0
    num_generated_tokens: int = 0
    num_cached_tokens: int = 0
    """Prompt tokens that needed no computing, once the prompt is done."""
    scheduled: bool = False
    """Whether the request took part in this iteration."""
    paused: bool = False
    """Whether the request had started, and gave up its place to other requests."""


class RequestStatsPerIteration(_PerIteration, frozen=True):
    request_stats: list[RequestStats]

    def to_json_str(self) -> str:
        return msgspec.json.encode(self).decode()


class DebugTensorsPerIteration(_PerIteration, frozen=True, kw_only=True):
    debug_tensors: dict[str, Any]
    """NumPy arrays. The requests' parts follow one another in the order of the three lists."""
    request_ids: list[int | None]
    """None stands for work that reached the runtime without going through the executor."""
    input_lengths: list[int]
    logits_lengths: list[int]


class Recorder:
    """Turns the devices' steps into statistics, on their threads. A full queue drops its oldest entry."""

    def __init__(self, config: ExecutorConfig) -> None:
        self._config = config
        self.iterations: deque[IterationStats] = deque(maxlen=config.iter_stats_max_iterations)
        self.requests: deque[RequestStatsPerIteration] = deque(maxlen=config.request_stats_max_iterations)
        self.tensors: deque[DebugTensorsPerIteration] = deque(
            maxlen=config.debug_tensors_max_iterations if config.debug_tensor_names else 0
        )
        self._followed: dict[int, tuple[ConversationBase, RequestStats]] = {}
        self._lock = threading.Lock()

    def follow(self, request_id: int, chat: ConversationBase) -> None:
        with self._lock:
            self._followed[request_id] = chat, RequestStats(request_id)

    def forget(self, request_id: int) -> None:
        with self._lock:
            self._followed.pop(request_id, None)

    def drain(self, queue: deque[T]) -> list[T]:
        with self._lock:
            entries = list(queue)
            queue.clear()
        return entries

    def record(self, step: Stepped) -> None:
        with self._lock:
            self.iterations.append(self._iteration(step))
            if self.requests.maxlen or self.tensors.maxlen:
                # A mailbox is ordered, so a conversation works on the oldest of its requests.
                current = {chat.name: i for i, (chat, _) in reversed(self._followed.items())}
                if self.requests.maxlen:
                    self.requests.append(self._requests(step, current))
                if self.tensors.maxlen:
                    self.tensors.append(self._tensors(step, current))

    def _iteration(self, step: Stepped) -> IterationStats:
        prompts = [row.computed for row in step.rows if row.prefill]
        completed = sum(row.done for row in step.rows)
        return IterationStats(
            step.device,
            step.step,
            timestamp=step.time,
            iter_latency=step.seconds,
            num_active_requests=step.running + completed,
            num_queued_requests=step.queued,
            num_completed_requests=completed,
            max_num_active_requests=self._config.max_batch,
            num_scheduled_requests=len(step.rows),
            num_context_requests=len(prompts),
            num_gen_requests=len(step.rows) - len(prompts),
            num_ctx_tokens=sum(prompts),
            kv_cache_stats=step.kv,
        )

    def _requests(self, step: Stepped, current: dict[str, int]) -> RequestStatsPerIteration:
        rows, listed = {current.get(row.actor): row for row in step.rows}, []
        for request_id, (chat, last) in self._followed.items():
            if (row := rows.get(request_id)) is not None:
                stats = _progress(request_id, row)
            elif last.stage != "generation_complete" and (now := chat.stats()).device == step.device:
                stats = _unscheduled(last, now.state) if current[chat.name] == request_id else last
            else:
                continue
            self._followed[request_id] = chat, stats
            listed.append(stats)
        return RequestStatsPerIteration(step.device, step.step, listed)

    def _tensors(self, step: Stepped, current: dict[str, int]) -> DebugTensorsPerIteration:
        return DebugTensorsPerIteration(
            step.device,
            step.step,
            debug_tensors={name: step.tensors[name] for name in self._config.debug_tensor_names},
            request_ids=[current.get(row.actor) for row in step.rows],
            input_lengths=[row.computed for row in step.rows],
            logits_lengths=[row.logits for row in step.rows],
        )


def _progress(request_id: int, row: StepRow) -> RequestStats:
    stage: Stage = "generation_in_progress" if row.generated else "context_in_progress"
    return RequestStats(
        request_id,
        "generation_complete" if row.done else stage,
        row.prefilled,
        row.generated,
        row.cached if row.generated else 0,
        scheduled=True,
    )


def _unscheduled(last: RequestStats, state: ActorState) -> RequestStats:
    """A request can hold a place and still miss a step: the stateful engine runs one at a time."""
    if last.stage == "queued":
        return replace(last, stage="context_in_progress") if state == "prefill" else last
    return replace(last, scheduled=False, paused=state == "queued")
