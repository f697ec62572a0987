"""`kvactors run`: one message in and one reply out, for scripts."""

import io
import sys
from typing import Annotated, Any

import typer

import kvactors as kv
from kvactors.api.setting_keywords import SettingKeywords
from kvactors.cli import common, flags

MAX_INPUT = 2**26
"""The most characters of standard input. More would fit no model's context."""


@flags.grouped(options=flags.reply, settings=flags.runtime)
def run(
    prompt: Annotated[str | None, typer.Argument(help="The message. Piped input is added after it.")] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    system: flags.System = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the reply, its usage and more as JSON.")
    ] = False,
    *,
    options: dict[str, Any],
    settings: SettingKeywords,
) -> None:
    """Answer one message, from PROMPT or standard input, and print only the reply."""
    message = _message(None if prompt == "-" else prompt)
    with kv.start(model, **settings) as rt, rt.spawn(system).stream(message, **options) as turn:
        if json:
            for _ in turn:
                pass
            print(common.json_line(common.reply_fields(turn.reply)), flush=True)
        else:
            common.show(delta.content for delta in turn)
    reply = turn.reply
    common.refuse_unfinished(reply, options)
    if reply.finish_reason in ("length", "timeout") and not json:
        common.note(common.cut_off(reply, f"after {len(reply.tokens)} tokens"))
    elif reply.tool_calls and not json:
        common.note("The reply calls a tool. --json shows the call.")


def _message(prompt: str | None) -> str:
    typed = sys.stdin.isatty()
    if typed and prompt is None:
        common.note(f"Type the message, and end it with {'Ctrl-Z' if sys.platform == 'win32' else 'Ctrl-D'}.")
    piped = "" if typed and prompt is not None else _standard_input()
    if not (message := "\n\n".join(part for part in (prompt, piped) if part and not part.isspace())):
        raise kv.InvalidRequest("The message is empty. Give a PROMPT, or pipe one in.")
    return message


def _standard_input() -> str:
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read(MAX_INPUT + 1)
    except UnicodeDecodeError:
        raise kv.InvalidRequest("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_INPUT:
        raise kv.InvalidRequest(f"Standard input is longer than the limit of {MAX_INPUT:,} characters.")
    return text.rstrip("\n")
