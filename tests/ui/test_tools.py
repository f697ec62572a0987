"""Tool calls in a chat pane: results, versions, edits and comparisons."""

import json

import pytest

import kvactors as kv
from kvactors.ui import ChatView
from tests.replies.forms import FORMS, TOOLS, write_model
from tests.ui.front import TOOL_EXCHANGE

TWO_CALLS = [
    {"name": "tide", "arguments": {"port": "Hull", "days": 2**60}},
    {"name": "tides", "arguments": {}},
]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with kv.start(write_model(tmp_path_factory.mktemp("model"), FORMS["hermes"]), kv_budget="8MiB") as rt:
        yield rt


@pytest.fixture
def asking(runtime):
    with runtime.spawn(messages=TOOL_EXCHANGE[:2], max_tokens=3) as chat:
        yield chat


def test_each_waiting_call_takes_a_result_and_the_model_goes_on(asking, show):
    front = show(ChatView(asking))
    shown = front.do("resend", index=1, text="", calls=json.dumps(TWO_CALLS))
    assert json.loads(shown["messages"][1]["calls"]) == TWO_CALLS
    first, second = (call["id"] for call in asking.messages[1]["tool_calls"])
    assert first == "abc123def" != second
    assert [call["name"] for call in shown["awaited"]] == ["tide", "tides"]

    asking.append("none", role="tool", tool_call_id=second)
    assert [call["name"] for call in front.settled(asking)["awaited"]] == ["tide"]
    front.click("answer", results=["one", "too many"])
    assert "has changed" in front.error()
    shown = front.do("answer", results=["06:12"])
    assert asking.messages[3] == {"role": "tool", "content": "06:12", "tool_call_id": first}
    assert [each["answers"] for each in shown["messages"][2:]] == ["tides", "tide", None]
    assert shown["awaited"] == []


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("{", "not JSON"),
        ("[1]", "Write each"),
        ('{"name": "a", "port": 1}', "Write each"),
        ("{}", "names no"),
    ],
)
def test_calls_that_cannot_be_read_are_refused(asking, show, calls, cause):
    front = show(ChatView(asking))
    front.click("resend", index=1, text="", calls=calls)
    assert cause in front.error()
    assert len(asking.alternatives(1)) == 1


def test_versions_differ_by_their_calls_and_are_compared_without_markers(asking, show):
    for _ in range(2):
        asking.regenerate(tools=TOOLS, tool_choice="tides", parallel_tool_calls=False, max_tokens=200)
    front = show(ChatView(asking))
    assert front.chat["messages"][1]["repeats"] == 1
    assert front.do("version", index=1, n=1)["messages"][1]["repeats"] is None
    sides = front.do("compare", index=1, pair=[0, 1])["comparison"]["sides"]
    given, generated = ("".join(side[0][1:]) for side in sides)
    assert given == 'Reasoning: I need the table.\n\ntide({"port": "Hull"})'
    call = generated.rpartition("\n\n")[2]
    assert (call[:6], "<tool_call>" in call) == ("tides(", False)
    assert front.do("rewind", to=asking.spans[1].start)["kept"]["versions"][1] == ["assistant", call]
