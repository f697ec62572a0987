"""The dashboard and a group in a notebook with a store, across a rerun and a restart of the kernel."""

import re

import pytest

from tests.replies.forms import FORMS, write_model
from tests.ui.front import TOOL_EXCHANGE
from tests.ui.screen import Screen, expect

pytestmark = pytest.mark.browser
START = """
import kvactors as kv
rt = kv.start({model!r}, devices=["CPU"], kv_budget="64MiB", seed=1, store={store!r})
rt
"""
# Each step sleeps, so that a long prompt is still being read when the test stops it.
BRAKED = """
import time, kvactors as kv
brake = dict(trace={{"steps"}}, on_event=lambda e: hasattr(e, "step") and time.sleep(0.05), prefill_chunk=8)
rt = kv.start({model!r}, devices=["CPU"], kv_budget="64MiB", store={store!r}, **brake)
rt
"""
FILL = """
for n in range(190): rt.spawn("Hi", name=f"user-{n}").close()
chat = rt.spawn("Be brief.", name="trip", max_tokens=9, ignore_eos=True, meta={"title": "İstanbul"})
"""
TOWN = """
options = dict(max_tokens=4, ignore_eos=True, temperature=1.0)
town = rt.group([rt.open(f"agent-{n}", "Hi", **options) for n in range(30)])
town
"""


def test_stored_conversations_and_worlds_outlast_a_rerun_and_a_restart(lab, tiny, tmp_path):
    start = START.format(model=str(tiny), store=str(tmp_path))
    with lab.notebook(start, "") as notebook:
        view = Screen(notebook)
        rows, search = view.root.locator(".kva-sheet").get_by_role("row"), view.root.get_by_role("searchbox")
        view.root.wait_for()
        view.run(FILL)
        expect(view.root.get_by_text("1 actor · 191 stored")).to_be_visible()
        rows.filter(has_text="trip").click()
        view.say("One")
        view.root.locator(".kva-kv").get_by_role("button", name="Fork").click()
        expect(view.root.locator(".kva-branch")).to_have_count(2)
        view.box.press_sequentially("A draft")
        notebook.run_cell(1, TOWN)
        fork_a_town(notebook)

        notebook.run_cell(0, start)
        expect(view.root.get_by_text("0 actors · 252 stored")).to_be_visible()
        assert view.value("chat.closed")
        notebook.restart()
        notebook.run_cell(0, start)
        expect(view.root.get_by_text("0 actors · 252 stored")).to_be_visible()
        view.root.locator(".kva-viewport").evaluate("el => el.scrollTop = 1e6")
        expect(view.root.get_by_role("grid")).to_have_attribute("aria-rowcount", "253")
        search.press_sequentially("istanbul")
        expect(rows).to_have_count(2)
        rows.last.click()
        expect(view.messages).to_have_count(3)
        view.branch("trip.1").click()
        expect(view.box).to_have_value("A draft")

        for text in ("Two", "Three"):
            view.say(text, "rt.get('trip.1')")
        view.button("Compact").click()
        expect(view.root.locator(".kva-kv")).to_contain_text("summary")
        expect(view.messages.nth(3)).to_contain_text("in place of the greyed messages")

        view.button("Close").click()
        expect(rows.first).to_contain_text("stored")
        assert view.value("'trip.1' in rt.stored(), rt.get('trip.1')") == (True, None)
        view.button("Delete").click()
        view.button("Delete for good?").click()
        expect(rows).to_have_count(1)
        assert view.value("'trip.1' in rt.stored()") is False

        notebook.run_cell(1, TOWN)
        group = notebook.page.locator(".kva-group")
        group.get_by_label("beside").select_option("fork-1")
        group.get_by_label("Only those that differ").check()
        expect(group.get_by_role("rowheader")).to_have_text(["agent-29"])
        assert notebook.errors == []


def fork_a_town(notebook):
    group, keys = notebook.page.locator(".kva-group"), notebook.page.keyboard
    columns = group.get_by_role("button", name="Rewind to before round")
    group.wait_for()
    notebook.run("for _ in range(3): town.generate('Go on')")
    expect(columns).to_have_count(3)
    expect(group.locator("[data-busy=true]")).to_have_count(0)
    assert group.get_by_role("rowheader").count() < 20
    columns.nth(1).hover()
    expect(group).to_contain_text("Rewind to before round 2: drops 60 replies of 30 agents.")
    columns.nth(1).click()
    expect(columns).to_have_count(1)
    assert notebook.value("{len(each.messages) for each in town}") == {3}
    group.get_by_role("button", name="Undo").click()
    expect(columns).to_have_count(3)
    columns.nth(2).press("Shift+Enter")
    expect(group.get_by_label("World")).to_have_value("fork-1")
    notebook.run("""
law = rt.group([rt.open(f"fork-1/{name}") for name in town.names])
law["agent-29"].append("A new law")
law["agent-29"].set_options(max_tokens=9)
law.generate("Go on")
""")
    expect(columns.nth(2)).to_contain_text("1 differs")
    group.get_by_role("gridcell").nth(2).click()
    for _ in range(5):
        keys.press("PageDown")
    expect(group.locator("[aria-selected=true]")).to_have_attribute("data-mark", "differs")
    expect(group.locator(".kva-side").first).to_contain_text("A new law")


def test_a_waiting_call_a_park_a_stop_and_a_replaced_actor_after_a_restart(lab, tmp_path):
    model = write_model(tmp_path / "model", FORMS["hermes"])
    start = BRAKED.format(model=str(model), store=str(tmp_path / "store"))
    with lab.notebook(start) as notebook:
        view = Screen(notebook)
        rows = view.root.locator(".kva-sheet").get_by_role("row")
        view.root.wait_for()
        view.run(f"rt.spawn(name='agent', messages={TOOL_EXCHANGE[:2]!r}, max_tokens=3, ignore_eos=True)")
        notebook.restart()
        notebook.run_cell(0, start)
        rows.filter(has_text="agent").click()
        view.root.get_by_label("Result of tide").press_sequentially("07:40")
        view.button("Continue").click()
        expect(view.messages).to_have_count(4)
        view.run("chat = rt.get('agent')")
        assert view.value("chat.messages[2]['content']") == "07:40"
        view.settled()

        view.run("twin = chat.fork(name='twin')")
        rows.filter(has_text="twin").click()
        expect(view.root.locator(".kva-chat")).to_contain_text("twin")
        view.button("Park").click()
        expect(view.root).to_contain_text("another conversation shares it")

        view.run("twin.rewind(to=5)")
        expect(view.branch("twin")).to_have_attribute("aria-label", re.compile("parts from agent at 5$"))

        view.run("twin.delete(); twin = rt.spawn('Anew', name='twin')")
        expect(view.messages).to_have_text([re.compile("Anew")])
        view.type("x y " * 1900)
        expect(view.state).to_have_text("prefill")
        view.button("Stop").click()
        expect(view.root).to_contain_text("stopped before the reply began")
        expect(view.box).to_have_value(re.compile("^x y x y"))
        assert notebook.errors == []
