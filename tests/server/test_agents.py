"""Tool calls and typed outputs from a real model, through the `openai` client and through pydantic-ai."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import kvactors as kv
from tests.server.support import CHAT, RESPONSES, serving, strictly

pytestmark = pytest.mark.server
QUESTION = "Look up the price of grain."
PRICE = {
    "name": "get_price",
    "description": "The price of a good, in coins.",
    "parameters": {"type": "object", "properties": {"good": {"type": "string"}}, "required": ["good"]},
}


class Quote(pydantic.BaseModel):
    good: str
    coins: int


@pytest.fixture(scope="module")
def granite():
    with (
        kv.start("ibm-granite/granite-4.0-350m", devices=["CPU"], kv_budget="256MiB") as rt,
        serving(rt) as live,
    ):
        yield live


def test_a_chat_calls_a_tool_and_uses_its_result(granite):
    messages = [{"role": "user", "content": QUESTION}]
    given = {"model": granite.model, "tools": [{"type": "function", "function": PRICE}], "max_tokens": 60}
    first = granite.client.chat.completions.create(messages=messages, **given)
    (choice,) = strictly(ChatCompletion, first.to_dict()).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_price", {"good": "grain"})

    for event in granite.events(CHAT, messages=messages, **given)[:-1]:
        strictly(ChatCompletionChunk, event)
    with granite.client.chat.completions.stream(messages=messages, **given) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert json.loads(streamed.message.tool_calls[0].function.arguments) == {"good": "grain"}

    messages += [
        streamed.message,
        {"role": "tool", "tool_call_id": streamed.message.tool_calls[0].id, "content": "417"},
    ]
    last = granite.client.chat.completions.create(messages=messages, **given)
    assert "417" in last.choices[0].message.content
    assert last.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_response_calls_a_tool_and_uses_its_result(granite):
    given = {"model": granite.model, "tools": [{"type": "function", **PRICE}], "max_output_tokens": 60}
    events = [strictly(ResponseStreamEvent, e) for e in granite.events(RESPONSES, input=QUESTION, **given)]
    first = events[-1].response
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_price", {"good": "grain"})
    assert (
        "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta")
        == call.arguments
    )

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "417"}
    with granite.client.responses.stream(input=[result], previous_response_id=first.id, **given) as stream:
        forked = stream.get_final_response()
    assert "417" in forked.output_text
    assert forked.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1

    replay = [{"role": "user", "content": QUESTION}, call, result]
    replayed = strictly(Response, granite.client.responses.create(input=replay, **given).to_dict())
    assert (replayed.output_text, replayed.usage.input_tokens) == (
        forked.output_text,
        forked.usage.input_tokens,
    )
    instructed = granite.client.responses.create(
        input=[result], previous_response_id=first.id, instructions="Be brief.", **given
    )
    assert "417" in instructed.output_text


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
async def test_pydantic_ai_calls_a_tool_and_gets_a_typed_output(granite, api):
    import pydantic_ai.models.openai  # Only here, as it would slow the collection of every other group.
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def get_price(good: str) -> int:
        """The price of a good, in coins."""
        asked.append(good)
        return 417

    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(
        base_url=f"{granite.url}/v1", api_key="unused", http_client=direct
    ) as client:
        model = getattr(pydantic_ai.models.openai, api)(
            granite.model, provider=OpenAIProvider(openai_client=client)
        )
        agent = pydantic_ai.Agent(model, model_settings={"max_tokens": 80})
        with agent.override(tools=[get_price]):
            answer = await agent.run(QUESTION)
        assert (asked, "417" in answer.output) == (["grain"], True)
        for output in (Quote, pydantic_ai.NativeOutput(Quote)):
            async with agent.run_stream(
                "A sack of salt costs 12 coins. Give the quote.", output_type=output
            ) as run:
                quote = await run.get_output()
            assert (type(quote), quote.coins) == (Quote, 12)
