import json
import subprocess
import tracemalloc

import filelock
import pytest

import kvactors as kv
from kvactors.cli.batch_input import Tasks
from tests.cli.conftest import COMMAND
from tests.helpers import until
from tests.tiny import write_tiny_model

RECORDS = [{"id": n, "prompt": f"Say {n}\u2028é."} for n in range(4)]
FLAGS = ("--max-tokens", 5, "--temperature", 1, "--seed", 3)


def lines(records):
    return "".join(f"{r if isinstance(r, str) else json.dumps(r, ensure_ascii=False)}\n" for r in records)


def rows(text, *keys):
    return [tuple(json.loads(line).get(key) for key in keys) for line in text.splitlines()]


class Files:
    def __init__(self, invoke, folder):
        self.invoke, self.input, self.output = invoke, folder / "in.jsonl", folder / "out.jsonl"

    def run(self, records, *flags):
        self.input.write_bytes(records if isinstance(records, bytes) else lines(records).encode())
        return self.invoke("batch", self.input, "-o", self.output, *FLAGS, *flags)

    def rows(self, *keys):
        return rows(self.output.read_text("utf-8"), *keys)


@pytest.fixture
def files(invoke, tmp_path):
    return Files(invoke, tmp_path)


def test_replies_are_those_of_map_in_order(files, tiny):
    done = files.run(RECORDS, "--concurrency", 3)
    with kv.start(tiny) as rt:
        expected = list(rt.map([r["prompt"] for r in RECORDS], max_tokens=5, temperature=1, seed=3))
    assert files.rows("line", "id", "tokens") == [(n + 1, n, r.tokens) for n, r in enumerate(expected)]
    assert (done.status, done.out, "1/4" in done.err, "4 of 4" in done.err) == (0, "", True, True)
    assert sorted(path.name for path in files.input.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_every_form_of_record_asks_the_same(invoke):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    body = {"model": "m", "messages": messages, "max_completion_tokens": 3}
    records = [
        {"prompt": "Hi", "system": "S", "max_tokens": 3.0, "top_p": None, "topic": "x", "user": 7},
        {" Prompt ": "Hi", "System": "S", "max_tokens": "3", "stop": "", "seed": float("nan")},
        {"messages": messages},
        messages,
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
    ]
    done = invoke("batch", "-", "--max-tokens", 3, "--system", "Another", typed=lines(records).encode())
    (first, *_) = found = rows(done.out, "tokens", "extra", "custom_id")
    assert [tokens for tokens, _, _ in found] == [first[0]] * 5
    assert (first[1], found[-1][2]) == ({"topic": "x", "user": 7}, "a")


def test_a_bad_record_is_reported_by_its_line_and_the_rest_are_answered(files):
    bad = {
        '{"prompt": "cut': "not valid JSON",
        '{"prompt": "a", "temprature": 1}': "Did you mean 'temperature'",
        '{"prompt": "a", "max_tokens": "1,000"}': "max_tokens",
        '{"prompt": "a", "max_tokens": "1.000"}': "could be thousands",
        '{"text": "a"}': 'either "prompt" or "messages"',
        '{"prompt": "", "id": "\\ud83d"}': "not an empty one",
        '"a"': "is an object",
        '{"prompt": "a", "regex": "\\u001b("}': "Unsupported regex",
        json.dumps({"prompt": "x" * 999}): "64",
        "[" * 100_000: "nested too deeply",
    }
    done = files.run([RECORDS[0], "", *bad, RECORDS[1]], "--max-context", 64)
    first, *errors, last = files.rows("line", "error")
    assert (done.status, first, last) == (1, (1, None), (len(bad) + 3, None))
    for number, (words, (line, error)) in enumerate(zip(bad.values(), errors, strict=True), 3):
        assert (line, words in error, f"in.jsonl, line {number}: " in done.err) == (number, True, True)
    assert "\x1b" not in done.err


@pytest.mark.parametrize(
    "saved",
    [
        lines(RECORDS).replace("\n", "\r\n").encode("utf-8-sig"),
        lines(RECORDS).encode("utf-16"),
        lines(RECORDS).replace("\n", ",\r\r").rstrip().encode(),
        json.dumps({"data": RECORDS}, indent=2).encode(),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    ],
    ids=["windows", "powershell", "commas", "wrapped", "pretty"],
)
def test_files_as_they_are_saved_read_like_clean_ones(tmp_path, saved):
    (path := tmp_path / "in").write_bytes(saved)
    found = [(r.labels["id"], r.request.messages[0]["content"]) for r in Tasks(path, path, None, {})]
    assert found == [(record["id"], record["prompt"]) for record in RECORDS]


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_csv_reads_like_json_lines(tmp_path, mark, encoding):
    table = [
        ["Questions, 2026", "", ""],
        [],
        ["ID", "Prompt", "Top P", "ignore_eos", ""],
        ["007", '"A café, two;\r\n""lines"""', '"0,5"', "TRUE", ""],
        ["", "", "", "", ""],
        ["2", "42"],
        ["3", "a", "", "", "", "b"],
    ]
    (path := tmp_path / "in").write_bytes("".join(mark.join(row) + "\r\n" for row in table).encode(encoding))
    first, second, third = Tasks(path, path, None, {}, "cp1252" if encoding == "cp1252" else None)
    assert (first.line, first.labels, first.request.options) == (
        4,
        {"id": "007"},
        {"top_p": 0.5, "ignore_eos": True},
    )
    assert [task.request.messages[0]["content"] for task in (first, second)] == [
        'A café, two;\n"lines"',
        "42",
    ]
    assert (third.line, "more cells" in third.problem) == (8, True)


def test_every_body_that_the_server_takes_is_answered_and_unused_fields_are_named(invoke):
    messages = [{"role": "user", "content": "Hi"}]
    bodies = [
        ("chat/completions", {"messages": messages, "n": 2, "temperature": 2, "prompt_cache_key": "x"}),
        ("responses", {"input": "Hi", "max_output_tokens": 16}),
        ("messages", {"messages": messages, "max_tokens": 2}),
        ("completions", {"prompt": ["Hi", [5, 6]], "n": 2, "max_tokens": 1}),
        ("completions", {"prompt": "Hi you", "echo": True, "logprobs": 1, "max_tokens": 0}),
    ]
    records = [{"url": f"/v1/{url}", "body": body} for url, body in bodies]
    records += [{"prompt": "Hi", "max_output_tokens": 1, "verbosity": "low"}]
    done = invoke("batch", "-", "--max-tokens", 3, "--set", "ignore_eos=true", typed=lines(records).encode())
    found = rows(done.out, "choices", "tokens", "text", "prompt_logprobs")
    assert [(len(each[0] or [1]), len(each[1])) for each in found] == [
        (2, 3),
        (1, 16),
        (1, 2),
        (4, 1),
        (1, 0),
        (1, 1),
    ]
    assert (done.status, found[4][2], found[4][3][0], found[4][3][1]["logprob"] < 0) == (
        0,
        "Hi you",
        None,
        True,
    )
    assert "no effect on the replies: prompt_cache_key, verbosity." in done.err


def test_a_reply_that_is_cut_off_before_it_fits_is_an_error(files):
    done = files.run([{"prompt": "a", "regex": "x{99}"}, {"prompt": "a", "json_schema": {"const": "x" * 99}}])
    assert (done.status, ["cut off" in error for (error,) in files.rows("error")]) == (1, [True, True])


def test_another_model_at_the_same_path_does_not_resume(files, tmp_path):
    assert files.run(RECORDS[:1], "-m", write_tiny_model(tmp_path / "model", seed=1)).status == 0
    assert "Cannot resume" in files.run(RECORDS, "-m", write_tiny_model(tmp_path / "model", seed=2)).err


def test_the_input_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "in").write_text(lines([{"prompt": "x" * 20_000}] * 400))
    tracemalloc.start()
    try:
        assert [request.line for request in Tasks(path, path, None, {})] == list(range(1, 401))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("cut", "zeros"), [(0, 0), (3, 0), (40, 0), (-1, 0), (0, 9), (40, 9)])
