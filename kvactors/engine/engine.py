"""One device's work, a step at a time. It starts no thread and calls no user code."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from kvactors.backends.cost_model import StepCostModel
from kvactors.backends.runner import Backend, Fault, gist
from kvactors.engine.draft_model import DraftModel
from kvactors.engine.jobs import Align, Export, Fork, Free, Import, KvOp, Park, Update
from kvactors.engine.queues import Queues
from kvactors.engine.scheduler import Planned, plan_step
from kvactors.engine.sequence import Sequence
from kvactors.errors import KvActorsError
from kvactors.events import Event, KvUse, Stepped, StepRow
from kvactors.kvcache.base import NO_KEY, CacheKey, CacheUsage, Copying, KvImage, Logits, Tokens
from kvactors.sampling.constraint import prepare_masks
from kvactors.sampling.ngram import Guess
from kvactors.sampling.sampler import spoilt_rows
from kvactors.settings import Settings

logger = logging.getLogger("kvactors")
EXPORT_BYTES = 8 * 2**20
"""How much KV one step copies out, so that a save does not hold up the replies."""
MAX_PARALLEL = 16
"""One job runs as at most this many sequences, and in at most a quarter of the batch."""
SURE = 0.85
"""A guess from known text that is likelier than this is not put to the draft model."""


class Loaded(NamedTuple):
    """A model that is ready to run on a device."""

    backend: Backend
    cost_model: StepCostModel
    draft_model: DraftModel | None = None


Loader = Callable[[Callable[[Event], None]], Loaded]
"""Builds a backend, at the start and again after each fault. The argument takes the cache's events."""


class StepOutput(NamedTuple):
    updates: dict[Sequence, Update]
    """Deltas, endings and failures, for each added sequence that has any news."""
    exported: list[tuple[Export, KvImage | None]]
    events: list[Event]
    """What the settings ask to be traced."""


@dataclass
class Totals:
    steps: int = 0
    computed: int = 0
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    prompt_seconds: float = 0.0
    """The part of `seconds` that went to prompts. A mixed step is divided by its tokens."""


