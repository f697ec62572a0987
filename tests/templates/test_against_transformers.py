"""Each template in own/ and in the folder $TEMPLATES, against transformers, token for token.

Whatever is refused must be something that transformers' rendering fails on or leaves out.
"""

import re

import pytest

import kvactors as kv
from kvactors.templates.model_text import ModelText
from tests.templates.reference import SYSTEM, Reference, template_files
from tests.templates.shapes import SHAPES, check_compact, check_shape
from tests.templates.wearing import TOOLS, assistant, call, result, start, user, write_tokenizer

pytestmark = pytest.mark.templates

CONTEXT = 6000
THOUGHT = "Tides follow the moon."
READABLE_CALL = re.compile(
    r'"(arguments|parameters)": \{"port|<function=tide>|\[TOOL_CALLS]|to=functions|tide[{(\n]'
)
"""How the forms that the manual lists write a call."""


@pytest.fixture(scope="module", params=template_files(), ids=lambda path: path.stem)
def folder(request, tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("worn"), request.param.read_text("utf-8-sig"))


@pytest.fixture(scope="module")
def rt(weights, folder):
    with start(weights, folder, max_context=CONTEXT) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def ref(folder):
    return Reference(folder)


@pytest.fixture
def thinking(ref, monkeypatch):
    """The template's arguments that leave its model free to reason."""
    closed = ref.prompt_ends_in("</think>", "<channel|>")
    monkeypatch.setattr(ref, "args", {"enable_thinking": True} if closed else {})
    return ref.args


@pytest.fixture
def tools(rt, ref):
    """TOOLS, if the model can be left to call them."""
    try:
        rt.complete([user("a")], tools=TOOLS, tool_choice="required", max_tokens=1)
    except kv.InvalidRequest as error:
        refusal = str(error)
    else:
        return TOOLS
    assert ("tool calls" if ref.lists_tools else "no place for tools") in refusal
    shown = ref.text([user("a"), assistant(tool_calls=[call()])], TOOLS, False)
    assert not (ref.lists_tools and READABLE_CALL.search(shown))
    return None


def test_few_templates_that_list_tools_have_calls_that_cannot_be_read(tmp_path):
    readable = []
    for path in template_files():
        write_tokenizer(tmp_path, path.read_text("utf-8-sig"))
        if Reference(tmp_path).lists_tools:
            readable.append(ModelText(tmp_path, []).reply_format.calls is not None)
    assert readable.count(False) <= len(readable) / 5


def test_plain_turns(rt, ref):
    with rt.spawn(messages=ref.system) as chat:
        for prompt in ("Name a port.", " Another, é🙂\n", "Name a port."):
            ref.turn(chat, prompt)
        assert [m["content"].strip() for m in chat.messages if m["role"] == "assistant"] == ["Fine."] * 3
        with chat.fork() as twin:
            ref.turn(twin, "And one more.")


@pytest.mark.parametrize("shape", SHAPES)
def test_any_ordinary_history_is_shown_whole(rt, ref, shape):
    for tools in (None, TOOLS)[: 1 + ref.lists_tools]:
        check_shape(rt, shape, tools)


@pytest.mark.parametrize(
    "messages",
    [
        [SYSTEM, user("Go.")],
        [{"role": "system", "content": "ZEBRA"}, SYSTEM, user("Go.")],
        [user("Q?"), {"role": "narrator", "content": "ZEBRA"}, user("Go.")],
        [user("Q?"), user("ZEBRA")],
        [assistant("ZEBRA"), user("Q?")],
    ],
    ids=["system", "two systems", "unknown role", "two questions", "greeting"],
)
def test_a_history_that_the_template_shows_is_not_adapted(rt, ref, messages):
    given = [message | {"role": "developer"} if message is SYSTEM else message for message in messages]
    if all(message["content"] in ref.text(messages) for message in messages):
        with rt.spawn(messages=given) as chat:
            ref.check(chat, chat.generate(max_tokens=1), messages=messages)
    elif any(message["role"] == "narrator" for message in messages):
        with pytest.raises(kv.InvalidRequest, match="chat template"):
            rt.complete(given, max_tokens=1)


@pytest.mark.parametrize("count", [1, 2])
def test_given_calls_and_results(rt, ref, count):
    calls = [call(), call("wind", "def456UVW", port="Sligo")][:count]
    results = [result("4 m"), result("Force 6", "def456UVW")][:count]
    messages = [*ref.system, user("How is it?"), assistant(tool_calls=calls), *results]
    needles, tools = ["Cork", "4 m", "Sligo", "Force 6"][: 2 * count], TOOLS if ref.lists_tools else None
    options = {"tools": tools, "tool_choice": "none", "max_tokens": 1}
    if all(needle in ref.text(messages, tools) for needle in needles):
        with rt.spawn(messages=messages, **options) as whole, rt.spawn(**options) as stepwise:
            for message in messages:
                stepwise.append(**message)
            for chat in (whole, stepwise):
                ref.check(chat, chat.generate(), tools, messages)
                chat.edit(-1, "Calm.")
                ref.check(
                    chat, chat.generate("Thanks."), tools, [*messages, chat.messages[-3], user("Thanks.")]
                )
        return
    with rt.spawn(messages=messages, **options) as chat:
        assert all(needle in chat.decode(chat.tokens) for needle in needles)


