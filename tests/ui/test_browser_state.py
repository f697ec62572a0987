"""A view in JupyterLab says when it is disconnected, saved, closed or waiting."""

import pytest

from tests.ui.screen import FRESH, Screen, expect

pytestmark = pytest.mark.browser
KERNEL = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"


def assert_not_live(view, state, notice):
    expect(view.state).to_have_text(state)
    expect(view.root.locator(".kva-notice")).to_contain_text(notice)
    enabled = view.root.locator(":is(button, input, textarea, select):enabled:visible")
    assert set(enabled.all_text_contents()) == {"Chat", "Tokens", "Options", "Copy"}
    expect(view.root.get_by_text("tok/s")).to_be_hidden()


def test_a_restart_in_mid_reply_and_a_crash_while_idle(own_screen):
    view = own_screen("chat", "rt")
    board = view.page.locator(".kva-root").nth(1)
    view.start_endless_reply()
    view.type("Never sent")
    expect(board.locator(".kva-lane")).to_contain_text("1 running")
    view.notebook.panel("sessionContext.restartKernel()")
    assert_not_live(view, "disconnected", "Disconnected")
    expect(view.box).to_have_value("Never sent")
    expect(board.locator(".kva-lane .kva-state")).to_have_text("disconnected")
    expect(board.get_by_text("running")).to_be_hidden()

    view.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(view.state).to_have_text("idle")
    view.type("Hello")
    expect(view.messages).to_have_count(3)
    expect(view.state).to_have_text("idle")
    expect(board.get_by_text("running")).to_be_visible()
    view.run("rt.close()")
    expect(board.locator(".kva-lane .kva-state")).to_have_text("closed")
    expect(board.get_by_text("running")).to_be_hidden()
    view.notebook.run_cell(2, "import os; os._exit(1)")
    assert_not_live(view, "disconnected", "Disconnected")


def test_a_lost_connection_and_then_reopening_with_a_new_kernel(own_screen):
    view = own_screen("chat")
    view.say("One")
    view.page.context.set_offline(True)
    view.page.evaluate(f"void {KERNEL}.reconnect()")
    assert_not_live(view, "reconnecting", "Not connected")
    view.page.context.set_offline(False)
    view.page.evaluate(f"void {KERNEL}.reconnect()")
    expect(view.state).to_have_text("idle")
    view.say("The last question")
    reply = view.messages.last.locator(".kva-role, .kva-text, .kva-remark")
    texts = reply.all_text_contents()
    view.notebook.panel("context.save()")
    view.notebook.panel("sessionContext.shutdown()")
    assert_not_live(view, "disconnected", "Disconnected")
    view.page.reload()
    assert_not_live(view, "saved", "Not live")
    expect(view.messages).to_have_count(5)
    assert reply.all_text_contents() == texts
    view.button("Tokens").click()
    expect(view.root.locator(".kva-token[data-scored]")).to_have_count(40)


def test_a_message_is_shown_as_waiting_for_a_reply(screen):
    view = screen("chat")
    view.start_endless_reply()
    view.type("And then?")
    waiting = view.root.locator(".kva-waiting")
    expect(waiting).to_have_text("Waiting for the replyAnd then?")
    expect(waiting).to_be_in_viewport()
    view.button("Stop").click()
    expect(view.messages.nth(3)).to_contain_text("And then?")
    expect(waiting).to_have_count(0)
    view.run("chat.close()")
    expect(view.state).to_have_text("closed")
    expect(view.box).to_be_disabled()


def test_a_message_is_shown_as_waiting_for_a_running_cell(own_screen):
    # Without subshells, as on ipykernel 6, clicks queue up behind the cell.
    view = own_screen("chat")
    view.page.evaluate(f"{KERNEL}.commsOverSubshells = 'disabled'")
    view.notebook.run_cell(1, FRESH + "display(chat)\nwhile True: time.sleep(0.05)")
    view = Screen(view.notebook)
    view.type("Anyone there?")
    expect(view.root.locator(".kva-waiting")).to_have_text("Waiting for the kernelAnyone there?")
    expect(view.state).to_have_text("waiting")
    view.page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(view.messages).to_have_count(3)
    expect(view.root.locator(".kva-waiting")).to_have_count(0)


def test_move_and_park_in_mid_reply_say_that_they_wait(screen):
    view = screen("Dashboard(rt, selected=chat)")
    view.start_endless_reply()
    for name in ("Move to CPU#2", "Park"):
        view.button(name).click()
        view.button(f"{name}: waiting").click(force=True)
    waiting = view.root.locator(".kva-waiting .kva-name")
    expect(waiting).to_have_text(["Move to CPU#2", "Park"])
    view.button("Stop").click()
    expect(view.state).to_have_text("parked")
    assert view.value("chat.device") == "CPU#2"
