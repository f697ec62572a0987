import contextlib
import itertools
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import filelock
import pytest

import kvactors as kv
from tests.helpers import exactly, ids

HERE = Path(__file__).parent


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shared_kv_is_saved_once_and_nothing_is_recomputed(rt, tiny, engine, oracle, tmp_path):
    root = rt.spawn(name="a/../b")
    root.feed(ids(128))
    for number, name in enumerate(["A:b", "a:b", "gone"]):
        root.fork(name=name).feed(ids(3, number + 1))
    rt.save(tmp_path)
    rt.conversations[-1].close()
    rt.save(tmp_path, meta={"round": 2})
    assert sum(map(len, contents(tmp_path).values())) < 1.5 * rt.stats().devices[0].kv.device
    with kv.start(tiny, devices=["CPU"], engine=engine) as other:
        world = other.restore(tmp_path)
        assert world.meta == {"round": 2}
        assert [(c.name, c.tokens, c.kv_length) for c in world] == [
            (c.name, c.tokens, len(c.tokens)) for c in rt.conversations
        ]
        assert oracle.check(world[-1], tokens=[9]).usage.cached_tokens == 131


def test_a_restore_beside_the_living_keeps_names_and_lineage(quick, tmp_path):
    quick.spawn(name="alice").fork(name="bob")
    quick.save(tmp_path)
    for prefix, names in (("if/", ["if/alice", "if/bob"]), ("", ["alice-2", "bob-2"])):
        world = quick.restore(tmp_path, prefix=prefix)
        assert [chat.name for chat in world] == names
        assert (world.by_name, world.meta) == ({"alice": world[0], "bob": world[1]}, {})
        assert world[1].parent == names[0]


def test_a_save_that_stops_at_any_step_leaves_one_whole_world(quick, tmp_path, monkeypatch):
    folder, chats = tmp_path / "world", [quick.spawn(name=name, **exactly(2)) for name in "ab"]
    quick.save(folder, meta={"messages": 0})
    first, fsync = contents(folder), os.fsync
    for chat in chats:
        chat.generate(chat.name)
    seen = set()
    for step in itertools.count():
        countdown, killed = itertools.count(step, -1), tmp_path / f"killed{step}"

        def fill_the_disk(handle, countdown=countdown, killed=killed):
            if next(countdown) == 0:
                shutil.copytree(folder, killed)  # What a kill at this moment would leave.
                raise OSError(28, "No space left on device")
            fsync(handle)

        monkeypatch.setattr(os, "fsync", fill_the_disk)
        with contextlib.suppress(kv.SnapshotError):
            quick.save(folder, meta={"messages": 2})
            assert (os.name, killed.exists()) == ("nt", False)  # Windows syncs nothing after the commit.
            killed = folder
        world = quick.restore(killed)
        assert [len(chat.messages) for chat in world] == [world.meta["messages"]] * 2
        seen.add(world.meta["messages"])
        for chat in world:
            chat.close()
        if world.meta["messages"]:
            break
        assert contents(folder) == first
    assert seen == {0, 2}


def test_a_save_removes_what_it_no_longer_needs_and_nothing_else(quick, tmp_path):
    folder = shutil.copytree(HERE / "checkpoint1", tmp_path / "world")
    mine = {"notes.txt", "chat-202501011200.kva", f"chat-{'0' * 32}.kva"}
    for name in (*mine, ".part-left.tmp"):
        (folder / name).touch()
    with quick.spawn() as chat:
        chat.feed(ids(20))
        quick.save(folder)
    quick.save(folder)
    assert set(contents(folder)) - {".lock"} == {*mine, "conversations.json"}


def test_saves_into_one_folder_take_turns(quick, tmp_path):
    chats = [quick.spawn() for _ in range(4)]

    def change_and_save(chat):
        chat.feed(ids(9, chats.index(chat)))
        quick.save(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(change_and_save, chats))
    assert len(quick.restore(tmp_path)) == 4


async def test_a_save_that_is_cancelled_while_it_waits_leaves_the_earlier_one(quick, tmp_path):
    chat = await quick.aio.spawn("Rules")
    await quick.aio.save(tmp_path)
    await chat.append("More")
    before = contents(tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), anyio.move_on_after(0.1) as scope:
        await quick.aio.save(tmp_path)
    assert (scope.cancelled_caught, contents(tmp_path)) == (True, before)
    await quick.aio.save(tmp_path)
    assert len((await quick.aio.restore(tmp_path))[0].history) == 2


def test_a_damaged_checkpoint_restores_nothing(quick, tmp_path):
    for seed in range(2):
        quick.spawn().feed(ids(6, seed))
    quick.save(tmp_path)
    for name, good in contents(tmp_path).items():
        if good:
            (tmp_path / name).write_bytes(good[:-1])
            with pytest.raises(kv.SnapshotError, match=name):
                quick.restore(tmp_path)
            assert len(quick.conversations) == 2
            (tmp_path / name).write_bytes(good)
    for block in tmp_path.glob("*.kvblock"):
        block.unlink()
    assert [chat.tokens for chat in quick.restore(tmp_path)] == [ids(6, 0), ids(6, 1)]
    (tmp_path / "conversations.json").write_text('{"version": 3}')
    with pytest.raises(kv.SnapshotError, match="newer kvactors"):
        quick.restore(tmp_path)


@pytest.mark.parametrize("meta", [{"x": object()}, {"x": {1: 2}}, {"x": float("nan")}, [1]])
def test_meta_that_would_not_come_back_the_same_is_refused(quick, tmp_path, meta):
    with pytest.raises(kv.InvalidRequest, match="meta"):
        quick.save(tmp_path, meta=meta)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(("folder", "meta"), [("checkpoint1", {}), ("checkpoint2", {"round": 3})])
def test_released_folders_restore_whole(quick, folder, meta):
    world = quick.restore(HERE / folder)
    assert (list(world.by_name), world.meta) == (["alice", "b/ob"], meta)
    assert [m["content"] for m in world[0].history] == ["Be brief.", "Hello", "the world"]
    assert (world[0].options.seed, world[1].tokens) == (7, [5, 6, 7])
    assert world[1].kv_length == (3 if folder == "checkpoint2" else 0)


def test_a_seeded_simulation_repeats_at_any_concurrency_and_across_a_checkpoint(tiny, tmp_path):
    def play(agents, at_once):
        heard = [agent.messages[-1]["content"][:8] for agent in agents]
        order = random.Random(at_once).sample(range(30), 30)
        for start in range(0, 30, at_once):
            for each in [agents[n].submit(heard[n - 1]) for n in order[start : start + at_once]]:
                each.result()

    def populate(rt):
        return [rt.spawn(f"Agent {n % 3}", name=f"a{n}", temperature=1, **exactly(4)) for n in range(30)]

    with kv.start(tiny, devices=["CPU"], seed=7) as rt:
        agents = populate(rt)
        play(agents, 30)
        play(agents, 30)
        expected = [agent.tokens for agent in agents]
    with kv.start(tiny, devices=["CPU"], seed=7, max_batch=3) as rt:
        play(populate(rt), 7)
        rt.save(tmp_path)
    with kv.start(tiny, devices=["CPU"], seed=7) as rt:
        play(world := rt.restore(tmp_path), 1)
        assert [agent.tokens for agent in world] == expected
    assert len(set(map(tuple, expected))) == 30