def test_a_torn_last_line_is_mended(files, cut, zeros):
    files.run(RECORDS)
    whole, kept = files.rows("line", "tokens"), files.output.read_bytes().splitlines(keepends=True)
    files.output.write_bytes(b"".join(kept[:2]) + kept[2][:cut] + b"\0" * zeros)
    assert files.run(RECORDS).status == 0
    assert files.rows("line", "tokens") == whole
    assert files.output.read_bytes().startswith(b"".join(kept[:2]))  # With their timings: not computed again.


def test_a_mended_or_added_record_is_answered_and_no_other_again(files):
    assert files.run([RECORDS[0], "{oops", RECORDS[2]]).status == 1
    before = files.rows("duration")
    assert files.run(["", *RECORDS]).status == 0
    assert files.rows("line", "id", "error") == [(n + 2, n, None) for n in range(4)]
    assert files.rows("duration")[0:3:2] == before[0:3:2]
    assert "All 4 records already" in files.run(["", *RECORDS]).err


@pytest.mark.parametrize(
    ("records", "flags"),
    [
        ([RECORDS[0], RECORDS[1] | {"prompt": "Another"}], []),
        (RECORDS[:1], []),
        (RECORDS, ["--system", "Another"]),
        (RECORDS, ["--weights", "f16"]),
    ],
)
def test_the_results_of_another_input_are_neither_mixed_in_nor_lost(files, records, flags):
    files.run(RECORDS[:2])
    before = files.output.read_bytes()
    done = files.run(records, *flags)
    assert (done.status, "Cannot resume" in done.err, files.output.read_bytes()) == (1, True, before)
    assert (files.run(records, *flags, "--overwrite").status, len(files.rows())) == (0, len(records))


