"""The `kvactors` command."""

import contextlib
import io
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from kvactors.cli.batch import batch
from kvactors.cli.chat import chat
from kvactors.cli.common import complain
from kvactors.cli.demo import demo
from kvactors.cli.run import run
from kvactors.cli.serve import serve
from kvactors.cli.simulate import simulate
from kvactors.cli.tools import backup, convert, devices, doctor
from kvactors.errors import KvActorsError

app = typer.Typer(
    help="Many LLM conversations at once on OpenVINO, with instant rewind.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (chat, run, batch, serve, demo, simulate, backup, devices, convert, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvactors {version('kvactors')} (OpenVINO {version('openvino')})")
        raise typer.Exit


@app.callback()
def _flags(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if sys.stdin is None:  # As after `<&-`.
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Files and pipes get UTF-8. A legacy code page may lack what a model writes.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        app()
    except KvActorsError as error:
        complain(error)
        sys.exit(1)
    except OSError as error:  # Such as a full disk. Typer itself leaves quietly when a pipe is closed.
        complain(f"{error.filename}: {error.strerror}." if error.filename else error)
        with contextlib.suppress(OSError):  # Unwritten text would fail again at exit, with a traceback.
            sys.stdout.close()
        sys.exit(1)
