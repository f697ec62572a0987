"""Versions, branches and editors in JupyterLab, with the mouse and with the keyboard."""

import pytest

from tests.ui.screen import expect

pytestmark = pytest.mark.browser
FORKED = """
chat.generate("One")
chat.generate("Two")
twin = chat.fork(name="twin")
view = ChatView(chat)
view
"""


@pytest.mark.parametrize("hand", ["mouse", "keyboard"])
def test_versions_survive_an_edit_and_three_regenerations(screen, hand):
    view = screen("chat.set_options(temperature=5)\nchat")

    def use(control):
        control.click() if hand == "mouse" else control.press("Enter")

    def tool(message, name):
        return view.messages.nth(message).get_by_role("button", name=name, exact=True)

    def at(message, place):
        expect(view.messages.nth(message).locator(".kva-place")).to_have_text(place)

    def shown_reply():
        view.settled()
        return view.messages.last.locator(".kva-text").text_content(), view.value("chat.tokens")

    view.say("One")
    view.say("Two")
    original = shown_reply()
    use(tool(1, "Edit"))
    view.page.keyboard.type(" more")
    use(tool(1, "Resend"))
    at(1, "2/2")
    replies = [shown_reply()]
    for count in (2, 3, 4):
        use(view.button("Regenerate"))
        at(2, f"{count}/{count}")
        replies.append(shown_reply())
    assert len({text for text, _ in replies}) == 4

    for count in (3, 2, 1):
        use(tool(2, "Previous version"))
        at(2, f"{count}/4")
        expect(view.messages.last.locator(".kva-text")).to_have_js_property(
            "textContent", replies[count - 1][0]
        )
        assert shown_reply() == replies[count - 1]
    expect(tool(2, "Previous version")).to_be_focused()
    use(tool(1, "Previous version"))
    expect(view.messages).to_have_count(5)
    assert shown_reply() == original

    use(tool(1, "Compare"))
    marks = view.root.locator("mark:visible")
    expect(marks).to_have_text(["ends here", " "])
    use(view.button("Use").last)
    at(1, "2/2")
    assert shown_reply() == replies[0]

    use(tool(1, "Rewind"))
    expect(view.root.locator(".kva-kept")).to_have_text(
        ["Rewounduser: OneRestore", "Rewounduser: One moreRestore"]
    )
    use(view.button("Restore").first)
    expect(view.messages).to_have_count(5)


def test_an_editor_and_a_draft_never_cross_conversations(screen):
    view = screen(FORKED)
    before = view.value("twin.tokens")
    view.box.fill("A draft")
    view.press(1, "Edit")
    editor = view.messages.nth(1).get_by_label("Edit the message")
    editor.fill("Changed")
    view.run("view.chat = twin")
    expect(editor).to_be_hidden()
    expect(view.box).to_be_focused()
    expect(view.box).to_have_value("")
    view.page.keyboard.press("Enter")

    view.branch("first").click()
    expect(editor).to_have_value("Changed")
    expect(view.box).to_have_value("A draft")
    view.branch("first").press("ArrowDown")
    view.page.keyboard.press("Enter")
    expect(editor).to_be_hidden()
    view.branch("first").click()
    expect(editor).to_be_visible()  # Unlike a click, a press does not wait for that.
    editor.press("Enter")
    expect(view.messages.nth(1).locator(".kva-text")).to_have_text("Changed")
    assert view.value("twin.tokens") == before


def test_an_editor_stays_with_its_actor_on_the_dashboard(screen):
    view = screen("chat.generate('One')\nchat.fork(name='twin')\nDashboard(rt, selected=chat)")
    rows = view.root.locator(".kva-sheet").get_by_role("row")
    expect(rows.nth(1)).to_contain_text("forked from first")
    view.press(1, "Edit")
    editor = view.messages.nth(1).get_by_label("Edit the message")
    editor.fill("Changed")
    rows.nth(1).click()
    expect(editor).to_be_hidden()
    rows.nth(0).click()
    expect(editor).to_have_value("Changed")


