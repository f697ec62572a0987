"""Grammars beside reasoning and calls. The models are random, so whatever is right is the grammar's doing."""

import re
from typing import Annotated, Literal

import msgspec
import pytest

import kvactors as kv
from tests.replies.forms import CALLS, FORMS, TIDE, TOOLS, one_call

Short = Annotated[str, msgspec.Meta(min_length=1, max_length=6)]


class Place(msgspec.Struct, forbid_unknown_fields=True):
    name: Short
    depth: Annotated[int, msgspec.Meta(ge=-3, le=99)]


class Booking(msgspec.Struct, forbid_unknown_fields=True):
    text: Short
    code: Annotated[str, msgspec.Meta(pattern="^[0-9]{3}$")]
    ship: Literal["7", "ketch", "ketch 2"]
    place: Place
    either: Short | Annotated[int, msgspec.Meta(ge=5, le=9)]
    note: Short | None = None
    tide: Literal["high", "low"] | None = None
    flags: Annotated[list[bool], msgspec.Meta(max_length=2)] = []


BOOK = [{"name": "book", "parameters": msgspec.json.schema(Booking)}, {"name": "book_all"}]
RANDOM = {"temperature": 2, "seed": 0, "max_tokens": 400}


@pytest.mark.parametrize("name", [name for name in FORMS if not name.startswith("hermes, ")])
def test_a_forced_call_always_validates(wearing, name):
    rt = wearing(name)
    closer = {token: 10 for token in rt.encode("</think>[/THINK]<|end|><channel|>") if token > 297}
    with rt.spawn(tools=BOOK, logit_bias=closer, **RANDOM) as chat:
        for reply in chat.sample(
            "Book.", n=6 if name in ("xml", "glm", "gemma 4", "lfm2") else 2, tool_choice="book"
        ):
            (call,) = reply.tool_calls
            assert (reply.finish_reason, reply.content, call.name) == ("tool_calls", "", "book"), reply.text
            msgspec.convert(call.arguments, Booking)
        replies = chat.sample(n=2, tool_choice="required", parallel_tool_calls=False)
        assert {call.name for (call,) in (reply.tool_calls for reply in replies)} <= {"book", "book_all"}
        assert all(reply.tool_calls[0].arguments == {} for reply in replies if "book_all" in reply.text)


