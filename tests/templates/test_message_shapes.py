"""Messages and tools' results in the shapes in which they are really given."""

import dataclasses
import datetime
import decimal
import enum
import itertools
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

import kvactors as kv
from kvactors._base.chat_messages import clean_messages
from tests.templates.wearing import assistant, call, result, user

AS_TEXT = call() | {"function": {"arguments": '{"port": "Cork"}', "name": "tide"}}
CALLING = assistant(tool_calls=[call()])
ITEM = {"type": "function_call", "id": "fc_1", "call_id": "abc123XYZ", **AS_TEXT["function"]}
OUTPUT = {"id": "msg_1", "type": "message", "status": "completed", "role": "assistant"}
OUTPUT["content"] = [{"type": "output_text", "text": "Hi", "annotations": []}]


@dataclasses.dataclass
class Tide:
    metres: decimal.Decimal
    at: datetime.datetime


class Message(pydantic.BaseModel):
    role: str
    content: str | None = None
    tool_calls: list[dict] | None = None


class Sea(enum.Enum):
    CALM = "calm"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (Message(role="assistant", tool_calls=[AS_TEXT]), CALLING),
        (Message(role="user", content="Hi").model_dump(), user("Hi")),
        (ITEM, CALLING),
        ({"role": "assistant", "tool_calls": (kv.ToolCall("abc123XYZ", "tide", {"port": "Cork"}),)}, CALLING),
        (assistant(tool_calls=[{"id": "abc123XYZ", "name": "tide", "args": {"port": "Cork"}}]), CALLING),
        (
            assistant(None, function_call={"name": "tide", "arguments": ""}),
            assistant(tool_calls=[{"type": "function", "function": {"name": "tide", "arguments": {}}}]),
        ),
        (assistant("Hi", tool_calls=[], name=None, refusal=None), assistant("Hi")),
        (OUTPUT, assistant("Hi")),
        (assistant(None, refusal="No."), assistant("No.")),
        (assistant("Hi", reasoning="Hm.", reasoning_content="Hm."), assistant("Hi", reasoning_content="Hm.")),
        (
            assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi"}]),
            assistant("Hi", reasoning_content="Hm."),
        ),
        (user([{"type": "text", "text": "H", "cache_control": {"type": "ephemeral"}}, "i"]), user("H\ni")),
        (assistant(None), assistant("")),
        ({"type": "human", "content": "Hi", "additional_kwargs": {"a": 1}}, user("Hi")),
        (("user", "Hi"), user("Hi")),
        (SimpleNamespace(role="User", content="Hi", name="Ann"), user("Hi", name="Ann")),
        ({"role": "developer", "content": "Hi"}, {"role": "system", "content": "Hi"}),
        (
            {"role": "function", "content": "4", "name": "tide"},
            {"role": "tool", "content": "4", "name": "tide"},
        ),
        ({"type": "function_call_output", "call_id": "abc123XYZ", "output": "4"}, result("4")),
    ],
)
def test_each_shape_becomes_the_one_that_templates_take(given, wanted):
    assert clean_messages(each for each in [given]) == clean_messages((wanted,)) == [wanted]


@pytest.mark.parametrize("written", ['{"port": "Hu', "[1]", "[" * 100_000], ids=lambda text: text[:12])
def test_broken_arguments_of_an_old_call_are_shown_as_they_were(written):
    [message] = clean_messages([assistant(tool_calls=[{"name": "tide", "arguments": written}])])
    assert message["tool_calls"][0]["function"]["arguments"] == {"invalid_json": written}


def test_responses_items_anthropics_blocks_and_data_sets_give_the_same_messages():
    wanted = [
        user("Hi"),
        assistant("Hi", reasoning_content="Hm.", tool_calls=[call()]),
        result("4"),
        user("So?"),
    ]
    items = [
        user("Hi"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "web_search_call", "status": "completed"},
        OUTPUT | {"phase": "commentary"},
        ITEM,
        {"type": "function_call_output", "call_id": "abc123XYZ", "output": "4"},
        {"type": "reasoning", "encrypted_content": "AA=="},
        user("So?"),
    ]
    use = {"type": "tool_use", "id": "abc123XYZ", "name": "tide", "input": {"port": "Cork"}}
    blocks = [
        user("Hi"),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking"}, "Hi", use]),
        user([{"type": "tool_result", "tool_use_id": "abc123XYZ", "content": "4"}, "So?"]),
    ]
    assert clean_messages(items) == clean_messages(blocks) == wanted
    recorded = [
        {"From": "Human", "value": [{"type": "image"}, {"type": "text", "text": "Hi"}], "weight": 0},
        {
            "from": "function_call",
            "value": '{"id": "abc123XYZ", "name": "tide", "arguments": {"port": "Cork"}}',
        },
        {"from": "observation", "value": 4, "tool_call_id": "abc123XYZ"},
        "So?",
    ]
    assert clean_messages(recorded, recorded=True) == [wanted[0], CALLING, *wanted[2:]]


