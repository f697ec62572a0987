"""The real paged cache over a make-believe device, on which any wrong KV changes every later token."""

import ctypes
import functools
import zlib
from array import array
from collections import Counter

import numpy as np

from kvactors.backends.runner import Backend
from kvactors.engine.jobs import Free
from kvactors.engine.sequence import Generation
from kvactors.kvcache.base import Capabilities
from kvactors.kvcache.hybrid import paged_cache
from kvactors.kvcache.offload import OffloadStore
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

    def __init__(self, label, budget, vocab_size, faults, recurrent, window):
        self.state_bytes, self.window_bytes, self.window = 40 * recurrent, PAGE_BYTES * bool(window), window
        self.label, self.vocab_size, self.faults = label, vocab_size, faults
        self.capacity = min(budget // PAGE_BYTES, 1 << 14)
        self.memory = np.zeros((self.capacity, PAGE_TOKENS), np.uint32)
        self.pages = self

    def prepare(self, page):
        assert page < self.capacity

    def allocate(self, size):
        return np.zeros(size, np.uint8)

    def release(self, page):
        self.memory[page] = 0

    def read(self, page, into):
        self.faults.copy_hook(self.label)
        into[:] = self.memory[page].view(np.uint8)

    def write(self, page, data):
        self.faults.copy_hook(self.label)
        self.memory[page] = data.view(np.uint32)

    def erase(self, data, keep):
        data.view(np.uint32)[keep:] = 0

    erase_window = erase

    def forward(self, rows, tables):
        spoil = self.faults.hook(self.label, rows) == "nan"
        logits = []
        for (slot, tokens, wanted), table in zip(rows, tables, strict=True):
            assert len(table) >= -(-(slot.length + len(tokens)) // PAGE_TOKENS)
            cache = self.memory[table].reshape(-1)[: slot.length].tolist()
            for token in tokens:
                page, offset = divmod(len(cache), PAGE_TOKENS)
                cache.append(entry(cache, token))
                self.memory[table[page], offset] = cache[-1]
            if self.state_bytes:
                self._recur(table.segments, cache, slot.length)
            if self.window:
                self._slide(table.window_pages, cache, slot.length)
            logits += [logits_after(last, self.vocab_size) for last in cache[len(cache) - wanted :]]
        return np.array(logits, np.float32).reshape(-1, self.vocab_size) * (np.nan if spoil else 1)

    def _recur(self, segments, cache, at):
        """The state after a token repeats that token's entry."""
        for length, source, target in segments:
            assert source is None if at == 0 else (source.view(np.uint32) == cache[at - 1]).all()
            at += length
            target.view(np.uint32)[:] = cache[at - 1]
        assert at == len(cache)

    def _slide(self, addresses, cache, start):
        """A window page repeats the entries of its tokens."""
        for at in range(max(0, start + 1 - self.window), len(cache)):
            assert addresses[at // PAGE_TOKENS]
            cell = ctypes.c_uint32.from_address(addresses[at // PAGE_TOKENS] + at % PAGE_TOKENS * 4)
            assert at >= start or cell.value == cache[at]
            cell.value = cache[at]


def install_hash_engine(monkeypatch, recurrent=False, window=0):
    """With `recurrent` or a `window` it is a hybrid, whose inference fails if its state is wrong."""
    faults = Faults()

    def build(model, plan, settings):
        faults.build_hook(plan.label)
        kernel = HashKernel(plan.label, plan.kv_budget, model.vocab_size, faults, recurrent, window)
        capabilities = Capabilities(
            kind="paged",
            context=min(model.max_context, kernel.capacity * PAGE_TOKENS),
            budget=kernel.capacity * PAGE_BYTES,
            bytes_per_token=4,
            layout="hash",
            rows=settings.max_batch,
            active=settings.max_batch,
            chunk=settings.prefill_chunk or 128,
            shares=True,
        )
        offload = OffloadStore(plan.host_budget, plan.disk_budget, PAGE_BYTES, cache_dir())
        faults.caches[plan.label] = paged_cache(kernel, capabilities, offload)
        return Backend(faults.caches[plan.label], kernel)

    draw = Generation._next
    monkeypatch.setattr(Generation, "_next", lambda *args: faults.sample_hook() or draw(*args))
    monkeypatch.setattr("kvactors.workers.loading.build_backend", build)
    return faults


def tree_blocks(pool):
    return [block for root in pool.roots.values() for block in root.subtree() if block is not root]


def audit(engine):
    """For an idle paged engine, the invariants that fail: each page, reference and byte counts once."""
    pool, slots = engine._queues.cache.pool, engine._queues.slots
    blocks = tree_blocks(pool)
    entries = blocks + [each for block in (*pool.roots.values(), *blocks) for each in block.attached.values()]
    ref_count = Counter(each for slot in slots.values() for each in slot.blocks + slot.needed + slot.anchored)
    on_device = [each for each in entries if each.on_device]
    parked = [each.offloaded for each in entries if each.offloaded]
    pages = [block.page for block in blocks if block.on_device]
    spare = sum(pool.weigh(size) * len(buffers) for size, buffers in pool._buffers.items())
    results = {
        "pages": sorted(pages + pool._free + pool._released) == list(range(pool._touched)),
        "capacity": pool._touched - len(pool._released) + pool._lent <= pool.pages.capacity,
        "lent": pool._lent == sum(each.weight for each in on_device) - len(pages) + spare,
        "cached": pool._cached == sum(each.weight for each in pool._unheld) + spare,
        "ref_count": all(each.ref_count == ref_count[each] and not each.lost for each in entries),
        "pins": pool.pinned == 0 and not any(each.pins for each in entries),
        "unheld": set(pool._unheld) == {each for each in on_device if not each.ref_count},
        "idle": set(pool._idle) == {each for each in on_device if each.ref_count},
        "offloaded": set(parked) == {*pool.offload._host, *pool.offload._disk},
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
