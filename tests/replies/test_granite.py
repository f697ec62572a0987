"""A trained model that calls tools."""

import pytest

import kvactors as kv

pytestmark = pytest.mark.trained


def get_price(good: str) -> float:
    """The market price of a good, in crowns.

    Args:
        good: What is traded, such as wool.
    """
    return {"grain": 17.5, "wool": 42, "salt": 3}[good.lower()]


@pytest.fixture(scope="module")
def granite():
    with kv.start("ibm-granite/granite-4.0-350m", devices=["CPU"], kv_budget="256MiB") as rt:
        yield rt


def test_it_calls_a_tool_and_uses_the_result(granite):
    chat = granite.spawn(max_tokens=100)
    reply = chat.generate("What is the price of grain?", tools=[get_price])
    (call,) = reply.tool_calls
    assert (reply.finish_reason, reply.content, call.name) == ("tool_calls", "", "get_price")
    chat.append(get_price(**call.arguments), role="tool", tool_call_id=call.id)
    answer = chat.generate()
    assert "17.5" in answer.content
    assert answer.usage.cached_tokens >= reply.usage.prompt_tokens + len(reply.tokens) - 1


def test_it_streams_two_calls(granite):
    with granite.spawn(tools=[get_price]).stream("What are the prices of wool and salt?") as turn:
        calls = [call for delta in turn for call in delta.tool_calls]
    assert [get_price(**call.arguments) for call in calls] == [42, 3]


def test_tool_choice_overrules_it(granite):
    def get_tide(port: str) -> float:
        """The height of the tide."""

    chat = granite.spawn(tools=[get_price, get_tide], max_tokens=40)
    assert [call.name for call in chat.generate("What is the price of grain?").tool_calls] == ["get_price"]
    (call,) = chat.regenerate(tool_choice="get_tide").tool_calls
    assert (call.name, list(call.arguments)) == ("get_tide", ["port"])
    reply = chat.regenerate(tool_choice="none")
    assert (reply.tool_calls, reply.content) == ([], reply.text)
