"""Groups: acting together, all or none, and forks that repeat their original."""

import asyncio
import json

import pytest

import kvactors as kv
from tests.helpers import LONG, computed, exactly, until

NAMES = ["ann", "bob", "cy"]
WILD = {"temperature": 5.0, **exactly(4)}


@pytest.fixture
def start(tiny, hashed):
    runtimes = []

    def start(**settings):
        runtimes.append(kv.start(tiny, **{"devices": ["CPU"], "max_context": 1024, "seed": 7} | settings))
        return runtimes[-1]

    yield start
    for runtime in runtimes:
        runtime.close()


def found(rt):
    return rt.group(rt.spawn(f"You are {name}.", name=name, **WILD) for name in NAMES)


def talk(group, rounds=2):
    """Returns all the tokens that were drawn."""
    drawn = []
    for _ in range(rounds):
        said = group.generate("Speak.")
        group.append(f"{said['ann'].tokens}", name="ann", skip="ann")
        drawn.append({name: reply.tokens for name, reply in said.items()})
    return drawn


def logs(group):
    return [chat.tokens for chat in group]


def test_a_group_is_a_handle_on_its_members(start):
    town = found(rt := start())
    assert (len(town), town.names, [chat.name for chat in town]) == (3, NAMES, NAMES)
    assert (town["ann"] is rt.get("ann"), "bob" in town, "dee" in town) == (True, True, False)
    assert list(town.generate({"cy": "Hi", "ann": "Ho"})) == ["cy", "ann"]
    town.append("News", skip=["ann", town["cy"]])
    assert [len(chat.history) for chat in town] == [3, 2, 3]
    assert town.probe("Well?", ["a", "b"]) == {n: town[n].probe("Well?", ["a", "b"]) for n in NAMES}
    assert rt.group({"x": town["bob"]})["x"] is town["bob"]
    assert (rt.group([]).generate("Hi"), len(rt.group([]).fork("none"))) == ({}, 0)
    with pytest.raises(KeyError, match="no member 'dee'"):
        town.append("News", skip="dee")
    for wrong in ("ann", ["ann"], [town["ann"]] * 2, [start().spawn()]):
        with pytest.raises(kv.InvalidRequest):
            rt.group(wrong)


def test_the_members_share_their_steps(start):
    town = found(rt := start(speculate=False, prefill_chunk=512))
    town.generate("Speak.", **exactly(20))
    assert rt.stats().devices[0].steps < 30


@pytest.mark.parametrize("seed", [7, None])
def test_a_fork_repeats_its_original_and_an_intervention_reaches_only_its_target(start, seed):
    town = found(rt := start(seed=seed))
    talk(town)
    before = computed(rt)
    same, law = town.fork("same"), town.fork("law")
    assert (computed(rt), [chat.name for chat in law]) == (before, [f"law/{name}" for name in NAMES])
    assert (law.name, law.names, law["ann"].parent, law["law/ann"]) == ("law", NAMES, "ann", law["ann"])
    law["bob"].append("A law.")
    at = len(town["bob"].history)
    assert talk(town) == talk(same)
    talk(law)
    assert town.diff(same) == dict.fromkeys(NAMES)
    assert town.diff(law) == {"ann": None, "bob": at, "cy": None}
    assert [town["bob"].generate("Well?").seed] == [law["bob"].generate("Well?").seed]


def test_a_members_own_forks_draw_afresh_but_alike_in_both_worlds(start):
    town = found(start())
    law = town.fork("law")
    ours, theirs = (
        [world["ann"].fork().generate("Think.").tokens for _ in range(2)] for world in (town, law)
    )
    assert ours == theirs
    assert len({*map(tuple, ours), tuple(town["ann"].generate("Think.").tokens)}) == 3


