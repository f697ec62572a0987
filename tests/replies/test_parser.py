"""Reading replies, with no model."""

import collections
import json
import random
import sys

import pytest

import kvactors as kv
from kvactors.parsers.offered_tools import offered_tools
from kvactors.parsers.reply_parser import ReplyParser
from kvactors.parsers.reply_reader import joined
from tests.replies.forms import CALLS, FORMS, TOOLS, one_call, reply_format

FORMATS = {name: reply_format(form) for name, form in FORMS.items()}
SCHEMAS = offered_tools(kv.Options(tools=TOOLS))


def parts_of(name, chunks, tools=SCHEMAS, ended=True):
    lead = FORMATS[name].encode("assistant\n<think>\n") if name == "xml" else []
    parser = ReplyParser(FORMATS[name], lead, tools, lambda call, earlier: str(call.start))
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.finish(ended=ended)
    streamed = collections.defaultdict(str)
    for piece in parser.take_pieces():
        streamed[piece.id] += piece.arguments
    for call in filter(None, (part.call for part in parts)):
        assert json.loads(streamed.pop(call.id)) == call.arguments
    for unfinished in streamed.values():
        with pytest.raises(json.JSONDecodeError):
            json.loads(unfinished)
    return parts


def summed(parts):
    calls = [(part.call.name, part.call.arguments) for part in parts if part.call]
    return joined(parts, "reasoning"), joined(parts, "content"), calls


def read(name, text, **options):
    """Reasoning, content and calls, which must not depend on how the text is cut."""
    tokens = FORMATS[name].tokenizer.encode(text)
    whole = summed(parts_of(name, [tokens], **options))
    assert summed(parts_of(name, [[token] for token in tokens], **options)) == whole
    return whole


@pytest.mark.parametrize("name", FORMS)
def test_reasoning_content_and_parallel_calls(name):
    form = FORMS[name]
    think, thought = form.think.format("Hm, <b> é."), "Hm, <b> é." * bool(form.think)
    assert read(name, think + form.joined.format(*form.calls)) == (thought, "", CALLS)
    assert read(name, think + form.answer + "4 < 5 [m] 🌊 \n") == (thought, "4 < 5 [m] 🌊 \n", [])
    bridge = FORMATS[name].calls.after_content
    assert read(name, f"{think}{form.answer}I look.\n{bridge}{one_call(form)}") == (
        thought,
        "I look.",
        CALLS[:1],
    )


@pytest.mark.parametrize("name", FORMS)
def test_a_call_that_is_cut_off_anywhere_stays_in_content(name):
    form, tokenizer = FORMS[name], FORMATS[name].tokenizer
    think, call = tokenizer.encode(form.think.format("x")), tokenizer.encode(one_call(form))
    for size in range(len(call)):
        _, content, calls = summed(parts_of(name, [think, call[:size]], ended=False))
        assert (content.strip(), calls) == (tokenizer.decode(call[:size]).strip(), [])


@pytest.mark.parametrize("name", FORMS)
def test_without_tools_a_call_is_content(name):
    form = FORMS[name]
    assert read(name, form.think.format("x") + one_call(form), tools=None)[1:] == (one_call(form).strip(), [])


