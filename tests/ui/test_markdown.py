"""Markdown as data: its structure, its safety, its offsets, and its cost while a reply streams."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvactors as kv
from kvactors.ui import ChatView, markdown
from kvactors.ui.markdown import Markdown
from tests.replies.forms import FORMS, TOOLS, write_model
from tests.ui.front import TOOL_EXCHANGE, until

SAMPLE = """# A # title

1. 1 and **bold *bold*** \\* &amp; [b](http://b.example/b "b") b `` `b` ``
2. 2
   ```python
   def f():  # f
       return "f"
   ```

> quoted
> quoted ~~not~~

| a | a |
|---|--:|
| 1 | a\\|a |

    indented
---
"""
PIECES = ["\n", "\n\n", "\r\n", " ", "    ", "\t", "a", "b", "1", ".", "- ", "> ", "#", "*", "`", "```", "|"]
texts = st.lists(
    st.sampled_from([*PIECES, "|-|", "[", "](http://a)", "!", "http://a.bc", "\\", "=", "🙂", "\0"]),
    max_size=30,
)


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node["children"] if isinstance(node, dict) else ())


def runs(blocks):
    return [node for node in walk(blocks) if not isinstance(node, dict)]


def elements(blocks, tag):
    return [node for node in walk(blocks) if isinstance(node, dict) and node["tag"] == tag]


def text_of(blocks, before=10**9):
    return "".join(text[: max(0, before - at)] for text, at, *_ in runs(blocks))


def test_lists_tables_and_code_become_elements():
    blocks = Markdown().blocks(SAMPLE)
    assert [block["tag"] for block in blocks] == ["h1", "ol", "blockquote", "table", "pre", "hr"]
    assert [cell.get("align") for cell in elements(blocks, "td")] == [None, "right"]
    code = elements(blocks, "pre")[0]
    assert text_of([code]) == 'def f():  # f\n    return "f"'
    styles = {text: style for text, _, style in code["children"]}
    assert [styles[text] for text in ("def", "f", "# f", '"f"')] == ["keyword", "name", "comment", "string"]


@pytest.mark.parametrize("source", [SAMPLE, SAMPLE.replace("\n", "\r\n")])
def test_each_run_is_where_it_says_in_the_source(source):
    found = runs(Markdown().blocks(source))
    assert [at for _, at, *_ in found] == sorted({at for _, at, *_ in found})
    assert all(source.startswith(text.rstrip("\n"), at) for text, at, *_ in found if text != "&")


@pytest.mark.parametrize(
    ("kept", "dropped", "shown"),
    [("1. ", "1", ""), ("[a](http://b/b)", "b", "a"), ("**a**", "\\*a", "a"), ("# ", "#a", "")],
)
def test_markup_is_not_taken_for_the_text_that_follows_it(kept, dropped, shown):
    assert text_of(Markdown().blocks(kept + dropped), before=len(kept)) == shown


def test_html_stays_text_links_are_safe_and_an_image_is_a_link():
    html = "<script>alert(1)</script> <b onclick='x'>b</b>"
    assert text_of(Markdown().blocks(html)) == html
    unsafe = (
        "[a](javascript:alert(1)) [a](JaVa&#115;cript:x) <vbscript:x> [a](data:text/html,x) [a](/api) [a]()"
    )
    assert not [link for link in elements(Markdown().blocks(unsafe), "a") if link["href"]]
    blocks = Markdown().blocks("![a cat](https://cats.example/cat.png)")
    assert not elements(blocks, "img")
    assert [link["href"] for link in elements(blocks, "a")] == ["https://cats.example/cat.png"]
    assert (text_of(blocks), elements(blocks, "a")[0]["image"]) == ("a cat", 1)


def test_a_bare_address_is_a_link_and_a_files_name_is_not():
    source = "See (https://a.example/x_y?q=1), [b](http://b.example) or setup.py! Then http://c.example/é."
    blocks = Markdown().blocks(source)
    hrefs = [link["href"] for link in elements(blocks, "a")]
    assert hrefs == ["https://a.example/x_y?q=1", "http://b.example", "http://c.example/%C3%A9"]
    assert all(source.startswith(text, at) for text, at in runs(blocks))


@pytest.mark.parametrize("source", ["> " * 40 + "deep", "*" * 3000 + "deep" + "*" * 3000, "- " * 30 + "deep"])
def test_what_is_nested_too_deeply_is_shown_as_it_was_written(source):
    assert text_of(Markdown().blocks(source)) == source


@given(texts)
@settings(deadline=None, derandomize=True)
def test_a_text_that_grows_is_drawn_as_if_it_had_come_whole(pieces):
    growing = Markdown()
    for size in range(len(pieces) + 1):
        text = "".join(pieces[:size])
        assert growing.blocks(text) == Markdown().blocks(text)


def test_a_streaming_reply_parses_neither_earlier_messages_nor_its_own_start(slow, show, monkeypatch):
    parsed, parse = [], markdown._parser.parse
    past = [{"role": role, "content": f"Past {role}."} for role in ("user", "assistant") * 5]
    with slow.spawn(messages=past, max_tokens=8000, ignore_eos=True) as chat:
        front = show(ChatView(chat))
        monkeypatch.setattr(markdown._parser, "parse", lambda text: parsed.append(text) or parse(text))
        chat.submit("Go on", logit_bias={chat.encode("a")[0]: 100})
        until(lambda: len(parsed) > 3)
    front.view.close()
    assert set("".join(parsed)) == {"a"}
    assert front.picture["error"] is None

    growing, text = Markdown(), "A paragraph.\n\n" * 100
    growing.blocks(text)
    assert len(growing.blocks(text + "More")) == 101
    assert parsed[-1] == "A paragraph.\n\n" * 2 + "More"


def test_a_part_knows_where_it_lies_in_its_tokens(chat, show):
    chat.append("  user 🙂")
    chat.append("**assistant** é", role="assistant")
    chat.append('{"a": "*b*"}', role="assistant")
    shown = show(ChatView(chat)).chat
    for message in shown["messages"]:
        (part,), (start, body, end) = message["parts"], message["span"]
        spelled = [text for text, *_ in shown["tokens"][start:end]]
        assert part["start"] == len("".join(spelled[: body - start]))
    assert [message["parts"][0]["blocks"][0]["tag"] for message in shown["messages"]] == [
        "div",
        "div",
        "p",
        "pre",
    ]


def test_reasoning_calls_and_results_are_parts_of_their_own(tmp_path, show):
    with kv.start(write_model(tmp_path, FORMS["hermes"]), kv_budget="8MiB") as rt:
        chat = rt.spawn(messages=TOOL_EXCHANGE)
        chat.generate(tools=TOOLS, tool_choice="tides", parallel_tool_calls=False)
        shown = show(ChatView(chat)).chat
    _, given, result, generated = shown["messages"]
    assert [(part["kind"], part["tool"]) for part in given["parts"]] == [
        ("reasoning", None),
        ("tool_call", "tide"),
    ]
    assert (result["answers"], result["parts"][0]["blocks"][0]["language"]) == ("tide", "json")
    assert (generated["parts"][-1]["tool"], generated["ending"]) == ("tides", ["tool_calls", None])
    spelled = "".join(text for text, *_ in shown["tokens"][given["span"][0] :])
    assert all(spelled.startswith(text_of(part["blocks"]), part["start"]) for part in given["parts"])
