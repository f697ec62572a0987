"""How quickly the widgets open on large inputs: `python -m benchmarks.widgets`. It needs Chromium."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.store import fill
from tests.tiny import write_tiny_model
from tests.ui.lab import Notebook, open_lab

START = """
import kvactors as kv, kvactors.ui
rt = kv.start({model!r}, devices=["CPU"], store={store!r})
rt.spawn(temporary=True)
"""
CROWD = """
rounds = [{"role": role, "content": f"Round {n}"} for n in range(20) for role in ("user", "assistant")]
town = rt.group([rt.spawn(messages=rounds, temporary=True) for _ in range(500)])
"""


def measure(notebook: Notebook) -> None:
    page = notebook.page

    def report(label: str, action: Callable[[], object], shown: str) -> None:
        began = time.perf_counter()
        action()
        page.wait_for_function("text => document.body.textContent.includes(text)", arg=shown)
        print(f"{label}: {time.perf_counter() - began:.2f} s", flush=True)

    expect(page.locator(".kva-root")).to_have_count(1)  # JupyterLab has now loaded its widget extensions.
    report(
        "The dashboard on 100,000 stored conversations", lambda: notebook.run_cell(1, "rt"), "100,001 stored"
    )
    search = page.get_by_role("searchbox")
    report("Its first search", lambda: search.fill("user-4321"), " 11 of 100,001")
    report("A later search", lambda: search.fill("user-54321"), " 1 of 100,001")
    notebook.run(CROWD)
    report("A group of 500 agents and 20 rounds", lambda: notebook.run_cell(1, "town"), "20 rounds")
    report("Rewinding it", page.get_by_label("Rewind to before round 3").click, "· 2 rounds")
    report("Forking it", page.get_by_label("Fork before round 2").click, "· 1 round")


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        fill(model := write_tiny_model(folder / "tiny"), store := folder / "store", 100_000)
        start = START.format(model=str(model), store=str(store))
        with open_lab(folder) as lab, lab.notebook(start, "") as notebook:
            measure(notebook)


if __name__ == "__main__":
    main()
