from typing import Annotated, Literal

import msgspec
import numpy as np
import pytest

import kvactors as kv
from tests.helpers import computed, exactly, logprobs


class Step(msgspec.Struct):
    action: Literal["go", "wait", "trade"]
    amount: Annotated[int, msgspec.Meta(ge=0, le=99)]
    note: Annotated[str, msgspec.Meta(max_length=8)]


def test_200_sampled_replies_all_validate(rt):
    parent = rt.spawn("Decide.", json_schema=Step, temperature=1.2)
    pending = [parent.fork().submit("Now?", seed=seed) for seed in range(200)]
    values = [each.result().value for each in pending]
    assert all(isinstance(value, Step) for value in values)
    assert len({value.amount for value in values}) > 10


def test_a_real_model_reaches_valid_json(smol):
    chats = [smol.spawn(json_schema=Step, temperature=1, seed=seed, max_tokens=64) for seed in range(4)]
    for chat, pending in [(chat, chat.submit("What do you do next?")) for chat in chats]:
        assert isinstance(pending.result().value, Step)
        chat.close()


def test_a_cut_off_reply_has_no_value_until_it_is_continued(rt):
    chat = rt.spawn(json_schema={"type": "array", "items": {"enum": [10, 20]}, "minItems": 6, "maxItems": 6})
    with pytest.raises(kv.InvalidRequest, match="cut off"):
        chat.generate("Go", max_tokens=5).value  # noqa: B018
    assert len(chat.generate().value) == 6
    chat.rewind(to=len(chat.tokens) - 8)
    assert chat.generate().value == msgspec.json.decode(chat.messages[-1]["content"])
    with pytest.raises(kv.InvalidRequest, match="without json_schema"):
        chat.generate("Go", regex="a+b", max_tokens=3).value  # noqa: B018


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"json_schema": {"type": "nonsense"}}, "Unsupported json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "Unsupported json_schema"),
        ({"json_schema": {"enum": list(range(50_000))}}, "limit"),
        ({"json_schema": nested(200)}, "nested"),
        ({"json_schema": 5}, "a dict or a type"),
        ({"regex": "(a"}, "Unsupported regex"),
        ({"regex": "a", "json_schema": {}}, "not both"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(oracle, wrong, named):
    with oracle.rt.spawn() as chat:
        for verb in (chat.set_options, lambda **options: chat.generate("Go", **options)):
            with pytest.raises(kv.InvalidRequest, match=named):
                verb(**wrong)
        assert (chat.tokens, chat.options.constrained) == ([], False)


def by_hand(rt, context, continuation):
    with rt.spawn(cache_salt=str(continuation)) as fresh:
        rows = logprobs(fresh.feed(context + continuation, logits="all"))[len(context) - 1 : -1]
    return rows[np.arange(len(continuation)), continuation].sum()


def test_choose_commits_the_likeliest_and_computes_the_prompt_once(rt, oracle):
    chat, choices = rt.spawn("abc " * 30), ["no", "north", "yes"]
    reply = chat.choose("Which way?", choices)
    context = chat.tokens[: reply.usage.prompt_tokens]
    assert computed(rt) < len(context) + 15
    totals = np.array([by_hand(rt, context, [*rt.encode(choice), 2]) for choice in choices])
    np.testing.assert_allclose(np.log(list(reply.probabilities.values())), logprobs(totals), atol=0.1)
    assert chat.messages[-1]["content"] == reply.text == choices[totals.argmax()]
    oracle.check(chat, "And then?")
    for wrong in ([], ["a", "a"], [""], "ab"):
        with pytest.raises(kv.InvalidRequest):
            chat.choose("Which?", wrong)


def test_score_leaves_the_log_unchanged(rt, oracle):
    chat = rt.spawn()
    chat.generate("Hello", **exactly(3))
    before = chat.tokens
    assert chat.score(" the world") == pytest.approx(by_hand(rt, before, rt.encode(" the world")), abs=0.05)
    assert (chat.tokens, chat.score("")) == (before, 0)
    oracle.check(chat)
