import sys
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

import kvactors as kv
from kvactors.cli import app

COMMAND = [sys.executable, "-m", "kvactors"]


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def invoke(tiny, hashed):
    """Runs `run` or `batch` in this process, on the test engine."""

    def call(*arguments, typed=b""):
        done = CliRunner().invoke(app, [arguments[0], "-m", str(tiny), *map(str, arguments[1:])], input=typed)
        if isinstance(done.exception, kv.KvActorsError):
            return Done(1, done.stdout, f"{done.stderr}{done.exception}")
        assert isinstance(done.exception, SystemExit | None), done.exception
        return Done(done.exit_code, done.stdout, done.stderr)

    return call
