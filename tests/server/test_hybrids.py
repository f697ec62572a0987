"""A client that sends its whole history each time does not make a hybrid compute it again."""

import pytest
from starlette.testclient import TestClient

import kvactors as kv
from kvactors.server import create_app
from tests.replies.forms import FORMS, TOOLS, one_call, write_model
from tests.tiny_hybrids import HYBRIDS, write_hybrid

pytestmark = pytest.mark.server


def test_each_round_of_a_tool_loop_computes_only_its_new_messages(tmp_path, engine, script):
    model = write_hybrid(tmp_path / "hybrid", HYBRIDS["qwen3_5"] | {"vocab_size": 512})
    tokenizer = write_model(tmp_path / "words", FORMS["hermes"])
    with (
        kv.start(model, tokenizer=tokenizer, engine=engine, devices=["CPU"], threads=1) as rt,
        TestClient(create_app(rt), base_url="http://127.0.0.1") as http,
    ):
        messages, known = [{"role": "user", "content": "The tides?"}], 0
        for _ in range(20):
            script(rt, one_call(FORMS["hermes"]) + "<|im_end|>")
            answer = http.post("/v1/chat/completions", json={"messages": messages, "tools": TOOLS}).json()
            usage, message = answer["usage"], answer["choices"][0]["message"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= known - 16  # The header may come again.
            known = usage["prompt_tokens"]
            result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "High."}
            messages += [message, result]
