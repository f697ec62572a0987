"""Dashboard's kernel side."""

import json
import time

import pytest

import kvactors as kv
from kvactors.ui import Dashboard
from kvactors.ui.device_lanes import SAMPLES, DeviceLanes
from tests.ui.front import ui_threads, until


def row(front, name):
    fields = ("state", "device", "queued", "tokens", "kv", "shared", "parked", "parent", "meta")
    return dict(zip(fields, front.picture["actors"].get(f"@{name}", ()), strict=False))


@pytest.mark.parametrize("kind", ["blocking", "async"])
def test_select_chat_move_park_and_close(tiny, show, kind):
    with kv.start(tiny, devices=["CPU", "CPU"], kv_budget="16MiB") as rt:
        front = show(Dashboard(rt if kind == "blocking" else rt.aio))
        chat = rt.spawn(name="a", device="CPU", max_tokens=8, ignore_eos=True)
        front.send("select", name="a")
        front.settled(chat)
        assert front.view.selected is (chat if kind == "blocking" else chat.aio)
        front.click("send", text="Hello")
        front.settled(chat, lambda: len(chat.messages) == 2)
        until(lambda: row(front, "a").get("kv") == chat.kv_length)
        assert [lane["generated_tokens"] for lane in front.picture["devices"]] == [8, 0]
        assert any(held for held, _ in front.picture["devices"][0]["history"].values())

        front.send("move", name="a", device="CPU#2")
        until(lambda: row(front, "a")["device"] == chat.device == "CPU#2")
        front.send("move", name="a", device="TPU")
        assert "Unknown device" in front.error()
        assert "Move failed" in until(lambda: front.picture["failures"])[0]
        front.send("park", name="a")
        until(lambda: row(front, "a")["parked"] == chat.kv_length > 0)
        front.send("close", name="a")
        until(lambda: chat.closed and not front.picture["actors"])
        front.send("park", name="a")
        assert "No conversation named 'a'" in front.error()
    until(lambda: not ui_threads())
    assert front.picture["closed"]


def test_a_row_says_what_it_was_forked_from_and_opens_with_its_relatives(shared, chat, show):
    front = show(Dashboard(shared))
    front.send("select", name=chat.name)
    front.settled(chat)
    front.do("fork", to=5)
    with front.view.selected as twin:
        assert until(lambda: row(front, twin.name))["parent"] == chat.name
        assert [each["name"] for each in front.chat["tree"]] == [chat.name, twin.name]


def test_a_park_that_moves_nothing_says_why(shared, chat, show):
    chat.generate("One")
    front = show(Dashboard(shared))
    with chat.fork() as twin:
        assert not front.succeeds(front.send("park", name=twin.name))
        assert "another conversation shares it" in front.picture["note"]
        assert front.succeeds(front.send("park", name=chat.name))
        assert (front.picture["note"], front.picture["error"]) == (None, None)


def test_the_pane_follows_a_conversation_that_replaces_the_selected_one(shared, show):
    with shared.spawn("Old", name="replaced") as old:
        front = show(Dashboard(shared, selected=old))
    with shared.spawn("New", name="replaced") as new:
        assert front.settled(new)["messages"][0]["text"] == "New"
        assert front.view.selected is new


def test_a_park_in_mid_reply_says_that_it_waits_and_does_not_pile_up(slow, endless, show):
    endless.submit("Hello")
    front = show(Dashboard(slow, selected=endless))
    until(lambda: front.chat["busy"] and len(front.chat["tokens"]) > 20)
    clicks = [("park", {}), ("move", {"device": "CPU"})] * 3
    tickets = [front.send(name, name=endless.name, **fields) for name, fields in clicks]
    until(lambda: tickets[-1] in front.picture["tickets"])
    assert front.chat["waiting"] == [["Park", ""], ["Move", "CPU"]]
    endless.cancel()
    assert all(map(front.succeeds, tickets))


def test_a_runtime_closed_in_mid_reply_shows_as_closed(tiny, show):
    brake = {"trace": {"steps"}, "on_event": lambda event: time.sleep(0.02)}
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", **brake) as rt:
        chat = rt.spawn(max_tokens=8000, ignore_eos=True)
        chat.submit("Hello")
        front = show(Dashboard(rt, selected=chat))
        until(lambda: front.picture["devices"][0]["tokens_per_second"])
    until(lambda: not ui_threads())
    (lane,) = front.picture["devices"]
    assert (lane["state"], front.picture["actors"]) == ("closed", {})
    assert (front.chat["state"], front.chat["busy"]) == ("closed", False)
    assert len(front.chat["tokens"]) == len(chat.tokens)


def test_among_a_thousand_actors_a_change_costs_one_row(rt, show):
    crowd = [rt.spawn(name=f"user-{number}") for number in range(1000)]
    front = show(Dashboard(rt))
    assert len(front.picture["actors"]) == 1000
    front.messages.clear()
    crowd[500].append("Hello")
    until(lambda: row(front, "user-500")["tokens"])
    assert max(len(json.dumps(message)) for message in front.messages) < 1000


def test_an_idle_runtime_has_nothing_to_send(shared):
    idle = Dashboard(shared)
    idle.close()
    for _ in range(20):
        picture = idle._draw(survey=True)
    assert idle._draw(survey=True) == picture


def test_the_history_is_a_bounded_window(slow, endless):
    endless.submit("Hello")
    until(lambda: slow.stats().devices[0].running)
    lanes = DeviceLanes()
    for _ in range(SAMPLES + 10):
        (lane,) = lanes.sample(slow.stats().devices, closed=False)
    assert list(lane["history"]) == [str(tick) for tick in range(11, SAMPLES + 11)]


def test_wrong_arguments_name_the_cause(slow, chat, show):
    with pytest.raises(kv.InvalidRequest, match="Expected a runtime"):
        Dashboard(chat)
    view = show(Dashboard(slow)).view
    with pytest.raises(kv.InvalidRequest, match="another runtime"):
        view.selected = chat
