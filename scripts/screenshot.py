"""Photograph the widgets in JupyterLab, on SmolLM2: `python -m scripts.screenshot [FOLDER]`."""

import argparse
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, expect

from tests.ui.lab import PATIENCE, Notebook, open_lab

SETUP = """
import kvactors as kv
from kvactors.ui import ChatView, Dashboard

model = "HuggingFaceTB/SmolLM2-135M-Instruct"
rt = kv.start(model, devices=["CPU", "CPU"], kv_budget="64MiB", max_context=1024, seed=7, store="store")
chat = rt.spawn("Answer briefly.", name="lesson", device="CPU", max_tokens=120, temperature=0.4)
view = ChatView(chat)
view
"""
FORKS = """
faster = chat.fork(name="faster")
faster.generate("Make it faster.", max_tokens=30)
faster.fork(name="with tests", to=faster.spans[-1].start).generate(max_tokens=60)
"""
CROWD = """
topics = ["tides", "volcanoes", "comets", "glaciers", "bees", "rainbows", "magnets", "deserts"]
teacher = (
    "You are a patient science teacher. Use plain words and one everyday example. "
    "Your pupils are ten years old, so keep your sentences short, and end with a question for them."
)
crowd = [rt.spawn(teacher, name=topic, device=rt.devices[i % 2]) for i, topic in enumerate(topics)]
for reply in [each.submit(f"Explain {each.name}.", max_tokens=30 + 12 * i) for i, each in enumerate(crowd)]:
    reply.result()
crowd += [crowd[2].fork(name=f"comets-{twist}") for twist in ("tails", "orbits")]
for each in (rt.get("quiz"), rt.get("with tests"), crowd[7], crowd[8]):
    each.close()
crowd[1].park()
crowd[4].park()
for each in (crowd[0], crowd[3], crowd[5], crowd[6]):
    each.submit("Tell me more.", max_tokens=400, ignore_eos=True)
"""
TOWN = """
trades = {"ann": "a fisher", "bob": "a baker", "cy": "a teacher", "dee": "a boat builder", "eli": "a doctor"}
rules = "You live in a small town by a lake. Answer in one short sentence."
options = dict(device="CPU", temperature=0.6, max_tokens=24, stop=[".", "\\n"])
town = rt.group([rt.spawn(f"{rules} You are {job}.", name=name, **options) for name, job in trades.items()])
questions = ["What is your work?", "How is the lake?", "What will you do next?", "What do you hope for?"]

def play(world, rounds):
    for number in rounds:
        said = world.generate(questions[number])
        for listener, speaker in zip(world.names[1:], world.names):
            world[listener].append(said[speaker].content, name=speaker)  # Each hears one neighbour.

play(town, [0])
law = town.fork("law")
law["ann"].append("News: fishing in the lake is now banned, and the lake is closed. Everyone is upset.")
for world in (town, law):
    play(world, [1, 2, 3])
law
"""
TOOLS = """
call = {"id": "abc123def", "name": "tide", "arguments": {"port": "Hull"}}
view.chat = rt.spawn("Be brief.", name="tools", max_tokens=12)
for question in ("Hello", "Where is Hull?", "Is it by the sea?"):
    view.chat.generate(question)
view.chat.compact("The user asked about Hull, a port in England.", keep_turns=1)
view.chat.append("When is high water?")
view.chat.append("", role="assistant", tool_calls=[call])
"""
SAMPLER = r'''
reply = """## Tides
1. **High** water is at `06:12`, by https://example.org ![a chart](https://example.org/a.png).
2. Low water:
   - about six hours *later*

| Port | Height |
|---|--:|
| Hull | 7.1 m |

> Check before you sail."""
view.chat = rt.spawn(messages=[{"role": "user", "content": "When is high water?"}], name="tides-at-hull")
view.chat.append('{"high": "06:12"}', role="tool")
view.chat.append(reply, role="assistant")
view.chat.append("And tomorrow?")
view.chat.rewind(to=view.chat.spans[-1].start, keep=True)
'''


class Studio:
    def __init__(self, notebook: Notebook, folder: Path, review: bool) -> None:
        self._notebook, self.folder, self.review = notebook, folder, review

    def shoot(self, widget: Locator, name: str, hover: Locator | None = None) -> None:
        page = self._notebook.page
        takes = [("light", "light", 1100), ("dark", "dark", 1100), ("narrow", "light", 420)]
        for suffix, theme, width in takes if self.review else takes[:2]:
            page.mouse.move(0, 0)
            page.set_viewport_size({"width": width, "height": 2200})
            self._notebook.set_theme(theme)
            widget.scroll_into_view_if_needed()
            if hover is not None:
                hover.hover(force=True)
            page.wait_for_timeout(500)
            widget.screenshot(path=self.folder / f"{name}-{suffix}.png")
        page.set_viewport_size({"width": 1100, "height": 2200})


