"""An engine that a test steps by hand, with no worker and no actors."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from kvactors.backends.devices import plan_devices
from kvactors.engine.engine import Engine
from kvactors.engine.jobs import Export, FeedJob, GenerateJob, ScoreJob
from kvactors.engine.sequence import SequenceFactory
from kvactors.options import Options
from kvactors.settings import Settings
from kvactors.tokenizer.tokenizer import Tokenizer
from kvactors.workers.loading import BackendLoader, load_draft

EOS = 2


def generate(tokens, count=4, **options):
    options = Options().merge({"max_tokens": count, "ignore_eos": True, "seed": 1} | options)
    return GenerateJob(name="", tokens=tokens, options=options, limit=10**6, reply_start=len(tokens))


def feed(tokens, logits=0, **options):
    return FeedJob(name="", tokens=tokens, options=Options(**options), wanted=len(tokens) - logits)


def score(tokens, continuations):
    return ScoreJob(name="", tokens=tokens, options=Options(), continuations=continuations)


class Driver:
    def __init__(self, model, **settings):
        settings = Settings.parse({"devices": ["CPU"], "kv_budget": "8MiB"} | settings)
        # Not on the main thread, where a later Ctrl-C would crash: see docs/architecture.md.
        with ThreadPoolExecutor(1) as pool:
            loader = BackendLoader(
                model,
                plan_devices(settings)[0],
                settings,
                settings.draft and load_draft(settings.draft, model),
            )
            self.engine = pool.submit(Engine, "CPU", settings, loader.load).result()
        self.factory = SequenceFactory(Tokenizer.load(model.tokenizer), model.vocab_size, frozenset([EOS]))
        self.tokens = defaultdict(list)
        self.endings = {}
        self.batches = []
        """For each step, the seq_ids that got logits."""
        self.exported = {}

    def add(self, seq_id, job):
        self.tokens[seq_id] = []
        self.endings.pop(seq_id, None)
        self.engine.add(seq_id, sequence := self.factory.build(job))
        return sequence

    def step(self):
        output = self.engine.step()
        for sequence, update in output.updates.items():
            self.tokens[sequence.seq_id] += [token for delta in update.deltas for token in delta.tokens]
            if update.finished:
                assert sequence.seq_id not in self.endings
                self.endings[sequence.seq_id] = update
        self.batches.append(
            [sequence.seq_id for sequence, update in output.updates.items() if update.phase == "decode"]
        )
        self.exported |= {op.seq_id: image for op, image in output.exported}
        return output

    def drain(self):
        for _ in range(20_000):
            if not self.engine.busy:
                return
            self.step()
        raise AssertionError("the engine never finishes")

    def run(self, seq_id, job):
        self.add(seq_id, job)
        self.drain()
        return self.endings[seq_id]

    def export(self, seq_id):
        self.engine.apply(Export(seq_id))
        self.drain()
        return self.exported.pop(seq_id)
