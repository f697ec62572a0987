"""GroupView's kernel side."""

import json

import pytest

import kvactors as kv
from kvactors.ui import GroupView
from tests.ui.front import until

NAMES = ["ann", "bob", "cy"]
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "temperature": 1.0}


def talk(town, rounds):
    for _ in range(rounds):
        said = town.generate("What now?")
        town.append(said["ann"].content, name="ann", skip="ann")


def histories(group):
    return [chat.history for chat in group]


def act(front, name, **fields):
    until(lambda: not any(agent["busy"] for agent in front.picture["group"]["agents"]))
    assert front.succeeds(front.send(name, revision=front.picture["group"]["revision"], **fields))
    return front.picture["group"]


def marks(front):
    return [[(*cell, None)[2] for cell in agent["cells"]] for agent in front.picture["group"]["agents"]]


@pytest.fixture
def town(shared):
    yield shared.group([shared.spawn(f"You are {name}.", name=name, seed=1, **OPTIONS) for name in NAMES])
    for chat in shared.conversations:
        chat.close()


def test_a_column_rewinds_to_before_its_prompt_and_undo_goes_back(town, show):
    states = []
    for _ in range(3):
        states.append(histories(town))
        talk(town, 1)
    whole, front = [chat.tokens for chat in town], show(GroupView(town))
    ann = front.picture["group"]["agents"][0]
    assert (ann["name"], len(ann["cells"]), ann["cells"][-1][1]) == ("ann", 3, len(town["ann"].tokens))
    for keep in (2, 0):
        assert act(front, "rewindgroup", keep=keep)["rounds"] == keep
        assert histories(town) == states[keep]
    assert act(front, "undogroup")["canUndo"]
    assert not act(front, "undogroup")["canUndo"]
    assert [chat.tokens for chat in town] == whole

    stale = front.picture["group"]["revision"]
    town["cy"].append("More")
    front.send("rewindgroup", keep=0, revision=stale)
    assert "group has changed" in front.error()


def test_where_members_speak_in_turn_nobody_keeps_a_reply_that_was_dropped(town, show):
    states = []
    for _ in range(2):
        states.append(histories(town))
        for name in NAMES:
            town[name].append("Your turn")
            town[name].append("The same words", role="assistant")
            town.append("The same words", name=name, skip=name)
    act(show(GroupView(town)), "rewindgroup", keep=1)
    assert histories(town) == states[1]


def test_a_fork_shows_beside_its_original_with_the_spread_of_an_intervention(town, show):
    talk(town, 3)
    front = show(GroupView(town))
    shown = act(front, "forkgroup", keep=1)
    assert (shown["world"], shown["beside"], shown["worlds"], shown["rounds"]) == (
        "fork-1",
        "",
        ["", "fork-1"],
        1,
    )
    fork = front.view.group
    assert isinstance(fork, kv.BlockingGroup)
    talk(fork, 1)
    fork["bob"].append("A secret")
    for name, reply in [("ann", town["ann"].history[-1]), ("bob", town["bob"].history[-2])]:
        fork[name].append("What now?")
        fork[name].append(reply["content"] + "!" * (name == "ann"), role="assistant")
    until(lambda: marks(front) == [[None, None, "differs"], [None, None, "reached"], [None, None]])

    assert front.succeeds(front.send("opencell", agent="bob", round=1))
    assert (front.chat["messages"][3]["heading"], front.chat["comparison"]) == ("user · ann", None)
    assert front.succeeds(front.send("opencell", agent="bob", round=2))
    assert front.picture["cell"]["message"] == len(fork["bob"].history) - 1
    assert "".join(filter(None, front.chat["comparison"]["sides"][0][0][1:])) == "A secret"
    assert front.succeeds(front.send("showworlds", world="", beside=None))
    assert (front.view.group, front.chat["name"], front.chat["comparison"]) == (town, "bob", None)


def test_a_fork_from_code_is_found_and_so_is_one_that_replaces_it(town, show):
    talk(town, 1)
    front, law = show(GroupView(town)), town.fork("law")
    own = show(GroupView(law))
    until(lambda: (front.picture["group"]["beside"], own.picture["group"]["beside"]) == ("law", ""))
    law.delete()
    talk(town.fork("law"), 1)
    until(lambda: own.picture["group"]["rounds"] == 2)


def test_stored_worlds_are_offered_after_a_restart_and_loaded_when_chosen(tiny, tmp_path, show):
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", store=tmp_path) as rt:
        town = rt.group({name: rt.spawn(**OPTIONS) for name in NAMES})
        talk(town, 1)
        town.fork("law").fork("repeal")
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", store=tmp_path) as rt:
        front = show(GroupView(rt.group([rt.open(f"repeal/{name}") for name in NAMES])))
        until(lambda: front.picture["group"]["worlds"] == ["", "law", "repeal"])
        assert len(rt.conversations) == 3
        assert front.succeeds(front.send("showworlds", world="", beside="law"))
        assert [chat.name for chat in front.view.group] == [chat.name for chat in town]
        assert marks(front) == [[None]] * 3


def test_among_five_hundred_agents_a_reply_costs_one_cell(shared, town, show):
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
    crowd = shared.group([shared.spawn(messages=messages) for _ in range(500)])
    front = show(GroupView(crowd))
    front.messages.clear()
    crowd[crowd.names[250]].append("Again", role="assistant")
    until(lambda: front.picture["group"]["rounds"] == 2)
    assert max(len(json.dumps(message)) for message in front.messages) < 500


def test_an_empty_group_shows_and_anything_else_is_refused(shared, show):
    assert show(GroupView(shared.group([]))).picture["group"]["agents"] == []
    with pytest.raises(kv.InvalidRequest, match="Expected a group"):
        GroupView(shared)
