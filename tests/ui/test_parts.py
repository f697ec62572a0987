"""The pieces under the widgets: differences, the timeline, token cells and the bundled module."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from kvactors.api.view.tokens import TokenCells
from kvactors.history.transcript import Transcript
from kvactors.ui import assets
from kvactors.ui.patch import diff
from kvactors.ui.timeline import MAX_PAUSE, MAX_POINTS, Timeline
from tests.ui.front import apply_steps, over_the_wire

trees = st.recursive(
    st.none() | st.integers(0, 3) | st.text("ab", max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=12,
)


@given(trees, trees)
@settings(deadline=None)
def test_steps_turn_one_tree_into_the_other(old, new):
    picture = over_the_wire({"root": old})
    apply_steps(picture, over_the_wire(list(diff({"root": old}, {"root": new}))))
    assert picture == {"root": new}


def test_a_growing_reply_sends_only_its_new_part():
    old = {"messages": [{"text": "Hi"}, {"text": "Hel"}], "tokens": [1, 2]}
    new = {"messages": [{"text": "Hi"}, {"text": "Hello"}], "tokens": [1, 2, 3]}
    assert list(diff(old, new)) == [("append", ("messages", 1, "text"), "lo"), ("tail", ("tokens",), 2, [3])]


def test_the_timeline_shortens_pauses_and_drops_straight_down():
    timeline = Timeline(10, now=0)
    timeline.note(4, now=3600, dropped=6)
    assert timeline.points == [(0, 10, 0), (MAX_PAUSE, 10, 0), (MAX_PAUSE, 4, 6)]


def test_the_timeline_is_bounded_and_keeps_its_rewinds():
    timeline = Timeline(9, now=0)
    timeline.note(0, now=0.1, dropped=9)
    for length in range(1, 5 * MAX_POINTS):
        timeline.note(length, now=0.1 + length / 20)
    assert len(timeline.points) <= MAX_POINTS
    assert (0.1, 0, 9) in timeline.points
    assert timeline.points[-1][1] == 5 * MAX_POINTS - 1


def test_a_character_of_several_tokens_shows_whole_however_it_arrives(chat):
    tokens, cells = chat.encode("a 🙂 é"), TokenCells(chat)
    for size in range(len(tokens) + 1):
        texts = [text for (text,) in cells.of(Transcript(tuple(tokens[:size])))]
        assert len(texts) == size
    assert "".join(texts) == "a 🙂 é"


def test_a_bundle_has_no_imports_no_clashing_names_and_no_way_to_parse_html():
    for entry in ("chat_view.js", "dashboard.js", "group_view.js"):
        source = assets.module(entry)
        names = re.findall(r"^(?:export )?(?:const|function) (\w+)", source, re.MULTILINE)
        assert "liveWidget" in names
        assert len(names) == len(set(names))
        assert not re.search(r"^import |innerHTML|outerHTML|insertAdjacentHTML|fetch\(", source, re.MULTILINE)
