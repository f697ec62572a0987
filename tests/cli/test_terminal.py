"""`kvactors chat` in a real pseudo-terminal."""

import os
import sys

import pytest

import kvactors as kv
from tests.cli.conftest import COMMAND

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


@pytest.mark.processes
def test_a_paste_is_one_message(tiny, tmp_path):
    import pexpect

    program, *arguments = [*COMMAND, "chat", str(tiny), "--store", str(tmp_path), "-d", "CPU"]
    chat = pexpect.spawn(program, arguments, env=os.environ | {"TERM": "xterm"}, timeout=60)
    chat.delaybeforesend = None

    def send(keys, answer):
        chat.expect_exact("main>")
        chat.send(keys)
        chat.expect_exact(answer)

    with chat:
        send("/set regex ok\r", "regex = 'ok'")
        send("\x1b[200~  // one\r\r/quit\r\x1b[201~\r", "tok/s")
        send("not\rin brackets\r", "tok/s")
        send("typed\x1b\rwith Alt\r", "tok/s")
        send("dropped\x03", "Ctrl-D leaves")
        send("/rewnd\r", "Did you mean")
        send("\x04", pexpect.EOF)
    with kv.start(tiny, devices=["CPU"], store=tmp_path) as rt:
        said = [each["content"] for each in rt.open("main").history if each["role"] == "user"]
    assert (chat.exitstatus, said) == (0, ["  // one\n\n/quit", "not\nin brackets", "typed\nwith Alt"])
