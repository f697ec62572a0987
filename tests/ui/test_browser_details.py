"""Markdown, options, the keyboard's focus and the layout, in JupyterLab."""

import re

import pytest

from tests.replies.forms import FORMS, write_model
from tests.ui.front import TOOL_EXCHANGE
from tests.ui.screen import MARKUP, expect

pytestmark = pytest.mark.browser
REPLY = f"""A 🙂 **bold** [link](https://example.invalid/a) ![cat](https://example.invalid/cat.png) {MARKUP}
[bad](javascript:alert(1))

- one
- two

| a | b |
|---|---|
| 1 | 2 |

```python
def f():
    return 1
```"""
CROWD = """
crowd = [rt.spawn("Hi", name=f"user-{n}", device=rt.devices[n % 2]) for n in range(60)]
board = Dashboard(rt)
board
"""


def test_markdown_is_drawn_copied_and_struck_out_exactly(screen):
    view = screen(f"chat.append('Hi')\nchat.append({REPLY!r}, role='assistant')\nchat")
    reply = view.messages.last
    expect(reply.locator("li")).to_have_text(["one", "two"])
    expect(reply.locator("td")).to_have_text(["1", "2"])
    expect(reply.locator(".kva-keyword-code")).to_have_text(["def", "return"])
    expect(reply).to_contain_text(MARKUP)
    expect(reply.locator("img, b")).to_have_count(0)
    expect(reply.locator("a")).to_have_text(["link", "cat"])
    expect(reply.locator("a").first).to_have_attribute("rel", "noopener noreferrer")

    reply.locator(".kva-code").get_by_role("button", name="Copy").click()
    expect(reply.locator(".kva-code")).to_contain_text("Copied")
    assert view.page.evaluate("navigator.clipboard.readText()") == "def f():\n    return 1"
    view.press(2, "Copy")
    expect(reply.locator(".kva-actions")).to_contain_text("Copied")
    assert view.page.evaluate("navigator.clipboard.readText()") == REPLY

    whole = reply.locator(".kva-prose").text_content().replace("pythonCopied", "").replace("pythonCopy", "")
    for kept, dropped in [("A 🙂 **bo", "ld link"), ("- t", "wo"), ("    ret", "urn 1")]:
        to = view.value(f"chat.spans[2].body + len(chat.encode({REPLY[: REPLY.index(kept) + len(kept)]!r}))")
        view.root.get_by_role("slider").fill(str(to))
        expect(reply.locator(".kva-dropped").first).to_have_text(dropped.split()[0])
        assert "".join(reply.locator(".kva-dropped").all_text_contents()) == whole[whole.index(dropped) :]


def test_a_click_in_a_messages_header_snaps_to_its_start(screen):
    view = screen("chat.generate('One')\nchat.generate('Two')\nchat")
    box = view.root.locator(".kva-bar .kva-segment").nth(3).bounding_box()
    start = view.value("chat.spans[3].start")
    view.page.mouse.click(box["x"] + 14, box["y"] + 9)
    view.shows(start)
    view.say("Three")
    assert view.value("[each['content'] for each in chat.messages[1::2]]") == ["One", "Three"]

    slider = view.root.get_by_role("slider")
    view.page.mouse.move(0, 0)
    slider.fill(str(start))
    slider.press("ArrowRight")
    expect(slider).to_have_value(str(view.value("chat.spans[3].body + 1")))
    slider.press("ArrowLeft")
    expect(slider).to_have_value(str(start))


def test_options_take_what_people_type(screen):
    view = screen("chat")
    view.button("Options").click()

    def enter(label, text):
        view.root.get_by_label(label).fill(text)
        view.page.keyboard.press("Tab")
        return view.root.get_by_label(label)

    expect(enter("temperature", "0,7")).to_have_value("0.7")
    expect(enter("temperature", "")).to_have_value("0.7")
    expect(view.root.get_by_role("alert")).to_contain_text("temperature takes a number")
    enter("seed", "1234567890123456789")
    enter("Stop strings", "END\n\\n")
    view.root.get_by_label("When the context is full").select_option("Drop the oldest turns")
    view.say("Hello")
    chosen = view.value("chat.options.seed, chat.options.stop, chat.options.on_overflow")
    assert chosen == (1234567890123456789, ["END", "\n"], "drop_oldest")
    view.run("chat.set_options(logit_bias={chat.encode('\\n')[0]: 100})")
    view.say("Again")
    expect(view.messages.last).to_contain_text('Ended at the stop string "\\n".')
    view.button("Continue").click()
    expect(view.messages.last).to_contain_text("Cut off: it reached max_tokens.")