def test_a_rewind_keeps_versions_and_goes_forward_too(start):
    town = found(start())
    talk(town, 1)
    first, before = town.mark(), logs(town)
    drawn = talk(town)
    second, after = town.mark(), logs(town)
    town.rewind(first)
    assert logs(town) == before
    assert all(chat.alternatives(len(chat.history)) for chat in town)
    law = town.fork("law")
    assert (talk(town), talk(law)) == (drawn, drawn)
    assert logs(town.fork("past", at=first)) == before
    law.rewind(first)
    law.rewind(second)
    assert logs(law) == after
    town.rewind({name: town[name].tree[0].id for name in NAMES})
    assert [len(chat.history) for chat in town] == [1, 1, 1]


def test_a_mark_outlasts_a_continued_reply_an_overflow_and_a_compaction(start):
    town = found(start(max_context=256))
    town.ask(kv.SetOptions(on_overflow="drop_oldest"))
    marks = []
    for step in [lambda: town.generate("Speak."), town.generate, lambda: talk(town, 1)] * 5:
        marks.append((town.mark(), logs(town)))
        step()
    assert len(town["bob"].messages) < len(town["bob"].history)
    town.ask(kv.Compact("All is well.", 1))
    marks.append((town.mark(), logs(town)))
    talk(town, 1)
    for mark, expected in [*reversed(marks), *marks]:
        town.rewind(mark)
        assert logs(town) == expected


@pytest.mark.parametrize("compact, room", [(False, 100), (True, 4), (True, 100)])
def test_a_mark_on_a_reply_that_is_continued_in_a_changed_context(start, tmp_path, compact, room):
    town = found(rt := start(max_context=200, store=tmp_path))
    town.ask(kv.SetOptions(on_overflow="drop_oldest"))
    for _ in range(5):
        town.generate("Speak.")
    marks = [(town.mark(), logs(town))]
    if compact:
        town.ask(kv.Compact("Well.", 3))
        marks.append((town.mark(), logs(town)))
    assert bool(town.generate(max_tokens=room)["ann"].usage.dropped_messages) == (room == 100)
    assert len(town["ann"].alternatives(-1)) == 1 or (compact, room) == (True, 100)
    marks.append((town.mark(), logs(town)))
    town.close()
    town = rt.group(map(rt.open, NAMES))
    for mark, expected in marks * 2:
        town.rewind(mark)
        assert logs(town) == expected
    assert len(town["ann"].alternatives(-1)) <= len(marks)


def test_a_mark_on_a_compacted_reply_that_is_both_answered_and_continued(start):
    town = found(start())
    talk(town, 2)
    town.generate("Speak.")
    town.append("News.")
    town.ask(kv.Rewind(keep=True))
    town.ask(kv.Compact("Well.", 1))
    mark, expected = town.mark(), logs(town)
    town.generate()
    town.rewind(mark)
    assert logs(town) == expected


def test_forks_and_marks_last_across_a_store_and_a_checkpoint(start, tmp_path):
    town = found(rt := start(store=tmp_path / "store"))
    talk(town, 1)
    mark, before = json.dumps(town.mark()), logs(town)
    town.fork("law")
    rt.group(town).fork("brief", temporary=True)
    rt.save(tmp_path / "saved")
    drawn = talk(town)
    rt.close()
    rt = start(store=tmp_path / "store")
    town, law = (rt.group(rt.open(prefix + name) for name in NAMES) for prefix in ("", "law/"))
    assert (law.names, talk(law), town.diff(law)) == (NAMES, drawn, dict.fromkeys(NAMES))
    law.rewind(json.loads(mark))
    assert logs(law) == before
    restored = rt.restore(tmp_path / "saved", prefix="old-")
    assert len(restored) == 6
    assert talk(rt.group(restored[:3])) == talk(rt.group(restored[3:])) == drawn


def test_each_copy_is_temporary_if_its_original_is(start, tmp_path):
    rt = start(store=tmp_path)
    rt.group([rt.spawn(name="kept"), rt.spawn(name="brief", temporary=True)]).fork("law")
    assert rt.stored() == ["kept", "law/kept"]


