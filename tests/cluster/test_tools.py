"""Calls and reasoning are read the same from a remote worker."""

import pytest

import kvactors as kv
from kvactors.cluster import open_cluster
from tests.cluster.conftest import EXACT
from tests.replies.forms import FORMS, TOOLS, write_model

pytestmark = pytest.mark.cluster


async def story(runtime):
    chat = await runtime.spawn(tools=TOOLS, temperature=1, seed=0, max_tokens=300)
    reply = await chat.generate("How high?", tool_choice="tide")
    await chat.append("4 m", role="tool", tool_call_id=reply.tool_calls[0].id)
    await chat.generate(regex="High", max_tokens=40)
    return reply.text, reply.reasoning, reply.tool_calls, chat.messages, chat.tokens


async def test_a_call_and_its_result(local_ray, tmp_path):
    model = write_model(tmp_path, FORMS["gpt-oss"])
    async with open_cluster(model, workers=1, threads=1, **EXACT) as cluster:
        with kv.start(model, **EXACT) as alone:
            assert await story(cluster) == await story(alone.aio)
