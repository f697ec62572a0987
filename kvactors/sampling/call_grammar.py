"""The grammar of a reply that calls tools, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvactors.parsers.call_forms import Tools
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.schemas.queries import ANNOTATIONS, Schema, branches, resolved, takes_text, without

_DEFINITIONS = ("$defs", "definitions")
_PER_PROPERTY = frozenset(["type", "properties", "required", "additionalProperties", *_DEFINITIONS])
_END_OF_ELEMENT = "\n</parameter>\n"


def call_grammar(form: ReplyFormat, tools: Tools, *, several: bool, to_json: Callable[[Schema], str]) -> str:
    """For one call to any of `tools`, or `several`. `to_json` gives a schema as llguidance is to read it.

    Raises ValueError for a schema that the form cannot be held to.
    """
    calls, rules = form.calls, list[str]()
    assert calls is not None

    def rule(body: str, prefix: str = "rule") -> str:
        rules.append(f"{prefix}_{len(rules)}: {body}")
        return f"{prefix}_{len(rules) - 1}"

    def markup(text: str) -> str:
        return " ".join(
            _quoted(part) if isinstance(part, str) else f"<[{part}]>" for part in form.split(text)
        )

    def value(schema: Any, root: Schema) -> str:
        """An element's text and its end. A value that plain text cannot hold to its schema is JSON."""
        options, end = branches(schema, root), _quoted(_END_OF_ELEMENT)
        if (text := takes_text(options)) is not None:
            sizes = f"{text.get('minLength', 0)},{text.get('maxLength', '')}"
            if not re.fullmatch("[0-9]+,[0-9]*", sizes):
                raise ValueError(f"minLength and maxLength are {sizes!r:.80}.")
            free = f"/(?s:.{{{sizes}}})/ & ~/(?s:.*)<\\/parameter>(?s:.*)/"
            null = ' | "null"' * (len(options) > 1)
            return rule(f"({free}{null}) {end}", "TEXT")
        if (words := _words(options)) is not None:
            return rule(f"({' | '.join(map(_quoted, words))}) {end}", "TEXT")
        definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return f"{rule('%json ' + to_json(own | definitions))} {end}"

    def elements(name: str, schema: Schema) -> str:
        whole = resolved(schema, schema) | {key: schema[key] for key in _DEFINITIONS if key in schema}
        properties, required = whole.get("properties", {}), whole.get("required", [])
        if (
            without(whole, *_PER_PROPERTY, *ANNOTATIONS)
            or not (isinstance(properties, dict) and isinstance(required, list))
            or re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(whole))
        ):
            raise ValueError(
                f"this model writes each argument of {name!r} by itself, so its schema "
                "can be enforced only if it consists of properties, required and $defs."
            )
        properties = properties | {str(key): {} for key in required if str(key) not in properties}
        return " ".join(
            f"({_quoted(f'<parameter={key}>' + chr(10))} {value(own, whole)}){'?' * (key not in required)}"
            for key, own in properties.items()
        )

    def call(name: str, schema: Schema) -> str:
        arguments = elements(name, schema) if calls.xml else rule("%json " + to_json(_closed(schema)))
        slots = {"$name": _quoted(name), "$arguments": arguments, "$id": "/[a-zA-Z0-9]{9}/"}
        parts = re.split(r"(\$[a-z]+)", calls.layout)
        return " ".join(slots[part] if part in slots else markup(part) for part in parts)

    any_call = rule(" | ".join([call(name, schema) for name, schema in tools.items()]))
    more = f"({markup(calls.separator)} {any_call})*" if several and calls.separator is not None else ""
    opening, closing = map(markup, calls.brackets)
    return "\n".join([f"start: {opening} {any_call} {more} {closing}", *rules])


def _closed(schema: Schema) -> Schema:
    """An object with no arguments but those that it lists, unless it says otherwise."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    listed = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(key) in properties for key in required)
    )
    simple = listed and not without(schema, *_PER_PROPERTY, *ANNOTATIONS)
    return ({"additionalProperties": False} if simple else {}) | schema | {"type": "object"}


def _words(options: list[Schema]) -> list[str] | None:
    """The texts of an enumeration that has only strings, and perhaps null."""
    if any(without(option, "type", "enum", "const", *ANNOTATIONS) for option in options):
        return None
    words = []
    for option in options:
        if option.get("type") != "null" and not option.keys() & {"enum", "const"}:
            return None
        words += ["null" if word is None else word for word in option.get("enum", [option.get("const")])]
    return words if words and all(isinstance(w, str) and "</parameter>" not in w for w in words) else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
