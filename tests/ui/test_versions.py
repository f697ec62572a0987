"""Versions, the branch tree and comparisons, on the kernel's side."""

from contextlib import ExitStack

import pytest

from kvactors.api.view.compare import compared
from kvactors.ui import ChatView
from tests.ui.front import until


def places(shown):
    return [(message["version"] + 1, message["versions"]) for message in shown["messages"]]


def lineage(shown):
    tree = shown["tree"]
    return {row["name"]: row["parent"] is not None and tree[row["parent"]]["name"] for row in tree}


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


def test_versions_survive_an_edit_and_three_regenerations(chat, show):
    chat.set_options(temperature=5)
    front = show(ChatView(chat))
    front.do("send", text="One")
    front.do("send", text="Two")
    original = chat.tokens
    front.do("resend", index=1, text="Three")
    replies = [chat.tokens]
    for _ in range(3):
        shown = front.do("regenerate")
        replies.append(chat.tokens)
    assert places(shown) == [(1, 1), (2, 2), (4, 4)]
    for n, tokens in enumerate(replies):
        assert places(front.do("version", index=2, n=n))[2] == (n + 1, 4)
        assert chat.tokens == tokens
    assert places(front.do("version", index=1, n=0)) == [(1, 1), (1, 2), (1, 1), (1, 1), (1, 1)]
    assert chat.tokens == original


def test_a_rewind_and_an_alternative_token_keep_what_they_replace(chat, show):
    front = show(ChatView(chat))
    shown, whole = front.do("send", text="One"), chat.tokens
    at = chat.spans[-1].body + 4
    assert places(front.do("swap", to=at, token=shown["tokens"][at][3][2][0]))[2] == (2, 2)
    assert places(front.do("rewind", to=at))[2] == (3, 3)
    front.do("version", index=2, n=0)
    assert front.do("rewind", to=chat.spans[1].start)["kept"] == {"index": 1, "versions": [["user", "One"]]}
    assert front.do("version", index=1, n=0)["kept"] is None
    assert chat.tokens == whole


def test_regenerating_in_mid_reply_keeps_the_part_that_was_written(endless, show):
    front = show(ChatView(endless))
    front.click("send", text="Hello")
    until(lambda: front.chat["busy"] and len(front.chat["tokens"]) > 20)
    front.click("regenerate")
    until(lambda: front.chat["busy"] and places(front.chat)[-1] == (2, 2) and len(front.chat["tokens"]) > 20)
    assert places(front.do("version", index=1, n=0))[-1] == (1, 2)


def test_a_reply_that_repeats_an_earlier_version_says_so(chat, show):
    front = show(ChatView(chat))
    assert front.do("send", text="One")["messages"][-1]["repeats"] is None
    assert front.do("regenerate")["messages"][-1]["repeats"] == 0


def test_the_system_prompt_can_have_versions_too(chat, show):
    shown = show(ChatView(chat)).do("resend", index=0, text="Be long.")
    assert (places(shown), chat.messages) == ([(2, 2)], [{"role": "system", "content": "Be long."}])


def test_messages_dropped_from_the_context_stay_in_sight_and_can_be_edited(shared, show, closing):
    chat = closing(shared.spawn("Be brief.", max_tokens=4, on_overflow="drop_oldest"))
    front = show(ChatView(chat))
    while len(chat.history) == len(chat.messages):
        chat.append(f"{len(chat.history)} " + "x" * 2000)
    shown = front.settled(chat)
    assert [each["text"] for each in shown["messages"]] == [each["content"] for each in chat.history]
    assert [tuple(each["span"]) for each in shown["messages"] if each["span"]] == [
        (span.start, span.body, span.end) for span in chat.spans
    ]
    assert shown["messages"][1]["span"] is None
    assert places(front.do("resend", index=1, text="Short")) == [(1, 1), (2, 2), (1, 1)]


def test_a_summary_stands_after_what_it_replaces_until_it_is_undone(chat, show):
    front = show(ChatView(chat))
    assert [front.do("send", text=text)["canCompact"] for text in "abc"] == [False, False, True]
    whole, shown = chat.tokens, front.do("compact")
    roles = [each["role"] if each["span"] else None for each in shown["messages"]]
    assert roles == ["system", None, None, "summary", "user", "assistant", "user", "assistant"]
    assert shown["messages"][3]["text"] == chat.messages[1]["content"]
    assert [each["span"][0] for each in shown["messages"] if each["span"]] == [s.start for s in chat.spans]
    assert all(each["span"] for each in front.do("undo")["messages"])
    assert chat.tokens == whole