@pytest.mark.parametrize("name", FORMS)
def test_any_text_reads_the_same_however_it_is_cut_and_loses_no_word(name):
    form, generator, tokenizer = FORMS[name], random.Random(0), FORMATS[name].tokenizer
    call, marks = one_call(form), [*form.special, "<think>", "</think>", "<tool_call>", "</tool_call>"]
    pieces = [
        call,
        call,
        call[:-3],
        call[: len(call) // 2],
        form.think,
        form.answer,
        *marks,
        *'"{}< \né',
        "Ж",
    ]
    for _ in range(150):
        text = "".join(generator.choices(pieces, k=generator.randrange(8))).replace("<|start_header_id|>", "")
        tokens, ended = tokenizer.encode(text), generator.random() < 0.5
        whole = parts_of(name, [tokens], ended=ended)
        assert summed(parts_of(name, [[token] for token in tokens], ended=ended)) == summed(whole), text
        lead = len("assistant\n<think>\n") * (name == "xml")
        assert all(text[part.start - lead : part.end - lead] == part.text for part in whole), text
        assert sum(part.text.count("Ж") for part in whole) == text.count("Ж"), text


@pytest.mark.parametrize(
    "body",
    [
        "",
        '{"name": "tide", "arguments": {"port": }}',
        '{"name": "tide", "arguments": [1]}',
        '{"name": "tide", "arguments": {"port": "Hull"}, "days": 2}',
        '{"name": "tide", "arguments": {"port": "Hull"}}, "days": 2}',
        '{"name": "tide", "harbour": "Hull"}',
        '{"name": "tide", "arguments": {"port": "C:\\new\\dir"}}',
        '{"arguments": {}}',
        '{"name": "tide", "arguments": {"port": "open}}',
        '{"name": "tide", "arguments": {"days": NaN}}',
        '{"name": "tide", "arguments": {"port": "\\ud800"}}',
        '{"name": "tide", "arguments": {"port": ' + "[" * 100 + "]" * 100 + "}}",
        '{"name": "tide", "arguments": ' + "[" * 20_000,
    ],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_stays_in_content_and_the_next_is_read(body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read("hermes", f"A {bad}\n{FORMS['hermes'].calls[0]}\nB") == ("", f"A {bad}\nB", CALLS[:1])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (', "arguments": {"port": "</tool_call>\n<tool_call>"}', {"port": "</tool_call>\n<tool_call>"}),
        (', "arguments": "{\\"days\\": 1}"', {"days": 1}),
        (', "parameters": {"days": 1}', {"days": 1}),
        ("", {}),
        (', "arguments": {"a": 1e999, "b": 100000000000000000000}', {"a": sys.float_info.max, "b": 1e20}),
    ],
)
def test_arguments_as_models_write_them(body, arguments):
    assert read("hermes", f'<tool_call>{{"name": "tide"{body}}}</tool_call>') == (
        "",
        "",
        [("tide", arguments)],
    )


HULL = [("tide", {"port": "Hull"})]
BARE = '{"name": "tide", "arguments": {"port": "Hull"}}'
PORT, DAYS = "<parameter=port>\nHull\n", "<parameter=days>\n2\n"
ELEMENTS = f"</think><tool_call>\n<function=tide>\n{PORT}"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        *(
            ("hermes", f"<tool_call>{body}</tool_call>", HULL)
            for body in (
                BARE + "}",
                BARE[:-1],
                "{" + BARE + "}",
                BARE.replace('"', "'"),
                f"```json\n{BARE}\n```",
                '{"arguments": {"port": "Hull",}, "name": "tide",}',
                '{"name": "tide", "port": "Hull"}',
                f'{{"type": "function", "function": {BARE}}}',
                f"<function=tide>{PORT}</parameter></function>",
            )
        ),
        *(("hermes", text, HULL) for text in (BARE, f"```json\n{BARE}\n```\n", f"<tools>{BARE}</tools>")),
        ("hermes", f"{BARE}\n{BARE}", HULL * 2),
        ("hermes", f"<think>Hm.<tool_call>{BARE}</tool_call>", HULL),
        ("hermes", f"<think>Hm.<tool_call>{BARE}</tool_call>\n</think>\n", HULL),
        ("hermes", f"<think><tool_call>{BARE}</tool_call></think><tool_call>{BARE}</tool_call>", HULL),
        ("xml", f"{ELEMENTS}{DAYS}</parameter>\n</function>\n</tool_call>", CALLS[:1]),
        ("xml", f"{ELEMENTS}</function>\n</tool_call>\n{FORMS['xml'].calls[0]}", [*HULL, CALLS[0]]),
        ("xml", f"{ELEMENTS}</parameter>\n</tool_call>", HULL),
        ("xml", f"</think><function=tide>\n{PORT}</parameter>\n</function>\n</tool_call>", HULL),
        ("glm", FORMS["glm"].calls[0].replace("</arg_value>", ""), CALLS[:1]),
        ("glm", FORMS["glm"].calls[0].replace("\n", ""), CALLS[:1]),
        ("gemma 4", '<|tool_call>call:tide{port: "Hull"}<tool_call|>', HULL),
        ("xml", '<tool_call><function=tide><parameter="port">Hull</parameter></function></tool_call>', HULL),
        ("lfm2", "[tide(port='Hull',)]", HULL),
        ("lfm2", f"<|tool_call_start|>[{BARE}]<|tool_call_end|>", HULL),
        ("mistral", '[TOOL_CALLS]tide{"port": "Hull"}', HULL),
    ],
)
def test_a_slip_that_leaves_one_meaning_is_read(name, text, calls):
    assert read(name, text)[1:] == ("", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"{BARE} is how a call looks."),
        ("hermes", f"Like this: {BARE}"),
        ("hermes", BARE.replace("tide", "Ada")),
        ("hermes", json.dumps({"name": "tide", "description": "A tool.", "parameters": {"type": "object"}})),
        ("hermes", f"<think><tool_call>{BARE}</tool_call> would do.</think>"),
        ("xml", f"{ELEMENTS}</port>\n{DAYS}</parameter>\n</function>\n</tool_call>"),
        ("xml", f"{ELEMENTS}</parameters>\n</function>\n</tool_call>"),
        ("xml", f'{ELEMENTS}<parameter name="days">\n2\n</parameter>\n</function>\n</tool_call>'),
        ("glm", FORMS["glm"].calls[0].replace("</arg_value>\n<arg_key>days</arg_key>", "")),
        ("xml", f"{ELEMENTS}<parameter=wind>\n2\n</parameter>\n</function>\n</tool_call>"),
        ("xml", f"{ELEMENTS}{PORT}</parameter>\n</function>\n</tool_call>"),
        ("xml", f"{ELEMENTS}Write:\n{FORMS['xml'].calls[0]}\n</parameter>\n</function>\n</tool_call>"),
        ("glm", FORMS["glm"].calls[0].replace("</arg_value>\n<arg_key>", "")),
        ("lfm2", '<|tool_call_start|>[tide("Hull")]<|tool_call_end|>'),
        ("lfm2", '<|tool_call_start|>[tide(port=open("f"))]<|tool_call_end|>'),
    ],
)
def test_what_may_mean_something_else_is_no_call(name, text):
    reasoning, content, calls = read(name, text)
    assert calls == []
    assert "Hull" in reasoning + content or "tide" in content


