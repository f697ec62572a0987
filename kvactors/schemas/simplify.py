"""Rewrites a caller's schema in the keywords that llguidance can enforce."""

import re
from typing import Any

from kvactors.schemas.enforce import FORMATS, key_pattern
from kvactors.schemas.queries import ANNOTATIONS, Schema, resolved, without

ONE_OF_ADVICE = (
    "its oneOf has alternatives that may overlap. Write anyOf, or give each alternative "
    "its own type, or a property with a const of its own."
)
_DATA = frozenset(["const", "enum", "required", "x-guidance"])
"""Keywords whose values are no schemas."""
_BY_NAME = frozenset(["properties", "patternProperties", "$defs", "definitions"])
"""Keywords whose values are schemas by name."""
_WITHOUT_EFFECT = (
    *ANNOTATIONS,
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
)
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
)
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
"""Look-around, back-references and word boundaries."""


def simplified(schema: Schema, *, relax: bool = False) -> Schema:
    """Returns a schema that admits no value which `schema` rules out.

    With `relax`, it also drops the keywords that cannot be enforced, and so may admit more.
    """

    def rewrite(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(rewrite, part))
        if not isinstance(part, dict):
            return part
        if (result := without(part, *_WITHOUT_EFFECT)) == {"not": {}}:  # zod's `undefined`
            return False
        for key, value in result.items():
            if key in _BY_NAME and isinstance(value, dict):
                result[key] = {name: rewrite(item) for name, item in value.items()}
            elif key not in _DATA:
                result[key] = rewrite(value)
        result = _with_tagged_union(_restated(result, schema), schema)
        return _relaxed(result) if relax else result

    whole: Schema = rewrite(schema)
    return schema if isinstance(whole, bool) else whole  # Only a part of a schema may be a bare false.


def _restated(part: Schema, root: Schema) -> Schema:
    """Restates what zod and pydantic write for ordinary types: paths, optional values and records."""
    if str(part.get("format")) not in {*FORMATS, "duration"}:  # An unknown format is only an annotation.
        part.pop("format", None)
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if isinstance(options := part.get("anyOf"), list):
        # An alternative that admits nothing is replaced, not removed: a reference may count the places.
        other = next((option for option in options if option is not False), False)
        part["anyOf"] = [other if option is False else option for option in options]
    if "propertyNames" in part:
        names = without(resolved(part["propertyNames"], root), "type", *ANNOTATIONS)
        is_record = not part.get("properties") and "patternProperties" not in part
        if not names and part["propertyNames"] is not False:
            del part["propertyNames"]
        elif is_record and len(names) == 1 and (pattern := key_pattern(names)):
            values = part.get("additionalProperties", True)
            part = without(part, "propertyNames") | {"additionalProperties": False}
            part["patternProperties"] = {pattern: values}
    return part


def _relaxed(part: Schema) -> Schema:
    if _NOT_REGULAR.search(str(part.get("pattern"))):
        del part["pattern"]
    if "oneOf" in part:
        part.setdefault("anyOf", part.pop("oneOf"))
    return without(part, *_UNENFORCEABLE, "discriminator")


def _with_tagged_union(part: Schema, root: Schema) -> Schema:
    """Turns a oneOf whose objects differ in a tag into an anyOf that requires the tag.

    llguidance takes a oneOf only if it can prove the alternatives disjoint. It cannot where the tag
    has a default, as in pydantic's discriminated unions.
    """
    options = part.get("oneOf")
    if not isinstance(options, list) or "anyOf" in part or (tag := _tag(options, root)) is None:
        return part
    required = {"type": "object", "required": [tag]}
    return without(part, "oneOf", "discriminator") | {
        "anyOf": [{"allOf": [each, required]} for each in options]
    }


def _tag(options: list[Any], root: Schema) -> str | None:
    """Returns a property to which each of `options` allows strings that no other does."""
    tables: list[Any] = [resolved(option, root).get("properties") for option in options]
    if not tables or not all(isinstance(table, dict) for table in tables):
        return None
    for name in tables[0]:
        tags = [resolved(table.get(name), root) for table in tables]
        allowed = [tag.get("enum", [tag.get("const")]) for tag in tags]
        if all(isinstance(each, list) for each in allowed):
            values = [value for each in allowed for value in each]
            if all(isinstance(value, str) for value in values) and len(set(values)) == len(values):
                return str(name)
    return None
