"""ChatView's kernel side, driven by the commands that the page sends."""

import math
import re
import shutil
import threading

import ipywidgets
import pytest

import kvactors as kv
from kvactors.models import load_model
from kvactors.ui import ChatView, mimebundle
from tests.ui.front import over_the_wire, ui_threads, until


@pytest.mark.parametrize("kind", ["blocking", "async"])
def test_send_rewind_undo_and_fork(slow, show, kind):
    chat = slow.spawn("Be brief.", max_tokens=12, ignore_eos=True)
    front = show(ChatView(chat if kind == "blocking" else chat.aio))
    shown = front.do("send", text="Hello world")
    assert [(m["role"], m["text"]) for m in shown["messages"]] == [tuple(m.values()) for m in chat.messages]
    assert len(shown["tokens"]) == len(chat.tokens) >= shown["kv"] > 12
    assert shown["ttft"] > 0
    assert shown["reused"] + shown["computed"] == chat.spans[-1].body
    whole, to = chat.tokens, chat.spans[1].start

    front.do("rewind", to=to)
    shown = front.settled(chat)
    assert chat.kv_length == shown["kv"] == to
    assert shown["timeline"][-1][1:] == [to, len(whole) - to]
    front.do("undo")
    assert chat.tokens == whole

    front.click("fork", to=to + 3)
    twin = until(lambda: front.view.chat.aio is not chat.aio and front.view.chat)
    assert isinstance(twin, kv.BlockingConversation) == (kind == "blocking")
    assert (twin.tokens, chat.tokens) == (whole[: to + 3], whole)
    _, fork = front.settled(twin)["tree"]
    assert (fork["parent"], fork["at"]) == (0, to + 3)


def test_differences_add_up_to_the_state_that_a_reload_gets(chat, show):
    front = show(ChatView(chat))
    front.do("send", text="One")
    front.do("rewind", to=20)
    front.do("send", text="Two")
    assert sum(message["method"] == "update" for message in front.messages) <= 2
    assert until(lambda: front.picture == over_the_wire(front.view.get_state()["_keyframe"][1]))


def test_a_page_that_cannot_ask_still_catches_up(chat, show):
    view = ChatView(chat)
    chat.append("missed")
    front = show(view, sync=False)
    chat.append("seen")
    assert until(lambda: front.picture and front.chat["messages"][-1]["text"] == "seen")


def test_tokens_carry_their_probabilities_and_alternatives(chat, show):
    shown = show(ChatView(chat, alternatives=3)).do("send", text="Hello")
    reply = chat.spans[-1]
    assert all(len(cell) == 1 for cell in shown["tokens"][: reply.body])
    for (_, share, token, top), logprob in zip(shown["tokens"][reply.body :], reply.logprobs, strict=True):
        assert (token, share) == (logprob.token, pytest.approx(math.exp(logprob.logprob), abs=1e-4))
        assert len(top) == 3
        assert [each[0] for each in top] == [each[0] for each in logprob.top]


def test_an_alternative_replaces_a_token_and_the_reply_goes_on_coloured(chat, show):
    front = show(ChatView(chat))
    shown, before = front.do("send", text="Hello"), chat.tokens
    to = chat.spans[-1].body + 4
    token, _, share = shown["tokens"][to][3][2]
    shown = front.do("swap", to=to, token=token)
    assert chat.tokens[: to + 1] == [*before[:to], token]
    assert len(chat.tokens) == to + 1 + 12
    assert shown["tokens"][to][1] == pytest.approx(share, abs=0.01)
    assert all(len(cell) == 4 for cell in shown["tokens"][to:])


def test_an_end_of_turn_as_the_alternative_ends_the_reply(chat, show):
    front = show(ChatView(chat))
    assert front.do("send", text="Hello")["unfinished"]
    chat.set_options(ignore_eos=False)
    to, (end,) = chat.spans[-1].body + 4, chat.encode("<|im_end|>")
    assert not front.do("swap", to=to, token=end)["unfinished"]
    assert chat.tokens[to:] == [end]


def test_regenerate_draws_a_fresh_seed_and_continue_extends(chat, show):
    chat.set_options(temperature=5, seed=1)
    front = show(ChatView(chat))
    front.do("send", text="Hello")
    first = chat.tokens
    front.do("regenerate")
    second = chat.tokens
    assert (len(second), second[:-12]) == (len(first), first[:-12])
    assert second != first
    front.do("resume")
    assert (chat.tokens[:-12], len(chat.messages)) == (second, 3)


def test_an_edit_ends_the_path_at_its_reply(chat, show):
    front = show(ChatView(chat))
    front.do("send", text="One")
    front.do("send", text="Two")
    front.do("resend", index=1, text="Three")
    assert [m["content"] for m in chat.messages[:-1]] == ["Be brief.", "Three"]


