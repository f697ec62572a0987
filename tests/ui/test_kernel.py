"""The runtime and its widgets in a real IPython kernel, with no page."""

import ast
import time

import pytest

manager = pytest.importorskip("jupyter_client.manager", reason="needs the lab extra")

WIDGET = "application/vnd.jupyter.widget-view+json"
THREADS = "[t.name for t in threading.enumerate() if t.name.startswith('kvactors')]"


class Kernel:
    def __init__(self):
        self.manager, self.client = manager.start_new_kernel(startup_timeout=120)
        self.messages = []

    def cell(self, code, on_output=lambda message: None):
        """Run `code`. Returns its value's bundle, or the name of what it raised."""
        first = len(self.messages)
        request = self.client.execute(code)
        while True:
            self.messages.append(message := self.client.get_iopub_msg(timeout=120))
            on_output(message)
            idle = message["content"].get("execution_state") == "idle"
            if idle and message["parent_header"].get("msg_id") == request:
                break
        self.client.get_shell_msg(timeout=120)
        ends = [m["content"] for m in self.messages[first:] if m["msg_type"] in ("execute_result", "error")]
        return next((end.get("ename") or end["data"] for end in ends), None)

    def value(self, code):
        return ast.literal_eval(self.cell(code)["text/plain"])

    def of_type(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def start(self, tiny, arguments=""):
        self.messages.clear()
        assert (
            self.cell(f"rt = kv.start({str(tiny)!r}, devices=['CPU'], kv_budget='64MiB', {arguments})")
            is None
        )


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
        kernel = Kernel()
    try:
        assert kernel.cell("import threading, time, kvactors as kv") is None
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel()


@pytest.fixture
def kernel(process):
    yield process
    assert process.cell(f"rt.close()\nwhile {THREADS}: time.sleep(0.01)") is None
    assert not [each for each in process.of_type("stream") if each["name"] == "stderr"]


@pytest.mark.parametrize("kind", ["paged", "stateful"])
def test_start_use_and_close_in_three_cells(kernel, tiny, kind):
    kernel.start(tiny, f"engine={kind!r}")
    use = "chat = rt.spawn(max_tokens=5, ignore_eos=True)\nlen(chat.generate('Hello').tokens)"
    assert kernel.value(use) == 5
    assert kernel.value("len((await chat.aio.generate('Again')).tokens)") == 5
    assert kernel.value(f"rt.close()\n{THREADS}") == []


@pytest.mark.parametrize(
    ("kind", "call"), [("stateful", "chat.generate"), ("paged", "await chat.aio.generate")]
)
def test_an_interrupt_stops_decoding_and_the_next_cell_works(kernel, tiny, kind, call):
    kernel.start(tiny, f"engine={kind!r}, trace={{'steps'}}, on_event=lambda _: time.sleep(0.02)")
    kernel.cell("chat = rt.spawn(max_tokens=8000, ignore_eos=True)\nchat")
    interrupts = []

    def interrupt_once_decoding(message):
        if message["msg_type"] == "comm_msg" and "'decode'" in str(message["content"]) and not interrupts:
            interrupts.append(kernel.manager.interrupt_kernel())

    assert kernel.cell(f"{call}('Hello')", interrupt_once_decoding) in ("KeyboardInterrupt", "CancelledError")
    assert kernel.value("len(chat.generate('Again', max_tokens=3).tokens)") == 3
    assert kernel.value("len(chat.tokens) < 8000, chat.stats().state") == (True, "idle")


def test_a_handle_displayed_again_is_the_same_widget_with_a_text_fallback(kernel, tiny):
    kernel.start(tiny)
    first, second = kernel.cell("chat = rt.spawn(name='twice')\nchat"), kernel.cell("chat")
    assert first[WIDGET] == second[WIDGET]
    assert "<Conversation 'twice'" in first["text/plain"]
    assert "<Runtime" in kernel.cell("rt")["text/plain"]
    assert len(kernel.of_type("comm_open")) == 4  # Each widget, and its Layout.
    assert kernel.cell("import ipywidgets\nipywidgets.Widget.close_all()\nchat")[WIDGET] != first[WIDGET]


@pytest.mark.parametrize("shown", ["display(chat)", "display(rt)", "chat", "rt"])
def test_a_cell_that_is_run_again_frees_its_runtime_whatever_old_variables_hold(kernel, tiny, shown):
    cell = f"rt = kv.start({str(tiny)!r}, devices=['CPU'], kv_budget='16MiB')\nchat = rt.spawn()\n{shown}"
    kernel.cell(cell)
    kernel.cell("stale = chat")
    kernel.cell(cell)
    assert kernel.value(f"{THREADS}.count('kvactors-supervisor'), stale.closed, chat.closed") == (
        1,
        True,
        False,
    )
    assert kernel.of_type("comm_close")


def test_a_cell_that_is_run_again_takes_over_its_store(kernel, tiny, tmp_path):
    start = f"kv.start({str(tiny)!r}, devices=['CPU'], kv_budget='16MiB', store={str(tmp_path)!r})"
    for _ in range(2):
        assert kernel.cell(f"rt = {start}\nrt.open('kept').append('Hi')\ndisplay(rt)") is None
    assert kernel.value("len(rt.open('kept').messages)") == 2
    assert kernel.cell(f"rt = {start}\nsecond = {start}") == "StoreError"


def test_a_cell_that_collects_runtimes_or_their_conversations_keeps_them_all(kernel, tiny):
    start = f"kv.start({str(tiny)!r}, devices=['CPU'], kv_budget='16MiB')"
    kernel.cell("kept = []")
    for _ in range(2):
        kernel.cell(f"rt = {start}\nkept += [rt, {start}.spawn()]")
    assert kernel.value("[each.closed for each in kept]") == [False] * 4
    kernel.cell("del kept")


def test_a_runtime_that_a_variable_names_keeps_its_view(kernel, tiny):
    kernel.start(tiny)
    kernel.cell("display(rt)")
    kernel.cell("first = rt")
    kernel.start(tiny)
    kernel.cell("display(rt)")
    assert not kernel.of_type("comm_close")
    kernel.cell("first.close()")


def test_ten_thousand_tokens_over_fifty_actors_take_two_comms_and_few_messages(kernel, tiny):
    kernel.start(tiny)
    began = time.monotonic()
    kernel.cell("from kvactors.ui import Dashboard\nview = Dashboard(rt)\nview")
    crowd = """
chats = [rt.spawn(max_tokens=200, ignore_eos=True, temperature=1.0) for _ in range(50)]
view.selected = chats[0]
sum(len(each.result().tokens) for each in [chat.submit("Hello") for chat in chats])
"""
    assert kernel.value(crowd) == 10_000
    assert len(kernel.of_type("comm_open")) == 2
    # A slower machine only sends fewer: 20 differences a second, and one keyframe.
    assert 0 < len(kernel.of_type("comm_msg")) <= 21 * (time.monotonic() - began) + 2