def test_a_failure_names_its_member_and_the_others_finish(start):
    town = found(start(max_context=128))
    with pytest.raises(kv.ContextOverflow, match="Member 'bob' failed") as caught:
        town.generate({"ann": "Hi", "bob": "x" * 200, "cy": "Hi"})
    assert (list(caught.value.failures), list(caught.value.results)) == (["bob"], ["ann", "cy"])
    assert [len(chat.history) for chat in town] == [3, 1, 3]
    town["ann"].close()
    with pytest.raises(kv.Closed, match="Member 'ann' failed") as caught:
        town.probe("Well?", ["a", "b"])
    assert list(caught.value.results) == ["bob", "cy"]


def test_append_rewind_and_fork_happen_to_all_or_to_none(start, tmp_path, monkeypatch):
    town = found(rt := start(max_context=128, store=tmp_path))
    mark = town.mark()
    town["cy"].append("x" * 70)
    rt.spawn(name="law/cy")

    def state():
        return logs(town), [chat.revision for chat in town], rt.stored(), rt.conversations

    def full_disk(*records):
        raise kv.StoreError("The disk is full.")

    before = state()
    with pytest.raises(kv.ContextOverflow, match="'cy'"):
        town.append("y" * 40)
    with pytest.raises(kv.InvalidRequest, match=r"'cy'.*not in this conversation"):
        town.rewind(mark | {"cy": "00"})
    with pytest.raises(kv.InvalidRequest, match="no place for the member 'ann'"):
        town.rewind({"cy": mark["cy"]})
    with pytest.raises(kv.InvalidRequest, match="law/cy"):
        town.fork("law")
    with monkeypatch.context() as patch:
        patch.setattr(rt._ctx.persistence.database, "put", full_disk)
        with pytest.raises(kv.StoreError):
            town.append("y")
    assert state() == before
    town["bob"].close()
    for verb in (lambda: town.append("y"), lambda: town.rewind(mark), lambda: town.fork("other")):
        with pytest.raises(kv.Closed, match="'bob'"):
            verb()
    assert state()[:3] == before[:3]


def test_a_change_waits_for_earlier_mail_and_a_cancelled_one_frees_the_members(start, hashed):
    town = found(rt := start(max_context=8192))
    rt.spawn(name="other")

    async def main():
        group = town.aio
        async with group["bob"].stream("Go on.", **LONG) as turn:
            await anext(turn)
            with pytest.raises(kv.InvalidRequest, match="stream block"):
                await group.append("News")
            waiting = asyncio.create_task(group.append("News"))
            while not group["bob"].stats().queued:
                await asyncio.sleep(0.001)
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)
            await group["ann"].append("Alone")
        backwards = rt.aio.group(list(group)[::-1])
        await asyncio.gather(*(each.append("Both") for each in [group, backwards] * 5))

    asyncio.run(main())
    until(lambda: not town["bob"].stats().queued)
    assert [message["content"] for message in town["ann"].history[1:]] == ["Alone", *["Both"] * 10]
    assert "News" not in str([chat.history for chat in town])


def test_a_compaction_outlasts_leaving_its_path(start, tmp_path):
    town = found(rt := start(store=tmp_path / "store"))
    first = town.mark()
    talk(town, 3)
    marks = [(town.mark(), logs(town))]
    for summary, turns in ("Long.", 2), ("Short.", 1):
        town.ask(kv.Compact(summary, turns))
        marks.append((town.mark(), logs(town)))
    trees = [[node.id for node in chat.tree] for chat in town]
    town.rewind(first)
    rt.save(tmp_path / "saved")
    rt.close()
    rt = start(store=tmp_path / "store")
    for world in rt.group(map(rt.open, NAMES)), rt.group(rt.restore(tmp_path / "saved", prefix="old-")):
        world.ask(kv.Select(1, 0))
        assert logs(world) == marks[-1][1]
        for mark, expected in marks * 2:
            world.rewind(mark)
            assert logs(world) == expected
        assert [[node.id for node in chat.tree] for chat in world] == trees
        assert world["bob"].alternatives(len(world["bob"].history)) == []
        world.ask(kv.Rewind())
        world.rewind(marks[-1][0])  # The rewind kept nothing.
        assert logs(world) == marks[0][1]
