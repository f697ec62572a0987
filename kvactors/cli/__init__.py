"""The `kvactors` command."""

import io
import logging
import sys

import typer

from kvactors.cli.chat import chat
from kvactors.cli.common import complain
from kvactors.cli.demo import demo
from kvactors.cli.serve import serve
from kvactors.cli.simulate import simulate
from kvactors.cli.tools import convert, devices, doctor
from kvactors.errors import KvActorsError

app = typer.Typer(
    help="Many LLM conversations at once on OpenVINO, with instant rewind.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (chat, serve, demo, simulate, devices, convert, doctor):
    app.command()(command)


def main() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A model may write what a legacy code page cannot show.
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        app()
    except KvActorsError as error:
        complain(error)
        sys.exit(1)
