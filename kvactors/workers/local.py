"""Starting a worker for each of this machine's devices, and looking after them."""

from typing import Any

import anyio

from kvactors._base.fair_pool import FairPool
from kvactors._base.own_threads import stop_if_closed
from kvactors.backends.devices import DevicePlanner
from kvactors.backends.select import skip_unable
from kvactors.engine.sequence import SequenceFactory
from kvactors.events import EventLog
from kvactors.models import Model, load_model
from kvactors.settings import Settings
from kvactors.templates.model_text import ModelText
from kvactors.workers.loading import BackendLoader, load_draft
from kvactors.workers.worker import LocalWorker


class LocalWorkers:
    def __init__(self, source: Any, settings: Settings, events: EventLog, sharers: int = 1) -> None:
        """Loads the model, and starts no thread. `sharers` is how many such groups divide the machine."""
        # The devices come first, so that a mistyped one costs no download.
        self._planner = DevicePlanner(settings, sharers)
        self.model = model_for(source, settings)
        self._draft = load_draft(settings.draft, self.model) if settings.draft else None
        self._events, self._grammar_pool = events, FairPool("grammar", 2)
        self.workers: list[LocalWorker] = []

    def start(self) -> None:
        """Blocks until the devices are ready. The owner must call `stop`, even if this fails."""
        skip_unable(self._planner, model := self.model)
        self._start_workers()
        self.text = ModelText(model.tokenizer, model.eos_tokens)  # While the workers compile.
        self.sequences = SequenceFactory(self.text.tokenizer, model.vocab_size, self.text.eos_tokens)
        while self._skip_failed():
            # The others start again, with the skipped devices' share of the budget.
            self._stop_workers()
            self.workers.clear()
            self._start_workers()
        for worker in self.workers:
            worker.sequences = self.sequences

    async def watch(self) -> None:
        while True:
            await anyio.sleep(0.1)
            for worker in self.workers:
                worker.check_watchdog()

    def stop(self) -> None:
        self._stop_workers()
        self._grammar_pool.close()

    def _start_workers(self) -> None:
        for plan in self._planner.plans():
            loader = BackendLoader(self.model, plan, self._planner.settings, self._draft)
            self.workers.append(LocalWorker(loader, self._events, self._grammar_pool))

    def _stop_workers(self) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.join()  # A program that exits while one compiles would crash.

    def _skip_failed(self) -> bool:
        """Waits for the workers to start, and returns whether any failed.

        A device that was only detected may fail, unless all do.
        """
        failed = [(worker, error) for worker in self.workers if (error := worker.ready.error())]
        stop_if_closed()
        if len(failed) == len(self.workers) or any(worker.plan.required for worker, _ in failed):
            raise failed[0][1]
        for worker, error in failed:
            self._planner.skip(worker.plan, str(error))
        return bool(failed)


def model_for(source: Any, settings: Settings, **more: Any) -> Model:
    """Loads `source`, unless it is a Model already. `more` goes to `load_model`."""
    if isinstance(source, Model):
        return source
    return load_model(
        source,
        weights=settings.weights,
        max_context=settings.max_context,
        tokenizer=settings.tokenizer,
        **more,
    )
