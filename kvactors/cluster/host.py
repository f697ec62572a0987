"""The Ray actor: one machine's workers, driven from the caller's process. It holds only KV and jobs."""

import dataclasses
import os
import pickle
import secrets
import socket
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, NoReturn

from kvactors._base.threads import News
from kvactors.cluster.wire import (
    REPORT_SECONDS,
    Abort,
    Apply,
    Command,
    DeviceReport,
    Greeting,
    Report,
    Submit,
    take_all,
)
from kvactors.engine.jobs import Fork, Free, Job, KvOp, Update
from kvactors.errors import Closed, KvActorsError, ModelError
from kvactors.events import Event, EventLog
from kvactors.kvcache.base import KvImage
from kvactors.settings import Settings
from kvactors.workers.base import Assignment, Worker
from kvactors.workers.local import LocalWorkers

MAX_UNSENT_EVENTS = 65_536


class _Answer(NamedTuple):
    ticket: int
    worker: Worker
    seq_id: int
    content: Update | KvImage | None


class Host:
    """Ray does not order an async actor's calls, so the caller has one `obey` and one `report` under way.

    Both carry pickles of their own, as the arrays that Ray would hand over are read-only.
    """

    def __init__(self, model: str, settings: Settings, sharers: int) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_UNSENT_EVENTS)
        self._answers: deque[_Answer] = deque()
        self._assigned: dict[int, Assignment] = {}
        self._news = News()
        self._session = ""
        self._failure: KvActorsError | None = None
        try:
            self._group = LocalWorkers(model, settings, EventLog(self._events.append, size=0), sharers)
            with ExitStack() as on_failure:
                on_failure.callback(self._group.stop)
                self._group.start()
                on_failure.pop_all()
            self._workers = {worker.label: worker for worker in self._group.workers}
        except KvActorsError as error:
            self._failure = error  # Raised here, it would reach the caller as the text of a traceback.

    async def greet(self) -> Greeting | KvActorsError:
        """Starts a session, and forgets the work of an earlier one whose connection broke."""
        if self._failure is not None:
            return self._failure
        for assignment in self._assigned.copy().values():
            assignment.end()
        for worker in self._workers.values():
            while worker.residents:
                worker.call(Free(worker.residents.pop()))
        self._session, model = secrets.token_hex(8), self._group.model
        model = dataclasses.replace(
            model,
            read_graph=_no_graph,
            encoder=model.encoder and dataclasses.replace(model.encoder, read_graph=_no_graph),
            tokenizer=None if model.tokenizer is None else self._group.text.tokenizer,
            folder=None,
        )
        return Greeting(self._session, model, socket.gethostname(), os.getpid(), self._report())

    async def obey(self, session: str, pickled: bytes) -> None:
        self._check(session)
        commands: list[Command] = pickle.loads(pickled)
        for command in commands:
            match command:
                case Submit(ticket, device, seq_id, job):
                    self._submit(ticket, self._workers[device], seq_id, job)
                case Abort(ticket) if assignment := self._assigned.get(ticket):
                    assignment.end()
                case Apply(ticket, device, op):
                    self._apply(ticket, self._workers[device], op)

    async def report(self, session: str) -> bytes:
        """Waits for answers, but not so long that the statistics go stale."""
        await self._news.until(lambda: self._answers, REPORT_SECONDS)
        self._check(session)
        for worker in self._workers.values():
            worker.check_watchdog()
        return pickle.dumps(self._report())

    def _submit(self, ticket: int, worker: Worker, seq_id: int, job: Job) -> None:
        answer = partial(self._answer, ticket, worker, seq_id)
        assignment = self._assigned[ticket] = Assignment(seq_id, job, answer)
        assignment.ended.listen(partial(self._assigned.pop, ticket, None))
        assignment.ended.listen(partial(answer, None))
        worker.residents.add(seq_id)
        worker.submit(assignment)

    def _apply(self, ticket: int, worker: Worker, op: KvOp) -> None:
        seq_id = op.twin_id if isinstance(op, Fork) else op.seq_id
        (worker.residents.discard if isinstance(op, Free) else worker.residents.add)(seq_id)
        call = worker.call(op)
        call.listen(lambda: self._answer(ticket, worker, seq_id, call.result()))

    def _answer(self, ticket: int, worker: Worker, seq_id: int, content: Update | KvImage | None) -> None:
        self._answers.append(_Answer(ticket, worker, seq_id, content))
        self._news.announce()

    def _report(self) -> Report:
        answers = take_all(self._answers)
        touched = {(each.worker, each.seq_id) for each in answers}
        return Report(
            [(each.ticket, each.content) for each in answers],
            {(worker.label, seq_id): worker.cache_usage(seq_id) for worker, seq_id in touched},
            [DeviceReport(w.stats(), w.capabilities, w.cost_model, w.failure) for w in self._group.workers],
            take_all(self._events),
        )

    def _check(self, session: str) -> None:
        if session != self._session:
            raise Closed("the worker was restarted")


def _no_graph() -> NoReturn:
    raise ModelError("A cluster's graph is on its workers.")