def await_reply(view: Locator, notebook: Notebook, text: str) -> None:
    expect(view.get_by_role("log")).to_contain_text(text)
    notebook.run("view.chat.set_options()")  # Answered once the reply before it is over.
    expect(view.get_by_role("button", name="Stop")).to_be_disabled()


def press(view: Locator, message: int, action: str) -> None:
    row = view.get_by_role("article").nth(message)
    row.hover()
    row.get_by_role("button", name=action).click()


def photograph(notebook: Notebook, studio: Studio) -> None:
    view, dashboard = notebook.page.locator(".kva-root").nth(0), notebook.page.locator(".kva-root").nth(1)
    view.wait_for()
    notebook.page.add_style_tag(content=".kva-root { --jp-ui-font-family: Inter, system-ui, sans-serif; }")
    view.get_by_label("Send a message").fill("What is a prime number?")
    view.get_by_label("Send a message").press("Enter")
    await_reply(view, notebook, "prime number")
    notebook.run("chat.fork(name='quiz', to=chat.spans[1].end).generate(max_tokens=60)")
    press(view, 1, "Edit")
    view.get_by_label("Edit the message").fill("Write a Python function that tests for a prime.")
    view.get_by_role("button", name="Resend").click()
    await_reply(view, notebook, "Python function")
    for version in ("2/2", "3/3"):
        view.get_by_role("button", name="Regenerate").click()
        expect(view.locator(".kva-place").last).to_have_text(version)
        await_reply(view, notebook, version)
    notebook.run(FORKS)
    view.locator(".kva-scroller").evaluate("el => el.style.height = '450px'")
    studio.shoot(view, "chat", hover=view.locator(".kva-segment").last)

    press(view, 2, "Compare")
    view.get_by_label("Left side").select_option("Version 1")
    expect(view.get_by_label("Left side")).to_have_value("Version 1")
    view.get_by_label("Right side").select_option("Version 2")
    studio.shoot(view, "compare")

    view.get_by_role("button", name="Tokens", exact=True).click()
    view.get_by_role("button", name="Options").click()
    studio.shoot(view, "tokens", hover=view.locator(".kva-token[data-scored]").nth(-24))

    if studio.review:
        notebook.run(SAMPLER)
        view.get_by_role("button", name="Chat", exact=True).click()
        view.get_by_role("button", name="Options").click()
        view.locator(".kva-scroller").evaluate("el => el.style.height = '760px'")
        studio.shoot(view, "sampler", hover=view.get_by_role("article").first)
        notebook.run(TOOLS)
        expect(view.locator(".kva-result")).to_be_visible()
        press(view, 9, "Edit")
        studio.shoot(view, "tools")
        notebook.run("rt.delete('tools')\nrt.delete('tides-at-hull')")

    notebook.run(CROWD)
    notebook.page.wait_for_timeout(2000)
    studio.shoot(dashboard, "dashboard")

    notebook.run_cell(2, TOWN)
    group = notebook.page.locator(".kva-root").nth(2)
    expect(group).to_contain_text("4 rounds", timeout=1000 * PATIENCE)
    studio.shoot(group, "group")
    if studio.review:
        group.locator("[role=gridcell][data-mark=differs]").first.click()
        studio.shoot(group, "cell", hover=group.locator(".kva-round").nth(2))
        dashboard.get_by_role("row").filter(has_text="volcanoes").click()
        notebook.run("crowd[1].submit('More', max_tokens=900, ignore_eos=True)\ncrowd[1].submit('Why?')")
        notebook.page.wait_for_timeout(500)
        dashboard.screenshot(path=studio.folder / "selected.png")
        notebook.panel("sessionContext.restartKernel()")
        studio.shoot(dashboard, "disconnected")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    parser.add_argument("--review", action="store_true", help="add a phone's width, and further states")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        open_lab(Path(scratch)) as lab,
        lab.notebook(SETUP, "Dashboard(rt)", "", scale=1.5) as notebook,
    ):
        photograph(notebook, Studio(notebook, arguments.folder, arguments.review))
        if notebook.errors:
            raise SystemExit("\n".join(notebook.errors))


if __name__ == "__main__":
    main()
