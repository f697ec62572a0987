"""oneOf, where a generator can honour it: each of its alternatives must rule the others out."""

from typing import Any

from kvactors.schemas.queries import Schema, resolved, without

ADVICE = (
    "its oneOf has alternatives that may overlap. Write anyOf, or give each alternative "
    "its own type, or a property with a const of its own."
)
_DATA = frozenset(["const", "enum", "default", "examples"])
_BY_NAME = frozenset(["properties", "patternProperties", "$defs", "definitions"])


def with_tagged_unions(schema: Any, root: Schema) -> Any:
    """With each oneOf whose objects differ in a tag as an anyOf that requires the tag.

    llguidance takes a oneOf only if it can prove the alternatives disjoint. It cannot where the tag
    has a default, as in pydantic's discriminated unions.
    """
    if isinstance(schema, list):
        return [with_tagged_unions(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: with_tagged_unions(item, root) for name, item in value.items()}
        elif key not in _DATA:
            result[key] = with_tagged_unions(value, root)
    options = result.get("oneOf")
    if not isinstance(options, list) or "anyOf" in result or (tag := _tag(options, root)) is None:
        return result
    required = {"type": "object", "required": [tag]}
    return without(result, "oneOf", "discriminator") | {
        "anyOf": [{"allOf": [option, required]} for option in options]
    }


def _tag(options: list[Any], root: Schema) -> str | None:
    """A property to which each of `options` allows strings that no other does."""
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
