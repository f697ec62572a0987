"""Both widgets in real JupyterLab and Chromium. Each check looks at the page and at the kernel."""

import re

import pytest

from tests.ui.screen import MARKUP, expect

pytestmark = pytest.mark.browser


def test_send_watch_the_bar_grow_rewind_stop_and_reload(own_screen):
    view = own_screen("chat", engine="stateful")
    expect(view.messages).to_have_count(1)
    first = view.say("Hello world")
    second = view.say(MARKUP)
    assert 0 < first < second
    expect(view.messages.nth(3)).to_contain_text(MARKUP)
    expect(view.root.locator("img, .kva-text b")).to_have_count(0)

    cut = view.value("chat.spans[3].start")
    view.point_at(3)
    expect(view.root.locator(".kva-hint")).to_contain_text(
        f"Rewind to {cut}: drops {second + 1 - cut} tokens"
    )
    expect(view.messages.nth(3).locator(".kva-dropped")).to_have_text(MARKUP)
    assert view.value("chat.kv_length") == second
    view.page.mouse.down()
    view.page.mouse.up()
    expect(view.messages).to_have_count(3)
    view.shows(cut)
    expect(view.root.locator(".kva-mark")).to_have_count(1)
    view.button("Undo").click()
    expect(view.messages).to_have_count(5)

    view.run("chat.set_options(max_tokens=7000)")
    view.type("Go on")
    for grown in (second + 30, second + 45):
        view.page.wait_for_function(f"parseInt(document.querySelector('.kva-length').textContent) > {grown}")
    view.button("Stop").click()
    stopped = view.settled()
    assert view.value("rt.events()[-1].finish_reason") == "cancelled"

    view.box.press_sequentially("A draft")
    view.notebook.panel("context.save()")
    view.page.reload()
    expect(view.messages).to_have_count(7)
    expect(view.box).to_have_value("A draft")
    view.shows(stopped)
    view.messages.nth(1).hover()
    view.messages.nth(1).get_by_role("button", name="Rewind").click()
    view.shows(view.value("chat.spans[0].end"))


def test_drag_keyboard_edit_options_tokens_and_branches(screen):
    view = screen("view = ChatView(chat)\nipywidgets.HBox([ipywidgets.Label('Beside'), view])")
    view.say("One")
    view.say("Two")
    assert view.root.bounding_box()["width"] > 500
    view.point_at(4)
    view.page.mouse.down()
    view.point_at(3)
    cut = view.value("chat.spans[3].start")
    view.page.mouse.up()
    view.shows(cut)

    view.page.mouse.move(0, 0)
    slider = view.root.get_by_role("slider")
    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft"):
        slider.press(key)
    expect(slider).to_have_attribute("aria-valuetext", f"Rewind to {cut - 3}: drops 3 tokens.")
    slider.press("Enter")
    view.shows(cut - 3)

    view.button("Options").click()
    view.root.get_by_label("top_p").fill("7")
    view.page.keyboard.press("Tab")
    expect(view.root.get_by_role("alert")).to_contain_text("top_p")
    expect(view.root.get_by_label("top_p")).to_have_value("1.0")
    view.root.get_by_label("temperature").fill("5")
    view.page.keyboard.press("Tab")
    expect(view.root.get_by_label("temperature")).to_have_value("5.0")
    assert view.value("chat.options.temperature") == 5

    view.messages.nth(1).hover()
    view.messages.nth(1).get_by_role("button", name="Edit").click()
    view.messages.nth(1).get_by_label("Edit the message").fill("A new question")
    view.page.keyboard.press("Enter")
    expect(view.messages.nth(1).locator(".kva-text")).to_have_text("A new question")
    view.settled()
    before = view.value("chat.tokens")
    view.button("Regenerate").click()
    expect(view.messages.nth(2).locator(".kva-place")).to_have_text("2/2")
    view.settled()
    assert view.value("chat.tokens") != before

    view.button("Tokens").click()
    # A plain letter, as the middle of a token that breaks a line may lie on another token.
    body, texts = view.value("chat.spans[2].body"), view.root.locator(".kva-token").all_text_contents()
    at = next(
        index for index, text in enumerate(texts) if index > body + 3 and re.fullmatch(" ?[a-zA-Z]+", text)
    )
    other = view.value(f"chat.spans[2].logprobs[{at - body}].top[1][0]")
    view.root.locator(".kva-token").nth(at).hover()
    expect(view.root.locator(".kva-alternative")).to_have_count(5)
    view.root.locator(".kva-alternative").nth(1).click()
    expect(view.root.locator(".kva-token")).to_have_count(at + 21)
    view.settled()
    assert view.value(f"chat.tokens[{at}]") == other
    view.root.locator(".kva-token").nth(at).click()
    view.shows(at)

    view.page.mouse.move(0, 0)
    for key in ("ArrowLeft", "ArrowLeft", "f"):
        view.root.locator(".kva-tokens").press(key)
    expect(view.root.locator(".kva-branch")).to_have_count(2)
    assert view.settled("view.chat") == at - 2
    expect(view.root.locator(".kva-legend")).to_contain_text("shared")
    view.branch("first").click()
    view.shows(at)

    for theme in ("dark", "light"):
        view.page.emulate_media(color_scheme=theme)
        paper = "rgb(33, 33, 33)" if theme == "dark" else "rgb(255, 255, 255)"
        expect(view.root).to_have_css("background-color", paper)

    view.run("view.close()")
    expect(view.page.locator(".kva-root")).to_have_count(0)


