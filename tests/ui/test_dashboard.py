"""Dashboard's kernel side."""

import json

import pytest

import kvactors as kv
from kvactors.ui import Dashboard
from kvactors.ui.dashboard_model import SAMPLES, DashboardModel
from tests.ui.front import ui_threads, until


def row(front, name):
    fields = ("state", "device", "queued", "tokens", "kv", "shared", "parked")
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
        assert [lane["generated"] for lane in front.picture["devices"]] == [8, 0]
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


def test_among_a_thousand_actors_a_change_costs_one_row(rt, show):
    crowd = [rt.spawn(name=f"user-{number}") for number in range(1000)]
    front = show(Dashboard(rt))
    assert len(front.picture["actors"]) == 1000
    front.messages.clear()
    crowd[500].append("Hello")
    until(lambda: row(front, "user-500")["tokens"])
    assert max(len(json.dumps(message)) for message in front.messages) < 1000


def test_an_idle_runtime_has_nothing_to_send(shared):
    idle = DashboardModel(shared)
    for _ in range(20):
        picture = idle.take()
    assert idle.take() == picture


def test_the_history_is_a_bounded_window(slow, endless):
    endless.submit("Hello")
    until(lambda: slow.stats().devices[0].running)
    survey = DashboardModel(slow)
    for _ in range(SAMPLES + 10):
        (lane,) = survey.take()["devices"]
    assert list(lane["history"]) == [str(tick) for tick in range(11, SAMPLES + 11)]


def test_wrong_arguments_name_the_cause(slow, chat, show):
    with pytest.raises(kv.InvalidRequest, match="Expected a runtime"):
        Dashboard(chat)
    view = show(Dashboard(slow)).view
    with pytest.raises(kv.InvalidRequest, match="another runtime"):
        view.selected = chat