@pytest.mark.parametrize("content", ["my notes", '{"prompt": "Hi"}', '{"line": 1}\n'])
def test_a_file_of_another_kind_is_not_touched(files, content):
    files.output.write_text(content)
    assert ("not written by" in files.run(RECORDS).err, files.output.read_text()) == (True, content)


def test_the_input_is_never_overwritten(files):
    files.input.touch()
    files.output.hardlink_to(files.input)
    assert "is the input" in files.run(RECORDS, "--overwrite").err
    assert files.input.read_text("utf-8") == lines(RECORDS)


def test_two_runs_do_not_share_an_output(files):
    with filelock.FileLock(files.output.with_name(".out.jsonl.lock")):
        assert "Another run" in files.run(RECORDS).err


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\n", "no records"),
        (b"id,text\n1,Hi\n", "column named"),
        (lines(RECORDS).encode() + b"\xe9", "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_before_anything_is_written(files, content, named):
    done = files.run(content)
    assert (done.status, named in done.err, files.output.exists()) == (1, True, False)


def test_a_failed_device_ends_the_run_and_marks_no_record(files, monkeypatch):
    async def fail(*arguments, **options):
        raise kv.DeviceFailed("No device is left.")

    monkeypatch.setattr(kv.Runtime, "spawn", fail)
    assert (files.run(RECORDS).status, files.rows()) == (1, [])


@pytest.mark.processes
def test_a_killed_run_resumes_with_the_same_replies(tiny, tmp_path):
    source, output, prompts = tmp_path / "in", tmp_path / "out", [f"Say {n}" for n in range(60)]
    source.write_text(lines({"prompt": prompt} for prompt in prompts))
    command = [*COMMAND, "batch", source, "-o", output, "-m", tiny, "--concurrency", "2", "--seed", "3"]
    command += ["--temperature", "1", "--max-tokens", "40", "-d", "CPU"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        until(lambda: output.exists() and output.stat().st_size)
        process.kill()
    assert "Resuming" in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    with kv.start(tiny, devices=["CPU"]) as rt:
        expected = [(reply.tokens,) for reply in rt.map(prompts, temperature=1, max_tokens=40, seed=3)]
    assert rows(output.read_text("utf-8"), "tokens") == expected


def test_a_records_digest_does_not_depend_on_the_order_of_a_set(tmp_path):
    body = {"input": "Hi", "include": list("abcdefgh")}
    (path := tmp_path / "in.jsonl").write_text(lines([{"url": "/v1/responses", "body": body}]))
    (task,) = Tasks(path, path, None, {})
    assert task.request.ignored == [f"include {name}" for name in "abcdefgh"]


def test_half_an_emoji_in_a_prompt_is_answered(files):
    done = files.run([json.dumps({"prompt": "Hi \ud83d", "system": "\ude00"})])
    assert (done.status, files.rows("error")) == (0, [(None,)])


def test_a_bodys_model_and_the_fields_beside_it_are_named_as_unused(files):
    body = {"model": "another", "messages": [{"role": "user", "content": "Hi"}]}
    done = files.run([{"custom_id": "a", "method": "POST", "body": body, "system": "Be brief."}])
    assert "no effect on the replies: system, model." in done.err