def test_the_tree_has_the_true_lineage_of_forks_from_code(shared, chat, show, closing):
    chat.generate("One")
    closing(shared.spawn("Be brief.", name="stranger"))
    a, b, c = (closing(chat.fork(name=name)) for name in "abc")
    front = show(ChatView(c))
    closing(closing(b.fork(name="d", to=9)).fork(name="e"))
    wanted = {chat.name: False, "a": chat.name, "b": chat.name, "d": "b", "e": "d", "c": chat.name}
    until(lambda: list(lineage(front.chat).items()) == list(wanted.items()))
    assert [row["at"] for row in front.chat["tree"][3:5]] == [9, 9]
    front.do("switch", branch=front.chat["tree"][1]["id"])
    assert front.view.chat is a

    b.close()
    closing(shared.spawn(name="b"))
    until(lambda: front.chat["tree"][2]["state"] == "closed")
    assert lineage(front.chat) == wanted


def test_a_fork_parts_where_the_logs_do_whichever_is_rewound(chat, show, closing):
    chat.generate("One")
    twin, front = closing(chat.fork()), show(ChatView(chat))
    for rewound, to in [(twin, chat.spans[2].body + 3), (chat, chat.spans[1].body + 1)]:
        rewound.rewind(to=to)
        rewound.feed([rewound.encode("~")[0]] * 40)
        until(lambda: [row["at"] for row in front.chat["tree"]] == [0, to])  # noqa: B023


def test_forks_of_a_closed_parent_stay_together_and_a_namesake_is_no_parent(shared, show, closing):
    with shared.spawn("Be brief.", name="parent") as parent:
        a, _ = closing(parent.fork(name="a")), closing(parent.fork(name="b"))
    stranger = closing(shared.spawn(name="parent"))
    shown = show(ChatView(a, branches=[stranger])).chat
    assert [(row["name"], row["parent"], row["state"]) for row in shown["tree"]] == [
        ("parent", None, "closed"),
        ("a", 0, "idle"),
        ("b", 0, "idle"),
        ("parent", None, "idle"),
    ]


def test_a_conversation_that_was_shown_stays_in_the_tree(shared, chat, show, closing):
    front, other = show(ChatView(chat)), closing(shared.spawn(name="other"))
    for each in (other, chat):
        front.view.chat = each
        front.settled(each)
    assert lineage(front.chat) == {chat.name: False, "other": False}


def test_closing_a_branch_leaves_the_view_where_it_is(chat, show):
    a, b = chat.fork(), chat.fork()
    front = show(ChatView(chat))
    root, first, second = front.chat["tree"]
    front.do("switch", branch=second["id"])
    assert list(lineage(front.do("closefork", branch=first["id"]))) == [chat.name, b.name]
    assert (a.closed, front.view.chat) == (True, b)
    assert (front.do("closefork")["state"], front.view.chat) == ("closed", b)
    front.click("closefork", branch=root["id"])
    assert "is not a fork" in front.error()


def test_two_versions_are_compared_from_the_token_that_differs(chat, show):
    front = show(ChatView(chat))
    shown = front.do("send", text="One")
    at = chat.spans[-1].body + 4
    front.do("swap", to=at, token=shown["tokens"][at][3][2][0])
    comparison = front.do("compare", index=2, pair=[0, 1])["comparison"]
    assert (comparison["messages"], comparison["tokens"], comparison["equal"]) == (2, 4, False)
    for ((_, *texts),), version in zip(comparison["sides"], chat.alternatives(2), strict=True):
        assert "".join(texts).replace("\ufffd", "") == version.content.replace("\ufffd", "")
    chat.prune()
    assert front.settled(chat)["comparison"] is None


def test_two_forks_are_compared_as_they_grow(chat, show, closing):
    twin = closing(chat.fork())
    front = show(ChatView(chat))
    assert front.do("compare", pair=[row["id"] for row in front.chat["tree"]])["comparison"]["equal"]
    chat.append("x 1 z")
    twin.append("x 2 z")
    twin.append("More", role="assistant")
    until(lambda: len(front.chat["comparison"]["sides"][1]) == 2)
    (left,), (right, more) = front.chat["comparison"]["sides"]
    assert (left[2].strip(), right[2].strip(), more) == ("1", "2", ["assistant", "", None, "More"])
    assert front.do("send", text="A message ends the comparison")["comparison"] is None


def test_a_side_that_ends_first_is_marked_at_its_end():
    def spell(tokens):
        return [str(token) for token in tokens]

    sides = compared([("user", (1, 2))], [("user", (1, 2, 3, 4))], (spell, spell), None)["sides"]
    assert sides == [[("user", "12", "", "")], [("user", "12", "3", "4")]]
    assert compared([], [], (spell, spell), None)["sides"] == [[], []]
