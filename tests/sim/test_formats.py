import json

import pytest

import kvactors as kv
from kvactors.sim import Script, datasets, read_scripts


def said(role, content):
    return {"role": role, "content": content}


QUESTIONS = ["Grüße 🌍, line\u2028break?", "And then?"]
EXPECTED = Script([[said("user", question)] for question in QUESTIONS], [said("system", "Be brief.")])
OPENAI = [
    said("system", "Be brief."),
    said("user", QUESTIONS[0]),
    said("assistant", "x"),
    said("user", QUESTIONS[1]),
]
RECORD = {"messages": OPENAI}
LINE = json.dumps(RECORD, ensure_ascii=False)


def respelled(*roles):
    return [{"from": role, "value": m["content"]} for role, m in zip(roles, OPENAI, strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        path = tmp_path / "chats.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_scripts(path, **arguments)

    return read


@pytest.mark.parametrize(
    "record",
    [
        RECORD,
        OPENAI,
        {"custom_id": "1", "body": RECORD},
        {"id": 1, "conversations": respelled("system", "human", "gpt", "human")},
        {"Conversation": respelled("Developer", " USER", "Model", "prompter")},
        {"question_id": 1, "system": "Be brief.", "turns": QUESTIONS},
        {
            "messages": [
                said(
                    m["role"],
                    [{"type": "image_url"}, {"type": "text", "text": m["content"]}],
                )
                for m in OPENAI
            ]
        },
    ],
)
@pytest.mark.parametrize(
    "layout",
    [
        lambda record: f"{json.dumps(record)}\n\n  \n{json.dumps(record)}",
        lambda record: json.dumps([record] * 2),
        lambda record: json.dumps([record] * 2, indent=2),
        lambda record: "[" + ",\n".join([json.dumps(record)] * 2) + "]",
        lambda record: (json.dumps(record, indent=0) + "\n") * 2,
        lambda record: json.dumps({"version": [1], "conversations": [record] * 2}, indent="\t"),
    ],
)
def test_every_format_in_every_layout_gives_the_same_scripts(read, record, layout):
    assert read(layout(record)) == [EXPECTED] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(newline.join([LINE, "", "\ufeff" + LINE, ""]).encode(encoding)) == [EXPECTED] * 2


def test_turns_end_where_the_recording_has_a_reply(read):
    greeting, a, b, result = said("assistant", "Hi"), said("user", "a"), said("user", "b"), said("tool", "7")
    call = {"role": "assistant", "content": None, "tool_calls": [{}]}
    messages = [greeting, a, b, call, result, said("assistant", "c"), said("system", "the end")]
    assert read(json.dumps(messages)) == [Script([[a, b], [result]], [greeting])]


CALL = {"name": "tide", "arguments": '{"port": "Cork"}'}
TOOL = {"name": "tide", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("fields", "call", "result", "kept"),
    [
        (
            {"tools": [{"type": "function", "function": TOOL}]},
            {"role": "assistant", "tool_calls": [{"id": "a1", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "a1", "content": '{"m": 4}'},
            ({"id": "a1"}, {"tool_call_id": "a1"}),
        ),
        (
            {"functions": [TOOL]},
            {"role": "assistant", "content": None, "function_call": CALL},
            {"role": "function", "name": "tide", "content": {"m": 4}},
            ({}, {"name": "tide"}),
        ),
        (
            {"tools": json.dumps([TOOL])},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": '{"m": 4}'},
            ({}, {}),
        ),
    ],
)
def test_tools_calls_and_results_are_kept(read, fields, call, result, kept):
    question = said("user", "Tide?")
    (script,) = read(json.dumps({"messages": [question, call, result, said("assistant", "4")], **fields}))
    made = kept[0] | {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
    turn = [said("assistant", "") | {"tool_calls": [made]}, said("tool", '{"m": 4}') | kept[1]]
    assert script == Script([[question], turn], [], [{"type": "function", "function": TOOL}])


def test_tools_that_cannot_be_read_are_left_out_with_one_warning(read, caplog):
    lines = [json.dumps(RECORD | {"tools": tools}) for tools in ("", "[]", "tide()", [{"name": "a b"}])]
    assert read("\n".join(lines)) == [EXPECTED] * 4
    (warning,) = caplog.messages
    assert "left out (2 in all). Line 3" in warning


def test_a_message_of_several_results_and_a_question_is_kept_whole(read):
    results = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "ab"]
    (script,) = read(json.dumps([said("user", [*results, {"type": "text", "text": "So?"}])]))
    assert [message["content"] for message in script.turns[0]] == ["a", "b", "So?"]


def test_half_an_emoji_is_replaced(read):
    assert read(r'{"turns": ["a\ud83d"]}') == [Script([[said("user", "a\ufffd")]])]


BAD = {
    '{"messages": [{"role": "user", "content": "cut': "Unterminated string",
    '{"messages": [{"role": "user",': "not valid JSON",
    '{"messages": [': "not valid JSON",
    "// Exported": "not valid JSON.*column 1: '// Exported'",
    '{"messages": [{"role": "user", "content": [{"type": "text"}]}]}': "part of its content that is not text",
    "[" * 100_000: "nested too deeply",
    '{"turns": ' + "9" * 5000 + "}": "too long",
    '{"prompt": "Hello"}': 'needs a list under "messages"',
    '{"turns": []}': "no message from a user",
    '{"turns": ["a", 5]}': "message 2 must be a dict",
    '{"messages": [{"role": "pirate", "content": "a"}]}': "message 1 has the unknown role 'pirate'",
    '{"messages": [{"role": "user", "content": {"q": "Who calls me?"}}, "Hi"]}': "message 1 needs content th",
    '{"messages": [{"role": "user", "content": null}]}': "message 1 needs content",
}


@pytest.mark.parametrize(("line", "cause"), BAD.items(), ids=BAD.values())
def test_a_bad_record_is_reported_with_its_line_or_skipped(read, line, cause):
    content, skipped = f"{LINE}\r\n\r\n{line}\r\n{LINE}\r\n", []
    with pytest.raises(kv.InvalidRequest, match=f"chats.json, line 3: .*{cause}"):
        read(content)
    assert read(content, on_bad=skipped.append) == [EXPECTED] * 2
    assert len(skipped) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f'[\n {LINE},\n {LINE},\n {{"turns": 1}}\n]', "line 4: it needs a list"),
        (f"[\n {LINE},\n {LINE}\n {LINE}\n]", "line 4: this is not valid JSON"),
        (f"{LINE}\n".encode() + '{"turns": ["é"]}'.encode("cp1252"), "is not UTF-8"),
        (" \n", "holds no conversations"),
        ("[]", "holds no conversations"),
    ],
)
def test_a_bad_file_names_the_cause(read, content, cause):
    with pytest.raises(kv.InvalidRequest, match=cause):
        read(content)


def test_a_missing_or_oversized_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(kv.InvalidRequest, match="Cannot read"):
        read_scripts(tmp_path / "absent.json")
    monkeypatch.setattr(datasets, "MAX_FILE_BYTES", 20)
    with pytest.raises(kv.InvalidRequest, match="limit of 20 bytes"):
        read(LINE)