def test_nested_values_in_the_notations_of_gemma_and_python():
    wanted = [("tide", {"a": [1.5, True, None, {"b": 'x"\\n}'}], "c": {}})]
    gemma = '<|tool_call>call:tide{a:[1.5,true,None,{b:<|"|>x"\\n}<|"|>}],c:{}}<tool_call|>'
    python = """<|tool_call_start|>[tide(a=[1.5, True, None, {'b': 'x"\\\\n}'}], c={})]<|tool_call_end|>"""
    assert read("gemma 4", gemma)[2] == read("lfm2", python)[2] == wanted


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r'"caf\xe9\x21 \U0001F30A \u00e9"', "café! 🌊 é"),
        (r"['\x22\x5c', {'\xe9': '\033[0m\0'}]", ['"\\', {"é": "\033[0m\0"}]),
        (r'"\\x41"', r"\x41"),
        (r'"C:\Users\xavier\apps"', r"C:\Users\xavier\apps"),
        (r'"(\d)\1\U00110000"', r"(\d)\1\U00110000"),
        (r'"C:\xab\dir"', None),
        (r'"\U0000d800"', None),
    ],
)
def test_a_python_string_has_pythons_escapes(literal, value):
    calls = read("lfm2", f"<|tool_call_start|>[tide(port={literal})]<|tool_call_end|>")[2]
    assert calls == ([] if value is None else [("tide", {"port": value})])


def test_in_json_only_a_string_in_pythons_quotes_has_its_escapes():
    text = r"""<tool_call>{"name": "tide", "arguments": {"a": '\xe9', "b": "\xe9"}}</tool_call>"""
    assert read("hermes", text)[2] == [("tide", {"a": "é", "b": r"\xe9"})]


@pytest.mark.parametrize("name", ["xml", "glm"])
@pytest.mark.parametrize("port", ["Hull", "Kingston\nupon Hull\n", ""])
def test_a_reply_with_crlf_has_the_same_arguments(name, port):
    form = FORMS[name]
    for call in (form.calls[0], form.calls[0].replace("</parameter>\n", "").replace("</arg_value>", "")):
        text = (form.think.format("Hm.") + "So.\n" + call.replace("Hull", port)).replace("\n", "\r\n")
        assert read(name, text) == ("Hm.", "So.", [("tide", {"port": port.replace("\n", "\r\n"), "days": 2})])


