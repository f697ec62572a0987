"""Options as the text in a form's fields. They travel as text, as JavaScript would round a 64-bit seed."""

import re
from typing import Any

from kvactors.errors import InvalidRequest
from kvactors.options import Options

_RULES = {
    "temperature": "a number from 0 to 1000, such as 0.7",
    "top_p": "a number above 0 and at most 1, such as 0.9",
    "top_k": "a whole number, such as 40, or 0 for no limit",
    "min_p": "a number from 0 to 1, such as 0.05",
    "repetition_penalty": "a number from 0.001 to 1000, such as 1.1, or 1 for none",
    "max_tokens": "a whole number from 1 up, such as 200",
    "seed": "a whole number that fits in 64 bits, or nothing for a random one",
    "stop": "at most 64 lines, of at most 1,024 characters each",
    "on_overflow": "error or drop_oldest",
}
_WHOLE = ("top_k", "max_tokens", "seed")
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_UNESCAPES = {written: meant for meant, written in _ESCAPES.items()}
# Three digits after a comma may mean thousands, so those are refused.
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d\d?$)")


def written(options: Options) -> dict[str, str]:
    fields = {name: "" if (value := getattr(options, name)) is None else str(value) for name in _RULES}
    return fields | {"stop": "\n".join(stop.translate(str.maketrans(_ESCAPES)) for stop in options.stop)}


def read(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes that `fields` ask for. An InvalidRequest says what a wrong field takes."""
    changes = {}
    for name, given in fields.items():
        if name not in _RULES:
            raise InvalidRequest(f"The form has no option {name!r:.80}.")
        text = "" if given is None else str(given)
        try:
            changes[name] = _value(name, text)
            Options().merge({name: changes[name]})
        except (ValueError, InvalidRequest):
            fault = f"“{text[:40]}” will not do" if text.strip() else "An empty field will not do"
            raise InvalidRequest(f"{fault}: {name} takes {_RULES[name]}. It stays as it was.") from None
    return changes


def _value(name: str, text: str) -> Any:
    if name == "stop":
        return [
            re.sub(r"\\[\\nrt]", lambda match: _UNESCAPES[match[0]], line)
            for line in text.split("\n")
            if line
        ]
    if name == "on_overflow":
        return text
    if name == "seed" and not text.strip():
        return None
    return int(text) if name in _WHOLE else float(_DECIMAL_COMMA.sub(".", text.strip()))