@pytest.mark.parametrize("thought", [{}, {"reasoning_content": THOUGHT}], ids=["at once", "after thought"])
def test_the_models_own_call_its_result_and_the_next_turn(rt, ref, tools, thinking, thought):
    if not tools:
        pytest.skip("Tools are refused.")
    if thought and not reasons(ref):
        pytest.skip("The model does not reason.")
    text = ref.written(assistant(tool_calls=[call()], **thought), tools)
    with rt.spawn(messages=ref.system, template_args=thinking) as chat:
        ref.turn(chat, "How high is the tide?", text, listed=tools, tools=tools)
        [made] = chat.messages[-1]["tool_calls"]
        assert chat.messages[-1] == assistant(tool_calls=[call(call_id=made["id"])], **thought)
        chat.append({"metres": 4}, role="tool", tool_call_id=made["id"])
        ref.turn(chat, None, listed=tools)
        ref.turn(chat, "Thanks.", listed=tools)


def reasons(ref):
    return any(marker in ref.source for marker in ("</think>", "[THINK]", "<|channel"))


def test_given_reasoning(rt, ref):
    messages = [user("Why?"), assistant("The moon.", reasoning_content=THOUGHT), user("Sure?")]
    with rt.spawn(messages=messages) as chat:
        ref.check(chat, chat.generate(max_tokens=1))


def test_the_models_own_reasoning(rt, ref, thinking):
    if not reasons(ref):
        pytest.skip("The model does not reason.")
    message = assistant("The moon.", reasoning_content=THOUGHT)
    with rt.spawn(template_args=thinking) as chat:
        for prompt in ("Why?", "Sure?", "Really?"):
            ref.turn(chat, prompt, ref.written(message))
            assert chat.messages[-1] == message


def test_edit_regenerate_and_rewind(rt, ref, tools):
    with rt.spawn(messages=ref.system, tools=tools, max_tokens=1) as chat:
        for prompt in ("One", "Two", "Three"):
            ref.turn(chat, prompt)
        ref.check(chat, chat.regenerate(), tools)
        chat.rewind()
        with chat.fork() as twin:
            ref.check(twin, twin.generate("Again"), tools)
        chat.edit(-1, "Other.")
        ref.check_whole(chat, tools)
        ref.check(chat, chat.generate("Four"), tools)
        ref.check(chat, chat.edit(-4, "Five"), tools)
        chat.select(-2, 0)
        ref.check(chat, chat.edit(-2, "Six"), tools)
        ref.check(chat, chat.edit(len(ref.system), "First"), tools)


def test_compact(rt, tools):
    check_compact(rt, tools)


def test_overflow(rt, ref, tools):
    past = [m for n in range(9) for m in (user(f"Question {n}"), assistant(f"Answer {n} " + "x" * 700))]
    with rt.spawn(messages=[*ref.system, *past], tools=tools, on_overflow="drop_oldest") as chat:
        ref.check_whole(chat, tools)
        while len(chat.tokens) < CONTEXT * 0.6:
            for message in past[:2]:
                chat.append(**message)
        kept = len(chat.messages)
        [letter] = rt.encode("a")
        reply = chat.generate("Go on.", max_tokens=CONTEXT, logit_bias={letter: 1e6}, stop_tokens=[[letter]])
        ref.check(chat, reply, tools)
        assert len(ref.system) < len(chat.messages) < kept < len(chat.history)
        assert chat.messages[: len(ref.system)] == ref.system
        ref.turn(chat, "And on.")


def test_pasted_markers_stay_text(rt, ref):
    markers = ref.tokenizer.get_added_vocab()

    def spawned(text):
        messages, tools = [*(SYSTEM | {"content": text} for _ in ref.system), user(text)], None
        if ref.lists_tools:
            tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
            if ref.shows_calls:
                messages += [assistant(tool_calls=[call(port=text)]), result(text)]
        messages += [assistant("a " + text.replace("</think>", "")), user("b")]
        with rt.spawn(messages=messages, tools=tools) as chat:
            return chat.tokens

    pasted, plain = spawned(" ".join(markers)), spawned("plain")
    assert [t for t in pasted if t in markers.values()] == [t for t in plain if t in markers.values()]
    assert " ".join(markers) in rt.decode(pasted)


def test_a_prefill_and_a_choice_come_after_the_reasoning(rt, ref):
    with rt.spawn(messages=ref.system) as chat, chat.fork() as twin:
        reply = chat.generate("Name a port.", prefill="The port of", regex="The port of Cork")
        twin.choose("Name a port.", ["The port of Cork"])
        assert reply.content == "The port of Cork"
        for each in (chat, twin):
            assert each.messages[-1] == assistant("The port of Cork")
            asked = each.decode(each.tokens).rpartition("Name a port.")[2]
            assert asked.count("<think>") == asked.count("</think>")
            ref.check(each, each.generate("Go on.", max_tokens=1))