class Engine:
    """A seq_id names one conversation's KV, and has at most one sequence at a time.

    An error in a sequence's own work fails that sequence. Any other is raised as a `Fault`, after which
    the caller must `release`, and may `rebuild`. The counters, `cache_usage`, `match_prefix` and `kv_use`
    may be read from any thread; all else belongs to one thread.
    """

    def __init__(self, label: str, settings: Settings, load: Loader) -> None:
        self.totals = Totals()
        self._label, self._load, self._trace = label, load, settings.trace
        self._queues = Queues(settings.capacity_policy)
        self._backend: Backend | None = None
        self._draft_model: DraftModel | None = None
        self._jobs: dict[int, list[Sequence]] = {}
        """For each seq_id, the added sequence and then its helpers."""
        self._helper_ids = itertools.count(-1, -1)
        self._exports: deque[tuple[Export, Copying[KvImage | None]]] = deque()
        self._exported: list[tuple[Export, KvImage | None]] = []
        self._events: list[Event] = []
        self.rebuild()

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do or to report."""
        return bool(self._jobs or self._exports or self._exported or self._events)

    @property
    def running(self) -> int:
        """How many jobs are past the queue."""
        return len({sequence.root for sequence in list(self._queues.running)})

    def add(self, seq_id: int, sequence: Sequence) -> None:
        """Starts a job under `seq_id`, which is not negative. Its earlier job, if any, is aborted."""
        self.abort(seq_id)
        parallel = min(MAX_PARALLEL, self.capabilities.rows // 4) if self.capabilities.shares else 1
        helpers = sequence.helpers(max(0, parallel - 1))
        self._jobs[seq_id] = [sequence, *helpers]
        for each in self._jobs[seq_id]:
            each.seq_id = seq_id if each is sequence else next(self._helper_ids)
            self._enqueue(each)

    def abort(self, seq_id: int) -> None:
        """Drops the job of `seq_id`, if any, and reports no more on it. The KV stays."""
        for sequence in self._jobs.pop(seq_id, ()):
            self._queues.remove(sequence)
            self._queues.changed.pop(sequence, None)
            if sequence is not sequence.root:
                self._queues.free(sequence.seq_id)
            if self._draft_model:
                self._draft_model.keep_only(self._queues.running)

    def apply(self, op: KvOp) -> None:
        """KV is only a cache, so an operation that cannot be done is skipped. None disturbs a job's KV."""
        with _as_fault([]):
            if isinstance(op, Free):
                self.abort(op.seq_id)
                self._queues.free(op.seq_id)
            elif isinstance(op, Export):
                self._start_export(op)
            elif self._backend and (op.twin_id if isinstance(op, Fork) else op.seq_id) not in self._jobs:
                self._change_kv(op)

    def step(self) -> StepOutput:
        """Plan a batch, run it, and record its results."""
        plan: list[Planned] = []
        with _as_fault(plan):
            # News that a fault kept back goes out first: some of those sequences may be finished.
            if not self._queues.changed and self._backend and not self._admit():
                plan += plan_step(self._queues, self.cost_model, self._propose)
                if plan:
                    self._run(self._backend, plan)
                if self._draft_model:
                    self._draft_model.settle()
        with _as_fault([]):
            self._advance_export()
            updates = self._collect()
            if self._draft_model:
                self._draft_model.keep_only(self._queues.running)
        output = StepOutput(updates, self._exported[:], self._events[:])
        del self._exported[:], self._events[:]
        return output

    def release(self) -> None:
        """Let go of the compiled model and all KV. The sequences stay, and replay after `rebuild`."""
        backend, self._backend, self._draft_model = self._backend, None, None
        self._queues.detach()
        self._exported += [(op, None) for op, _ in self._exports]
        self._exports.clear()
        if backend is not None:
            backend.cache.shutdown()

    def rebuild(self) -> None:
        self.release()
        backend, self.cost_model, self._draft_model = self._load(self._events.append)
        self.capabilities = own = backend.cache.capabilities
        if self._draft_model:
            draft = self._draft_model.cache.capabilities
            self.capabilities = replace(
                own,
                budget=own.budget + draft.budget,
                bytes_per_token=own.bytes_per_token + draft.bytes_per_token,
            )
        self._queues.cache, self._backend = backend.cache, backend
        for sequence in self._queues.waiting:
            self._check_fit(sequence)

    def cache_usage(self, seq_id: int) -> CacheUsage:
        backend, slot = self._backend, self._queues.slots.get(seq_id)
        return backend.cache.usage(slot) if backend and slot else CacheUsage()

    def match_prefix(self, tokens: Tokens, key: CacheKey = NO_KEY) -> int:
        """How much of `tokens` a new conversation would get from the prefix cache."""
        return backend.cache.match_prefix(tokens, key) if (backend := self._backend) else 0

    def kv_use(self) -> KvUse:
        uses = [each.cache.total_use() for each in (self._backend, self._draft_model) if each]
        return KvUse(*map(sum, zip(*map(astuple, uses), strict=True)))

    def _enqueue(self, sequence: Sequence) -> None:
        self._queues.add(sequence)
        self._check_fit(sequence)

    def _check_fit(self, sequence: Sequence) -> None:
        """Has a sequence that is too long reported as outgrown before it can be admitted."""
        if len(sequence.tokens) > self.capabilities.context:
            self._queues.changed[sequence] = None

    def _admit(self) -> bool:
        """Returns whether some sequence got logits that its slot had kept, which is a step in itself."""
        served = False
        for sequence in self._queues.admit():
            if sequence.slot.length > sequence.wanted and sequence.slot.next_logits:
                self._take(sequence, sequence.slot.next_logits[1][None], [])
                self._count_cached(sequence)
                served = True
        return served

    def _propose(self, limits: dict[Sequence, int], rows: int, tokens: int) -> dict[Sequence, list[Guess]]:
        """Known text costs nothing, so the draft model is asked only where that gives no sure guess."""
        guesses = {}
        for sequence, limit in limits.items():
            try:
                guesses[sequence] = sequence.draft(limit)
            except Exception as error:
                self._fail(sequence, error)
        if self._draft_model:
            unsure = {
                sequence: limits[sequence]
                for sequence, found in guesses.items()
                if sequence.pending == 1 and not (found and found[0].chance > SURE)
            }
            started = time.perf_counter()
            guesses |= self._draft_model.propose(unsure, self.cost_model, rows, tokens)
            self.totals.seconds += time.perf_counter() - started
        return guesses

    def _run(self, backend: Backend, plan: list[Planned]) -> None:
        started = time.perf_counter()
        logits = backend.run([planned.row for planned in plan])
        seconds = time.perf_counter() - started
        if spoilt := spoilt_rows(logits):
            owners = [planned for planned in plan for _ in range(planned.row.logits)]
            plan[:] = [owners[row] for row in spoilt]
            raise Fault("an inference returned NaN or infinity")
        served = [(sequence, len(row.tokens)) for sequence, row, _ in plan]
        fed = sum(count for _, count in served)
        self.cost_model.observe(fed, seconds)
        self._queues.charge(served)
        self.totals.steps += 1
        self.totals.computed += fed
        self.totals.seconds += seconds
        prefills, at = [planned.sequence.phase == "prefill" for planned in plan], 0
        prompt_tokens = sum(count for sequence, count in served if sequence.phase == "prefill")
        self.totals.prompt_seconds += seconds * prompt_tokens / fed
        with suppress(Exception):  # A grammar's error comes again with its own draw, and fails only that job.
            prepare_masks([each.constraint for each, row, _ in plan if each.constraint and row.logits])
        for planned in plan:
            self._record(planned, logits[at : at + planned.row.logits])
            at += planned.row.logits
        if self._trace & {"steps", "tensors"}:
            self._events.append(self._describe(plan, prefills, logits, seconds))

    def _record(self, planned: Planned, logits: Logits) -> None:
        (sequence, (slot, tokens, _), draft), cache = planned, self._queues.cache
        known = len(tokens) - len(draft)
        self._queues.changed[sequence] = None
        if slot.length < sequence.prompt_length:
            sequence.computed += min(known, sequence.prompt_length - slot.length)
        right = self._take(sequence, logits, draft) if slot.length + known > sequence.wanted else 0
        cache.commit(slot, tokens[: known + right])
        self._count_cached(sequence)
        complete, slot.next_logits = not sequence.pending, None
        if complete and cache.capabilities.keeps_logits:
            slot.next_logits = slot.length, np.frombuffer(logits[-1].tobytes(), np.float32)
        sequence.done |= complete and sequence.wanted == len(sequence.tokens)

    def _take(self, sequence: Sequence, logits: Logits, draft: list[int]) -> int:
        before, right = len(sequence.tokens), 0
        sequence.phase, sequence.root.strikes = "decode", 0
        try:
            right = sequence.take(logits, draft)
        except Exception as error:
            self._fail(sequence, error)
        self.totals.generated += len(sequence.tokens) - before
        for counts in (sequence, self.totals) if draft else ():
            counts.drafted += len(draft)
            counts.accepted += right
        return right

    def _count_cached(self, sequence: Sequence) -> None:
        if not sequence.prefilled and sequence.slot.length >= sequence.prompt_length:
            sequence.prefilled = True
            self.totals.cached += sequence.cached

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, KvActorsError):
            logger.error("Sampling failed for %s", sequence.name, exc_info=error)
            error = KvActorsError(f"Sampling failed for this request: {type(error).__name__}: {error}")
        sequence.root.error = error.with_traceback(None)  # Its frames would hold the step's logits.
        self._queues.changed[sequence] = None

    def _collect(self) -> dict[Sequence, Update]:
        """Take the sequences that have ended off the queues, and report on all that have news."""
        queues, context = self._queues, self.capabilities.context
        for sequence in [sequence for sequence in queues.changed if sequence.done]:
            queues.remove(sequence)
            if sequence.next_part():
                self._enqueue(sequence)
        updates = {}
        for root in {sequence.root: None for sequence in queues.changed}:
            longest = 0
            for sequence in self._jobs[root.seq_id]:
                if not sequence.done and len(sequence.tokens) > longest:
                    longest = len(sequence.tokens)
            update = updates[root] = root.report(finished=bool(root.error) or not 0 < longest <= context)
            if update.finished:
                update.outgrown = 0 if root.error else longest
                self.abort(root.seq_id)
        queues.changed.clear()
        return updates

    def _change_kv(self, op: Align | Fork | Park | Import) -> None:
        queues, cache = self._queues, self._queues.cache
        slot = queues.slots.get(op.seq_id)
        if isinstance(op, Align):
            cache.align(queues.slot(op.seq_id, op.key), op.tokens)
        elif isinstance(op, Import):
            image = op.image
            if image.layout == self.capabilities.layout and image.length <= self.capabilities.context:
                queues.free(op.seq_id)
                cache.import_kv(queues.slot(op.seq_id, image.cache_key), image)
        elif slot and isinstance(op, Fork):
            queues.free(op.twin_id)
            cache.fork(slot, queues.slot(op.twin_id, slot.key), op.tokens)
        elif slot:
            cache.park(slot)

    def _start_export(self, op: Export) -> None:
        if (slot := self._queues.slots.get(op.seq_id)) is None:
            self._exported.append((op, None))
        else:
            self._exports.append((op, copying := self._queues.cache.export_kv(slot)))
            next(copying)  # Now it is fixed which tokens the image has.

    def _advance_export(self) -> None:
        copied = 0
        while self._exports and copied < EXPORT_BYTES:
            op, copying = self._exports[0]
            try:
                copied += next(copying)
            except StopIteration as end:
                self._exports.popleft()
                self._exported.append((op, end.value))

    def _describe(self, plan: list[Planned], prefills: list[bool], logits: Logits, seconds: float) -> Stepped:
        rows = [
            StepRow(
                actor=sequence.name,
                prefill=prefill,
                computed=len(row.tokens),
                cached=sequence.cached,
                generated=len(sequence.tokens) - sequence.prompt_length,
                prefilled=min(row.slot.length, sequence.prompt_length),
                logits=row.logits,
                done=sequence.done,
            )
            for (sequence, row, _), prefill in zip(plan, prefills, strict=True)
        ]
        ids = [token for planned in plan for token in planned.row.tokens]
        return Stepped(
            device=self._label,
            step=self.totals.steps,
            seconds=seconds,
            rows=rows,
            running=sum(not sequence.done for sequence in self._queues.running),
            queued=len(self._queues.waiting),
            kv=self.kv_use(),
            tensors={"input_ids": np.array(ids), "logits": logits.copy()} if "tensors" in self._trace else {},
        )


@contextmanager
def _as_fault(suspects: list[Planned]) -> Iterator[None]:
    """Turns any error into a `Fault` that names the sequences then in `suspects`."""
    try:
        yield
    except Exception as error:
        fault = error if isinstance(error, Fault) else Fault(gist(error))
        fault.sequences = list(dict.fromkeys(planned.sequence.root for planned in suspects))
        if fault is error:
            raise
        raise fault from error