def test_line_breaks_undo_and_saving_work_in_a_cell_and_an_editor_outlasts_continue(screen):
    view = screen("chat.generate('One')\nchat")
    keys = view.page.keyboard

    def type_two_lines(box):
        box.click()
        keys.press("ControlOrMeta+a")
        keys.type("one")
        keys.press("Shift+Enter")
        keys.type("two")
        expect(box).to_have_value("one\ntwo")

    type_two_lines(view.box)
    keys.press("ControlOrMeta+z")
    expect(view.box).not_to_have_value("one\ntwo")
    is_dirty = "jupyterapp.shell.currentWidget.context.model.dirty"
    view.page.evaluate(f"{is_dirty} = true")
    keys.press("ControlOrMeta+s")
    view.page.wait_for_function(f"!{is_dirty}")

    view.press(2, "Edit")
    editor = view.messages.nth(2).get_by_label("Edit the message")
    type_two_lines(editor)
    before = view.settled()
    view.button("Continue").click()
    view.shows(before + 20)
    expect(editor).to_have_value("one\ntwo")
    view.box.fill("")
    view.run("chat.rewind()")
    expect(view.box).to_have_value("one\ntwo")

    view.say("Again")
    view.button("Options").click()
    type_two_lines(view.root.get_by_label("Stop strings"))
    for versions, typed in enumerate(["7", "0.5"], 2):
        view.root.get_by_label("top_p").fill(typed)
        view.button("Regenerate").click(delay=300)
        expect(view.messages.last.locator(".kva-place")).to_have_text(f"{versions}/{versions}")
        view.settled()
        expect(view.root.get_by_role("alert")).to_be_visible(visible=typed == "7")
    assert view.value("chat.options.stop, chat.options.top_p") == (["one", "two"], 0.5)

    view.run("chat.regenerate()\nchat.regenerate()\nchat.select(-1, 0)")
    expect(view.messages.last.locator(".kva-place")).to_have_text("1/5")
    view.press(2, "Rewind")
    expect(view.button("Restore")).to_have_count(5)


def test_refused_text_stays_where_it_was_written(screen):
    view, long = screen(FORKED), "x" * 9000
    view.box.fill("A draft")
    view.press(1, "Edit")
    editor = view.messages.nth(1).get_by_label("Edit the message")
    editor.fill(long)
    editor.press("Enter")
    expect(view.root.get_by_role("alert")).to_contain_text("context is full")
    expect(editor).to_be_visible()
    expect(editor).to_have_value(long)
    expect(view.box).to_have_value("A draft")
    view.button("Dismiss").click()
    expect(view.root.get_by_role("alert")).to_be_hidden()
    view.type(long)
    expect(view.root.get_by_role("alert")).to_be_visible()
    expect(view.box).to_have_value(long)


def test_typed_text_stays_when_the_tabs_storage_is_full(screen):
    view = screen("chat")
    fill = "for (let n = 2 ** 23; n >= 1; n /= 2) try { sessionStorage[n] = 'x'.repeat(n) } catch {}"
    view.page.evaluate(f"() => {{ {fill} }}")
    view.box.press_sequentially("A draft")
    view.run("chat.generate('One')")
    expect(view.messages).to_have_count(3)
    expect(view.box).to_have_value("A draft")


def test_double_clicks_act_once_and_closing_a_branch_asks(screen):
    view = screen(FORKED)
    view.button("Regenerate").dblclick(delay=120)
    expect(view.messages.last.locator(".kva-place")).to_have_text("2/2")
    view.settled()
    view.root.locator(".kva-kv").get_by_role("button", name="Fork").dblclick(delay=120)
    expect(view.root.locator(".kva-branch")).to_have_count(3)
    view.button("Close twin").dblclick()
    expect(view.button("Close twin")).to_have_text("Close?")
    assert view.value("len(rt.conversations), len(chat.alternatives(-1))") == (3, 2)
    expect(view.root.get_by_role("alert")).to_be_hidden()
    view.button("Close twin").click()
    expect(view.root.locator(".kva-branch")).to_have_count(2)
    assert view.value("twin.closed, view.chat.parent, view.chat.closed") == (True, "first", False)


def test_fifty_branches_scroll_to_the_one_on_show_and_compare(screen):
    cell = """
chat.append("Once upon a time")
family = [chat]
for n in range(50):
    family.append(family[n // 3].fork(name=f"fork-{n}"))
    family[-1].append(f"Twist {n % 10}")
view = ChatView(family[12])
view
"""
    view = screen(cell)
    expect(view.root.locator(".kva-branch")).to_have_count(51)
    expect(view.branch("fork-11")).to_be_in_viewport(ratio=0.9)
    expect(view.branch("fork-11")).to_have_accessible_name(
        view.value("f'fork-11: {len(family[12].tokens)} tokens, parts from fork-2 at {family[12].forked_at}'")
    )
    assert view.root.locator(".kva-branch-rows [tabindex='0']").count() == 3
    view.button("Compare with fork-10").click()
    expect(view.root.locator("mark:visible")).to_have_text(["1", "0"])
    view.root.get_by_label("Right side").select_option("fork-9")
    expect(view.root.locator("mark:visible")).to_have_text(["1", "9"])
    view.root.get_by_label("Right side").press("Escape")
    expect(view.messages.first).to_be_visible()
    view.run("view.chat = chat")
    expect(view.branch("first")).to_be_in_viewport(ratio=0.9)