@pytest.mark.parametrize("name", FORMS)
def test_a_forced_call_may_be_written_as_the_model_would(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    several = name not in ("llama", "gpt-oss")
    text = form.think.format("Hm.") * (name != "hermes, spelled")
    text += form.joined.format(*form.calls) if several else one_call(form)
    script(rt, text + "<|im_end|>")
    reply = rt.spawn(tools=TOOLS).generate("How high?", tool_choice="required")
    assert (reply.text, len(reply.tool_calls)) == (text, 1 + several)


def test_a_strict_schema_that_elements_cannot_keep_is_refused(wearing):
    tool = {"name": "f", "parameters": {"type": "object", "minProperties": 1}, "strict": True}
    with pytest.raises(kv.InvalidRequest, match="each argument of 'f'"):
        wearing("xml").spawn().generate("Go.", tools=[tool], tool_choice="f")


@pytest.mark.parametrize("name", FORMS)
def test_a_strict_tool_is_held_to_its_schema_and_leaves_the_model_free(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    tools, think = [TIDE | {"strict": True}, TOOLS[1]], form.think.format("Hm.")
    both = form.joined.format(*form.calls) if name not in ("llama", "gpt-oss") else one_call(form)
    for text in (form.answer + "No call.", both):
        script(rt, think + text + "<|im_end|>")
        assert rt.complete([("user", "Go.")], tools=tools).text == think + text
    script(rt, think + one_call(form).replace("Hull", "H" * 13))
    (call, *_) = rt.complete([("user", "Go.")], tools=tools, **RANDOM).tool_calls
    assert call.arguments["port"] == "H" * 12


def test_a_strict_call_without_markers_is_held_to_its_schema_too(wearing, script):
    script(rt := wearing("hermes"), '{"name": "tide", "arguments": {"port": "' + "H" * 13)
    (call, *_) = rt.complete([("user", "Go.")], tools=[TIDE | {"strict": True}], **RANDOM).tool_calls
    assert call.arguments["port"] == "H" * 12


TEXT = {"type": "string", "maxLength": 4}
RESTATED = [
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": TEXT},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": TEXT},
    {"anyOf": [{"not": {}}, TEXT]},
    TEXT | {"format": "path", "contentEncoding": "base64", "readOnly": True},
    {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
]
UNENFORCEABLE = [
    {"type": "array", "items": TEXT, "uniqueItems": True},
    {"type": "string", "pattern": "^(?!x).+$"},
    {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    {"$ref": "#/nowhere"},
]


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma 4", "lfm2"])
def test_keywords_of_zod_and_pydantic_fail_no_list_of_tools(wearing, script, name):
    def tool(number, schema):
        return {"name": f"f{number}", "parameters": {"type": "object", "properties": {"value": schema}}}

    rt, form = wearing(name), FORMS[name]
    tools = [tool(*each) | {"strict": each[1] in RESTATED} for each in enumerate(RESTATED + UNENFORCEABLE)]
    script(rt, form.think.format("Hm.") + one_call(form).replace("Hull", "H" * 13))
    (call, *_) = rt.complete(
        [("user", "Go.")], tools=[TIDE, *tools], tool_choice="required", **RANDOM
    ).tool_calls
    assert call.arguments["port"] == "H" * 12


@pytest.mark.parametrize("name", ["hermes", "xml", "mistral", "gpt-oss", "gemma 4"])
def test_a_schema_applies_after_the_reasoning(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    script(rt, form.think.format("Hm {.") + form.answer + '{"name": "a", "depth": 1}<|im_end|>')
    reply = rt.spawn().generate("Where?", json_schema=Place)
    assert (reply.reasoning, reply.value, reply.content) == ("Hm {.", Place("a", 1), reply.document)
    for size in range(0, len(reply.tokens) - 1, 3):
        with rt.spawn() as chat:
            script(rt, rt.decode(reply.tokens))
            chat.generate("Where?")
            chat.rewind(to=reply.usage.prompt_tokens + size)
            assert chat.generate(json_schema=Place, max_tokens=140, seed=size).value.depth < 100


@pytest.mark.parametrize("name", ["xml", "gpt-oss"])
def test_reasoning_is_closed_in_time_for_the_answer(wearing, script, name):
    rt, form = wearing(name), FORMS[name]
    for options, pattern in (
        ({"json_schema": {"type": "boolean"}}, "true|false"),
        ({"regex": "[0-9]{4}"},) * 2,
    ):
        script(rt, form.think.split("{}")[0] + "a" * 20 + "<|im_end|>" * ("regex" in options) + "a" * 200)
        reply = rt.spawn().generate("Ready?", max_tokens=80, **options)
        assert (reply.finish_reason, reply.reasoning[:20]) == ("eos", "a" * 20)
        assert re.fullmatch(pattern["regex"] if "regex" in options else pattern, reply.content)


def test_a_choice_comes_after_the_reasoning(wearing, script):
    rt = wearing("xml")
    reply = (chat := rt.spawn()).choose("Ready?", ["Yes", "No"])
    assert re.search(rf"</think>\s*{reply.content}<", rt.decode(chat.tokens))
    assert chat.messages[-1] == {"role": "assistant", "content": reply.text}
    script(rt, "Hm.</think>")
    chat.generate("Sure?", stop="</think>")
    reply = chat.choose(None, ["Yes", "No"])
    assert chat.messages[-1] == {"role": "assistant", "content": reply.text, "reasoning_content": "Hm."}


def test_beside_a_schema_the_model_may_call_a_tool(wearing, script):
    for name in ("hermes", "llama"):
        chat = (rt := wearing(name)).spawn(tools=TOOLS, json_schema=Place)
        script(rt, one_call(FORMS[name]) + "<|im_end|>")
        reply = chat.generate("Where?")
        assert [(call.name, call.arguments) for call in reply.tool_calls] == CALLS[:1]
        with pytest.raises(kv.InvalidRequest, match="calls tools"):
            _ = reply.value
        script(rt, '{"name": "a", "depth": 1}<|im_end|>')
        assert chat.regenerate().value == Place("a", 1)


@pytest.mark.parametrize("name", ["hermes", "llama", "gpt-oss"])
def test_a_prefill_is_part_of_the_reply(wearing, name):
    chat = wearing(name).spawn(**RANDOM)
    reply = chat.generate("Where?", prefill='{"name": "Hull"', json_schema=Place)
    assert (reply.value.name, reply.content) == ("Hull", reply.text)
    assert chat.generate("Where?", prefill="It is: ", json_schema=Place).value.depth < 100
    reply = chat.generate("Where?", prefill="I look.", tools=BOOK, tool_choice="book_all")
    assert (reply.content, [call.name for call in reply.tool_calls]) == ("I look.", ["book_all"])


@pytest.mark.parametrize(
    "pattern",
    [r"<think>[a-z]{0,9}</think>(yes|no)", r"<tool_call>\{\}</tool_call>", r"a<\|im_start\|>b", "[0-9]{4}"],
)
def test_a_pattern_may_name_an_added_token(wearing, pattern):
    rt = wearing("hermes")
    reply = rt.spawn().generate("Ready?", regex=pattern, logit_bias={rt.encode("<think>")[0]: 5})
    assert re.fullmatch(pattern, reply.text)
    assert (reply.tokens[0] > 297) == pattern.startswith("<")


def test_one_of_is_taken_where_its_alternatives_exclude_each_other(wearing):
    def pet(kind):
        return {"type": "object", "properties": {"kind": {"const": kind}}, "additionalProperties": False}

    chat = wearing("llama").spawn(**RANDOM)
    assert chat.generate("?", json_schema={"oneOf": [{"type": "null"}, {"type": "boolean"}]}).value in (
        None,
        0,
        1,
    )
    tagged = {"$defs": {"cat": pet("cat")}, "type": "array", "minItems": 1, "maxItems": 1}
    tagged["items"] = {
        "oneOf": [{"$ref": "#/$defs/cat"}, pet("dog")],
        "discriminator": {"propertyName": "kind"},
    }
    assert {reply.value[0]["kind"] for reply in chat.sample("?", n=8, json_schema=tagged)} == {"cat", "dog"}
    overlapping = [
        {"type": "integer", "minimum": 0, "maximum": 5},
        {"type": "integer", "minimum": 3, "maximum": 9},
    ]
    with pytest.raises(kv.InvalidRequest, match="Write anyOf"):
        chat.generate("?", json_schema={"oneOf": overlapping})
    assert 0 <= chat.generate("?", json_schema={"anyOf": overlapping}).value <= 9