def test_between_plain_line_breaks_a_carriage_return_is_the_values_own():
    call = FORMS["xml"].calls[0].replace("Hull", "\r\nKingston\r")
    assert read("xml", "</think>" + call)[2] == [("tide", {"port": "\r\nKingston\r", "days": 2})]


@pytest.mark.parametrize("name", [name for name in FORMS if name != "mistral, list"])
def test_arguments_are_given_while_they_are_written(name):
    text = FORMS[name].think.format("x") + one_call(FORMS[name]).partition("Hull")[0] + "a long "
    parser = ReplyParser(FORMATS[name], FORMATS[name].encode("<think>" * (name == "xml")), SCHEMAS)
    parser.feed(FORMATS[name].tokenizer.encode(text))
    assert "".join(piece.arguments for piece in parser.take_pieces()).endswith('"port": "a long ')


def test_the_closer_may_be_missing_before_the_next_call_and_at_the_end():
    text = "".join(call.removesuffix("</tool_call>") for call in FORMS["hermes"].calls)
    assert read("hermes", text) == ("", "", CALLS)


def test_an_unclosed_call_repeated_for_ever_is_given_up():
    text = "<tool_call><function=a><parameter=b>" * 128
    assert read("xml", "</think>" + text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  a\n</tool_call>\n", "\n  a\n</tool_call>\n"),
        (
            {"type": "string"},
            "<parameter>a</parameter>\n</function>",
            "<parameter>a</parameter>\n</function>",
        ),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, '["</parameter>"]', ["</parameter>"]),
        ({}, "[a link](b)", "[a link](b)"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/list"}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/$defs/loop"}, "[]", []),
        ({}, '{"a": null}', {"a": None}),
        ({}, "word", "word"),
    ],
)
def test_an_element_is_typed_by_its_schema(schema, text, value):
    definitions = {"list": {"type": "array"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}
    tools = {"f": {"properties": {"x": schema}, "$defs": definitions}}
    call = f"</think><tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    assert json.dumps(read("xml", call, tools=tools)[2]) == json.dumps([("f", {"x": value})])


def test_json_that_names_no_tool_is_an_answer_and_is_not_held_back():
    for answer in ('{"name": "Ada", "parameters": {}}', '{"name": "tide"}'):
        assert read("llama", answer) == ("", answer, [])
    parser = ReplyParser(FORMATS["llama"], [], SCHEMAS)
    assert joined(parser.feed(FORMATS["llama"].encode('{"age": 3')), "content") == '{"age": 3'


@pytest.mark.parametrize("name", ["mistral", "gpt-oss", "hermes, special"])
def test_a_control_token_spelled_in_ordinary_tokens_is_text(name):
    form, text = FORMS[name], "See " + FORMS[name].think.format("x") + one_call(FORMS[name])
    chunks = [FORMATS[name].encode(form.answer), FORMATS[name].tokenizer.spell(text.encode())]
    assert summed(parts_of(name, chunks)) == ("", text, [])


def test_reasoning_comes_first_or_not_at_all_and_holds_no_calls():
    call = FORMS["hermes"].calls[0]
    assert read("hermes", "Write <think>a</think>") == ("", "Write <think>a</think>", [])
    assert read("hermes", f"\n<think>{call}</think>\n\n  b") == (call, "  b", [])
    assert read("hermes", "<think>\nCut off ") == ("Cut off ", "", [])


@pytest.mark.parametrize(
    ("members", "calls"),
    [
        ('"id": 5, "type": "draft"', [{"id": 5, "type": "draft"}]),
        ('"arguments": {"id": 5}, "id": "call_1", "type": "function"', [{"id": 5}]),
        ('"arguments": {"type": "draft"}, "id": 5', []),
        ('"arguments": {"id": 5}, "type": "draft"', []),
        ('"arguments": {"id": 5}, "name": "Ada"', []),
        ('"name": "Ada"', []),
    ],
)
def test_an_argument_named_like_a_member_of_the_call_is_never_lost(members, calls):
    tools = {"erase": {"properties": {"id": {}, "type": {}, "name": {}}}}
    found = read("hermes", f'<tool_call>{{"name": "erase", {members}}}</tool_call>', tools=tools)[2]
    assert found == [("erase", arguments) for arguments in calls]
