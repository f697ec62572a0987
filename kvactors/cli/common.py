"""What the commands print, on a terminal where text stays text."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from kvactors.errors import InvalidRequest
from kvactors.replies import Reply

console = Console(markup=False, emoji=False, highlight=False)
_errors = Console(stderr=True, markup=False, emoji=False, highlight=False)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Returns `text` with its control characters spelled out, so that none can drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def show(pieces: Iterable[str]) -> None:
    """Prints a reply as it comes, and ends its last line."""
    held, last = "", ""
    try:
        for piece in filter(None, pieces):
            text, held = (held + piece).removesuffix("\r"), "\r" * piece.endswith("\r")  # "\n" may follow.
            print(printable(text), end="", flush=True)
            last = piece
    finally:
        if last and not last.endswith("\n"):
            print(printable(held), flush=True)


def json_line(value: Any) -> str:
    """Encodes `value`, escaping what a terminal would obey, and what some readers take for a line break."""
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def reply_fields(reply: Reply) -> dict[str, Any]:
    """Returns the reply as JSON data, with any `value`. A log-probability of -inf becomes null."""
    fields = reply.to_dict()
    if reply.document is not None and reply.finish_reason == "eos":
        fields["value"] = reply.value
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(fields))
    return plain


def refuse_unfinished(reply: Reply, options: Mapping[str, Any]) -> None:
    """Raises if the reply ended before it had the form that `options` demand."""
    forced = options.get("tool_choice") not in (None, "auto", "none")
    demanded = forced or reply.document is not None or options.get("regex") is not None
    if demanded and reply.finish_reason not in ("eos", "tool_calls"):
        raise InvalidRequest(cut_off(reply, "before it fitted its schema, regex or tool"))


def cut_off(reply: Reply, when: str) -> str:
    advice = " Raise --max-tokens, or --max-context." if reply.finish_reason == "length" else ""
    return f"The reply was cut off {when}.{advice}"


def note(text: str) -> None:
    _errors.print(printable(text), style="dim", soft_wrap=True)


def complain(error: object) -> None:
    _errors.print(Text.assemble(("Error: ", "bold red"), printable(str(error))), soft_wrap=True)
