"""The grammar of a reply that calls tools, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from kvactors.parsers.call_forms import Elements, Tools
from kvactors.parsers.literals import GEMMA_QUOTE, as_json
from kvactors.parsers.reply_format import ReplyFormat
from kvactors.schemas.queries import Schema, branches, resolved, takes_text, without

ANY_ARGUMENTS: Schema = {"type": "object", "additionalProperties": True}
_DEFINITIONS = ("$defs", "definitions")
_PER_PROPERTY = frozenset(["type", "properties", "required", "additionalProperties", *_DEFINITIONS])
_REFERENCE_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_KEY = "/[A-Za-z_$][A-Za-z0-9_$.-]{0,63}/"
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
# Left to choose their own whitespace, small models write it until their tokens run out.
_COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def compact_json(schema: Schema) -> str:
    """Returns `schema` as llguidance is to read it."""
    own = schema.get("x-guidance", {})
    return json.dumps(schema | {"x-guidance": _COMPACT_JSON | own if isinstance(own, dict) else own})


class CallGrammar:
    """Writes one grammar. Each private method returns an expression, and adds the rules that this needs.

    A value that a form's own notation cannot hold to its schema is written as JSON, which the parser reads
    in every form.
    """

    def __init__(self, form: ReplyFormat) -> None:
        assert form.calls is not None
        self._format, self._form, self._rules = form, form.calls, list[str]()
        self._root: Schema = {}
        """The schema of the tool at hand."""
        self._literals: dict[str, str] = {}
        """The rule of each of its schemas that has one, which also ends the recursion of references."""

    def write(self, tools: Tools, several: bool) -> str:
        """Returns the grammar of one call to any of `tools`, or of `several`. Their schemas are simplified.

        Raises ValueError for a schema that the form cannot be held to.
        """
        form = self._form
        call = self._rule(" | ".join([self._call(name, schema) for name, schema in tools.items()]))
        more = f"({self._markup(form.separator)} {call})*" if several and form.separator is not None else ""
        opening, closing = map(self._markup, form.brackets)
        return "\n".join([f"start: {opening} {call} {more} {closing}", *self._rules])

    def _call(self, name: str, schema: Schema) -> str:
        form, self._literals = self._form, {}
        self._root = whole = resolved(schema, schema) | _definitions(schema)
        if form.syntax in ("json", "mistral"):
            closed = {"additionalProperties": False} if _lists_its_properties(schema) else {}
            arguments = self._rule("%json " + compact_json(closed | schema | {"type": "object"}))
        elif not _is_by_property(whole) or _REFERENCE_OUTSIDE_DEFINITIONS.search(json.dumps(whole)):
            raise ValueError(
                f"this model writes each argument of {name!r} by itself, so its schema "
                "can be enforced only if it consists of properties, required and $defs."
            )
        else:
            whole = {"additionalProperties": "properties" not in whole} | whole
            marks = form.elements
            arguments = self._elements(whole, marks) if marks else self._pairs(whole, top=True)
        slots = {"$name": as_json(name), "$arguments": arguments, "$id": "/[a-zA-Z0-9]{9}/"}
        parts = re.split(r"(\$[a-z]+)", form.layout)
        return " ".join(slots[part] if part in slots else self._markup(part) for part in parts)

    def _elements(self, schema: Schema, marks: Elements) -> str:
        before = self._markup(marks.key_opener)
        between = self._markup(f"{marks.key_closer}\n{marks.value_opener}")
        return self._members(
            schema, "", lambda key, own: f"{before} {key} {between} {self._element(own, marks)}"
        )

    def _element(self, schema: Any, marks: Elements) -> str:
        """One element's value and closer. Text may hold no marker at which the parser would end it."""
        options, end = branches(schema, self._root), f"{marks.padding}{marks.value_closer}\n"
        tag = marks.value_closer[2:-1]
        banned = f"<\\/?{tag}[> ]|<parameter=|<\\/?arg_key>|<function=|<\\/function>|<\\/tool_call>"
        if (words := _words(options)) is not None and not re.search(banned, " ".join(words)):
            return self._text(" | ".join(map(as_json, words)), end)
        if (text := takes_text(options) if schema else {}) is not None:
            or_null = ' | "null"' if len(options) > 1 else ""
            return self._text(_free_text(text, banned) + or_null, end)
        return f"{self._json(schema)} {self._markup(end)}"

    def _pairs(self, schema: Schema, *, top: bool = False) -> str:
        """The members of an object in Gemma 4's notation or in Python's, without its brackets."""
        if self._form.syntax == "gemma":  # Its template sorts them, so the model was trained on that order.
            by_name = sorted(schema.get("properties", {}).items(), key=lambda item: item[0].lower())
            schema, comma, key = schema | {"properties": dict(by_name)}, '","', '{} ":"'
        else:
            comma, key = '", "', '{} "="' if top else r'"\"" {} "\"" ": "'
        return self._members(schema, comma, lambda name, own: f"{key.format(name)} {self._literal(own)}")

    def _members(self, schema: Schema, comma: str, member: Callable[[str, Any], str]) -> str:
        """The properties in their order. An object that lists none may have any, unless it forbids them."""
        required, others = [*map(str, schema.get("required", []))], schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: {} for key in required if key not in properties}
        if not properties and others is not False:
            one = self._rule(member(_KEY, {} if others is True else others))
            return f"({one} ({comma} {one})*)?"
        # From the last property back: what may follow a member, and what may come where none has yet.
        later = first = ""
        for key, own in reversed(properties.items()):
            one = self._rule(member(as_json(key), own))
            first = self._rule(f"{one} {later}" + ("" if key in required else f" | {first}"))
            later = self._rule(f"({comma} {one}){'' if key in required else '?'} {later}")
        return first

    def _literal(self, schema: Any) -> str:
        """A value in Gemma 4's notation or in Python's. Its rule is named first, since it may recur."""
        if (name := self._literals.get(key := json.dumps(schema))) is None:
            name = self._literals[key] = self._rule("")
            index = len(self._rules) - 1
            options = branches(schema or _ANY_VALUE, self._root) if schema is not False else [{"not": {}}]
            body = " | ".join([self._alternative(option) for option in options])
            self._rules[index] += body
        return name

    def _alternative(self, schema: Schema) -> str:
        gemma, kind, own = self._form.syntax == "gemma", schema.get("type"), without(schema, "type")
        if kind == "object" and _is_by_property(schema):
            return f'"{{" {self._pairs(schema)} "}}"'
        if kind == "array" and own.keys() <= {"items"} and isinstance(own.get("items", {}), dict):
            item, comma = self._literal(own.get("items", {})), '","' if gemma else '", "'
            return f'"[" ({item} ({comma} {item})*)? "]"'
        if not gemma and kind in ("boolean", "null") and not own:
            return '"None"' if kind == "null" else '"True" | "False"'
        if gemma and kind != "null":
            quote, words = self._markup(GEMMA_QUOTE), _words([schema])
            if words is not None and None not in schema.get("enum", ()) and GEMMA_QUOTE not in "".join(words):
                return f"{quote} {self._text(' | '.join(map(as_json, words)), GEMMA_QUOTE)}"
            if takes_text([schema]) is not None:
                return f"{quote} {self._text(_free_text(schema, re.escape(GEMMA_QUOTE)), GEMMA_QUOTE)}"
        return self._json(schema)

    def _text(self, terminal: str, end: str) -> str:
        """Free text and the markup that ends it. They are one lexeme, as llguidance's lexer is greedy."""
        first, *_ = self._format.split(end)
        ending = first if isinstance(first, str) else ""
        lexeme = self._rule(f"({terminal}) {as_json(ending) if ending else ''}", "TEXT")
        return f"{lexeme} {self._markup(end.removeprefix(ending))}"

    def _json(self, schema: Any) -> str:
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._rule("%json " + compact_json(own | _definitions(self._root)))

    def _markup(self, text: str) -> str:
        return " ".join(as_json(p) if isinstance(p, str) else f"<[{p}]>" for p in self._format.split(text))

    def _rule(self, body: str, prefix: str = "rule") -> str:
        self._rules.append(f"{prefix}_{len(self._rules)}: {body}")
        return f"{prefix}_{len(self._rules) - 1}"


