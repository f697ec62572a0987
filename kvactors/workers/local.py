"""Starting a worker for each of this machine's devices, and looking after them."""

import logging
from typing import Any

import anyio

from kvactors._base.threads import ThreadPool
from kvactors.backends.devices import plan_devices
from kvactors.backends.select import BackendSelector
from kvactors.engine.sequence import SequenceFactory
from kvactors.events import EventLog
from kvactors.models import Model, load_model
from kvactors.settings import Settings
from kvactors.templates.model_text import ModelText
from kvactors.workers.worker import LocalWorker

logger = logging.getLogger("kvactors")


class LocalWorkers:
    def __init__(self, source: Any, settings: Settings, events: EventLog, sharers: int = 1) -> None:
        """Blocks until the devices are ready. `sharers` is how many such groups divide the machine."""
        plans = plan_devices(settings, sharers)
        self.model = model = model_for(source, settings)
        self._grammar_pool = ThreadPool("grammar", 2)
        self.workers = [
            LocalWorker(BackendSelector(model, plan, settings), events, self._grammar_pool) for plan in plans
        ]
        try:
            self.text = ModelText(model.tokenizer, model.eos_tokens)  # While the workers compile.
            self.sequences = SequenceFactory(self.text.tokenizer, model.vocab_size, self.text.eos_tokens)
            for worker in self.workers:
                worker.sequences = self.sequences
            self._keep_working()
        except BaseException:
            self.stop()
            raise

    async def watch(self) -> None:
        while True:
            await anyio.sleep(0.1)
            for worker in self.workers:
                worker.check_watchdog()

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.join()  # A program that exits while one compiles would crash.
        self._grammar_pool.close()

    def _keep_working(self) -> None:
        """A device that was only detected may fail to start, unless all do."""
        failed = [(worker, error) for worker in self.workers if (error := worker.ready.error())]
        if len(failed) == len(self.workers) or any(worker.plan.required for worker, _ in failed):
            raise failed[0][1]
        for worker, error in failed:
            logger.warning("Skipping %s: %s", worker.label, error)
            self.workers.remove(worker)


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
