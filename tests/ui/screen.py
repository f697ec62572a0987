"""A widget on a page, as the browser tests handle it."""

import re

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs the dev extra").expect

# Each step sleeps, so that a long reply is still going when the test acts on it.
SETUP = """
import contextlib, time, ipywidgets, kvactors as kv
from kvactors.ui import ChatView, Dashboard
brake = dict(trace={{"steps"}}, on_event=lambda e: hasattr(e, "step") and time.sleep(0.02), speculate=False)
rt = kv.start({model!r}, engine={engine!r}, devices={devices!r}, kv_budget="64MiB", seed=1, **brake)
"""
FRESH = """
for each in rt.conversations: each.close()
chat = rt.spawn("Be brief.", name="first", max_tokens=20, ignore_eos=True, device="CPU")
"""
MARKUP = '<img src="x" onerror="window.hacked=1"><b>bold</b>'


class Screen:
    """A notebook's first widget."""

    def __init__(self, notebook):
        self.notebook = notebook
        self.page, self.run, self.value = notebook.page, notebook.run, notebook.value
        self.root = notebook.page.locator(".kva-root").first
        self.messages = self.root.get_by_role("article")
        self.box = self.root.get_by_label("Send a message")
        self.state = self.root.locator(".kva-chat .kva-state")
        self.length = self.root.locator(".kva-length")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def type(self, text):
        self.box.fill(text)
        self.page.keyboard.press("Enter")

    def say(self, text, chat="chat"):
        count = self.value(f"len({chat}.messages)")
        self.type(text)
        expect(self.messages).to_have_count(count + 2)
        return self.settled(chat)

    def settled(self, chat="chat"):
        """The KV length, once the kernel is done and the page agrees with it."""
        self.run(f"{chat}.set_options()")  # Answered after all that is in the mailbox.
        length = self.value(f"{chat}.kv_length")
        expect(self.length).to_have_text(f"{length:,}")
        expect(self.button("Stop")).to_be_disabled()
        return length

    def shows(self, length):
        expect(self.length).to_have_text(f"{length:,}")
        assert self.settled() == length

    def point_at(self, message):
        """Move the pointer to where `message` starts in the KV bar."""
        box = self.root.locator(".kva-bar .kva-segment").nth(message).bounding_box()
        self.page.mouse.move(box["x"] + 1, box["y"] + box["height"] / 2)

    def press(self, message, name):
        """Click one of a message's buttons with the mouse."""
        self.messages.nth(message).hover()
        self.messages.nth(message).get_by_role("button", name=name, exact=True).first.click()

    def branch(self, name):
        return self.root.get_by_role("button", name=re.compile(f"^{re.escape(name)}:"))

    def start_endless_reply(self):
        self.run("chat.submit('Go on', max_tokens=7000)")
        expect(self.state).to_have_text("decode")

    def flaws(self, selector):
        """The texts of those of `selector`'s elements that are cut off or that overlap."""
        return self.root.locator(selector).evaluate_all(_FLAWS)


_FLAWS = """all => {
    const shown = all.filter(el => el.checkVisibility()).map(el => [el, el.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
    const covered = (el, box) => shown.some(([other, its]) => other !== el && meet(box, its));
    const flawed = ([el, box]) => el.scrollWidth > el.clientWidth + 1 || covered(el, box);
    return shown.filter(flawed).map(([el]) => el.textContent);
}"""
