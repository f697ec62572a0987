"""The Ray actor: one machine's workers, driven from the caller's process. It holds only KV and jobs."""

import dataclasses
import os
import pickle
import secrets
import socket
from collections import deque
from functools import partial
from typing import NoReturn

from kvactors._base.threads import Promise, until_done
from kvactors.cluster.wire import (
    REPORT_SECONDS,
    Abort,
    Apply,
    Command,
    DeviceReport,
    Greeting,
    Report,
    Submit,
)
from kvactors.engine.jobs import Fork, Free, KvOp, Update
from kvactors.errors import Closed, KvActorsError, ModelError
from kvactors.events import Event, EventLog
from kvactors.kvcache.base import KvImage
from kvactors.settings import Settings
from kvactors.workers.base import Assignment, Call, Worker
from kvactors.workers.local import LocalWorkers

MAX_UNSENT_EVENTS = 65_536


class Host:
    """Ray does not order an async actor's calls, so the caller has one `obey` and one `report` under way.

    Both carry pickles of their own, as the arrays that Ray would hand over are read-only.
    """

    def __init__(self, model: str, settings: Settings, sharers: int) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_UNSENT_EVENTS)
        self._answers: deque[tuple[int, Update | KvImage | None, Worker, int]] = deque()
        self._assigned: dict[int, tuple[Worker, Assignment]] = {}
        self._news: Promise[None] = Promise()
        self._session = ""
        self._failure: KvActorsError | None = None
        try:
            self._group = LocalWorkers(model, settings, EventLog(self._events.append, size=0), sharers)
            self._workers = {worker.label: worker for worker in self._group.workers}
        except KvActorsError as error:
            self._failure = error  # Raised here, it would reach the caller as the text of a traceback.

    async def greet(self) -> Greeting | KvActorsError:
        """Starts a session, and forgets the work of an earlier one whose connection broke."""
        if self._failure is not None:
            return self._failure
        for ticket in list(self._assigned):
            self._release(ticket)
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
                    worker = self._workers[device]
                    assignment = Assignment(seq_id, job, partial(self._answer, ticket, worker, seq_id))
                    assignment.ended.listen(partial(self._answer, ticket, worker, seq_id, None))
                    self._assigned[ticket] = worker, assignment
                    worker.residents.add(seq_id)
                    worker.submit(assignment)
                case Abort(ticket):
                    self._release(ticket)
                case Apply(ticket, device, op):
                    self._apply(ticket, self._workers[device], op)

    async def report(self, session: str) -> bytes:
        """Waits for answers, but not so long that the statistics go stale."""
        self._news = Promise()
        if not self._answers:
            await until_done(self._news, REPORT_SECONDS)
        self._check(session)
        for worker in self._workers.values():
            worker.check_watchdog()
        return pickle.dumps(self._report())

    def _apply(self, ticket: int, worker: Worker, op: KvOp) -> None:
        seq_id = op.twin_id if isinstance(op, Fork) else op.seq_id
        (worker.residents.discard if isinstance(op, Free) else worker.residents.add)(seq_id)
        call: Call = worker.call(op)
        call.listen(lambda: self._answer(ticket, worker, seq_id, call.result()))

    def _answer(self, ticket: int, worker: Worker, seq_id: int, answer: Update | KvImage | None) -> None:
        self._answers.append((ticket, answer, worker, seq_id))
        self._news.set(None)

    def _release(self, ticket: int) -> None:
        if ticket in self._assigned:
            worker, assignment = self._assigned.pop(ticket)
            worker.release(assignment)

    def _report(self) -> Report:
        answers = [self._answers.popleft() for _ in range(len(self._answers))]
        for ticket, answer, _, _ in answers:
            if answer is None or (isinstance(answer, Update) and answer.finished):
                self._release(ticket)
        touched = {(worker, seq_id) for _, _, worker, seq_id in answers}
        return Report(
            [(ticket, answer) for ticket, answer, _, _ in answers],
            {(worker.label, seq_id): worker.cache_usage(seq_id) for worker, seq_id in touched},
            [
                DeviceReport(w.stats(), w.capabilities, w.cost_model, w.failure)
                for w in self._workers.values()
            ],
            [self._events.popleft() for _ in range(len(self._events))],
        )

    def _check(self, session: str) -> None:
        if session != self._session:
            raise Closed("the worker was restarted")


def _no_graph() -> NoReturn:
    raise ModelError("A cluster's graph is on its workers.")