@pytest.mark.server
def test_the_objects_of_openais_client():
    from openai.types.chat import ChatCompletionMessage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

    message = ChatCompletionMessage(role="assistant", tool_calls=[AS_TEXT], annotations=[])
    assert clean_messages([message, message.model_dump(), message.to_dict()]) == [CALLING] * 3
    output = [ResponseOutputMessage(**OUTPUT), *[ResponseFunctionToolCall(**ITEM)] * 2]
    assert clean_messages(output) == [assistant("Hi", tool_calls=[call(), call()])]


@pytest.mark.parametrize(
    ("returned", "text"),
    [
        ("4 m", "4 m"),
        (4.5, "4.5"),
        (None, "null"),
        (True, "true"),
        (10**30, "1" + "0" * 30),
        ([], "[]"),
        (["é", ("a", 1)], '["é", ["a", 1]]'),
        ([{"type": "file", "name": "a.txt"}], '[{"type": "file", "name": "a.txt"}]'),
        ([{"type": "text", "text": "4 m"}], "4 m"),
        ({3, 1, 2}, "[1, 2, 3]"),
        (np.arange(2), "[0, 1]"),
        (b"4 m", "4 m"),
        ({1: Sea.CALM}, '{"1": "calm"}'),
        (KeyError("Cork"), "KeyError: 'Cork'"),
        (
            Tide(decimal.Decimal("4.10"), datetime.datetime(2030, 1, 2)),
            '{"metres": "4.10", "at": "2030-01-02T00:00:00"}',
        ),
    ],
    ids=repr,
)
def test_a_result_is_whatever_the_tool_returned(wearing, returned, text):
    with wearing("chatml").spawn() as chat:
        chat.append(returned, role="tool", tool_call_id="abc123XYZ")
        assert chat.messages == [result(text)]


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ("Hi", "expected a list"),
        (user("Hi"), "expected a list"),
        (["Hi"], "Message 0 must be a dict"),
        ([user("Hi"), {"content": "Hi"}], "Message 1 needs a role"),
        ([user(None)], "needs content"),
        ([user(5)], "needs content"),
        ([{"role": "tool"}], "needs content"),
        ([user([{"type": "image_url", "image_url": {"url": "data:,"}}])], "'image_url'.*only text"),
        ([user([{"type": "input_audio", "input_audio": {}}])], "'input_audio'.*only text"),
        ([result([{"type": "image", "data": "AA=="}])], "'image'.*only text"),
        ([user("Hi", images=["AA=="])], "'images'.*only text"),
        ([assistant(None, audio={"id": "1"})], "'audio'.*only text"),
        ([user([{"type": "tool_result", "content": [{"type": "image", "source": {}}]}])], "'image'"),
        ([user("Hi", tool_calls=[call()])], "must be 'assistant'"),
        ([user("Hi", name=5)], "name that is not text"),
        ([assistant(tool_calls=call())], "not a list"),
        ([assistant(tool_calls=[{"type": "custom", "custom": {}}])], "names no function"),
        ([result(object())], "object is neither data nor text"),
        ([result(b"\xff")], "utf-8"),
        ([result(itertools.count())], "limit of 1,048,576 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused_by_name(messages, error):
    with pytest.raises(kv.InvalidRequest, match=error):
        clean_messages(messages)


def test_a_message_that_was_read_is_a_copy(wearing):
    with wearing("grouped").spawn(messages=[user("Hi"), CALLING]) as chat:
        chat.messages[1]["tool_calls"][0]["function"]["arguments"].clear()
        assert chat.messages[1] == CALLING
