"""Stored conversations on the dashboard and among the branches, on the kernel's side."""

import shutil

import pytest

import kvactors as kv
from kvactors.api.view import runtime as runtime_view
from kvactors.ui import ChatView, Dashboard
from tests.ui.front import until


@pytest.fixture(scope="module")
def filled(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", store=folder) as rt:
        root = rt.spawn("Be brief.", name="root", meta={"title": "Ferries of İstanbul"})
        root.append("One")
        twig = root.fork(name="fork", meta={}).fork(name="twig")
        twig.rewind()
        twig.append("Another question")
        for number in range(9):
            rt.spawn(name=f"user-{number}")
    return folder


@pytest.fixture
def restarted(tiny, filled, tmp_path):
    store = shutil.copytree(filled, tmp_path / "store")
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", store=store) as rt:
        yield rt


def listed(front, words="", pages=1):
    front.send("search", words=words, pages=pages)
    until(
        lambda: (stored := front.picture["stored"]) and (stored["words"], stored["pages"]) == (words, pages)
    )
    return [name for name, *_ in front.picture["stored"]["rows"]]


def states(front):
    return [(row["name"], row["state"]) for row in front.chat["tree"]]


def test_the_dashboard_lists_finds_opens_closes_and_deletes(restarted, show, monkeypatch):
    monkeypatch.setattr(runtime_view, "PAGE_ROWS", 10)
    front = show(Dashboard(restarted))
    assert listed(front) == restarted.stored()[::-1][:10]
    assert listed(front, pages=2) == restarted.stored()[::-1]
    assert listed(front, "istanbul ferr") == ["root"]
    front.send("search", words="half an emoji \ud83d", pages=1)
    until(lambda: front.picture["stored"]["words"] == "half an emoji \ufffd")
    assert restarted.conversations == []

    assert front.succeeds(front.send("select", name="root"))
    assert front.chat["messages"][-1]["text"] == "One"
    assert front.succeeds(front.send("close", name="root"))
    assert (front.picture["actors"], front.picture["selected"]) == ({}, {"name": "root", "stored": True})
    assert front.succeeds(front.send("close", name="root", erase=True))
    until(lambda: front.picture["stored"]["total"] == 11)
    assert (front.chat, "root" in restarted.stored()) == (None, False)
    front.send("select", name="root")
    assert "open or stored" in front.error()
    assert "root" not in restarted.stored()


def test_a_stored_conversation_that_cannot_be_opened_can_be_deleted(restarted, show, monkeypatch):
    def damaged(name):
        raise kv.StoreError(f"{name} is damaged")

    monkeypatch.setattr(restarted._ctx.persistence.database, "read", damaged)
    front = show(Dashboard(restarted))
    assert not front.succeeds(front.send("select", name="twig"))
    assert (front.picture["selected"]["name"], front.chat) == ("twig", None)
    assert front.succeeds(front.send("close", name="twig", erase=True))
    assert (front.picture["selected"], "twig" in restarted.stored()) == (None, False)


def test_stored_relatives_are_branches_that_open_close_and_are_deleted(restarted, show):
    front = show(ChatView(fork := restarted.open("fork")))
    until(lambda: states(front) == [("root", "stored"), ("fork", "idle"), ("twig", "stored")])
    assert front.chat["tree"][2]["at"] == fork.spans[1].body
    assert restarted.conversations == [fork]

    assert not front.do("compare", pair=[front.chat["branch"], "root"])["comparison"]["sides"][0][0][2]
    assert front.do("switch", branch="twig")["messages"][-1]["text"] == "Another question"
    front.do("closefork")
    until(lambda: states(front)[2] == ("twig", "stored"))
    front.do("closefork", branch="twig", erase=True)
    front.do("switch", branch=front.chat["tree"][1]["id"])
    assert [name for name, _ in states(front)] == ["root", "fork"]
    assert "twig" not in restarted.stored()