def test_reasoning_folds_and_tool_calls_show_as_such(screen, tmp_path):
    model = write_model(tmp_path, FORMS["hermes"])
    cell = f"other = kv.start({str(model)!r}, kv_budget='8MiB').spawn(messages={TOOL_EXCHANGE!r})\nother"
    view = screen(cell)
    reply, thought = view.messages.nth(1), view.root.get_by_text("I need the table.")
    expect(reply.locator("summary:visible")).to_have_text(["Reasoning", "Calls tide"])
    expect(reply.locator("pre")).to_contain_text("Hull")
    expect(view.messages.nth(2).locator(".kva-role")).to_have_text("result of tide")
    expect(thought).to_be_hidden()
    to = view.value("next(n for n in range(999) if other.decode(other.tokens[:n]).endswith('I need'))")
    view.root.get_by_role("slider").fill(str(to))
    expect(reply.locator(".kva-dropped:visible").first).to_have_text("the table.")
    view.page.keyboard.press("Escape")
    expect(thought).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(thought).to_be_visible()
    reply.get_by_text("Reasoning").click()
    expect(thought).to_be_hidden()

    view.press(1, "Copy")
    expect(reply.locator(".kva-actions")).to_contain_text("Copied")
    call = '{"name": "tide", "arguments": {"port": "Hull"}}'
    assert view.page.evaluate("navigator.clipboard.readText()") == call
    view.press(1, "Edit")
    expect(reply.get_by_label("Edit the tool calls")).to_be_focused()
    reply.get_by_label("Edit the tool calls").fill(call.replace("Hull", "Leith"))
    view.page.keyboard.press("Enter")
    expect(view.root.locator(".kva-result")).to_contain_text('tide({"port": "Leith"})')
    view.run("other.set_options(max_tokens=3)")
    view.root.get_by_label("Result of tide").press_sequentially("07:40")
    view.button("Continue").click()
    expect(view.messages).to_have_count(4)
    assert view.value("other.messages[2]") == {
        "role": "tool",
        "content": "07:40",
        "tool_call_id": "abc123def",
    }
    view.press(1, "Compare")
    expect(view.root.locator(".kva-side").last).to_contain_text('tide({"port": "Leith"})')


def test_focus_stays_where_one_goes_on(screen):
    view = screen("chat.generate('One')\nDashboard(rt, selected=chat)")
    edit = view.messages.nth(1).get_by_role("button", name="Edit")
    edit.press("Enter")
    view.page.keyboard.press("Escape")
    expect(edit).to_be_focused()
    view.page.keyboard.press("Enter")
    view.messages.nth(1).get_by_role("button", name="Resend").press("Enter")
    expect(view.messages.nth(1).locator(".kva-place")).to_have_text("2/2")
    expect(view.box).to_be_focused()
    view.settled()

    view.messages.nth(1).get_by_role("button", name="Rewind").press("Enter")
    expect(view.box).to_be_focused()
    expect(view.button("Undo")).to_be_enabled()
    view.button("Undo").press("Enter")
    expect(view.box).to_be_focused()
    view.start_endless_reply()
    view.button("Stop").press("Enter")
    expect(view.box).to_be_focused()
    view.button("Close").press("Enter")
    view.page.keyboard.press("Enter")
    expect(view.root.get_by_role("grid")).to_be_focused()


