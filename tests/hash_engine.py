"""The real paged cache over a make-believe device, on which any wrong KV changes every later token."""

import functools
import zlib
from array import array
from collections import Counter

import numpy as np

from kvactors.backends.runner import Backend
from kvactors.backends.select import BackendSelector
from kvactors.engine.jobs import Free
from kvactors.engine.sequence import Generation
from kvactors.kvcache.base import Capabilities
from kvactors.kvcache.offload import OffloadStore
from kvactors.kvcache.paged import PagedCache
from kvactors.models import cache_dir
from tests.helpers import until

PAGE_TOKENS = 4
PAGE_BYTES = PAGE_TOKENS * 4


def entry(cache, token):
    """A token's KV: a hash of everything before it, and itself."""
    return zlib.crc32(array("I", [*cache, token]))


@functools.lru_cache(maxsize=4096)
def logits_after(last_entry, vocab_size):
    return np.random.default_rng(last_entry).normal(0, 3, vocab_size).astype(np.float32)


def fresh_logits(tokens, vocab_size):
    cache = []
    for token in tokens:
        cache.append(entry(cache, token))
    return logits_after(cache[-1], vocab_size)


class Faults:
    def __init__(self):
        self.hook = lambda label, rows: None
        """Called before each inference. It may raise, block, or return "nan"."""
        self.copy_hook = lambda label: None
        """Called before each page is read or written."""
        self.build_hook = lambda label: None
        self.sample_hook = lambda: None
        """Called before each token is drawn."""
        self.caches = {}


class HashKernel:
    page_tokens, page_bytes = PAGE_TOKENS, PAGE_BYTES

    def __init__(self, label, budget, vocab_size, faults):
        self.label, self.vocab_size, self.faults = label, vocab_size, faults
        self.capacity = min(budget // PAGE_BYTES, 1 << 14)
        self.memory = np.zeros((self.capacity, PAGE_TOKENS), np.uint32)
        self.pages = self

    def prepare(self, page):
        assert page < self.capacity

    def read(self, page, into):
        self.faults.copy_hook(self.label)
        into[:] = self.memory[page].view(np.uint8)

    def write(self, page, data):
        self.faults.copy_hook(self.label)
        self.memory[page] = data.view(np.uint32)

    def erase(self, data, keep):
        data.view(np.uint32)[keep:] = 0

    def forward(self, rows, tables):
        spoil = self.faults.hook(self.label, rows) == "nan"
        logits = []
        for (slot, tokens, wanted), table in zip(rows, tables, strict=True):
            assert len(table) == -(-(slot.length + len(tokens)) // PAGE_TOKENS)
            cache = self.memory[table].reshape(-1)[: slot.length].tolist()
            for token in tokens:
                page, offset = divmod(len(cache), PAGE_TOKENS)
                cache.append(entry(cache, token))
                self.memory[table[page], offset] = cache[-1]
            logits += [logits_after(last, self.vocab_size) for last in cache[len(cache) - wanted :]]
        return np.array(logits, np.float32).reshape(-1, self.vocab_size) * (np.nan if spoil else 1)


def install_hash_engine(monkeypatch):
    faults = Faults()

    def build(factory):
        plan, settings = factory.plan, factory.settings
        faults.build_hook(plan.label)
        kernel = HashKernel(plan.label, plan.kv_budget, factory.model.vocab_size, faults)
        capabilities = Capabilities(
            kind="paged",
            context=min(factory.model.max_context, kernel.capacity * PAGE_TOKENS),
            budget=kernel.capacity * PAGE_BYTES,
            bytes_per_token=4,
            layout="hash",
            rows=settings.max_batch,
            active=settings.max_batch,
            chunk=settings.prefill_chunk,
            shares=True,
        )
        offload = OffloadStore(plan.host_budget, plan.disk_budget, PAGE_BYTES, cache_dir())
        faults.caches[plan.label] = PagedCache(kernel, capabilities, offload, factory.report)
        return Backend(faults.caches[plan.label], kernel)

    draw = Generation._next
    monkeypatch.setattr(Generation, "_next", lambda *args: faults.sample_hook() or draw(*args))
    monkeypatch.setattr(BackendSelector, "build", build)
    return faults


def tree_blocks(pool):
    return [block for root in pool.roots.values() for block in root.subtree() if block is not root]


def audit(engine):
    """For an idle paged engine, the invariants that fail: each page, reference and byte counts once."""
    pool, slots = engine._queues.cache.pool, engine._queues.slots
    blocks = tree_blocks(pool)
    ref_count = Counter(block for slot in slots.values() for block in slot.blocks)
    on_device = [block for block in blocks if block.page is not None]
    offloaded = sum(block.offloaded.size for block in blocks if block.offloaded)
    results = {
        "pages": sorted([block.page for block in on_device] + pool._free) == list(range(pool._touched)),
        "capacity": pool._touched <= pool.pages.capacity,
        "ref_count": all(block.ref_count == ref_count[block] and not block.lost for block in blocks),
        "pins": pool.pinned == 0 and not any(block.pins for block in blocks),
        "unheld": set(pool._unheld) == {block for block in on_device if not block.ref_count},
        "idle": set(pool._idle) == {block for block in on_device if block.ref_count},
        "offloaded": offloaded == pool.offload.host_bytes + pool.offload.disk_bytes,
        "sorted": all(
            [c.tokens for c in block.children] == sorted(c.tokens for c in block.children)
            for block in (*pool.roots.values(), *blocks)
        ),
        "helpers": all(seq_id >= 0 for seq_id in slots),
    }
    return [name for name, holds in results.items() if not holds]


def _has_caught_up(worker):
    """A restart answers waiting calls without obeying them, so a call that met one proves nothing."""
    before = worker.state, worker.stats().restarts
    worker.call(Free(2**62)).result()
    return before == (worker.state, worker.stats().restarts) and before[0] == "idle"


def assert_balanced(rt):
    """Audits each paged device, once it has done all that it was sent."""
    for worker in rt._ctx.router.workers:
        if worker.alive and worker.capabilities.kind == "paged":
            until(functools.partial(_has_caught_up, worker))
            assert audit(worker.engine) == []
            assert len(worker.engine._queues.slots) <= len(rt.conversations)
