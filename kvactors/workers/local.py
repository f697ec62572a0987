"""Starting a worker for each of this machine's devices, and looking after them."""

import weakref
from typing import Any

import anyio

from kvactors._base.fair_pool import FairPool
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
        """Blocks until the devices are ready. `sharers` is how many such groups divide the machine."""
        planner = DevicePlanner(settings, sharers)  # First, so that a mistyped device costs no download.
        self.model = model = model_for(source, settings)
        draft = load_draft(settings.draft, model) if settings.draft else None
        self._grammar_pool = FairPool("grammar", 2)
        self.workers: list[LocalWorker] = []
        # A second Ctrl-C can cut `stop` short. The threads then end when this object is collected.
        weakref.finalize(self, _tell_to_stop, self.workers).atexit = False
        skip_unable(planner, model)

        def start_workers() -> None:
            for plan in planner.plans():
                loader = BackendLoader(model, plan, settings, draft)
                self.workers.append(LocalWorker(loader, events, self._grammar_pool))
                self.workers[-1].start()

        try:
            start_workers()
            self.text = ModelText(model.tokenizer, model.eos_tokens)  # While the workers compile.
            self.sequences = SequenceFactory(self.text.tokenizer, model.vocab_size, self.text.eos_tokens)
            while self._skip_failed(planner):
                # The others start again, with the skipped devices' share of the budget.
                self._stop_workers()
                self.workers.clear()
                start_workers()
            for worker in self.workers:
                worker.sequences = self.sequences
        except BaseException:
            self.stop()
            raise

    async def watch(self) -> None:
        while True:
            await anyio.sleep(0.1)
            for worker in self.workers:
                worker.check_watchdog()

    def stop(self) -> None:
        self._stop_workers()
        self._grammar_pool.close()

    def _stop_workers(self) -> None:
        _tell_to_stop(self.workers)
        for worker in self.workers:
            worker.join()  # A program that exits while one compiles would crash.

    def _skip_failed(self, planner: DevicePlanner) -> bool:
        """Waits for the workers to start, and returns whether any failed.

        A device that was only detected may fail, unless all do.
        """
        failed = [(worker, error) for worker in self.workers if (error := worker.ready.error())]
        if len(failed) == len(self.workers) or any(worker.plan.required for worker, _ in failed):
            raise failed[0][1]
        for worker, error in failed:
            planner.skip(worker.plan, str(error))
        return bool(failed)


def _tell_to_stop(workers: list[LocalWorker]) -> None:
    for worker in workers:
        worker.stop()


def model_for(source: Any, settings: Settings, **more: Any) -> Model:
    """`source` as a Model, unless it is one. `more` goes to `load_model`."""
    if isinstance(source, Model):
        return source
    return load_model(
        source,
        weights=settings.weights,
        max_context=settings.max_context,
        tokenizer=settings.tokenizer,
        **more,
    )