def test_the_transcript_follows_a_reply_until_it_is_scrolled_and_a_selection_stays(screen):
    view = screen("for n in range(12): chat.append(f'Line {n}')\nDashboard(rt, selected=chat)")
    scroller = view.root.locator(".kva-scroller")
    at_end = "el => el.scrollTop > 0 && el.scrollHeight - el.scrollTop - el.clientHeight < 2"

    def let_it_grow():
        length = view.value("len(chat.tokens)") + 20
        view.page.wait_for_function(f"parseInt(document.querySelector('.kva-length').textContent) > {length}")

    view.run("chat.submit('Go on', max_tokens=7000, logit_bias={chat.encode('a')[0]: 100})")
    let_it_grow()
    assert scroller.evaluate(at_end)
    run = view.messages.last.locator(".kva-prose span")
    run.evaluate("el => getSelection().setBaseAndExtent(el.firstChild, 0, el.firstChild, 3)")
    top = scroller.evaluate("el => (el.scrollTop -= 10, el.scrollTop)")
    let_it_grow()
    assert (scroller.evaluate("el => el.scrollTop"), view.page.evaluate("`${getSelection()}`")) == (
        top,
        "aaa",
    )

    view.button("Hide").click()
    expect(scroller).to_have_count(0)
    view.root.get_by_role("row").last.click()
    assert scroller.evaluate(at_end)


def test_the_table_counts_each_press_filters_by_words_and_scrolls_to_the_selected(screen):
    view = screen(CROWD)
    rows, selected = (
        view.root.locator(".kva-sheet").get_by_role("row"),
        view.root.locator("[aria-selected=true]"),
    )
    expect(rows.first).to_be_visible()
    view.root.get_by_role("grid").focus()
    for _ in range(40):
        view.page.keyboard.down("ArrowDown")
    view.page.keyboard.up("ArrowDown")
    expect(view.root.locator(".kva-selection .kva-name")).to_have_text("user-38")
    expect(selected).to_contain_text("user-38")

    view.run("crowd[7].generate('Hello', max_tokens=2)\ncrowd[7].park()")
    for words, count in [("CPU", "31 of 61"), ("cpu#2", "30 of 61"), ("parked user", "1 of 61")]:
        view.root.get_by_role("searchbox").fill(words)
        expect(view.root.get_by_text(f"{count} actors", exact=True)).to_be_visible()
    long = "simulation-of-the-fishing-village-with-a-new-law-{}-agent-of-the-northern-harbour-office"
    view.run(f"extra = [rt.spawn(name={long!r}.format(town)) for town in ('İstanbul', 'Izmir')]")
    view.root.get_by_role("searchbox").fill("village")
    for row, town in enumerate(["İstanbul", "Izmir"]):
        own = rows.nth(row).locator(".kva-name").last
        expect(own).to_have_text(re.compile(f"^{town}-agent"))
        assert own.bounding_box()["width"] > 100
    view.root.get_by_role("searchbox").fill("istanbul")
    expect(rows).to_have_count(1)
    view.run("board.selected = crowd[55]")
    expect(selected).to_contain_text("user-55")
    expect(selected).to_be_in_viewport(ratio=0.9)


@pytest.mark.parametrize("width", [1100, 420])
def test_nothing_overlaps_and_names_of_25_characters_are_whole(screen, width):
    cell = """
chat.generate("A long first line, that runs on to where a toolbar would be. " * 3)
chat.regenerate()
twin = chat.fork(name="customer-support-agent-01").fork(name="customer-support-agent-02")
Dashboard(rt, selected=twin)
"""
    view = screen(cell)
    for count in range(1, 8):
        view.run("twin.rewind(to=len(twin.tokens) - 1, keep=True)")
        expect(view.root.locator(".kva-mark")).to_have_count(count)
    view.page.set_viewport_size({"width": width, "height": 2400})
    view.button("Options").click()
    view.button("Device").click()
    view.root.locator(".kva-scroller").evaluate("el => el.style.height = '900px'")
    view.messages.nth(1).hover()
    assert view.root.evaluate("root => root.scrollWidth <= root.clientWidth")
    assert view.root.locator(".kva-mark-label:visible").count() > 0
    assert view.flaws(".kva-mark-label, .kva-chart-top") == []
    assert view.flaws(".kva-message :is(.kva-role, .kva-versions, .kva-tool, .kva-text)") == []
    assert view.flaws(".kva-sorter, .kva-name, .kva-options label, .kva-state") == []
