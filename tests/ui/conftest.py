import time
from contextlib import ExitStack

import pytest

import kvactors as kv
from tests.ui.front import Front, ui_threads


@pytest.fixture
def show():
    """Puts a widget before a stand-in page, and checks that closing the widgets leaves no thread."""
    fronts = []

    def connect(view, **arguments):
        fronts.append(Front(view, **arguments))
        return fronts[-1]

    yield connect
    for front in fronts:
        front.view.close()
    assert not ui_threads()


@pytest.fixture(scope="module")
def shared(tiny):
    with kv.start(tiny, devices=["CPU"], engine="paged", kv_budget="64MiB") as runtime:
        yield runtime


@pytest.fixture
def chat(shared):
    with shared.spawn("Be brief.", max_tokens=12, ignore_eos=True) as conversation:
        yield conversation


@pytest.fixture(scope="module")
def slow(tiny, engine):
    """A runtime on which a long reply takes minutes, however fast the machine is."""
    brake = {"trace": {"steps"}, "on_event": lambda event: time.sleep(0.02), "speculate": False}
    with kv.start(tiny, devices=["CPU"], engine=engine, kv_budget="64MiB", **brake) as runtime:
        yield runtime


@pytest.fixture
def endless(slow):
    with slow.spawn(max_tokens=8000, ignore_eos=True) as conversation:
        yield conversation


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    from tests.ui.lab import open_lab

    with open_lab(tmp_path_factory.mktemp("lab")) as opened:
        yield opened


@pytest.fixture(scope="session")
def shared_notebook(lab, tiny):
    from tests.ui.screen import SETUP

    with lab.notebook(SETUP.format(model=str(tiny), engine="paged", devices=["CPU", "CPU"]), "") as notebook:
        yield notebook


@pytest.fixture
def screen(shared_notebook):
    """Shows a cell's widget in a notebook that stays open, with a fresh conversation named `chat`."""
    from tests.ui.screen import FRESH, Screen

    def show_cell(cell):
        shared_notebook.run_cell(1, FRESH + cell)
        shown = Screen(shared_notebook)
        shown.root.wait_for()
        return shown

    yield show_cell
    shared_notebook.page.set_viewport_size({"width": 1100, "height": 1500})
    shared_notebook.page.mouse.move(0, 0)
    shared_notebook.page.evaluate("sessionStorage.clear()")
    errors, shared_notebook.errors[:] = list(shared_notebook.errors), []
    assert errors == []


@pytest.fixture
def own_screen(lab, tiny):
    """As `screen`, in a notebook and a kernel of its own."""
    from tests.ui.screen import FRESH, SETUP, Screen

    notebooks = []

    def open_screen(*cells, engine="paged"):
        setup = SETUP.format(model=str(tiny), engine=engine, devices=["CPU"]) + FRESH
        notebooks.append(stack.enter_context(lab.notebook(setup, *cells)))
        shown = Screen(notebooks[-1])
        shown.root.wait_for()
        return shown

    with ExitStack() as stack:
        yield open_screen
    assert [error for notebook in notebooks for error in notebook.errors] == []
