import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvactors as kv
from kvactors.backends.paged import PagedRunner
from kvactors.engine.jobs import Free
from kvactors.executor import KVCacheCreatedData, KVCacheRemovedData, KVCacheStoredData, KVCacheUpdatedData
from tests.frontdoors.support import PAGE, config, request, run
from tests.hash_engine import tree_blocks
from tests.helpers import ids, until


class Mirror:
    """What a router would keep: each block's parent, tokens and cache level."""

    def __init__(self, manager):
        self.manager, self.blocks, self.seen, self.next_id = manager, None, Counter(), 0

    def catch_up(self):
        for event in self.manager.get_latest_events(0):
            assert (event.event_id, event.window_size, event.device) == (self.next_id, 8192, "CPU")
            self.next_id += 1
            self.seen[type(event.data)] += 1
            match event.data:
                case KVCacheCreatedData():
                    self.blocks = {}
                case KVCacheStoredData(parent, (block,)):
                    assert parent is None or parent in self.blocks
                    self.blocks[block.block_hash] = (parent, block.tokens, block.cache_level)
                case KVCacheRemovedData((block,)):
                    del self.blocks[block]
                case KVCacheUpdatedData(block, level):
                    parent, tokens, old = self.blocks[block]
                    assert old == level.old_value != level.new_value
                    self.blocks[block] = (parent, tokens, level.new_value)
                    self.seen[level.new_value] += 1
        return self.blocks


def cached_blocks(executor):
    """Read from the pool itself, on its own thread, once that has done all it was sent."""

    until(lambda: not any(chat.closed for chat in executor.runtime.conversations))
    worker, levels = executor.runtime._ctx.router.workers[0], ["device", "host", "disk"]
    worker.call(Free(10**9)).result()  # Answered once the device has done all that it was sent.
    return {
        block.id: (
            block.parent.id or None,
            block.tokens,
            levels.index(block.offloaded.tier) if block.offloaded else 0,
        )
        for block in tree_blocks(worker.engine._queues.cache.pool)
    }


def test_replaying_the_events_gives_the_cached_blocks(tiny):
    budgets = {"kv_budget": 10 * PAGE, "host_budget": 3 * PAGE, "disk_budget": 4 * PAGE}
    settings = config(
        event_buffer_max_size=10_000, capacity_policy="max_utilization", speculate=True, **budgets
    )
    generator = random.Random(0)
    with kv.Executor(tiny, settings) as executor:
        mirror = Mirror(executor.get_kv_cache_event_manager())
        chats = [executor.runtime.spawn() for _ in range(5)]
        for turn in range(30):
            prompts = [ids(generator.randrange(60), turn % 3) + ids(9, turn + n) for n in range(4)]
            named = [None, None, *generator.sample(chats, 2)]
            run(executor, *(request(p, 9, conversation=c) for p, c in zip(prompts, named, strict=True)))
            for chat in chats:
                if len(chat.tokens) > 130:
                    chat.rewind(to=generator.randrange(130))
            if turn % 4 == 0:
                generator.choice(chats).park()
            assert cached_blocks(executor) == mirror.catch_up() != {}
    assert all(mirror.seen[kind] for kind in (KVCacheStoredData, KVCacheRemovedData, 0, 1, 2))


def test_a_restart_creates_the_cache_anew(tiny, monkeypatch, alone):
    with kv.Executor(tiny, config(event_buffer_max_size=100)) as executor:
        mirror = Mirror(executor.get_kv_cache_event_manager())
        run(executor, request(ids(70, 1), 2))

        def fail_once(*_):
            monkeypatch.undo()
            raise RuntimeError("the device was lost")

        monkeypatch.setattr(PagedRunner, "forward", fail_once)
        assert run(executor, request(ids(40), 5, True)) == [alone(ids(40), 5)]
        assert cached_blocks(executor) == mirror.catch_up()
        assert (mirror.seen[KVCacheCreatedData], len(mirror.blocks)) == (2, 2)


def test_a_full_buffer_drops_the_oldest(tiny):
    with kv.Executor(tiny, config(kv_budget=20 * PAGE, event_buffer_max_size=3)) as executor:
        manager = executor.get_kv_cache_event_manager()
        (created,) = manager.get_latest_events()
        assert (created.event_id, created.data) == (0, KVCacheCreatedData([20]))
        assert manager.get_latest_events(0.01) == []
        assert manager.get_latest_events(timeout_ms=50) == []
        (reply,) = run(executor, request(ids(130), 20))
        events = manager.get_latest_events()
        assert [event.event_id for event in events] == [3, 4, 5]
        assert [t for event in events for t in event.data.blocks[0].tokens] == ids(130)[64:] + reply[:-1]


def test_shutdown_wakes_those_who_wait(tiny):
    with ThreadPoolExecutor(2) as pool, kv.Executor(tiny, config(event_buffer_max_size=3)) as executor:
        manager = executor.get_kv_cache_event_manager()
        manager.get_latest_events()
        waiters = [pool.submit(manager.get_latest_events), pool.submit(executor.await_responses)]
        until(lambda: manager._news._waiting and executor._responses._any._waiting)
    assert [waiter.result() for waiter in waiters] == [[], []]
    with pytest.raises(kv.Closed):
        manager.get_latest_events()
