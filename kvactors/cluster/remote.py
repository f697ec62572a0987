"""A device in a Ray actor, as a worker like any other."""

import itertools
import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvactors._base.threads import Promise
from kvactors.cluster.prefixes import Prefixes
from kvactors.cluster.wire import Abort, Apply, Command, DeviceReport, Submit
from kvactors.engine.jobs import Align, KvOp, Update
from kvactors.events import DeviceState, DeviceStats, KvUse
from kvactors.kvcache.base import CacheKey, CacheUsage, KvImage, Tokens
from kvactors.workers.base import Assignment, Call, Worker

_tickets = itertools.count()


class RemoteWorker(Worker):
    """A stand-in that answers from the actor's last report, and sends commands without waiting."""

    copy_cost = 0.5  # KV crosses the network twice, by way of the caller.

    def __init__(self, node: str, report: DeviceReport, send: Callable[[Command], None]) -> None:
        self.device = report.stats.name
        """The device's label within the actor."""
        super().__init__(f"{node}/{self.device}")
        self._send, self._deaths = send, 0
        self._waiting: dict[int, Assignment | Call] = {}
        """What the actor has yet to answer, by ticket."""
        self._prefixes_lock = threading.Lock()
        self.note(report)
        self._forget_kv()

    def note(self, report: DeviceReport) -> None:
        stats, self.capabilities, self.cost_model, self.failure = report
        self._stats, self.state = stats, "idle" if stats.state == "busy" else stats.state
        self.reachable = True

    def note_usage(self, seq_id: int, usage: CacheUsage) -> None:
        if seq_id in self.residents:
            self._usage[seq_id] = usage
        else:
            self._usage.pop(seq_id, None)

    def receive(self, ticket: int, answer: Update | KvImage | None) -> None:
        """Takes an answer from the actor's report. One for another device, or a late one, is ignored."""
        match self._waiting.get(ticket), answer:
            case Assignment() as assignment, Update() as update:
                assignment.receive(update)
            case Assignment() as assignment, None:
                assignment.end()
            case Promise() as call, _:
                del self._waiting[ticket]
                call.set(answer)

    def lose(self, state: DeviceState, reason: str) -> None:
        """Notes that the actor's process is gone: for good, or until it reports again."""
        died, self.reachable = self.reachable, False
        self.state, self.failure = state, reason
        self._deaths += state == "restarting"
        self._waiting.clear()
        self._forget_kv()
        self._drop_work(lost=died)

    def cache_usage(self, seq_id: int) -> CacheUsage:
        return self._usage.get(seq_id, CacheUsage())

    def kv_use(self) -> KvUse:
        return self._stats.kv if self.reachable else KvUse()

    def match_prefix(self, tokens: Tokens, key: CacheKey) -> int:
        return self._prefixes.known(tuple(tokens), key)

    def _device_stats(self) -> DeviceStats:
        stats = replace(self._stats, restarts=self._stats.restarts + self._deaths)
        return stats if self.reachable else replace(stats, running=0, tokens_per_second=0.0)

    def _start(self, assignment: Assignment) -> None:
        self._waiting[ticket := next(_tickets)] = assignment
        self._note_prefix(assignment.job.tokens, assignment.job.cache_key)
        self._send(Submit(ticket, self.device, assignment.seq_id, assignment.job))
        assignment.ended.listen(partial(self._abort, ticket, assignment))

    def _abort(self, ticket: int, assignment: Assignment) -> None:
        # Two threads may call this at once, and neither may return before the Abort is on its way.
        if ticket in self._waiting and not assignment.last.finished:
            self._send(Abort(ticket))
        self._waiting.pop(ticket, None)

    def _apply(self, op: KvOp, call: Call) -> None:
        if self.reachable:
            self._waiting[ticket := next(_tickets)] = call
            if isinstance(op, Align):
                # Noting a new conversation's prefix places a crowd that starts together on one worker.
                self._note_prefix(op.tokens, op.key)
            self._send(Apply(ticket, self.device, op))

    def _note_prefix(self, tokens: Tokens, key: CacheKey) -> None:
        with self._prefixes_lock:
            self._prefixes.note(tuple(tokens), key)

    def _forget_kv(self) -> None:
        self._usage: dict[int, CacheUsage] = {}
        self._prefixes = Prefixes(self.capabilities.budget // max(1, self.capabilities.bytes_per_token))