def _definitions(schema: Schema) -> Schema:
    return {key: schema[key] for key in _DEFINITIONS if key in schema}


def _is_by_property(schema: Schema) -> bool:
    """Whether an object's schema can be enforced one property at a time."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and not without(schema, *_PER_PROPERTY)


def _lists_its_properties(schema: Schema) -> bool:
    """Whether an object can be closed to other properties, and still be satisfied."""
    if "properties" not in schema or not _is_by_property(schema):
        return False
    return all(str(key) in schema["properties"] for key in schema.get("required", []))


def _free_text(schema: Schema, banned: str) -> str:
    """Returns the terminal for text of the length that `schema` allows, with no match of `banned`."""
    sizes = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    if not re.fullmatch("[0-9]+,[0-9]*", sizes):
        raise ValueError(f"minLength and maxLength are {sizes!r:.80}.")
    return f"/(?s:.{{{sizes}}})/ & ~/(?s:.*)({banned})(?s:.*)/"


def _words(options: list[Schema]) -> list[str] | None:
    """Returns the texts of an enumeration that has only strings, and perhaps null."""
    if any(without(option, "type", "enum", "const") for option in options):
        return None
    words = []
    for option in options:
        if option.get("type") != "null" and not option.keys() & {"enum", "const"}:
            return None
        words += ["null" if word is None else word for word in option.get("enum", [option.get("const")])]
    return words if words and all(isinstance(word, str) for word in words) else None
