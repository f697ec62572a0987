"""A trained model that reasons before it calls a tool. Its weights are 6 GB, so this is run by hand."""

import json

import pytest

import kvactors as kv
from tests.replies.test_granite import get_price

pytestmark = pytest.mark.large


@pytest.mark.timeout(1800)
def test_it_reasons_calls_a_tool_and_uses_the_result():
    with kv.start("HuggingFaceTB/SmolLM3-3B", devices=["CPU"], kv_budget="256MiB") as rt:
        system = "Think in one short sentence. Use the tool for any price. /think"
        chat = rt.spawn(system, tools=[get_price], temperature=0, max_tokens=300)
        with chat.stream("What is the price of grain?") as turn:
            pieces = [piece.arguments for delta in turn for piece in delta.call_pieces]
        reply = turn.reply
        assert reply.finish_reason == "tool_calls", reply.text
        (call,) = reply.tool_calls
        assert reply.reasoning, reply.text
        assert (call.name, json.loads("".join(pieces))) == ("get_price", {"good": "grain"})
        assert len(pieces) > 1

        chat.append(get_price(**call.arguments), role="tool", tool_call_id=call.id)
        answer = chat.generate(prefill="The price of grain is", max_tokens=10)
        assert "17.5" in answer.content
        assert answer.usage.cached_tokens >= reply.usage.prompt_tokens