def test_a_view_streams_while_its_cell_is_still_running(screen):
    view = screen(
        "display(chat)\nwith contextlib.suppress(KeyboardInterrupt): chat.generate('Hi', max_tokens=7000)"
    )
    view.page.wait_for_function("parseInt(document.querySelector('.kva-length').textContent) > 80")
    expect(view.root.locator(".kva-state")).to_have_text("decode")
    view.page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
    expect(view.root.locator(".kva-state")).to_have_text("idle")


def test_a_click_on_the_bar_of_a_growing_reply_makes_the_cut_that_was_shown(screen):
    view = screen("chat")
    view.start_endless_reply()
    bar, hint = view.root.locator(".kva-bar"), view.root.locator(".kva-hint")
    bar.hover(position={"x": 0.97 * bar.bounding_box()["width"], "y": 9})
    scale = int(view.root.locator(".kva-bar-end").text_content())
    view.page.wait_for_function(f"parseInt(document.querySelector('.kva-length').textContent) > {scale + 20}")
    shown = int(re.match(r"Rewind to (\d+)", hint.text_content())[1])
    view.page.mouse.down()
    view.page.mouse.up()
    view.shows(shown)
    assert shown == round(0.97 * scale)


def test_the_dashboard_with_a_thousand_actors(screen):
    cell = "crowd = [rt.spawn(name=f'user-{n}', device='CPU', max_tokens=9) for n in range(998)]\n"
    view = screen(cell + f"rt.spawn(name={MARKUP!r})\nrt")
    rows = view.root.locator(".kva-sheet").get_by_role("row")
    expect(view.root.get_by_text("1,000 actors")).to_be_visible()
    expect(view.root.get_by_role("group", name=re.compile("^Device"))).to_have_count(2)
    assert rows.count() < 30
    view.root.get_by_role("grid").press("End")
    expect(view.root.locator(".kva-selection")).to_contain_text(MARKUP)
    expect(rows.last).to_contain_text(MARKUP)
    expect(view.root.locator("img")).to_have_count(0)

    rows.filter(has_text="user-990").click()
    view.button("Close").click()
    view.button("Close for good?").click()
    expect(view.root.get_by_text("999 actors")).to_be_visible()
    view.root.get_by_role("grid").press("ArrowDown")
    expect(view.root.locator(".kva-selection .kva-name")).to_have_text("user-991")

    view.run("chat = crowd[700]\nchat.generate('Hello')")
    view.button("KV length").click()
    expect(rows.first).to_contain_text("user-700")
    rows.first.click()
    expect(view.messages).to_have_count(2)
    view.say("Again")
    view.button("Move to CPU#2").click()
    expect(rows.first).to_contain_text("CPU#2")
    view.button("Park").click()
    expect(rows.first).to_contain_text("parked")
    assert view.value("chat.device, chat.stats().state") == ("CPU#2", "parked")

    view.root.get_by_role("searchbox").fill("parked")
    expect(rows).to_have_count(1)
    view.button("Close").click()
    view.button("Close for good?").click()
    expect(view.root.get_by_text("0 of 998 actors")).to_be_visible()
    assert view.value("chat.closed")
