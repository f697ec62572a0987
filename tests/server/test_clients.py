"""Other people's agent frameworks, on their default settings, with a model whose replies are scripted.

Only their tracing and their downloads are switched off. They are imported late, as that takes seconds.
"""

import json
import subprocess
from pathlib import Path

import pytest

from tests.server.support import HELLO, call

pytestmark = pytest.mark.server
PORTS = ["Hull", "Cork"]
BOTH_CALLS = "<think>\nTwo ports.\n</think>\n\n" + "\n".join(call("tide", port=port) for port in PORTS)
_LITELLM_FILES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


@pytest.fixture(autouse=True)
def environment(thinker, monkeypatch):
    variables = {
        "OPENAI_BASE_URL": f"{thinker.url}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "no_proxy": "127.0.0.1",
    }
    for name, value in (variables | {f"LITELLM_LOCAL_{each}": "True" for each in _LITELLM_FILES}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def tide():
    def tide(port: str) -> str:
        """The tide's height at a port."""
        tide.ports.append(port)
        return "4 m"

    tide.ports = []
    return tide


@pytest.mark.asyncio(loop_scope="module")  # The library keeps one HTTP client for the process.
@pytest.mark.parametrize("streamed", [False, True])
async def test_openai_agents_calls_strict_tools_in_parallel_and_hands_off(thinker, say, tide, streamed):
    from agents import Agent, Runner, function_tool

    tool = function_tool(tide)
    assert tool.strict_json_schema
    pilot = Agent("pilot", instructions="You steer.", model=thinker.model)
    clerk = Agent("clerk", instructions="You look up.", model=thinker.model, tools=[tool], handoffs=[pilot])
    say(BOTH_CALLS, call("transfer_to_pilot"), "Sail at four.", "Agreed.")
    if streamed:
        run = Runner.run_streamed(clerk, "The tides?")
        async for _ in run.stream_events():
            pass
    else:
        run = await Runner.run(clerk, "The tides?")
    assert (sorted(tide.ports), run.last_agent, run.final_output) == (sorted(PORTS), pilot, "Sail at four.")
    assert (await Runner.run(clerk, run.to_input_list())).final_output == "Agreed."


@pytest.mark.parametrize("streamed", [False, True])
def test_in_langgraph_one_agent_answers_another(thinker, say, tide, streamed):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model, graph = ChatOpenAI(model=thinker.model), StateGraph(MessagesState)
    graph.add_node("clerk", lambda state: {"messages": model.bind_tools([tide]).invoke(state["messages"])})
    graph.add_node("tools", ToolNode([tide]))
    graph.add_node(
        "pilot", lambda state: {"messages": model.invoke([("system", "You steer."), *state["messages"]])}
    )
    graph.add_edge(START, "clerk").add_edge("tools", "clerk")
    graph.add_conditional_edges("clerk", tools_condition, {"tools": "tools", "__end__": "pilot"})
    say(BOTH_CALLS, "Both are at 4 m.", "Then we sail.")
    steps = graph.compile().stream({"messages": HELLO}, stream_mode=["values", "messages"][: 1 + streamed])
    *_, last = (state for mode, state in steps if mode == "values")
    assert sorted(tide.ports) == sorted(PORTS)
    assert [message.content for message in last["messages"][-2:]] == ["Both are at 4 m.", "Then we sail."]


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_never_gets_to_repair_a_malformed_call(thinker, say, tide, responses):
    from langchain_openai import ChatOpenAI

    say('<tool_call>{"name": "tide", "arguments": {"port": "Hull", "days": two}}</tool_call>')
    model = ChatOpenAI(model=thinker.model, streaming=True, use_responses_api=responses)
    with pytest.raises(Exception, match="malformed tool call"):
        model.bind_tools([tide]).invoke(HELLO)


def test_langchain_recognises_an_overflow(thinker):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model=thinker.model).invoke("x" * 10_000)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # LiteLLM warns of its own types.
@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")])
def test_litellm_streams_calls_and_recognises_an_overflow(thinker, say, provider, path):
    import litellm

    parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
    given = {
        "model": f"{provider}/{thinker.model}",
        "api_base": thinker.url + path,
        "api_key": "unused",
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": parameters}}],
    }
    say(BOTH_CALLS, "Both are at 4 m.")
    chunks = list(litellm.completion(messages=HELLO, stream=True, **given))
    message = litellm.stream_chunk_builder(chunks).choices[0].message
    assert [json.loads(each.function.arguments)["port"] for each in message.tool_calls] == PORTS
    results = [{"role": "tool", "tool_call_id": each.id, "content": "4 m"} for each in message.tool_calls]
    last = litellm.completion(messages=[*HELLO, message, *results], **given)
    assert last.choices[0].message.content == "Both are at 4 m."
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "x" * 10_000}], **given)


def test_vercels_sdk_runs_a_tool_loop_and_a_second_turn(thinker, say):
    """`make test-server` installs its packages."""
    say(*[BOTH_CALLS, "Both are at 4 m.", "Good luck."] * 3)
    line = ["node", Path(__file__).with_name("vercel") / "talk.js", f"{thinker.url}/v1", thinker.model]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen == [{"ports": PORTS, "texts": ["Both are at 4 m.", "Good luck."]}] * 3
