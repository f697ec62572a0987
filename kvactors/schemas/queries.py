"""Questions about a JSON schema. It comes from a user, so no part of it is trusted to be well formed."""

from typing import Any

Schema = dict[str, Any]

ANNOTATIONS = frozenset(["title", "description", "default", "examples", "deprecated", "$comment", "$schema"])
"""Keywords that rule no value out."""
_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int, float},  # 2.0 is an integer.
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}
_MAX_BRANCHES = 256


def resolved(schema: Any, root: Schema) -> Schema:
    """Returns `schema` with a reference into `root` replaced by what it refers to."""
    if not isinstance(schema, dict):
        return {}
    if not isinstance(reference := schema.get("$ref"), str) or not reference.startswith("#"):
        return schema
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target | without(schema, "$ref") if isinstance(target, dict) else schema


def without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Returns the alternatives that `schema` allows through references, anyOf and lists of types."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MAX_BRANCHES):  # A reference may lead back to itself.
        if not waiting:
            return found
        each = resolved(waiting.pop(), root)
        if isinstance(options := each.get("anyOf"), list) and each.keys() <= ANNOTATIONS | {"anyOf"}:
            waiting += options
        elif isinstance(types := each.get("type"), list):
            waiting += [each | {"type": name} for name in types]
        elif each not in found:
            found.append(each if isinstance(each.get("enum", []), list) else without(each, "enum"))
    return [{}]


def json_types(schema: Schema) -> set[type]:
    """Returns the Python types that one of a schema's `branches` may decode to."""
    if "const" in schema or "enum" in schema:
        return set(map(type, schema.get("enum", [schema.get("const")])))
    return _TYPES.get(str(schema.get("type"))) or set().union(*_TYPES.values())


def takes_text(schemas: list[Schema]) -> Schema | None:
    """Returns the branch that takes any text of some length, unless there are others besides null."""
    others = [schema for schema in schemas if schema.get("type") != "null"]
    plain = len(others) == 1 and others[0].keys() <= ANNOTATIONS | {"type", "minLength", "maxLength"}
    return others[0] if plain and others[0].get("type") == "string" else None
