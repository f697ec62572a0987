import json
import subprocess
import sys

import pytest
import typer

import kvactors as kv
from kvactors.cli import app
from kvactors.cli.common import json_line, show
from kvactors.cli.flags import runtime
from kvactors.settings import Settings
from tests.cli.conftest import COMMAND


@pytest.mark.parametrize(
    ("arguments", "typed", "message"),
    [
        ([], b"one\n\n  /two\n", "one\n\n  /two"),
        (["-"], "\ufeffé\r\ntwo\r\n".encode(), "é\ntwo"),
        (["Sum up:"], b"one\n", "Sum up:\n\none"),
        (["Hi"], b"", "Hi"),
    ],
)
def test_standard_input_is_one_message(invoke, tiny, arguments, typed, message):
    done = invoke("run", *arguments, "--json", "--system", "Be brief.", "--max-tokens", 6, typed=typed)
    with kv.start(tiny) as rt:
        expected = rt.spawn("Be brief.").generate(message, max_tokens=6)
    assert (done.status, json.loads(done.out)["tokens"], done.err) == (0, expected.tokens, "")


def test_only_the_reply_is_written_and_it_cannot_drive_the_terminal(invoke):
    assert invoke("run", "Hi", "--set", r"regex=a\x1b\[2J\r\n42") == (0, "a\\x1b[2J\n42\n", "")
    assert invoke("run", "Hi", "--set", "regex=42").out == "42\n"
    assert json_line("\x9b\u2028\u202e\ud83dé") == '"\\u009b\\u2028\\u202e\\ud83dé"'


def test_a_carriage_return_is_held_until_what_follows_it_is_known(capsys):
    show(["a\r", "", "\nb\r", "\r", "c\r"])
    assert capsys.readouterr().out == "a\nb\\r\\rc\\r\n"


def test_a_reply_that_is_cut_off_is_an_error_only_under_a_schema(invoke, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": [1, 2]}', "utf-8-sig")
    assert json.loads(invoke("run", "Hi", "--schema", schema, "--json").out)["value"] == [1, 2]
    for flags, status in ((["--schema", schema], 1), (["--set", "ignore_eos=true"], 0)):
        done = invoke("run", "Hi", "--max-tokens", 2, *flags)
        assert (done.status, "cut off" in done.err) == (status, True)


@pytest.mark.parametrize(
    ("arguments", "typed", "named"),
    [
        ([], b" \n", "empty"),
        ([], "é".encode("utf-16"), "not UTF-8"),
        (["Hi", "--set", "top-p=1"], b"", "Did you mean 'top_p'"),
        (["Hi", "--set", "top_p"], b"", "OPTION=VALUE"),
        (["Hi", "--max-tokens", 0], b"", "max_tokens"),
        (["Hi", "--threads", 0], b"", "threads"),
        (["--max-context", 16], b"x" * 99, "16"),
    ],
)
def test_bad_input_is_named(invoke, arguments, typed, named):
    done = invoke("run", *arguments, typed=typed)
    assert (done.status, done.out, named in done.err) == (1, "", True)


@pytest.mark.processes
def test_a_closed_pipe_is_quiet(tiny):
    command = [*COMMAND, "run", "Hi", "-m", tiny, "--set", "regex=Q{8000}", "--max-tokens", "8000"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b"" or sys.platform == "win32"


@pytest.mark.processes
def test_the_version():
    done = subprocess.run([*COMMAND, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("kvactors 0.")


def test_every_setting_has_a_flag():
    flags = {flag.name for flag in typer.main.get_command(app).commands["serve"].params}
    assert set(Settings.__struct_fields__) - flags == {"devices", "on_event", "trace"}
    given = runtime(device=["CPU"], exact=False, watchdog=2.5, draft="small", kv_budget=None)
    assert given == {"devices": ["CPU"], "exact": False, "watchdog": 2.5, "draft": "small"}
