import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvactors.cli.common import printable
from tests.cli.conftest import COMMAND


def run(*arguments, typed=""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=typed, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert "Traceback" not in done.stderr
    return done


def test_a_chat_with_every_command(tiny, tmp_path):
    lines = [
        "/help",
        "/set regex first",
        "one",
        "/set regex=second",
        "two",
        "/rewind",
        "/redo",
        "/fork side",
        "/rewind 2",
        "/switch main",
        f"/save {tmp_path}/a b.kva",
        "/rewind to 0",
        f"/load {tmp_path}/a b.kva",
        "/history",
        "/set top_k -1",
        "/rewind 9",
        "/rewind x",
        "/rewnd",
        "/load",
        "/quit",
        "never sent",
    ]
    done = run("chat", tiny, typed="\r\n".join(lines))
    assert done.returncode == 1  # Some of the lines were refused.
    assert "/rewind [N | to N]" in done.stdout
    assert "KV " in done.stdout
    history = [
        line.split(": ")[-1] for line in done.stdout.splitlines() if "user: " in line or "assistant: " in line
    ]
    assert history == ["one", "first", "two", "second"]
    errors = done.stderr.splitlines()
    for error, named in zip(
        errors, ["top_k", "9 turns", "/rewind 2", "Did you mean '/rewind'", "Name a file"], strict=True
    ):
        assert named in error


def test_retrying_and_editing_keep_versions_between_runs(tiny, tmp_path):
    def chat(*lines):
        return run("chat", tiny, "--store", tmp_path, typed="\n".join(lines))

    first = chat("/version", "/set regex a", "one", "/set regex b", "/retry", "/edit uno", "/edit #1 by hand")
    done = chat("/rewind", "tres", "/version #0 1", "/version 1", "/version 3", "/history")
    assert "* #1 version 1: a\n  #1 version 2: b\n" in done.stdout
    assert re.findall(r"(\d/\d) \w+: (.*)", done.stdout) == [("1/3", "one"), ("1/2", "a")]
    assert ("No message has" in first.stderr, "versions 1 to 2" in done.stderr) == (True, True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_the_reply_and_not_the_program(tiny):
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*COMMAND, "chat", tiny], preexec_fn=restore, **pipes) as process:
        process.stdin.write("/set max_tokens 8000\n/set regex Q{8000}\nHello\n")
        process.stdin.flush()
        process.stdout.read(400)
        process.send_signal(signal.SIGINT)
        rest, _ = process.communicate("/set regex alive\nAgain\n", timeout=60)
    assert (process.returncode, "cancelled" in rest, "alive\nKV" in rest) == (0, True, True)


def test_demo_devices_doctor_and_convert(tiny, tmp_path):
    assert run("convert", tiny, "-o", tmp_path / "ir").stdout.strip() == str(tmp_path / "ir")
    demo = run("demo", tmp_path / "ir").stdout
    assert "Rewound one turn" in demo
    assert "tok/s" in demo
    assert "CPU" in run("devices").stdout
    doctor = run("doctor", tiny, "-d", "CPU")
    assert (doctor.returncode, doctor.stdout.count(" ok")) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "named"), [(["./no/such/folder"], str(Path("no/such/folder"))), (["x", "-d", "TPU"], "TPU")]
)
def test_bad_input_is_one_line(arguments, named):
    done = run("chat", *arguments)
    assert (done.returncode, len(done.stderr.splitlines()), named in done.stderr) == (1, 1, True)


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9b\u202eb\r\n\té") == "a\\x1b[2J\\r\\x9b\\u202eb\n\té"