def test_a_refused_edit_changes_nothing_and_the_page_is_told(chat, show):
    front = show(ChatView(chat))
    front.do("send", text="One")
    before, text = chat.tokens, "x" * 9000
    assert not front.succeeds(front.click("resend", index=1, text=text))
    assert "context is full" in front.error()
    assert (chat.tokens, len(chat.tree)) == (before, 3)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("rewind", {"to": 3}), ("fork", {"to": 3}), ("regenerate", {}), ("resend", {"index": 1, "text": "x"})],
)
def test_a_click_on_a_stale_view_is_refused_visibly(chat, show, name, fields):
    front = show(ChatView(chat))
    stale = front.do("send", text="One")["revision"]
    chat.generate("Two")
    before = chat.tokens
    front.click(name, revision=stale, **fields)
    assert "has changed" in front.error()
    assert (chat.tokens, len(front.chat["tree"])) == (before, 1)


def test_of_clicks_from_many_threads_on_one_picture_exactly_one_applies(chat, show):
    front = show(ChatView(chat))
    shown = front.do("send", text="One")
    clicks = [{"to": to, "revision": shown["revision"]} for to in range(1, 9)]
    threads = [threading.Thread(target=front.click, args=["rewind"], kwargs=click) for click in clicks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert "has changed" in until(lambda: front.picture["error"])
    until(lambda: sorted(front.picture["tickets"].values()) == ["done"] * 2 + ["failed"] * 7)
    assert 1 <= len(chat.tokens) <= 8


def test_stop_and_rewind_work_in_mid_reply(endless, show):
    front = show(ChatView(endless))
    front.click("send", text="Hello")
    until(lambda: front.chat["busy"] and len(front.chat["tokens"]) > 20)
    front.click("stop")
    assert 20 < len(front.settled(endless)["tokens"]) < 8000

    front.click("resume")
    until(lambda: front.chat["busy"])
    front.click("rewind", to=15)
    assert front.settled(endless, lambda: endless.can_redo)["kv"] == endless.kv_length == 15
    assert front.picture["error"] is None


def test_closing_a_view_leaves_its_reply_running_and_nothing_else(endless, show):
    widgets = set(ipywidgets.Widget.get_manager_state()["state"])
    front = show(ChatView(endless))
    front.click("send", text="Hello")
    until(lambda: front.chat["busy"])
    front.view.close()
    assert not ui_threads()
    assert set(ipywidgets.Widget.get_manager_state()["state"]) == widgets
    sent, length = len(front.messages), len(endless.tokens)
    until(lambda: len(endless.tokens) > length + 10)
    assert len(front.messages) == sent


def test_closing_the_runtime_ends_the_thread_and_later_clicks_say_why(rt, show):
    front = show(ChatView(rt.spawn("Be brief.")))
    rt.close()
    until(lambda: not ui_threads())
    assert front.chat["state"] == "closed"
    front.click("send", text="Hello")
    assert "closed" in front.error()


@pytest.mark.parametrize(
    ("name", "typed", "value", "shown"),
    [
        ("temperature", " 0,7 ", 0.7, "0.7"),
        ("seed", "1234567890123456789", 1234567890123456789, "1234567890123456789"),
        ("seed", "", None, ""),
        ("stop", "END\n\n\\n\\n\n a\\\\n", ["END", "\n\n", " a\\n"], "END\n\\n\\n\n a\\\\n"),
        ("on_overflow", "drop_oldest", "drop_oldest", "drop_oldest"),
    ],
)
def test_an_option_is_read_as_it_was_typed(chat, show, name, typed, value, shown):
    assert show(ChatView(chat)).do("configure", options={name: typed})["options"][name] == shown
    assert getattr(chat.options, name) == value


def test_a_wrong_option_is_refused_in_plain_words(chat, show):
    front, before = show(ChatView(chat)), chat.options
    wrong = {"temperature": ["", "nan", "1,000"], "top_p": ["7"], "max_tokens": ["1.5"], "seed": ["9" * 19]}
    for name, typed in ((name, typed) for name, values in wrong.items() for typed in values):
        front.click("configure", options={name: typed})
        assert re.fullmatch(f"(An empty field|“{typed}”) will not do: {name} takes a [^`$]+", front.error())
    assert chat.options == before


def test_a_click_right_after_a_wrong_option_works_and_leaves_the_error(chat, show):
    front = show(ChatView(chat))
    front.do("send", text="One")
    front.click("configure", options={"top_p": "7"})
    assert front.do("regenerate")["messages"][-1]["versions"] == 2
    assert "top_p takes" in front.picture["error"]
    front.do("configure", options={"top_p": "0.7"})
    assert front.picture["error"] is None


def test_a_prompt_that_is_stopped_in_prefill_says_so_and_counts_only_what_was_computed(slow, endless, show):
    front, before = show(ChatView(endless)), slow.stats().devices[0].computed_tokens
    ticket = front.click("send", text="x y " * 1900)
    until(lambda: front.chat["state"] == "prefill")
    front.click("stop")
    assert not front.succeeds(ticket)
    assert "stopped before the reply began" in front.picture["note"]
    assert front.settled(endless)["computed"] <= slow.stats().devices[0].computed_tokens - before


def test_a_reply_that_fills_the_context_says_so_even_after_it_has_left_the_context(tiny, show):
    with kv.start(tiny, devices=["CPU"], kv_budget="16MiB", max_context=96) as rt:
        chat = rt.spawn(max_tokens=500, ignore_eos=True)
        chat.generate("One")
        chat.generate("Two", max_tokens=2, on_overflow="drop_oldest")
        assert [each["ending"][0] for each in show(ChatView(chat)).chat["messages"][1::2]] == [
            "full",
            "length",
        ]


def test_a_reply_says_why_it_ended_and_goes_on_past_a_stop_string(chat, show):
    letter = {"logit_bias": {chat.encode("a")[0]: 100}}
    chat.generate("From code", **letter)
    chat.set_options(stop=["aaa", "other"], **letter)
    front = show(ChatView(chat))
    shown = front.do("send", text="Hello")
    assert [each["ending"] for each in shown["messages"][2::2]] == [["length", None], ["stop", "aaa"]]
    assert front.do("resume")["messages"][-1]["text"] == "a" * 12
    assert front.do("rewind", to=len(chat.tokens) - 1)["messages"][-1]["ending"] == ["cut", None]


def test_what_waits_behind_a_reply_is_shown(endless, show):
    front = show(ChatView(endless))
    front.click("send", text="Hello")
    until(lambda: front.chat["busy"])
    later = front.click("send", text="And then?")
    until(lambda: later in front.picture["tickets"])
    assert front.chat["waiting"] == [["Send", "And then?"]]
    endless.close()
    assert not front.succeeds(later)
    assert (front.chat["state"], front.chat["waiting"], front.chat["kv"]) == ("closed", [], 0)


@pytest.mark.parametrize(("name", "fields"), [("fork", {"to": 3}), ("regenerate", {})])
def test_a_double_click_acts_once_and_is_no_error(shared, chat, show, name, fields):
    front = show(ChatView(chat))
    shown = front.do("send", text="One")
    fields = fields | {"branch": shown["branch"], "revision": shown["revision"]}
    assert all(map(front.succeeds, [front.send(name, **fields), front.send(name, **fields)]))
    assert len(front.chat["tree"]) + len(chat.alternatives(-1)) == 3
    front.view.chat.close()


def test_a_rewind_from_code_shows_in_the_chart_even_if_the_log_regrows_at_once(chat, show):
    chat.generate("One")
    front = show(ChatView(chat))
    chat.tell(kv.Rewind())
    chat.generate("A much longer question than the first")
    assert any(dropped for _, _, dropped in front.settled(chat)["timeline"])


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("rewind", {"to": 10**6}, "out of range"),
        ("rewind", {"to": "3"}, "cannot carry out the command {'do': 'rewind'"),
        ("undo", {}, "no rewind to undo"),
        ("regenerate", {}, "none to regenerate"),
        ("stop", {"branch": -1}, "has changed"),
        ("dance", {}, "dance"),
    ],
)
def test_errors_appear_in_the_widget(chat, show, name, fields, cause):
    front = show(ChatView(chat))
    front.click(name, **fields)
    assert cause in front.error()


def test_a_model_without_a_tokenizer_shows_ids(tiny, tmp_path, show):
    folder = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with kv.start(load_model(folder, needs_tokenizer=False), devices=["CPU"], kv_budget="16MiB") as rt:
        chat = rt.spawn()
        chat.feed([5, 6, 7])
        front = show(ChatView(chat))
        assert [message["text"] for message in front.chat["messages"]] == ["5 6 7 "]
        front.click("send", text="Hello")
        assert "needs a tokenizer" in front.error()


def test_wrong_arguments_name_the_cause(shared, chat):
    with pytest.raises(kv.InvalidRequest, match=r"Expected a conversation.*BlockingRuntime"):
        ChatView(shared)
    with pytest.raises(kv.InvalidRequest, match="alternatives"):
        ChatView(chat, alternatives=99)
    with pytest.raises(kv.InvalidRequest, match="list of conversations"):
        ChatView(chat, branches=chat)
    assert not ui_threads()


def test_outside_a_kernel_a_handle_is_text(chat):
    assert chat._repr_mimebundle_() == mimebundle(chat, "ChatView") == {"text/plain": repr(chat)}
    assert not ui_threads()
